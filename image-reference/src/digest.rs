//! Content digests.

use std::fmt;

use crate::error::ParseError;

/// `algorithm:hex`, checked, and so safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    /// The digest for a SHA-256 hash.
    pub fn from_sha256(hash: [u8; 32]) -> Self {
        Self(format!("sha256:{}", hex::encode(hash)))
    }

    /// The hash: 64 hex digits for SHA-256, and 128 for SHA-512.
    pub fn hex(&self) -> &str {
        self.0.split_once(':').unwrap_or_default().1
    }
}

impl TryFrom<String> for Digest {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.split_once(':') {
            Some((algorithm, hex))
                if matches!((algorithm, hex.len()), ("sha256", 64) | ("sha512", 128))
                    && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) =>
            {
                Ok(Self(text))
            }
            _ => Err(ParseError("a digest is sha256: or sha512: and the whole hash in lower-case hex")),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
