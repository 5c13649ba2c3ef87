//! Where a registry's images are fetched from.

use std::str::FromStr;

use image_reference::{DOCKER_HUB, Reference, canonical_host};
use url::Url;

use super::error::PullError;

/// A server that stands in for a registry, written `HOST=URL`.
///
/// A registry's mirrors are tried in order, and then the registry itself. An `http` URL here is the only way to pull
/// without TLS. What follows `/v2/` in the URL goes before each repository's name, as the caches of ECR and Harbor need.
/// A mirror on another host or port is never sent the registry's logins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirror {
    host: String,
    url: Url,
}

/// The text of a [`Mirror`] is wrong.
#[derive(Debug, thiserror::Error)]
#[error("{0}; a mirror is written HOST=URL, such as docker.io=https://mirror.example.com")]
pub struct MirrorError(&'static str);

impl FromStr for Mirror {
    type Err = MirrorError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, url) = text.split_once('=').ok_or(MirrorError("there is no '='"))?;
        let host = canonical_host(host).ok_or(MirrorError("HOST is not a host name with an optional port"))?;
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or(MirrorError("URL is not an http or https URL"))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(MirrorError("URL may hold neither credentials nor a query"));
        }
        Ok(Self { host, url })
    }
}

/// A server to pull from.
pub(super) struct Server {
    /// Up to where `/v2/` follows.
    pub url: Url,
    /// The repository's name there.
    pub repository: String,
    is_registry: bool,
}

impl Server {
    /// `mirror` is a host and port, or empty for the image's own registry.
    pub fn is(&self, mirror: &str) -> bool {
        mirror == self.url.authority() || self.is_registry && mirror.is_empty()
    }
}

/// The servers to try for an image, in order. Each mirror's URL says which registry is meant.
pub(super) fn servers(mirrors: &[Mirror], image: &Reference) -> Result<Vec<Server>, PullError> {
    let Reference { host, repository, .. } = image;
    let origin = if host == DOCKER_HUB { "registry-1.docker.io" } else { host };
    let server = |Mirror { url, .. }: &Mirror| {
        let (mut url, path) = (url.clone(), format!("{}/", url.path().trim_end_matches('/')));
        let (root, prefix) = path.split_once("/v2/").unwrap_or((&path, ""));
        url.set_path(root);
        url.query_pairs_mut().append_pair("ns", host);
        // A registry without TLS is its own mirror.
        let with_port = format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0));
        let is_registry = [url.authority(), &with_port].iter().any(|it| it.eq_ignore_ascii_case(origin));
        Server { url, repository: format!("{prefix}{repository}"), is_registry }
    };
    let mut servers: Vec<_> = mirrors.iter().filter(|mirror| mirror.host == *host).map(server).collect();
    if !servers.iter().any(|server| server.is_registry) {
        let url = Url::parse(&format!("https://{origin}"));
        let url = url.map_err(|error| PullError::Protocol(format!("{host} is not a valid host: {error}")))?;
        servers.push(Server { url, repository: repository.clone(), is_registry: true });
    }
    Ok(servers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn servers_of(mirrors: &[&str], host: &str) -> Vec<Server> {
        let mirrors: Vec<_> = mirrors.iter().map(|mirror| mirror.parse().unwrap()).collect();
        servers(&mirrors, &format!("{host}/team/app").parse().unwrap()).unwrap()
    }

    #[test]
    fn a_registry_comes_after_its_mirrors_unless_it_is_one() {
        let mirrors = [
            "a.test=http://one.test:5000",
            "a.test=https://two.test/cache",
            "a.test=https://three.test/v2/hub/",
            "b.test=http://b.test",
        ];
        let tried =
            |host| Vec::from_iter(servers_of(&mirrors, host).iter().map(|it| format!("{} {}", it.url, it.repository)));
        let expected = [
            "http://one.test:5000/?ns=a.test team/app",
            "https://two.test/cache/?ns=a.test team/app",
            "https://three.test/?ns=a.test hub/team/app",
            "https://a.test/ team/app",
        ];
        assert_eq!(tried("a.test"), expected);
        assert_eq!(tried("b.test"), ["http://b.test/?ns=b.test team/app"]);
        assert_eq!(tried("docker.io"), ["https://registry-1.docker.io/ team/app"]);
    }

    #[test]
    fn a_login_goes_only_to_the_host_that_it_is_for() {
        let logins = [("registry's", ""), ("mirror's", "cache.test:5000")];
        for (host, mirror, expected) in [
            ("a.test", "b.test=https://b.test", vec!["registry's"]),
            ("docker.io", "b.test=https://b.test", vec!["registry's"]),
            ("a.test", "a.test=http://a.test", vec!["registry's"]),
            ("a.test", "a.test=http://a.test:5000", vec![]),
            ("a.test:5000", "a.test:5000=http://a.test:5000", vec!["registry's"]),
            ("a.test:5000", "a.test:5000=http://a.test:6000", vec![]),
            ("a.test", "a.test=http://cache.test:5000", vec!["mirror's"]),
            ("a.test", "a.test=https://cache.test", vec![]),
        ] {
            let server = servers_of(&[mirror], host).remove(0);
            let sent: Vec<_> =
                logins.iter().filter(|(_, meant_for)| server.is(meant_for)).map(|(name, _)| *name).collect();
            assert_eq!(sent, expected, "{mirror}");
        }
    }

    #[test]
    fn bad_mirrors_are_refused() {
        for text in
            ["a.test", "a/b=https://m.test", "a.test=m.test", "a.test=ftp://m.test", "a.test=https://u:p@m.test"]
        {
            assert!(text.parse::<Mirror>().is_err(), "{text}");
        }
    }
}
