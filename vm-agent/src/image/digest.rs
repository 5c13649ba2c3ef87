//! Checks content against its digest.

use aws_lc_rs::digest::{Context, SHA256, SHA512, digest};
use image_reference::Digest;

pub(super) fn sha256(bytes: &[u8]) -> Digest {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest(&SHA256, bytes).as_ref());
    Digest::from_sha256(hash)
}

pub(super) fn hasher(expected: &Digest) -> Context {
    Context::new(if expected.hex().len() == 2 * SHA512.output_len() { &SHA512 } else { &SHA256 })
}

pub(super) fn is_result_of(expected: &Digest, hasher: Context) -> bool {
    hex::encode(hasher.finish()) == expected.hex()
}

pub(super) fn has_digest(bytes: &[u8], expected: &Digest) -> bool {
    let mut hasher = hasher(expected);
    hasher.update(bytes);
    is_result_of(expected, hasher)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_is_hashed_with_the_algorithm_that_its_digest_names() {
        let long = Digest::try_from(format!("sha512:{}", hex::encode(digest(&SHA512, b"content")))).unwrap();
        for expected in [sha256(b"content"), long] {
            assert!(has_digest(b"content", &expected) && !has_digest(b"other", &expected), "{expected}");
        }
    }
}
