//! An error response.

use axum::response::{IntoResponse, Response};
use http::StatusCode;

use crate::error_chain;
use crate::pod::LifecycleError;

/// A status and plain text, which the API server passes on to the user.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct HttpError {
    pub status: StatusCode,
    pub text: String,
}

impl HttpError {
    pub fn new(status: StatusCode, text: impl Into<String>) -> Self {
        Self { status, text: text.into() }
    }

    pub fn bad_request(text: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, text)
    }
}

impl From<LifecycleError> for HttpError {
    fn from(error: LifecycleError) -> Self {
        let status = match error {
            LifecycleError::NotFound(_) => StatusCode::NOT_FOUND,
            LifecycleError::Invalid(_) | LifecycleError::Unsupported(_) => StatusCode::BAD_REQUEST,
            LifecycleError::Other(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error_chain(&error))
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.status, self.text).into_response()
    }
}
