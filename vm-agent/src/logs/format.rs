//! The CRI's lines: `TIME STREAM TAG TEXT`. With the tag `F` the output had a newline after the text, with `P` it had none.

use bytes::Bytes;
use jiff::Timestamp;

/// A longer line is written in parts, as by containerd.
pub(super) const MAX_TEXT_BYTES: usize = 16 << 10;
pub(super) const READ_BYTES: usize = 4 * MAX_TEXT_BYTES;

/// Output that one stream gave at one time.
pub(super) struct LogEntry {
    pub time: i64,
    pub stderr: bool,
    pub data: Bytes,
}

pub(super) fn line_start(time: i64, stderr: bool) -> String {
    let time = Timestamp::from_nanosecond(time.into()).unwrap_or_default();
    format!("{time:.9} {} ", if stderr { "stderr" } else { "stdout" })
}

/// `output` has no newline but at its end.
pub(super) fn encode(start: &str, output: &[u8], lines: &mut Vec<u8>) {
    let (tag, end) = if output.ends_with(b"\n") { ("F ", "") } else { ("P ", "\n") };
    for part in [start.as_bytes(), tag.as_bytes(), output, end.as_bytes()] {
        lines.extend_from_slice(part);
    }
}

/// The entries in the whole lines of `text`, and how long those lines are. A damaged one is left out.
pub(super) fn decode(text: &[u8]) -> (Vec<LogEntry>, usize) {
    // A power cut can leave a stretch of zeros.
    let endless = if text.len() == READ_BYTES { text.len() } else { 0 };
    let length = text.iter().rposition(|&byte| byte == b'\n').map_or(endless, |newline| newline + 1);
    let mut groups: Vec<(&[u8], Vec<u8>)> = Vec::new();
    for (start, output) in text[..length].split_inclusive(|&byte| byte == b'\n').filter_map(split) {
        match groups.last_mut().filter(|(last, _)| *last == start) {
            Some((_, data)) => data.extend_from_slice(output),
            None => groups.push((start, output.to_vec())),
        }
    }
    let entry = |(start, data): (&[u8], Vec<u8>)| {
        let (time, stream) = str::from_utf8(start).ok()?.split_once(' ')?;
        let time = time.parse::<Timestamp>().ok()?.as_nanosecond().try_into().ok()?;
        Some(LogEntry { time, stderr: stream == "stderr", data: data.into() })
    };
    (groups.into_iter().filter(|(_, data)| !data.is_empty()).filter_map(entry).collect(), length)
}

/// A line's time and stream, and its output.
fn split(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (start, rest) = line.split_at_checked(line.iter().position(|&byte| byte == b' ')? + " stdout".len())?;
    Some((start, rest.strip_prefix(b" F ").or_else(|| rest.strip_prefix(b" P ")?.strip_suffix(b"\n"))?))
}
