//! The records of a pax header.

use std::io;
use std::str::FromStr;

use crate::image::error::invalid;

/// Keys and values, in their order. A value may hold any byte, as a file capability does.
#[derive(Default)]
pub(super) struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    pub fn parse(mut text: &[u8]) -> io::Result<Self> {
        let mut records = Vec::new();
        while !text.is_empty() {
            let (key, value, rest) = split_record(text).ok_or_else(|| invalid("a pax header is malformed"))?;
            records.push((key.to_owned(), value.to_owned()));
            text = rest;
        }
        Ok(Self(records))
    }

    /// The last value of the key. An empty one counts as none.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.all(&[key]).last().copied().filter(|value| !value.is_empty())
    }

    pub fn all(&self, keys: &[&str]) -> Vec<&[u8]> {
        let wanted = self.0.iter().filter(|(key, _)| keys.iter().any(|it| it.as_bytes() == key));
        wanted.map(|(_, value)| value.as_slice()).collect()
    }

    /// Seconds and nanoseconds.
    pub fn time(&self, key: &str) -> Option<io::Result<(i64, u32)>> {
        let text = String::from_utf8_lossy(self.get(key)?);
        let (seconds, fraction) = text.split_once('.').unwrap_or((&text, ""));
        Some(decimal(seconds.as_bytes()).and_then(|it| Ok((it, decimal(format!("{fraction:0<9.9}").as_bytes())?))))
    }

    pub fn extended_attributes(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let set = self.0.iter().filter(|(_, value)| !value.is_empty());
        set.filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_owned(), value.clone()))).collect()
    }
}

/// A record is `LENGTH KEY=VALUE` and a newline, and its length counts the whole.
fn split_record(text: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = text.iter().position(|byte| *byte == b' ')?;
    let (record, rest) = text.split_at_checked(decimal(&text[..space]).ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|byte| *byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

pub(super) fn decimal<T: FromStr>(text: &[u8]) -> io::Result<T> {
    String::from_utf8_lossy(text).parse().map_err(|_| invalid("a number in a pax header cannot be read"))
}
