//! An amount of money, without the rounding errors of a float.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

const MILLION: u64 = 1_000_000;

/// US dollars, to a millionth. It is written as a decimal string, such as `"1.25"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Dollars(u64);

/// A text is no amount.
#[derive(Debug, thiserror::Error)]
#[error("expected dollars as a decimal number below a billion, such as \"1.25\"")]
pub struct DollarsError;

impl Dollars {
    /// For programs that want a number.
    pub fn as_f64(self) -> f64 {
        self.0 as f64 / MILLION as f64
    }

    /// What an hourly price comes to in this time.
    pub fn over(self, time: Duration) -> Self {
        self.scaled(time.as_millis(), 3_600_000)
    }

    pub(crate) fn scaled(self, numerator: u128, denominator: u128) -> Self {
        let exact = u128::from(self.0).saturating_mul(numerator).saturating_add(denominator / 2) / denominator;
        Self(exact.try_into().unwrap_or(u64::MAX))
    }

    /// How often `price` can be paid from it.
    pub(crate) fn buys(self, price: Self) -> u32 {
        self.0.checked_div(price.0).and_then(|count| count.try_into().ok()).unwrap_or(u32::MAX)
    }
}

impl std::ops::Add for Dollars {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

/// The result is never below zero.
impl std::ops::Sub for Dollars {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl std::iter::Sum for Dollars {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self(0), |sum, amount| sum + amount)
    }
}

impl FromStr for Dollars {
    type Err = DollarsError;

    fn from_str(text: &str) -> Result<Self, DollarsError> {
        let amount = text.trim().parse::<f64>().ok().filter(|amount| (0.0..1e9).contains(amount));
        amount.map(|amount| Self((amount * MILLION as f64).round() as u64)).ok_or(DollarsError)
    }
}

impl fmt::Display for Dollars {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fraction = format!("{:06}", self.0 % MILLION);
        f.pad(&format!("{}.{:0<2}", self.0 / MILLION, fraction.trim_end_matches('0')))
    }
}

impl TryFrom<String> for Dollars {
    type Error = DollarsError;

    fn try_from(text: String) -> Result<Self, DollarsError> {
        text.parse()
    }
}

impl From<Dollars> for String {
    fn from(amount: Dollars) -> Self {
        amount.to_string()
    }
}

impl JsonSchema for Dollars {
    fn schema_name() -> Cow<'static, str> {
        "Dollars".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": r"^[0-9]{1,9}(\.[0-9]{1,10})?$"})
    }
}
