use std::net::SocketAddr;

use tempfile::TempDir;
use vm_agent::image::{ImageStore, LocalImage, Registries};
use vm_agent_proto::v1::{Credential, Image};

/// An image store, and servers on loopback without TLS. The last is the registry, and the others are its mirrors.
pub struct Machine {
    pub store: ImageStore,
    pub dir: TempDir,
    pub host: SocketAddr,
    first: SocketAddr,
}

impl Machine {
    pub fn new(servers: &[SocketAddr]) -> Self {
        Self::with_prefix(servers, "")
    }

    /// The mirrors have the registry's repositories below `prefix`.
    pub fn with_prefix(servers: &[SocketAddr], prefix: &str) -> Self {
        let (dir, host) = (tempfile::tempdir().unwrap(), *servers.last().unwrap());
        let mirror =
            |server: &SocketAddr| format!("{host}=http://{server}/v2/{}", if *server == host { "" } else { prefix });
        let mirrors = servers.iter().map(|server| mirror(server).parse().unwrap()).collect();
        let store = ImageStore::open(dir.path(), Registries { mirrors, ..Registries::default() }).unwrap();
        Self { store, dir, host, first: servers[0] }
    }

    pub fn image(&self, name: &str) -> Image {
        Image { reference: format!("{}/{name}", self.host), ..Image::default() }
    }

    /// With logins for the first server.
    pub fn with_passwords(&self, name: &str, passwords: &[&str]) -> Image {
        let login = |password: &&str| Credential {
            username: testkit::registry::USERNAME.into(),
            password: (*password).into(),
            mirror: self.first.to_string(),
        };
        Image { credentials: passwords.iter().map(login).collect(), ..self.image(name) }
    }

    /// The reason and message of a pull that must fail.
    pub async fn refusal(&self, image: &Image) -> String {
        let cause = self.store.ensure(image).await.unwrap_err().cause();
        format!("{}: {}", cause.reason, cause.message)
    }
}

/// A file's content in each layer that has it, from the lowest up.
pub fn contents(image: &LocalImage, path: &str) -> Vec<String> {
    image.layers.iter().filter_map(|layer| std::fs::read_to_string(layer.join(path)).ok()).collect()
}
