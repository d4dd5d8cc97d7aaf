//! Classifies failed HTTP requests as transient, denied, changed or invalid.

use std::time::Duration;

use chrono::{TimeDelta, Utc};
use reqwest::{Response, StatusCode};
use tierio_types::error::{Error, Result, root_cause};

use super::{header, label_of, parse_time};

/// The skew from which the clock is corrected, as in Amazon's SDKs. Signatures allow 15 minutes.
const NOTABLE_SKEW: TimeDelta = TimeDelta::minutes(4);
/// Transient errors that Amazon's services send with status 400.
const TRANSIENT_CODES: [&str; 7] = [
    "Throttling",
    "ThrottlingException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "TooManyRequestsException",
    "IDPCommunicationError",
    "RequestTimeout",
];
/// Errors that reject the credentials themselves, whatever the request.
const BAD_CREDENTIALS_CODES: [&str; 8] = [
    "ExpiredToken",
    "InvalidToken",
    "TokenRefreshRequired",
    "InvalidAccessKeyId",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "AuthenticationFailed",
    "InvalidAuthenticationInfo",
];
/// Errors that Azure sends to an unauthorized caller, with status 404 and 409.
const UNAUTHORIZED_CODES: [&str; 2] = ["ResourceNotFound", "PublicAccessNotPermitted"];
const ARCHIVED_CODES: [&str; 2] = ["InvalidObjectState", "BlobArchived"];

pub struct HttpFailure {
    pub error: Error,
    /// The HTTP status, or `None` if there was no answer.
    pub status: Option<StatusCode>,
    /// The origin's name for the error, or empty.
    pub code: String,
    /// Where the server says that the bucket is.
    pub region: Option<String>,
    /// How far the server's clock is ahead of ours, if that is enough to spoil a signature.
    pub skew: Option<TimeDelta>,
}

impl From<Error> for HttpFailure {
    fn from(error: Error) -> Self {
        Self { error, status: None, code: String::new(), region: None, skew: None }
    }
}

impl From<HttpFailure> for Error {
    fn from(failure: HttpFailure) -> Self {
        failure.error
    }
}

impl HttpFailure {
    pub async fn of(mut response: Response) -> Self {
        let body = response.chunk().await.ok().flatten().unwrap_or_default();
        Self::with_body(&response, &body)
    }

    /// Only the code is taken from `body`: the rest can repeat a key or a signature.
    pub fn with_body(response: &Response, body: &[u8]) -> Self {
        let status = response.status();
        let code = error_code(response, body).unwrap_or_default();
        let now = header(response, header::DATE).and_then(parse_time);
        let skew = now.map(|now| now - Utc::now()).filter(|skew| skew.abs() > NOTABLE_SKEW);
        let mut cause = format!("{} was answered {status}", label_of(response));
        if !code.is_empty() {
            cause += &format!(" ({code})");
        }
        let is_among = |codes: &[&str]| codes.contains(&code.as_str());
        let retry_after = retry_after(response);
        let error = match status.as_u16() {
            _ if is_among(&TRANSIENT_CODES) => Error::Unavailable { cause, retry_after },
            _ if is_among(&ARCHIVED_CODES) => {
                Error::Invalid(format!("{cause}; the object is archived, so restore it first"))
            }
            _ if is_among(&UNAUTHORIZED_CODES) => Error::Denied(cause),
            400 if code.contains("Token") || code.contains("Authoriz") => Error::Denied(cause),
            401 | 403 => Error::Denied(match skew.map(|skew| skew.abs().num_minutes()) {
                Some(minutes) => format!("{cause}, and its clock is {minutes} minutes from ours"),
                None => cause,
            }),
            404 | 410 => Error::NotFound(cause),
            412 | 416 => Error::Changed,
            408 | 429 | 500 | 502.. => Error::Unavailable { cause, retry_after },
            _ => Error::Invalid(cause),
        };
        let region = header(response, "x-amz-bucket-region").map(String::from);
        let region =
            region.or_else(|| element("Region", &String::from_utf8_lossy(body)).map(String::from));
        Self { error, status: Some(status), code, region, skew }
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self.error, Error::Denied(_) | Error::Rotating { .. })
    }

    /// Whether the origin rejects the credentials themselves, rather than this use of them.
    pub fn rejects_credentials(&self) -> bool {
        // The Hub also answers 401 for a repository that this user may not see.
        let is_of_repository = self.code.contains("Repo");
        BAD_CREDENTIALS_CODES.contains(&self.code.as_str())
            || self.status == Some(StatusCode::UNAUTHORIZED) && !is_of_repository
    }
}

pub(super) fn unanswered(label: &str, error: reqwest::Error) -> Error {
    let is_permanent = error.is_builder() || error.is_redirect();
    let cause =
        format!("cannot reach the server with {label}: {}", root_cause(&error.without_url()));
    if is_permanent { Error::Invalid(cause) } else { Error::unavailable(cause) }
}

pub(super) fn broken(label: &str, error: reqwest::Error) -> Error {
    let cause = root_cause(&error.without_url()).to_string();
    Error::unavailable(format!("the answer to {label} broke off: {cause}"))
}

/// Passes a successful response on, and turns any other into its error.
pub async fn success(response: Response) -> Result<Response> {
    if response.status().is_success() {
        Ok(response)
    } else {
        Err(HttpFailure::of(response).await.error)
    }
}

/// For a read, a file that is gone is a file that has changed.
pub fn changed_if_gone(error: impl Into<Error>) -> Error {
    match error.into() {
        Error::NotFound(_) => Error::Changed,
        other => other,
    }
}

fn error_code(response: &Response, body: &[u8]) -> Option<String> {
    if let Some(code) = header(response, "x-error-code").or(header(response, "x-ms-error-code")) {
        return plain_code(code);
    }
    // OAuth has the first form, and OCI registries the second.
    let in_json = || {
        let json = serde_json::from_slice::<serde_json::Value>(body).ok()?;
        plain_code(json["error"].as_str().or(json["errors"][0]["code"].as_str())?)
    };
    code_in(&String::from_utf8_lossy(body)).or_else(in_json)
}

pub fn code_in(xml: &str) -> Option<String> {
    plain_code(element("Code", xml)?)
}

fn element<'a>(name: &str, xml: &'a str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}

fn plain_code(code: &str) -> Option<String> {
    (code.len() <= 64 && code.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
        .then(|| code.into())
}

fn retry_after(response: &Response) -> Option<Duration> {
    if let Some(text) = header(response, header::RETRY_AFTER) {
        let as_date = || (parse_time(text)? - Utc::now()).to_std().ok();
        return text.parse().ok().map(Duration::from_secs).or_else(as_date);
    }
    if response.status() != StatusCode::TOO_MANY_REQUESTS {
        return None;
    }
    let reset = header(response, "ratelimit")?.split(';').find_map(|p| p.trim().strip_prefix("t="));
    reset?.parse().ok().map(Duration::from_secs)
}
