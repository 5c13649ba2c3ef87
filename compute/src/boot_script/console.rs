//! Finding why a boot failed in an instance's console.

/// With the rest of its message, it fits in an event.
const MAX_BYTES: usize = 900;
const MAX_LINES: usize = 12;
/// How the boot script and the agent's unit begin the line that reports a failure.
const FAILURE: &str = "solopod: ";

/// The last lines up to our own report of a failure, as a boot goes on for pages after that. With no report, the last.
pub(crate) fn excerpt(console: &str) -> Option<String> {
    let lines: Vec<_> = console.lines().map(plain).filter(|line| !line.is_empty()).collect();
    let end = lines.iter().rposition(|line| line.contains(FAILURE)).map_or(lines.len(), |report| report + 1);
    let text = lines[end.saturating_sub(MAX_LINES)..end].join("\n");
    Some(text[text.ceil_char_boundary(text.len().saturating_sub(MAX_BYTES))..].to_owned()).filter(|it| !it.is_empty())
}

/// Without colours and other control characters.
fn plain(line: &str) -> String {
    let mut pieces = line.split("\x1b[");
    let first = pieces.next().unwrap_or_default();
    let rest = pieces.filter_map(|piece| piece.split_once(|it: char| it.is_ascii_alphabetic()).map(|(_, text)| text));
    let text: String = [first].into_iter().chain(rest).flat_map(str::chars).filter(|it| !it.is_control()).collect();
    text.trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ends_at_the_report_and_is_plain_and_short() {
        let console = "[\x1b[0;32m  OK  \x1b[0m] Started\r\n\r\nno route\x07\r\ninit[7]: solopod: it failed\r\nlogin:";
        assert_eq!(excerpt(console).unwrap(), "[  OK  ] Started\nno route\ninit[7]: solopod: it failed");
        assert_eq!(excerpt(&"line\n".repeat(100)).unwrap().lines().count(), MAX_LINES);
        assert_eq!(excerpt(&"€".repeat(1000)).unwrap().len(), MAX_BYTES);
        assert_eq!(excerpt("\r\n"), None);
    }
}
