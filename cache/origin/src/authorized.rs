//! Requests to a hub or a registry, which wants a token and redirects large files to storage that
//! must not see it.

use std::ops::Range;
use std::sync::Arc;

use http::header;
use reqwest::redirect::Policy;
use reqwest::{Client, Method, RequestBuilder, Response, Url};
use tierio_types::error::Result;

use crate::FileAt;
use crate::credentials::{Credentials, Secret};
use crate::redirects::{Redirects, destination};
use crate::web::{self, HttpFailure};

#[derive(Clone)]
pub struct AuthorizedClient {
    /// A client that follows all redirects, and drops the token when one leaves the host.
    pub following: Client,
    /// A client that follows some redirects within the server, but none to storage.
    staying: Client,
    pub endpoint: Url,
    pub credentials: Arc<Credentials>,
    /// A cookie that carries the token too.
    pub cookie: Option<&'static str>,
}

impl AuthorizedClient {
    /// `is_own_path` tells the server's own URLs of files from those of its storage.
    pub fn new(
        endpoint: Url,
        credentials: Arc<Credentials>,
        is_own_path: fn(&str) -> bool,
    ) -> Result<Self> {
        let following = web::client(Policy::default())?;
        let staying = web::client(web::same_server(is_own_path))?;
        Ok(Self { following, staying, endpoint, credentials, cookie: None })
    }

    /// Gets a range of the file at `url` from `location`, which is `url` or where that redirects
    /// to.
    pub async fn get_part(&self, url: &Url, location: Url, range: &Range<u64>) -> Result<Response> {
        let is_on_the_server = location.origin() == self.endpoint.origin();
        let request = self.following.get(location).header(header::RANGE, web::range_header(range));
        let label = web::label(&Method::GET, url);
        match is_on_the_server {
            true => self.send(request, label).await,
            false => web::success(web::send(unencoded(request), label).await?).await,
        }
    }

    /// Asks whether the server would give the file, and where. A redirect to storage is a yes.
    pub async fn head(&self, url: &Url) -> Result<Response> {
        self.send(self.staying.head(url.clone()), web::label(&Method::HEAD, url)).await
    }

    /// Like [`Self::get_part`] at the file's own URL, but returns a redirect to storage unfollowed.
    pub async fn ask_for_part(&self, url: &Url, range: &Range<u64>) -> Result<Response> {
        let request = self.staying.get(url.clone()).header(header::RANGE, web::range_header(range));
        self.send(request, web::label(&Method::GET, url)).await
    }

    /// Finds where the file is read from, on a server whose signed URLs hold for one method only.
    pub async fn locate_by_get(&self, url: &Url) -> Result<Url> {
        Ok(destination(&self.ask_for_part(url, &(0..1)).await?))
    }

    /// Gets a range of `file`, whose own URL is `url`. `locate` finds its storage.
    pub async fn read<L: Future<Output = Result<Url>>>(
        &self,
        redirects: &Redirects,
        (file, url): (FileAt<'_>, &Url),
        range: &Range<u64>,
        locate: impl Fn() -> L,
    ) -> Result<Response> {
        let get = |location| self.get_part(url, location, range);
        match *range == (0..file.size) && redirects.signed_at(file).is_none() {
            // No other range will need the storage URL, so following the redirect spares a request.
            true => get(url.clone()).await,
            false => redirects.get(file, url, locate, get).await,
        }
    }

    /// Sends a request with the token. Anything but a success or an unfollowed redirect is an
    /// error.
    pub async fn send(&self, mut request: RequestBuilder, label: String) -> Result<Response> {
        let secret = self.credentials.get().await?;
        match secret.as_deref() {
            Some(Secret::Bearer(token)) => {
                request = request.header(header::AUTHORIZATION, web::bearer(token)?);
                if let Some(name) = self.cookie {
                    request = request.header(header::COOKIE, format!("{name}={token}"));
                }
            }
            Some(Secret::Keys { id, secret, .. }) => request = request.basic_auth(id, Some(secret)),
            _ => {}
        }
        let response = web::send(unencoded(request), label).await?;
        if response.status().is_success() || response.status().is_redirection() {
            self.credentials.note_accepted(secret.as_ref());
            return Ok(response);
        }
        Err(self.credentials.judge(secret.as_ref(), HttpFailure::of(response).await).await.error)
    }
}

fn unencoded(request: RequestBuilder) -> RequestBuilder {
    request.header(header::ACCEPT_ENCODING, "identity")
}
