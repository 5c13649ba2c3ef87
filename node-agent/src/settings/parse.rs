//! Reading YAML or JSON as people write it, with errors that say where and what.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_saphyr::{Error, Options};

const MAX_BYTES: u64 = 1 << 20;
const PLAIN_NUMBER: &str = "with no quotes, commas or leading zero";

/// Reads a text file in UTF-8, or in UTF-16 with a byte-order mark, which PowerShell writes.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "the file is over the limit of 1 MiB");
    decode(&bytes)
}

pub(super) fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let line = || 1 + text.chars().take_while(|c| *c != char::REPLACEMENT_CHARACTER).filter(|c| *c == '\n').count();
    ensure!(!is_malformed, "line {} is not {}", line(), encoding.name());
    Ok(text.into_owned())
}

fn options() -> Options {
    let mut options = Options::default();
    options.with_snippet = false;
    options
}

pub fn documents(text: &str) -> Result<Vec<serde_json::Value>> {
    serde_saphyr::from_multiple_with_options(text, options()).map_err(|error| anyhow!(explain(&error)))
}

pub fn from_text<T: DeserializeOwned>(text: &str) -> Result<T> {
    let mut track = serde_path_to_error::Track::new();
    let parsed = serde_saphyr::with_deserializer_from_str_with_options(text, options(), |yaml| {
        T::deserialize(serde_path_to_error::Deserializer::new(yaml, &mut track))
    });
    parsed.map_err(|error| {
        let (path, mut message) = (track.path().to_string(), explain(&error));
        let line = error.location().and_then(|place| text.lines().nth((place.line() as usize).saturating_sub(1)));
        if line.is_some_and(|line| line.contains('\u{a0}')) {
            message += "; that line holds a no-break space";
        }
        // A question mark stands for a key that could not be read.
        match path.trim_end_matches(['?', '.']) {
            "" => anyhow!(message),
            path => anyhow!("{path}: {message}"),
        }
    })
}

fn explain(error: &Error) -> String {
    let line = error.location().map(|place| format!(" on line {}", place.line())).unwrap_or_default();
    let choices = |written: &str, known: &[&str]| match nearest(written, known) {
        Some(near) => format!("did you mean `{near}`?"),
        None => format!("expected one of {}", known.join(", ")),
    };
    match error.original_error() {
        Error::SerdeUnknownField { field, expected, .. } => format!("unknown key{line}; {}", choices(field, expected)),
        Error::SerdeUnknownVariant { variant, expected, .. } => {
            format!("unknown value `{variant}`{line}; {}", choices(variant, expected))
        }
        Error::MultipleDocuments { .. } => format!("a second document begins{line}; expected only one"),
        Error::InvalidScalar { ty: "u16", .. } => format!("expected a whole number up to 65535, {PLAIN_NUMBER}{line}"),
        Error::InvalidScalar { ty: "u32", .. } => format!("expected a whole number, {PLAIN_NUMBER}{line}"),
        Error::Unexpected { expected: "mapping start", .. } => {
            format!("expected keys and values, as `key: value`{line}")
        }
        Error::Unexpected { expected: "sequence start", .. } => format!("expected a list, as `[a, b]`{line}"),
        _ => error.render_with_formatter(&serde_saphyr::UserMessageFormatter),
    }
}

fn nearest<'a>(written: &str, known: &[&'a str]) -> Option<&'a str> {
    let plain = |key: &str| key.to_lowercase().replace(['_', '-'], "");
    let scored = known.iter().map(|key| (strsim::jaro_winkler(&plain(written), &plain(key)), *key));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, key)| key)
}
