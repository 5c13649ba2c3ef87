//! A request's query string.

use std::str::FromStr;

use http::{StatusCode, Uri};

use super::error::HttpError;

pub(super) struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(uri: &Uri) -> Self {
        Self(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn flag(&self, name: &str) -> bool {
        self.all(name)
            .next()
            .is_some_and(|value| !(value.is_empty() || value == "0" || value.eq_ignore_ascii_case("false")))
    }

    /// `expected` says in words what `T` accepts.
    pub fn parse<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, HttpError> {
        let error =
            |text| HttpError::new(StatusCode::UNPROCESSABLE_ENTITY, format!("{name} must be {expected}, not {text:?}"));
        self.all(name).next().map(|text| text.parse().map_err(|_| error(text))).transpose()
    }
}
