//! The outcome of checking one thing about an installation.

use serde::Serialize;

/// How a check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum CheckStatus {
    /// All is well.
    Passed,
    /// It could not be checked.
    Skipped,
    /// It may work, but deserves a look.
    Warning,
    /// It will not work.
    Failed,
}

/// What one check found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CheckResult {
    /// What was checked.
    pub subject: String,
    /// How it came out.
    pub verdict: CheckStatus,
    /// What was seen.
    pub detail: String,
    /// How to fix a warning or a failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl CheckResult {
    /// All is well.
    pub fn passed(subject: impl ToString, detail: impl ToString) -> Self {
        Self { subject: subject.to_string(), verdict: CheckStatus::Passed, detail: detail.to_string(), remedy: None }
    }

    /// It could not be checked, for this reason.
    pub fn skipped(subject: impl ToString, why: impl ToString) -> Self {
        Self { verdict: CheckStatus::Skipped, ..Self::passed(subject, why) }
    }

    /// It may work, but deserves a look.
    pub fn warning(subject: impl ToString, detail: impl ToString, remedy: impl ToString) -> Self {
        Self { verdict: CheckStatus::Warning, ..Self::failed(subject, detail, remedy) }
    }

    /// It will not work.
    pub fn failed(subject: impl ToString, detail: impl ToString, remedy: impl ToString) -> Self {
        Self { verdict: CheckStatus::Failed, remedy: Some(remedy.to_string()), ..Self::passed(subject, detail) }
    }
}
