//! A length of time, as people write it in settings.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::fmt::friendly::{Designator, Spacing, SpanParser, SpanPrinter};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const EXPECTED: &str = "a length of time with its unit, such as 90s, 1m30s or 24h";

/// A [`Duration`] that is written as `90s`, `1m30s` or `24h`. A bare number is refused, as its unit is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HumanDuration(pub Duration);

impl HumanDuration {
    /// A duration of whole seconds.
    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

/// Longer ones would overflow when they are added to a time.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

impl FromStr for HumanDuration {
    type Err = de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        de::Visitor::visit_str(DurationVisitor, text)
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let printer = SpanPrinter::new().designator(Designator::Compact).spacing(Spacing::None);
        f.pad(&printer.unsigned_duration_to_string(&self.0))
    }
}

impl Serialize for HumanDuration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for HumanDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(DurationVisitor)
    }
}

struct DurationVisitor;

impl de::Visitor<'_> for DurationVisitor {
    type Value = HumanDuration;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(EXPECTED)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<HumanDuration, E> {
        let parsed = SpanParser::new().parse_unsigned_duration(text.trim()).ok().filter(|length| *length <= LONGEST);
        parsed.map(HumanDuration).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}

impl JsonSchema for HumanDuration {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "HumanDuration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "pattern": "^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?([0-9]{1,8}ms)?$", "minLength": 2 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_length_agree() {
        for text in ["90s", "1m30s", "1m 30s", "1.5m", "90000ms"] {
            assert_eq!(text.parse::<HumanDuration>().unwrap(), HumanDuration::from_secs(90), "{text}");
        }
        assert_eq!(HumanDuration::from_secs(90).to_string(), "1m30s");
    }

    #[test]
    fn a_length_without_a_clear_unit_is_refused() {
        for json in ["90", r#""90""#, r#""-5s""#, r#""1 month""#, r#""9999999999h""#] {
            let error = serde_json::from_str::<HumanDuration>(json).unwrap_err().to_string();
            assert!(error.contains(EXPECTED), "{json}: {error}");
        }
    }
}
