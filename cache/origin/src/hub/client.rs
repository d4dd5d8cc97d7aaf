//! Requests to the Hub or a mirror of it, with the user's token.

use std::path::PathBuf;
use std::sync::Arc;

use http::header;
use reqwest::{Method, Response, Url};
use serde::de::DeserializeOwned;
use tierio_types::error::{Error, Result};

use crate::authorized::AuthorizedClient;
use crate::credentials::{Credentials, ExpiringSecret, Secret, WhenMissing, read_text};
use crate::{Environment, web};

#[derive(Clone)]
pub struct HubClient {
    pub server: AuthorizedClient,
}

fn token_file(environment: &Environment) -> Option<PathBuf> {
    environment
        .path("HF_TOKEN_PATH")
        .or_else(|| Some(environment.path("HF_HOME")?.join("token")))
        .or_else(|| Some(environment.path("XDG_CACHE_HOME")?.join("huggingface/token")))
        .or_else(|| environment.in_home(".cache/huggingface/token"))
}

/// Finds the token. Its file is read again later, because when a token expires `huggingface_hub`
/// empties the file and writes a new one.
fn credentials(environment: &Environment) -> Arc<Credentials> {
    if let Some(token) = environment.first_of(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        return Credentials::fixed(&format!("Bearer {token}"), Secret::Bearer(token.into()));
    }
    let Some(file) = token_file(environment) else { return Credentials::none() };
    let Ok(first_token) = std::fs::read_to_string(&file) else { return Credentials::none() };
    let principal = match first_token.trim() {
        "" => file.display().to_string(),
        token => format!("Bearer {token}"),
    };
    Credentials::from_source(principal, WhenMissing::SendUnsignedIfNone, move || {
        let file = file.clone();
        async move {
            match read_text(&file).await? {
                token if token.is_empty() => {
                    Err(Error::NotFound(format!("{} is empty", file.display())))
                }
                token => Ok(ExpiringSecret::of_file(Secret::Bearer(token))),
            }
        }
    })
}

impl HubClient {
    pub fn new(environment: &Environment) -> Result<Self> {
        let endpoint = environment.get("HF_ENDPOINT").unwrap_or("https://huggingface.co");
        let endpoint = web::endpoint("HF_ENDPOINT", endpoint)?;
        // A renamed repository and a small file are redirected within the Hub.
        let is_own_path = |path: &str| path.contains("/resolve");
        Ok(Self { server: AuthorizedClient::new(endpoint, credentials(environment), is_own_path)? })
    }

    /// See [`Credentials::principal`].
    pub fn principal(&self) -> &str {
        self.server.credentials.principal()
    }

    pub fn url(&self, path: &str) -> Result<Url> {
        web::endpoint("HF_ENDPOINT", &format!("{}/{path}", web::shown(&self.server.endpoint)))
    }

    /// Gets a page of JSON, and the URL of the next page.
    pub async fn get_json<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>)> {
        let response = self
            .server
            .send(self.server.following.get(url.clone()), web::label(&Method::GET, url))
            .await?;
        let link = web::header(&response, header::LINK)
            .and_then(|links| links.split(',').find(|link| link.contains("rel=\"next\"")))
            .and_then(|link| url.join(link.split_once('<')?.1.split_once('>')?.0).ok());
        // A mirror passes the Hub's own address on, so only the cursor in the query is taken.
        let next = link.map(|link| {
            let mut next = url.clone();
            next.set_query(link.query());
            next
        });
        if next.as_ref() == Some(url) {
            let label = web::label_of(&response);
            return Err(Error::Invalid(format!("{label} was answered with the same page again")));
        }
        Ok((parsed(response).await?, next))
    }

    pub async fn post_json<T: DeserializeOwned>(&self, url: &Url, json: String) -> Result<T> {
        let request = self
            .server
            .following
            .post(url.clone())
            .header(header::CONTENT_TYPE, "application/json");
        parsed(self.server.send(request.body(json), web::label(&Method::POST, url)).await?).await
    }
}

async fn parsed<T: DeserializeOwned>(response: Response) -> Result<T> {
    let label = web::label_of(&response).to_owned();
    serde_json::from_slice(&web::document(response).await?).map_err(|error| {
        Error::Invalid(format!(
            "{label} was not answered as the Hub does ({error}); check HF_ENDPOINT"
        ))
    })
}
