//! The calls that we make to one etcd server, through the JSON gateway of its v3 API.
//!
//! There, bytes are base64, 64-bit numbers are strings, and a field that is zero is left out.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use reqwest::{Client, Response};
use serde::de::{DeserializeOwned, Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use tierio_net::PeerAddress;
use tierio_types::error::root_cause;

use super::EtcdAccess;

/// The limit on one answer, which is enough for some 60,000 members.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The errors at which etcd's own client signs in again, and so do we.
const STALE_TOKEN: [&str; 3] =
    ["invalid auth token", "revision of auth store is old", "user name is empty"];

/// The words of a failure, and its cure.
const CURES: [(&str, &str); 7] = [
    ("user name is empty", "set --etcd-user and --etcd-password-file"),
    ("permission denied", "let the user read and write the keys under /tierio/NAME/"),
    ("UnknownIssuer", "check --etcd-ca-file"),
    ("BadCertificate", "check --etcd-cert-file"),
    ("CertificateRequired", "set --etcd-cert-file and --etcd-key-file"),
    ("corrupt message", "if it has no TLS, write etcd://"),
    ("closed before message completed", "if it has TLS, write etcd+https://"),
];

type Result<T> = std::result::Result<T, String>;

pub struct Gateway {
    pub endpoint: PeerAddress,
    tls: bool,
    access: EtcdAccess,
    /// Dropped at any failure, so that the next call reads the files and signs in again.
    session: Mutex<Option<EtcdSession>>,
    timeout: Duration,
}

#[derive(Clone)]
struct EtcdSession {
    client: Client,
    token: Option<String>,
}

#[derive(Deserialize)]
struct SignedIn {
    token: String,
}

#[derive(Deserialize)]
pub struct Range {
    pub header: Header,
    #[serde(default, rename = "kvs")]
    pub pairs: Vec<Pair>,
}

#[derive(Deserialize)]
pub struct Header {
    #[serde(default, deserialize_with = "number")]
    pub revision: i64,
}

#[derive(Deserialize)]
pub struct Pair {
    #[serde(deserialize_with = "bytes")]
    pub key: Vec<u8>,
    #[serde(default, deserialize_with = "bytes")]
    pub value: Vec<u8>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Changes {
    pub events: Vec<WatchEvent>,
    /// etcd has ended the watch, as it does when the starting revision has been compacted.
    pub canceled: bool,
}

#[derive(Deserialize)]
pub struct WatchEvent {
    #[serde(default, rename = "type")]
    pub kind: EventKind,
    #[serde(rename = "kv")]
    pub pair: Pair,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventKind {
    #[default]
    Put,
    Delete,
}

#[derive(Deserialize)]
struct Renewal {
    #[serde(default, rename = "TTL", deserialize_with = "number")]
    seconds_left: i64,
}

/// How a call that streams wraps each answer.
#[derive(Deserialize)]
struct Streamed<T> {
    result: T,
}

fn number<'a, D: Deserializer<'a>>(field: D) -> std::result::Result<i64, D::Error> {
    String::deserialize(field)?.parse().map_err(D::Error::custom)
}

fn bytes<'a, D: Deserializer<'a>>(field: D) -> std::result::Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(field)?).map_err(D::Error::custom)
}

fn cause_of(error: reqwest::Error) -> String {
    root_cause(&error).to_string()
}

/// `prefix` ends with a slash, and `0` is the byte after that.
fn keys_under(prefix: &str) -> Value {
    let end = format!("{}0", prefix.trim_end_matches('/'));
    json!({"key": BASE64_STANDARD.encode(prefix), "range_end": BASE64_STANDARD.encode(end)})
}

impl Gateway {
    pub fn new(endpoint: &PeerAddress, tls: bool, access: &EtcdAccess, timeout: Duration) -> Self {
        let (endpoint, access) = (endpoint.clone(), access.clone());
        Self { endpoint, tls, access, session: Mutex::default(), timeout }
    }

    pub async fn get(&self, key: &str) -> Result<Range> {
        self.call("kv/range", json!({"key": BASE64_STANDARD.encode(key)})).await
    }

    pub async fn list(&self, prefix: &str) -> Result<Range> {
        self.call("kv/range", keys_under(prefix)).await
    }

    pub async fn put(&self, key: &str, value: &str, lease: i64) -> Result<()> {
        let [key, value] = [key, value].map(|text| BASE64_STANDARD.encode(text));
        let request = json!({"key": key, "value": value, "lease": lease.to_string()});
        self.call("kv/put", request).await.map(|IgnoredAny| ())
    }

    pub async fn grant(&self, lease: i64, time: Duration) -> Result<()> {
        let request = json!({"ID": lease.to_string(), "TTL": time.as_secs().to_string()});
        self.call("lease/grant", request).await.map(|IgnoredAny| ())
    }

    /// Returns whether etcd still has the lease.
    pub async fn renew(&self, lease: i64) -> Result<bool> {
        let renewal: Streamed<Renewal> =
            self.call("lease/keepalive", json!({"ID": lease.to_string()})).await?;
        Ok(renewal.result.seconds_left > 0)
    }

    pub async fn revoke(&self, lease: i64) -> Result<()> {
        self.call("lease/revoke", json!({"ID": lease.to_string()})).await.map(|IgnoredAny| ())
    }

    pub async fn watch(&self, prefix: &str, from_revision: i64) -> Result<EtcdWatch> {
        let mut request = keys_under(prefix);
        request["start_revision"] = from_revision.to_string().into();
        let request = json!({"create_request": request});
        self.in_time(async { self.send(&self.session().await?, "watch", &request).await })
            .await
            .map(EtcdWatch)
    }

    pub async fn call<T: DeserializeOwned>(&self, method: &str, request: Value) -> Result<T> {
        let attempt = async || {
            let asking = async { self.ask(&self.session().await?, method, &request).await };
            self.in_time(asking).await.inspect_err(|_| *self.session.lock() = None)
        };
        let answer = match attempt().await {
            Err(cause) if STALE_TOKEN.iter().any(|words| cause.contains(words)) => attempt().await,
            answer => answer,
        };
        answer.map_err(|cause| match CURES.iter().find(|(words, _)| cause.contains(words)) {
            Some((_, cure)) => format!("{cause}; {cure}"),
            None => cause,
        })
    }

    async fn session(&self) -> Result<EtcdSession> {
        if let Some(session) = self.session.lock().clone() {
            return Ok(session);
        }
        let mut session = EtcdSession { client: self.access.client(self.tls)?, token: None };
        if let Some((name, password)) = self.access.login()? {
            let login = json!({"name": name, "password": password});
            match self.ask(&session, "auth/authenticate", &login).await {
                Ok(SignedIn { token }) => session.token = Some(token),
                // This is no error, so that nodes can be given their user before etcd demands one.
                Err(cause) if cause.contains("authentication is not enabled") => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(self.session.lock().insert(session).clone())
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        session: &EtcdSession,
        method: &str,
        request: &Value,
    ) -> Result<T> {
        let mut answers = self.send(session, method, request).await?;
        let answer = answers.next().await?;
        // A connection is used again only if its answer was read to the end.
        while let Ok(Some(_)) = answers.response.chunk().await {}
        Ok(answer)
    }

    pub async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| format!("no answer in {:?}", self.timeout);
        tokio::time::timeout(self.timeout, work).await.map_err(late)?
    }

    async fn send(
        &self,
        session: &EtcdSession,
        method: &str,
        request: &Value,
    ) -> Result<JsonLines> {
        let endpoint = PeerAddress { fabric: None, ..self.endpoint.clone() };
        let scheme = if self.tls { "https" } else { "http" };
        let mut post = (session.client.post(format!("{scheme}://{endpoint}/v3/{method}")))
            // A server that is cut off from its cluster then fails, instead of falling silent.
            .header("Grpc-Metadata-hasleader", "true")
            .header("Content-Type", "application/json")
            .body(request.to_string());
        if let Some(token) = &session.token {
            post = post.header("Authorization", token);
        }
        Ok(JsonLines { response: post.send().await.map_err(cause_of)?, unread: Vec::new() })
    }
}

pub struct EtcdWatch(JsonLines);

impl EtcdWatch {
    /// Loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Changes> {
        self.0.next().await.map(|changes: Streamed<Changes>| changes.result)
    }
}

/// JSON objects, one a line.
struct JsonLines {
    response: Response,
    unread: Vec<u8>,
}

impl JsonLines {
    async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        let (line, status) = (self.line().await?, self.response.status());
        let unfit = || format!("its answer ({status}) is not from etcd's v3 JSON gateway");
        if line.starts_with(b"CommonName of client") {
            return Err("with users turned on, etcd takes no certificate with a common name here; give --etcd-cert-file one without".into());
        }
        let answer: Value = serde_json::from_slice(&line).map_err(|_| unfit())?;
        match answer["message"].as_str().or(answer["error"]["message"].as_str()) {
            Some(refusal) => Err(format!("{:.200}", refusal.escape_debug().to_string())),
            None if status.is_success() => serde_json::from_value(answer).map_err(|_| unfit()),
            None => Err(unfit()),
        }
    }

    async fn line(&mut self) -> Result<Vec<u8>> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.unread[searched..].iter().position(|&byte| byte == b'\n') {
                return Ok(self.unread.drain(..=searched + end).collect());
            }
            searched = self.unread.len();
            if searched > MAX_MESSAGE_BYTES {
                return Err(format!("its answer is over {} MiB", MAX_MESSAGE_BYTES >> 20));
            }
            match self.response.chunk().await.map_err(cause_of)? {
                Some(chunk) => self.unread.extend_from_slice(&chunk),
                None if searched == 0 => return Err("it ended the call".into()),
                None => return Ok(std::mem::take(&mut self.unread)),
            }
        }
    }
}
