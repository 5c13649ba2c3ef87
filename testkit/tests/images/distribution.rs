use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, LOCATION};
use reqwest::{Client, RequestBuilder, Response};
use testkit::registry::{Blob, Compression, Format, Image, Layer, PASSWORD, USERNAME};
use testkit::tools::{Process, find};

use crate::machine::{Machine, contents};

/// `PASSWORD` under bcrypt, at the lowest cost.
const PASSWORD_HASH: &str = "$2b$04$1H4myViyWQwL8gbRsZUEXu3PBD7GPn1.qkgAFk82j.k.Ga7LhcbHO";

struct Distribution {
    address: SocketAddr,
    client: Client,
    _process: Process,
}

impl Distribution {
    async fn start(dir: &Path) -> Self {
        let config = serde_json::json!({
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": dir.join("storage")}},
            "http": {"addr": "127.0.0.1:0"},
            "auth": {"htpasswd": {"realm": "test", "path": dir.join("htpasswd")}},
        });
        std::fs::write(dir.join("config.yml"), config.to_string()).unwrap();
        std::fs::write(dir.join("htpasswd"), format!("{USERNAME}:{PASSWORD_HASH}\n")).unwrap();
        let mut command = Command::new(find("docker-registry").unwrap());
        command.arg("serve").arg(dir.join("config.yml"));
        let process = Process::spawn(command, dir.join("log")).unwrap();

        let listening = async {
            loop {
                let log = process.log_tail();
                match log.split_once("listening on ").and_then(|(_, rest)| rest.split_once('"')?.0.parse().ok()) {
                    Some(address) => return address,
                    None => tokio::time::sleep(Duration::from_millis(20)).await,
                }
            }
        };
        let address = tokio::select! {
            address = listening => address,
            ended = process.ended() => panic!("{ended}"),
            () = tokio::time::sleep(Duration::from_secs(120)) => panic!("{}", process.log_tail()),
        };
        rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
        Self { address, client: Client::builder().no_proxy().tls_certs_only([]).build().unwrap(), _process: process }
    }

    async fn send(request: RequestBuilder) -> Response {
        let response = request.basic_auth(USERNAME, Some(PASSWORD)).send().await.unwrap();
        assert!(response.status().is_success(), "{}", response.text().await.unwrap());
        response
    }

    async fn push(&self, tag: &str, image: &Image) {
        for blob in image.blobs() {
            let upload =
                Self::send(self.client.post(format!("http://{}/v2/team/app/blobs/uploads/", self.address))).await;
            let request = self.client.put(upload.headers()[LOCATION].to_str().unwrap());
            Self::send(request.query(&[("digest", blob.digest)]).body(blob.bytes)).await;
        }
        self.push_manifest(tag, image.manifest()).await;
    }

    async fn push_manifest(&self, tag: &str, manifest: Blob) {
        let request = self.client.put(format!("http://{}/v2/team/app/manifests/{tag}", self.address));
        Self::send(request.header(CONTENT_TYPE, manifest.media_type).body(manifest.bytes)).await;
    }
}

#[tokio::test]
async fn images_of_both_formats_come_from_a_real_registry_with_a_password() {
    let dir = tempfile::tempdir().unwrap();
    let registry = Distribution::start(dir.path()).await;
    for (tag, format, compression) in
        [("oci", Format::Oci, Compression::Zstd), ("docker", Format::Docker, Compression::Gzip)]
    {
        let images = ["s390x", Image::ARCHITECTURE].map(|architecture| {
            let base = Image::scratch().format(format).layer(Layer::new().file("says", 0o644, tag));
            let top = Layer::new().compression(compression).file("says", 0o644, architecture);
            base.layer(top).platform("linux", architecture, None)
        });
        for image in &images {
            registry.push("single", image).await;
        }
        let index = Image::index(&images);
        registry.push_manifest(tag, index.clone()).await;

        for (name, digest) in [
            (format!("team/app:{tag}"), &index.digest),
            (format!("team/app@{}", index.digest), &index.digest),
            ("team/app:single".to_owned(), &images[1].manifest().digest),
        ] {
            let machine = Machine::new(&[registry.address]);
            let refusal = machine.refusal(&machine.with_passwords(&name, &["wrong"])).await;
            assert!(refusal.contains("401 Unauthorized: authentication required"), "{refusal}");
            let pulled = machine.store.ensure(&machine.with_passwords(&name, &["wrong", PASSWORD])).await.unwrap();
            assert_eq!(contents(&pulled, "says"), [tag, Image::ARCHITECTURE]);
            assert_eq!(pulled.id, format!("{}/team/app@{digest}", machine.host));
        }
    }
    let machine = Machine::new(&[registry.address]);
    let refusal = machine.refusal(&machine.with_passwords("team/app:absent", &[PASSWORD])).await;
    assert!(refusal.contains("not found"), "{refusal}");
}
