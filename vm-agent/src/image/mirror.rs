//! Where a registry's images are fetched from.

use std::str::FromStr;

use image_reference::{DOCKER_HUB, canonical_host};
use url::Url;
use vm_agent_proto::v1::Credential;

use super::error::PullError;

/// A server that stands in for a registry, written `HOST=URL`.
///
/// A registry's mirrors are tried in order, and the registry itself is not. An `http` URL here is the
/// only way to pull without TLS. A path in the URL comes before `/v2/`. A mirror on another host or port is never sent
/// the registry's logins.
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

impl Mirror {
    pub(super) fn serves(&self, registry: &str) -> bool {
        self.host == registry
    }
}

/// A server to pull from, and the logins that are meant for it.
pub(super) struct Server<'a> {
    pub url: Url,
    pub credentials: Vec<&'a Credential>,
}

/// The servers to try for a registry, in order. Each mirror's URL says which registry is meant.
pub(super) fn servers<'a>(
    mirrors: &[Mirror],
    host: &str,
    credentials: &'a [Credential],
) -> Result<Vec<Server<'a>>, PullError> {
    let origin = if host == DOCKER_HUB { "registry-1.docker.io" } else { host };
    let mut urls: Vec<_> = mirrors.iter().filter(|it| it.serves(host)).map(|it| it.url.clone()).collect();
    for url in &mut urls {
        url.query_pairs_mut().append_pair("ns", host);
    }
    if urls.is_empty() {
        let url = Url::parse(&format!("https://{origin}"));
        urls.push(url.map_err(|error| PullError::Protocol(format!("{host} is not a valid host: {error}")))?);
    }
    let server = |url: Url| {
        // A registry without TLS is its own mirror.
        let with_port = format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0));
        let is_registry = [url.authority(), &with_port].iter().any(|it| it.eq_ignore_ascii_case(origin));
        let is_for_it =
            |login: &&Credential| login.mirror == url.authority() || (is_registry && login.mirror.is_empty());
        Server { credentials: credentials.iter().filter(is_for_it).collect(), url }
    };
    Ok(urls.into_iter().map(server).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirrors_replace_their_registry_only() {
        let mirrors = ["a.test=http://one.test:5000", "a.test=https://two.test/cache"].map(|it| it.parse().unwrap());
        let urls = |host| servers(&mirrors, host, &[]).unwrap().iter().map(|it| it.url.to_string()).collect::<Vec<_>>();
        assert_eq!(urls("a.test"), ["http://one.test:5000/?ns=a.test", "https://two.test/cache?ns=a.test"]);
        assert_eq!(urls("localhost:5000"), ["https://localhost:5000/"]);
        assert_eq!(urls("docker.io"), ["https://registry-1.docker.io/"]);
    }

    #[test]
    fn a_login_goes_only_to_the_host_that_it_is_for() {
        let login = |name: &str, mirror: &str| Credential {
            username: name.into(),
            mirror: mirror.into(),
            password: "p".into(),
        };
        let logins = [login("registry's", ""), login("mirror's", "cache.test:5000")];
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
            let server = servers(&[mirror.parse().unwrap()], host, &logins).unwrap().remove(0);
            assert_eq!(server.credentials.iter().map(|it| &it.username).collect::<Vec<_>>(), expected, "{mirror}");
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
