//! Kubernetes quantities as exact integers.

use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// A quantity that is not negative, in thousandths, rounded up as Kubernetes rounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ParsedQuantity(u128);

/// Text that is not a quantity.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity such as 2, 250m or 512Mi")]
pub struct QuantityError(String);

impl ParsedQuantity {
    /// An amount of whole units: bytes, cores or devices.
    pub const fn from_units(units: u64) -> Self {
        Self(units as u128 * 1000)
    }

    /// An amount of thousandths.
    pub const fn from_millis(millis: u64) -> Self {
        Self(millis as u128)
    }

    /// Whole units, rounded up.
    pub fn units(self) -> u64 {
        self.0.div_ceil(1000).try_into().unwrap_or(u64::MAX)
    }

    /// Thousandths.
    pub fn millis(self) -> u64 {
        self.0.try_into().unwrap_or(u64::MAX)
    }
}

impl std::ops::Add for ParsedQuantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl TryFrom<&Quantity> for ParsedQuantity {
    type Error = QuantityError;

    fn try_from(quantity: &Quantity) -> Result<Self, QuantityError> {
        quantity.0.parse()
    }
}

impl FromStr for ParsedQuantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        parse_millis(text).map(Self).ok_or_else(|| QuantityError(text.chars().take(64).collect()))
    }
}

fn parse_millis(text: &str) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let (power_of_two, power_of_ten) = scale(suffix)?;
    let value = digits.saturating_mul(1 << power_of_two);
    let exponent = i64::from(power_of_ten) + 3 - i64::try_from(fraction.len()).ok()?;
    let factor = 10u128.saturating_pow(exponent.unsigned_abs().try_into().ok()?);
    Some(if exponent < 0 { value.div_ceil(factor) } else { value.saturating_mul(factor) })
}

fn scale(suffix: &str) -> Option<(u32, i32)> {
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let binary = (1..).zip(BINARY).find(|(_, name)| *name == suffix).map(|(step, _)| (10 * step, 0));
    let decimal = (-3..).zip(DECIMAL).find(|(_, name)| *name == suffix).map(|(step, _)| (0, 3 * step));
    binary.or(decimal).or_else(|| Some((0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_notation_is_exact() {
        let cases = [
            ("2", 2_000),
            ("250m", 250),
            ("0.1", 100),
            (".5", 500),
            ("1n", 1),
            ("1500u", 2),
            ("1.5Gi", 1_610_612_736_000),
            ("129e6", 129_000_000_000),
            ("1E-2", 10),
            ("3k", 3_000_000),
        ];
        for (text, millis) in cases {
            assert_eq!(text.parse::<ParsedQuantity>().unwrap().millis(), millis, "{text}");
        }
        assert_eq!("1E".parse::<ParsedQuantity>().unwrap().units(), 1_000_000_000_000_000_000);
        assert_eq!("1e999999".parse::<ParsedQuantity>().unwrap().units(), u64::MAX);
        assert_eq!("1001m".parse::<ParsedQuantity>().unwrap().units(), 2);
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "Mi", "-1", "1.2.3", "1 Gi", "1GB", "1e", "."] {
            assert!(text.parse::<ParsedQuantity>().is_err(), "{text:?}");
        }
    }
}
