//! `--metrics`: `/metrics` for Prometheus and `/ready` for probes, over HTTP.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use hyper::header::{ALLOW, AUTHORIZATION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tierio_reports::metrics;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore};

use super::{PAUSE_AFTER_FAILED_ACCEPT, ServingNode};
use crate::settings::MetricsSettings;

const MAX_CONNECTIONS: usize = 256;
/// How long a connection may last. Each serves one request, so that idle ones cannot use up the
/// limit.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 128 << 10;

pub struct MetricsServer {
    pub address: SocketAddr,
    listener: TcpListener,
    key: Option<blake3::Hash>,
    started: SystemTime,
    /// Scrapes take turns, since each takes the cache's locks.
    scraping: Mutex<()>,
}

impl MetricsServer {
    /// Binds the address. It must be called within a tokio runtime.
    pub fn bind(MetricsSettings { address, key }: MetricsSettings) -> Result<Self> {
        let bound = std::net::TcpListener::bind((address.host.as_str(), address.port));
        let listener = bound.map_err(|error| {
            anyhow!("cannot listen on --metrics {address}: {error}; choose another address")
        })?;
        listener.set_nonblocking(true)?;
        let (address, listener) = (listener.local_addr()?, TcpListener::from_std(listener)?);
        Ok(Self { address, listener, key, started: SystemTime::now(), scraping: Mutex::default() })
    }

    pub(super) async fn run(self: Arc<Self>, node: Arc<ServingNode>) {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let place = places.clone().acquire_owned().await;
            let Ok((stream, _)) = self.listener.accept().await else {
                tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
                continue;
            };
            let (this, node) = (self.clone(), node.clone());
            let service = hyper::service::service_fn(move |request| {
                let (this, node) = (this.clone(), node.clone());
                async move { Ok::<_, Infallible>(this.answer(node, request.map(drop)).await) }
            });
            let mut http = http1::Builder::new();
            http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
            let connection = http.serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move {
                let _ = tokio::time::timeout(ANSWER_WITHIN, connection).await;
                drop(place);
            });
        }
    }

    async fn answer(&self, node: Arc<ServingNode>, request: Request<()>) -> Response<String> {
        let with = |mut response: Response<String>, name, value| {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
            response
        };
        match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                with(plain(StatusCode::METHOD_NOT_ALLOWED, "use GET\n"), ALLOW, "GET, HEAD")
            }
            "/ready" if node.is_ready() => plain(StatusCode::OK, "ready\n"),
            "/ready" => plain(StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n"),
            "/metrics" if !self.admits(&request) => {
                let cure = "send the key of --metrics-key-file as a bearer token\n";
                with(plain(StatusCode::UNAUTHORIZED, cure), WWW_AUTHENTICATE, "Bearer")
            }
            "/metrics" => {
                let _turn = self.scraping.lock().await;
                let text = metrics::render(&node.stats(), node.is_ready(), self.started);
                with(plain(StatusCode::OK, text), CONTENT_TYPE, metrics::CONTENT_TYPE)
            }
            _ => plain(StatusCode::NOT_FOUND, "there are /metrics and /ready\n"),
        }
    }

    fn admits(&self, request: &Request<()>) -> bool {
        let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token = header
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let shown = token.map(|(_, token)| blake3::hash(token.trim().as_bytes()));
        self.key.is_none_or(|key| shown == Some(key))
    }
}

fn plain(status: StatusCode, text: impl Into<String>) -> Response<String> {
    let mut response = Response::new(text.into());
    *response.status_mut() = status;
    let kind = HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, kind);
    response
}
