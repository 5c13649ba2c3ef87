//! The grammar of an image reference.

use std::fmt;
use std::str::FromStr;

use crate::digest::Digest;
use crate::error::ParseError;

/// The registry of a reference that names none.
pub const DOCKER_HUB: &str = "docker.io";

/// An image's name in full: `busybox` parses as `docker.io/library/busybox:latest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// The registry, with its port if it has one.
    pub host: String,
    /// The path in the registry.
    pub repository: String,
    /// The tag or digest.
    pub target: Target,
}

/// Which image of a repository is meant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// `latest` if the reference has neither tag nor digest.
    Tag(String),
    /// A tag beside a digest means nothing, and is dropped.
    Digest(Digest),
}

impl Reference {
    /// The image with this digest in the same repository.
    pub fn pinned(&self, digest: Digest) -> Self {
        Self { target: Target::Digest(digest), ..self.clone() }
    }

    /// Whether both are in one repository of one registry, whatever their tags or digests.
    pub fn is_same_repository(&self, other: &Self) -> bool {
        (&self.host, &self.repository) == (&other.host, &other.repository)
    }
}

impl FromStr for Reference {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (text, digest) = match text.split_once('@') {
            Some((text, digest)) => (text, Some(Digest::try_from(digest.to_owned())?)),
            None => (text, None),
        };
        let (name, tag) = text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((text, "latest"));
        if name.len() > 255 {
            return Err(ParseError("the name is longer than 255 characters"));
        }
        let names_a_host = |first: &str| first == "localhost" || first.contains(|c| matches!(c, '.' | ':' | 'A'..='Z'));
        let (host, path) = name.split_once('/').filter(|(first, _)| names_a_host(first)).unwrap_or((DOCKER_HUB, name));
        let host = canonical_host(host).ok_or(ParseError("the registry is not a host name with an optional port"))?;
        if path.contains(|c: char| c.is_ascii_uppercase()) {
            return Err(ParseError("repository name must be lowercase"));
        }
        if !path.split('/').all(is_path_component) {
            return Err(ParseError("each part of a repository name is letters and digits, joined by '.', '_' or '-'"));
        }
        if !is_tag(tag) {
            return Err(ParseError(
                "a tag is 1 to 128 letters, digits, '_', '.' and '-', and does not begin with the last two",
            ));
        }
        let official = if host == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let target = digest.map_or_else(|| Target::Tag(tag.to_owned()), Target::Digest);
        Ok(Self { host, repository: format!("{official}{path}"), target })
    }
}

/// `None` unless the text is a host name or address, with an optional port.
pub fn canonical_host(host: &str) -> Option<String> {
    let name = match host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
        Some((name, port)) => port.parse::<u16>().ok().filter(|_| !port.starts_with('+')).map(|_| name)?,
        None => host,
    };
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let valid = match name.strip_prefix('[') {
        Some(address) => address.strip_suffix(']')?.parse::<std::net::Ipv6Addr>().is_ok(),
        None => name.split('.').all(is_label),
    };
    valid.then(|| if host == "index.docker.io" { DOCKER_HUB } else { host }.to_owned())
}

fn is_path_component(part: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |gap: &str| matches!(gap, "." | "_" | "__") || gap.bytes().all(|byte| byte == b'-');
    part.starts_with(alphanumeric) && part.ends_with(alphanumeric) && part.split(alphanumeric).all(is_separator)
}

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if matches!(self.target, Target::Tag(_)) { ':' } else { '@' };
        write!(f, "{}/{}{separator}{}", self.host, self.repository, self.target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_completed() {
        let digest = Digest::from_sha256([7; 32]);
        for (written, full) in [
            ("busybox", "docker.io/library/busybox:latest"),
            ("index.docker.io/busybox:1", "docker.io/library/busybox:1"),
            ("team/app__x--y.z:V_1.0-rc", "docker.io/team/app__x--y.z:V_1.0-rc"),
            ("localhost/app", "localhost/app:latest"),
            ("host:5000/a/b", "host:5000/a/b:latest"),
            ("example.com:5000", "docker.io/library/example.com:5000"),
            ("[fd00::1]:5000/app:2", "[fd00::1]:5000/app:2"),
            (&format!("quay.io/app:1@{digest}"), &format!("quay.io/app@{digest}")),
        ] {
            assert_eq!(written.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn bad_names_are_refused_with_their_fault() {
        for (written, fault) in [
            ("", "each part"),
            ("Busybox", "lowercase"),
            ("a.io/../b", "each part"),
            ("a//b", "each part"),
            ("a b", "each part"),
            ("a___b", "each part"),
            ("https://a.io/b", "registry"),
            ("a.io:99999/b", "registry"),
            ("a.io?x/b", "registry"),
            ("app:", "a tag"),
            ("app:é", "a tag"),
            ("app@sha256:abc", "a digest"),
            (&"a".repeat(256), "longer"),
        ] {
            let why = written.parse::<Reference>().unwrap_err().to_string();
            assert!(why.contains(fault), "{written}: {why}");
        }
    }
}
