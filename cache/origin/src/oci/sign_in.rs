//! Signs in to a registry. It answers a request without credentials with a *challenge*, which asks
//! for a password, or names the server that gives tokens for one.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header;
use reqwest::redirect::Policy;
use reqwest::{Client, Method, StatusCode, Url};
use serde::Deserialize;
use tierio_types::error::{Error, Result};

use super::docker_config::{Login, LoginSource};
use super::reference::Artifact;
use crate::credentials::{Credentials, ExpiringSecret, Providers, Secret, WhenMissing};
use crate::{Environment, web};

/// The life of a token that states none, which is also the shortest that one may have.
const TOKEN_LIFE_SECONDS: u32 = 60;

struct SignIn {
    client: Client,
    providers: Providers,
    artifact: Artifact,
    manifest: Url,
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
    expires_in: Option<u32>,
}

pub fn credentials(
    artifact: &Artifact,
    manifest: Url,
    environment: &Environment,
) -> Result<Arc<Credentials>> {
    let principal = LoginSource::find(environment, artifact)?.principal(environment);
    let client = web::client(Policy::default())?;
    let (providers, artifact) = (Providers::new(environment, &client), artifact.clone());
    let sign_in = Arc::new(SignIn { client, providers, artifact, manifest });
    Ok(Credentials::from_source(principal, WhenMissing::SendUnsignedIfNone, move || {
        let sign_in = sign_in.clone();
        async move { sign_in.secret().await }
    }))
}

/// The value of `name="value"` in a challenge.
fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    challenge.split_once(&format!("{name}=\""))?.1.split('"').next()
}

impl SignIn {
    /// Fails with `NotFound` if requests are to go without one.
    async fn secret(&self) -> Result<ExpiringSecret> {
        let (url, none) = (&self.manifest, || Error::NotFound("there is no login".into()));
        let response =
            web::send(self.client.head(url.clone()), web::label(&Method::HEAD, url)).await?;
        // Another server that this one redirects to must not be given the login.
        if response.status() != StatusCode::UNAUTHORIZED || response.url().origin() != url.origin()
        {
            return Err(web::success(response)
                .await
                .err()
                .filter(Error::is_outage)
                .unwrap_or_else(none));
        }
        let (environment, artifact) = (self.providers.environment.clone(), self.artifact.clone());
        let source =
            tierio_io::on_thread(move || Ok(LoginSource::find(&environment, &artifact))).await??;
        let login = source.login(&self.providers, &self.artifact.registry).await?;
        let challenge = web::header(&response, header::WWW_AUTHENTICATE).unwrap_or_default();
        match login {
            login if challenge.to_ascii_lowercase().starts_with("bearer") => {
                self.token(challenge, login).await
            }
            Some(Login::Password { user, password }) => {
                let secret = Secret::Keys { id: user, secret: password, session_token: None };
                Ok(ExpiringSecret::until(secret, None))
            }
            _ => Err(none()),
        }
    }

    async fn token(&self, challenge: &str, login: Option<Login>) -> Result<ExpiringSecret> {
        let realm = parameter(challenge, "realm").unwrap_or_default();
        let mut url = web::endpoint("the registry's server of tokens", realm)?;
        if login.is_some() && url.scheme() == "http" && self.manifest.scheme() == "https" {
            return Err(Error::Invalid("the registry asks for the password without TLS".into()));
        }
        let scope = format!("repository:{}:pull", self.artifact.name);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(parameter(challenge, "service").map(|service| ("service", service)));
        let (method, request) = if let Some(Login::IdentityToken(token)) = &login {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("client_id", "tierio"),
                ("refresh_token", token),
            ]);
            let form = fields.iter().map(|(name, value)| format!("{name}={}", web::encode(value)));
            let request = self.client.post(url.clone()).body(Vec::from_iter(form).join("&"));
            (
                Method::POST,
                request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded"),
            )
        } else {
            url.query_pairs_mut().extend_pairs(fields);
            let request = self.client.get(url.clone());
            match &login {
                Some(Login::Password { user, password }) => {
                    (Method::GET, request.basic_auth(user, Some(password)))
                }
                _ => (Method::GET, request),
            }
        };
        let label = web::label(&method, &url);
        let response = web::success(web::send(request, label.clone()).await?).await?;
        let answer = serde_json::from_slice::<Token>(&web::document(response).await?).ok();
        let found = answer.and_then(|it| Some((it.token.or(it.access_token)?, it.expires_in)));
        let (token, life) =
            found.ok_or_else(|| Error::Invalid(format!("{label} was answered with no token")))?;
        let life = Duration::from_secs(life.unwrap_or(0).max(TOKEN_LIFE_SECONDS).into());
        Ok(ExpiringSecret::until(Secret::Bearer(token), Some(SystemTime::now() + life)))
    }
}
