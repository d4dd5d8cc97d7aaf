//! What the origins that speak HTTP share: the client, and how requests and answers are written.

mod failure;
mod resolver;

use std::ops::Range;
use std::time::Instant;

use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt};
use http::header::{self, AsHeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder, Method, RequestBuilder, Response, StatusCode, Url};
use tierio_types::error::{Error, Result, root_cause};

use super::Body;
pub use failure::{HttpFailure, changed_if_gone, code_in, success};
use failure::{broken, unanswered};

const MAX_DOCUMENT_BYTES: usize = 64 << 20;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// The query parameters that errors show, to tell requests apart. Any other may be a signature.
const SHOWN_PARAMETERS: [&str; 6] =
    ["list-type", "comp", "prefix", "uploads", "partNumber", "blobs"];

/// A request as errors name it. Its response carries it along.
#[derive(Clone)]
struct RequestLabel(String);

pub fn client_builder(redirects: Policy) -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("tierio/", env!("CARGO_PKG_VERSION")))
        // HTTP/2 would put all requests on one connection, and origins pace each connection.
        .http1_only()
        // A burst of lookups must not keep the descriptors that files need afterwards.
        .pool_max_idle_per_host(tierio_io::descriptor_limit() / 16)
        .dns_resolver(resolver::RoundRobin::default())
        .redirect(redirects)
        .referer(false)
}

pub fn build(builder: ClientBuilder) -> Result<Client> {
    let unfit = |error| Error::Invalid(format!("cannot set up TLS: {}", root_cause(&error)));
    builder.build().map_err(unfit)
}

pub fn client(redirects: Policy) -> Result<Client> {
    build(client_builder(redirects))
}

/// A policy that follows only redirects that stay on the server, to a path that `follows` accepts.
pub fn same_server(follows: fn(&str) -> bool) -> Policy {
    Policy::custom(move |attempt| {
        let url = attempt.url();
        match attempt.previous()[0].origin() == url.origin() && follows(url.path()) {
            true => Policy::default().redirect(attempt),
            false => attempt.stop(),
        }
    })
}

/// The request in words, without its secrets.
pub fn label(method: &Method, url: &Url) -> String {
    let is_shown = |pair: &&str| SHOWN_PARAMETERS.contains(&pair.split('=').next().unwrap_or(pair));
    let shown: Vec<_> = url.query().unwrap_or_default().split('&').filter(is_shown).collect();
    let request = format!("{method} {}{}", url.origin().ascii_serialization(), url.path());
    if shown.is_empty() { request } else { format!("{request}?{}", shown.join("&")) }
}

pub fn label_of(response: &Response) -> &str {
    response.extensions().get().map_or("a request", |RequestLabel(label)| label)
}

/// Sends a request and returns the response, whatever its status. Errors name the request as
/// `label`. After a redirect they add only the host, since the path there may be a signature.
pub async fn send(request: RequestBuilder, label: String) -> Result<Response> {
    let with_host = |url: Option<&Url>| match url.map(|url| url.origin().ascii_serialization()) {
        Some(server) if !label.contains(&server) => format!("{label} (redirected to {server})"),
        _ => label.clone(),
    };
    let began = Instant::now();
    let mut response =
        request.send().await.map_err(|error| unanswered(&with_host(error.url()), error))?;
    let label = RequestLabel(with_host(Some(response.url())));
    let (status, range) = (response.status(), header(&response, header::CONTENT_RANGE));
    tracing::debug!(range, took = ?began.elapsed(), "{} was answered {status}", label.0);
    response.extensions_mut().insert(label);
    Ok(response)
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

/// Formats `url` without its user, query or final slash.
pub fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'))
}

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

pub fn encode_path(path: &str) -> String {
    path.split('/').map(encode).collect::<Vec<_>>().join("/")
}

pub fn bearer(token: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_str(&format!("Bearer {token}"))
        .map_err(|_| Error::Invalid("the token holds a control character; copy it again".into()))?;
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

/// Parses a time to whole seconds, since listings and headers give it to different precisions.
pub fn parse_time(text: &str) -> Option<DateTime<Utc>> {
    let time = DateTime::parse_from_rfc3339(text).or_else(|_| DateTime::parse_from_rfc2822(text));
    DateTime::from_timestamp(time.ok()?.timestamp(), 0)
}

pub async fn document(mut response: Response) -> Result<Vec<u8>> {
    let (label, mut bytes) = (label_of(&response).to_owned(), Vec::new());
    while let Some(chunk) = response.chunk().await.map_err(|error| broken(&label, error))? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > MAX_DOCUMENT_BYTES {
            return Err(Error::Invalid(format!("{label} was answered with more than 64 MiB")));
        }
    }
    Ok(bytes)
}

/// The range that a response holds and the size of the whole file. ModelScope sends a part with the
/// status of a whole.
pub fn content_range(response: &Response) -> Option<(Range<u64>, u64)> {
    let is_part = response.headers().contains_key(header::CONTENT_RANGE);
    if !is_part && response.status() != StatusCode::PARTIAL_CONTENT {
        return content_length(response).map(|size| (0..size, size));
    }
    let text = header(response, header::CONTENT_RANGE)?.strip_prefix("bytes ")?;
    let (range, size) = text.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, size.parse().ok()?))
}

/// The body of a response that must hold exactly `range` of a file of `size` bytes.
pub fn body(response: Response, range: &Range<u64>, size: u64) -> Result<Body> {
    match content_range(&response) {
        Some((_, actual)) if actual != size => Err(Error::Changed),
        Some((held, _)) if held == *range => {
            let label = label_of(&response).to_owned();
            Ok(response.bytes_stream().map_err(move |error| broken(&label, error)).boxed())
        }
        _ => Err(ranges_unsupported(&response)),
    }
}

pub fn ranges_unsupported(response: &Response) -> Error {
    let label = label_of(response);
    Error::Invalid(format!("{label} was not given its range; use a server that honours ranges"))
}
