//! An image with real programs from Debian, which set-up has unpacked.

use std::sync::LazyLock;

use serde_json::{Value, json};
use testkit::registry::{Compression, Image, Layer, Registry};

use super::{Cluster, pods};

const HOST: &str = "debian.test";

/// A sandbox that can pull the image of [`container`].
pub async fn cluster(flags: &[&str]) -> Cluster {
    static IMAGE: LazyLock<Image> = LazyLock::new(|| {
        let programs = std::fs::read(testkit::tools::cache_dir().join("debian.tar")).expect("`make setup` makes it");
        // What the packages' scripts would have added. The shell is busybox's.
        let links = Layer::new().symlink("lib", "usr/lib").symlink("lib64", "usr/lib64");
        let links = links.symlink("usr/sbin/iptables", "xtables-nft-multi");
        let image = Image::busybox().unwrap().layer(Layer::verbatim(programs).compression(Compression::None));
        image.layer(links).env("PATH", "/usr/sbin:/usr/bin:/bin")
    });
    let registry = Registry::new();
    registry.push("programs", "1", &IMAGE);
    Cluster::with_registry(HOST, registry, flags).await
}

pub fn container(name: &str, script: &str, fields: Value) -> Value {
    pods::with(pods::with(pods::container(name, script), json!({"image": format!("{HOST}/programs:1")})), fields)
}
