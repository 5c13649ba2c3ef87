//! The images that every sandbox has.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Compression, Format, Image, Layer, Registry};

const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/home:/bin/false\n";
const GROUP: &str = "root:x:0:\nnogroup:x:65534:\n";

impl Image {
    /// This machine's static busybox: every applet in `/bin`, `PATH=/bin`, CMD `/bin/sh`, and no `/usr`.
    ///
    /// # Errors
    /// If no static busybox is installed.
    pub fn busybox() -> Result<Self> {
        let program = crate::tools::find("busybox")?;
        let listing = Command::new(&program).arg("--list").output().context("cannot run busybox")?;
        ensure!(listing.status.success(), "`{} --list` failed", program.display());
        let binary = std::fs::read(&program).with_context(|| format!("cannot read {}", program.display()))?;

        let mut layer = Layer::new().dir("bin", 0o755).file("bin/busybox", 0o755, binary);
        for applet in String::from_utf8_lossy(&listing.stdout).lines().filter(|applet| *applet != "busybox") {
            layer = layer.symlink(&format!("bin/{applet}"), "busybox");
        }
        for dir in ["dev", "etc", "home", "var"] {
            layer = layer.dir(dir, 0o755);
        }
        let layer = layer.dir("root", 0o700).dir("tmp", 0o1777);
        let layer = layer.file("etc/passwd", 0o644, PASSWD).file("etc/group", 0o644, GROUP);
        Ok(Self::scratch().layer(layer).env("PATH", "/bin").cmd(["/bin/sh"]))
    }
}

impl Registry {
    /// A registry with these images, all built on [`Image::busybox`]:
    ///
    /// | Image | What is special |
    /// |---|---|
    /// | `busybox:1`, `busybox:latest` | Nothing |
    /// | `busybox:2` | `/etc/version` holds `2` |
    /// | `entrypoint:1` | ENTRYPOINT `echo entrypoint`, CMD `cmd`; Docker's media types |
    /// | `user:1` | USER `app` (1234, group 2345, also in 3456), `GREETING=hello`, WORKDIR `/home/app`, STOPSIGNAL `SIGUSR1` |
    /// | `multi:1` | An index of three platforms with zstd layers; `/platform` holds the architecture |
    /// | `pause:1` | Sleeps, as containerd needs for each pod |
    /// | `volume:1` | VOLUME `/data`, which holds `seed`; both belong to 1234 |
    /// | `private/busybox:1` | Needs [`USERNAME`](super::USERNAME) and [`PASSWORD`](super::PASSWORD) |
    ///
    /// # Errors
    /// If no static busybox is installed.
    pub fn with_standard_images() -> Result<Self> {
        let registry = Self::new();
        let busybox = Image::busybox()?;
        registry.push("busybox", "1", &busybox);
        registry.push("busybox", "latest", &busybox);
        registry.push("busybox", "2", &busybox.clone().layer(Layer::new().file("etc/version", 0o644, "2\n")));
        registry.push("private/busybox", "1", &busybox.clone().env("PRIVATE", "true"));
        registry.push("pause", "1", &busybox.clone().cmd(["sleep", "2147483647"]));
        let data = Layer::new().owner(1234, 2345).dir("data", 0o750).file("data/seed", 0o640, "seed\n");
        registry.push("volume", "1", &busybox.clone().layer(data).volume("/data"));

        let entrypoint = busybox.clone().format(Format::Docker).entrypoint(["echo", "entrypoint"]).cmd(["cmd"]);
        registry.push("entrypoint", "1", &entrypoint);

        let accounts = Layer::new()
            .file("etc/passwd", 0o644, format!("{PASSWD}app:x:1234:2345:app:/home/app:/bin/sh\n"))
            .file("etc/group", 0o644, format!("{GROUP}app:x:2345:\nextra:x:3456:app\n"))
            .owner(1234, 2345)
            .dir("home/app", 0o755);
        let user = busybox.clone().layer(accounts).user("app").env("GREETING", "hello");
        registry.push("user", "1", &user.working_dir("/home/app").stop_signal("SIGUSR1"));

        let platforms = [("s390x", None), ("arm64", Some("v8")), ("amd64", None)].map(|(architecture, variant)| {
            let layer =
                Layer::new().compression(Compression::Zstd).file("platform", 0o644, format!("{architecture}\n"));
            busybox.clone().layer(layer).platform("linux", architecture, variant)
        });
        registry.push_index("multi", "1", &platforms);
        Ok(registry)
    }
}
