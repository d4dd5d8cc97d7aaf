//! What the origins that speak HTTP share: the client, and the meaning of its answers.

use std::ops::Range;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt};
use http::header::{self, AsHeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, StatusCode, Url};

use super::Body;
use crate::error::{Error, Result, root_cause};

const MAX_DOCUMENT_BYTES: usize = 64 << 20;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub fn client(redirects: Policy) -> Result<Client> {
    Client::builder()
        .user_agent(concat!("tierio/", env!("CARGO_PKG_VERSION")))
        // HTTP/2 would put all requests on one connection, and origins pace each connection.
        .http1_only()
        .redirect(redirects)
        .referer(false)
        .build()
        .map_err(|error| Error::Invalid(format!("cannot set up TLS: {}", root_cause(&error))))
}

pub fn endpoint(variable: &str, text: &str) -> Result<Url> {
    Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none())
        .ok_or_else(|| {
            Error::Invalid(format!(
                "{variable} must be a URL such as https://host, with no password"
            ))
        })
}

/// `url` without its user, query or final slash.
pub fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'))
}

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

pub fn encode_path(path: &str) -> String {
    path.split('/').map(encode).collect::<Vec<_>>().join("/")
}

pub fn secret_header(what: &str, text: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_str(text)
        .map_err(|_| Error::Invalid(format!("{what} holds a control character; copy it again")))?;
    value.set_sensitive(true);
    Ok(value)
}

pub fn range_header(range: &Range<u64>) -> String {
    format!("bytes={}-{}", range.start, range.end - 1)
}

pub fn header(response: &Response, name: impl AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn content_length(response: &Response) -> Option<u64> {
    header(response, header::CONTENT_LENGTH)?.parse().ok()
}

pub fn last_modified(response: &Response) -> Option<DateTime<Utc>> {
    parse_time(header(response, header::LAST_MODIFIED)?)
}

/// In whole seconds, since a listing and a header give the same time to different precisions.
pub fn parse_time(text: &str) -> Option<DateTime<Utc>> {
    let time = DateTime::parse_from_rfc3339(text).or_else(|_| DateTime::parse_from_rfc2822(text));
    DateTime::from_timestamp(time.ok()?.timestamp(), 0)
}

pub fn transport_error(error: reqwest::Error) -> Error {
    failure_to("reach", error)
}

pub fn failure_to(action: &str, error: reqwest::Error) -> Error {
    let server = error.url().map_or("the origin".into(), |url| url.origin().ascii_serialization());
    let is_permanent = error.is_builder() || error.is_redirect();
    let cause = format!("cannot {action} {server}: {}", root_cause(&error.without_url()));
    if is_permanent { Error::Invalid(cause) } else { Error::unavailable(cause) }
}

/// Passes a successful response on, and turns any other into its error.
pub async fn success(response: Response) -> Result<Response> {
    if response.status().is_success() { Ok(response) } else { Err(failure(response).await.0) }
}

/// What a response that is no success means, and the origin's code for it.
pub async fn failure(response: Response) -> (Error, Option<String>) {
    let status = response.status();
    let retry_after = retry_after(&response);
    let code = error_code(response).await;
    let cause = match &code {
        Some(code) => format!("the origin answered {status} ({code})"),
        None => format!("the origin answered {status}"),
    };
    let bad_token =
        code.as_ref().is_some_and(|code| code.contains("Token") || code.contains("Authoriz"));
    let error = match status.as_u16() {
        401 | 403 => Error::Denied(cause),
        400 if bad_token => Error::Denied(cause),
        404 | 410 => Error::NotFound(cause),
        412 | 416 => Error::Changed,
        408 | 429 | 500 | 502.. => Error::Unavailable { cause, retry_after },
        _ => Error::Invalid(cause),
    };
    (error, code)
}

/// Only the code: the rest of an error's body can repeat a key or a signature.
async fn error_code(mut response: Response) -> Option<String> {
    let named = header(&response, "x-error-code").or(header(&response, "x-ms-error-code"));
    match named {
        Some(code) => plain_code(code),
        None => code_in(&String::from_utf8_lossy(&response.chunk().await.ok()??)),
    }
}

pub fn code_in(xml: &str) -> Option<String> {
    plain_code(xml.split_once("<Code>")?.1.split_once('<')?.0)
}

fn plain_code(code: &str) -> Option<String> {
    (code.len() <= 64 && code.chars().all(|c| c.is_ascii_alphanumeric())).then(|| code.into())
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

pub async fn document(mut response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(transport_error)? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > MAX_DOCUMENT_BYTES {
            return Err(Error::Invalid("the origin sent a listing of more than 64 MiB".into()));
        }
    }
    Ok(bytes)
}

/// The range that a response holds and the size of the whole file.
pub fn content_range(response: &Response) -> Option<(Range<u64>, u64)> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return content_length(response).map(|size| (0..size, size));
    }
    let text = header(response, header::CONTENT_RANGE)?.strip_prefix("bytes ")?;
    let (range, size) = text.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, size.parse().ok()?))
}

/// The answer to a read, where a file that is gone is a file that has changed.
pub async fn success_of_read(response: Response) -> Result<Response> {
    match success(response).await {
        Err(Error::NotFound(_)) => Err(Error::Changed),
        other => other,
    }
}

/// The body of a response that must hold exactly `range` of a file of `size` bytes.
pub fn body(response: Response, range: &Range<u64>, size: u64) -> Result<Body> {
    match content_range(&response) {
        Some((_, actual)) if actual != size => Err(Error::Changed),
        Some((held, _)) if held == *range => {
            Ok(response.bytes_stream().map_err(transport_error).boxed())
        }
        _ => Err(ranges_unsupported()),
    }
}

pub fn ranges_unsupported() -> Error {
    Error::Invalid("the server does not honour range requests; use one that does".into())
}
