//! What a registry asks for in `WWW-Authenticate`.

use http_auth::{ChallengeParser, ChallengeRef};
use url::Url;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Challenge {
    Basic,
    /// The URL that issues tokens.
    Bearer(Url),
}

impl Challenge {
    /// The header's first challenge that has a known scheme and, for a token, a realm that is a URL.
    pub(super) fn parse(header: &str, repository: &str) -> Option<Self> {
        let header = normalize(header);
        ChallengeParser::new(&header).map_while(Result::ok).find_map(|challenge| Self::new(&challenge, repository))
    }

    fn new(ChallengeRef { scheme, params }: &ChallengeRef<'_>, repository: &str) -> Option<Self> {
        if !scheme.eq_ignore_ascii_case("bearer") {
            return scheme.eq_ignore_ascii_case("basic").then_some(Self::Basic);
        }
        let find = |name| Some(params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.to_unescaped());
        let mut url = Url::parse(&find("realm")?).ok()?;
        let (ours, scopes) = (format!("repository:{repository}:pull"), find("scope"));
        let theirs = scopes.iter().flat_map(|scopes| scopes.split(' ')).filter(|scope| *scope != ours);
        url.query_pairs_mut()
            .extend_pairs(find("service").map(|service| ("service", service)))
            .extend_pairs(theirs.chain([ours.as_str()]).map(|scope| ("scope", scope)));
        Some(Self::Bearer(url))
    }
}

/// Some servers leave a URL or a scope unquoted, or add spaces, and the grammar allows neither.
fn normalize(header: &str) -> String {
    let (mut quoted, mut escaped) = (false, false);
    let parts = header.split(move |c| {
        quoted ^= c == '"' && !escaped;
        escaped = quoted && c == '\\' && !escaped;
        c == ',' && !quoted
    });
    let normal = |part: &str| {
        let Some((name, value)) = part.split_once('=') else { return part.trim().to_owned() };
        let (name, value) = (Vec::from_iter(name.split_whitespace()).join(" "), value.trim());
        if value.starts_with('"') { format!("{name}={value}") } else { format!("{name}=\"{value}\"") }
    };
    parts.map(normal).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_are_read() {
        let bearer = |url: &str| Some(Challenge::Bearer(url.parse().unwrap()));
        for (header, expected) in [
            (r#"Basic realm="https://ecr.test/",service="ecr""#, Some(Challenge::Basic)),
            ("bearer realm=https://a.test/token", bearer("https://a.test/token?scope=repository%3Aapp%3Apull")),
            (
                r#"Bearer realm="https://a.test/t?x=1", Service="s,\"1", scope="aws repository:app:pull""#,
                bearer("https://a.test/t?x=1&service=s%2C%221&scope=aws&scope=repository%3Aapp%3Apull"),
            ),
            (
                r#"Bearer  realm=https://a.test/t,service="s",scope=repository:app:pull"#,
                bearer("https://a.test/t?service=s&scope=repository%3Aapp%3Apull"),
            ),
            (r#"Basic realm=My Registry, charset="UTF-8""#, Some(Challenge::Basic)),
            (r#"Bearer service="s""#, None),
            ("Negotiate", None),
            (r#"Negotiate, Basic realm="r""#, Some(Challenge::Basic)),
            (
                r#"Bearer realm="https://a.test/t", Basic realm="r", service="other""#,
                bearer("https://a.test/t?scope=repository%3Aapp%3Apull"),
            ),
        ] {
            assert_eq!(Challenge::parse(header, "app"), expected, "{header}");
        }
    }
}
