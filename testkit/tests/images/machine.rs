use std::net::SocketAddr;

use tempfile::TempDir;
use vm_agent::image::{ImageStore, LocalImage};
use vm_agent_proto::v1::{Credential, Image};

/// An image store that finds `sandbox.test` at some servers on loopback.
pub struct Machine {
    pub store: ImageStore,
    pub dir: TempDir,
    servers: Vec<SocketAddr>,
}

impl Machine {
    pub fn new(servers: &[SocketAddr]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mirrors = servers.iter().map(|server| format!("sandbox.test=http://{server}").parse().unwrap());
        Self { store: ImageStore::open(dir.path(), mirrors.collect()).unwrap(), dir, servers: servers.to_vec() }
    }

    /// With logins for the first server.
    pub fn with_passwords(&self, name: &str, passwords: &[&str]) -> Image {
        let (username, mirror) = (testkit::registry::USERNAME, self.servers[0].to_string());
        let login = |password: &&str| Credential {
            username: username.into(),
            password: (*password).into(),
            mirror: mirror.clone(),
        };
        Image { credentials: passwords.iter().map(login).collect(), ..image(name) }
    }

    /// The reason and message of a pull that must fail.
    pub async fn refusal(&self, image: &Image) -> String {
        let cause = self.store.ensure(image).await.unwrap_err().cause();
        format!("{}: {}", cause.reason, cause.message)
    }
}

pub fn image(name: &str) -> Image {
    Image { reference: format!("sandbox.test/{name}"), ..Image::default() }
}

/// A file's content in each layer that has it, from the lowest up.
pub fn contents(image: &LocalImage, path: &str) -> Vec<String> {
    image.layers.iter().filter_map(|layer| std::fs::read_to_string(layer.join(path)).ok()).collect()
}
