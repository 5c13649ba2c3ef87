//! Errors of any type.

use std::error::Error;

/// An error of any type, as the cause of one of this crate's.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// Joins an error and its sources with colons, for a log line, an event or a status message.
pub fn error_chain(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        // Some libraries repeat their cause in their own message.
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text.push_str(": ");
            text.push_str(&cause);
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("{0}")]
    struct Step(&'static str, #[source] std::io::Error);

    #[test]
    fn names_each_cause_once() {
        let full = || std::io::Error::other("disk full");
        assert_eq!(error_chain(&Step("cannot save", full())), "cannot save: disk full");
        assert_eq!(error_chain(&Step("cannot save (disk full)", full())), "cannot save (disk full)");
    }
}
