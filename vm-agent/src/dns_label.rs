//! The rule for the names of containers and volumes, which become parts of paths.

/// Whether the name is an RFC 1123 label, as Kubernetes demands.
pub(crate) fn is_dns_label(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&name.len()) && name.trim_matches('-') == name && name.bytes().all(allowed)
}

#[cfg(test)]
mod tests {
    use super::is_dns_label;

    #[test]
    fn only_what_kubernetes_allows_is_a_label() {
        assert!(["a", "0-a", &"a".repeat(63)].into_iter().all(is_dns_label));
        for name in ["", "-a", "a-", "A", "a.b", "..", "a/b", &"a".repeat(64)] {
            assert!(!is_dns_label(name), "{name}");
        }
    }
}
