//! Finds the login for a registry where `docker login` keeps it: in a file, or with a helper.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use tierio_types::error::{Error, Result};
use tokio::io::AsyncWriteExt;

use super::reference::{Artifact, DOCKER_HUB, usual_name};
use crate::Environment;
use crate::credentials::{Providers, command_failure};

const INLINE_CONFIG: &str = "DOCKER_AUTH_CONFIG";
/// The user's name with which a helper marks an identity token.
const TOKEN_USER: &str = "<token>";

pub enum Login {
    Password { user: String, password: String },
    IdentityToken(String),
}

pub enum LoginSource {
    None,
    Stored(Login),
    Helper(String),
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Config {
    auths: HashMap<String, StoredLogin>,
    cred_helpers: HashMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredLogin {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

fn config_file(environment: &Environment) -> Option<PathBuf> {
    environment
        .path("REGISTRY_AUTH_FILE")
        .or_else(|| Some(environment.path("DOCKER_CONFIG")?.join("config.json")))
        .or_else(|| environment.in_home(".docker/config.json"))
}

/// The parser's own message is left out, since it can quote a password.
fn parse(text: &str, name: &str) -> Result<Config> {
    let text = if text.trim().is_empty() { "{}" } else { text };
    serde_json::from_str(text).map_err(|error| {
        Error::Invalid(format!("{name} is not as Docker writes it, at line {}", error.line()))
    })
}

/// A key is a registry, a URL such as `https://index.docker.io/v1/`, or a part of a registry such as
/// `quay.io/team`. The one that says most of the artifact's name counts.
fn take_for<T>(by_key: &mut HashMap<String, T>, artifact: &Artifact) -> Option<T> {
    let rank = |key: &String| {
        let url = key.split_once("://").map(|(_, place)| place);
        let (host, path) = url.unwrap_or(key).split_once('/').unwrap_or((url.unwrap_or(key), ""));
        let path = if url.is_some() { "" } else { path };
        let fits =
            usual_name(host) == artifact.registry && Path::new(&artifact.name).starts_with(path);
        fits.then(|| (path.len(), url.is_none(), key.clone()))
    };
    let (.., key) = by_key.keys().filter_map(rank).max()?;
    by_key.remove(&key)
}

impl StoredLogin {
    fn into_source(self, name: &str) -> Result<LoginSource> {
        let login = if !self.identitytoken.is_empty() {
            Login::IdentityToken(self.identitytoken)
        } else if !self.auth.is_empty() {
            let pair =
                BASE64_STANDARD.decode(self.auth).ok().and_then(|it| String::from_utf8(it).ok());
            let damaged = || {
                Error::Invalid(format!("the registry's `auth` in {name} is damaged; log in again"))
            };
            let (user, password) =
                pair.as_ref().and_then(|it| it.split_once(':')).ok_or_else(damaged)?;
            Login::Password { user: user.into(), password: password.trim_end_matches('\n').into() }
        } else if !self.username.is_empty() {
            Login::Password { user: self.username, password: self.password }
        } else {
            return Ok(LoginSource::None);
        };
        Ok(LoginSource::Stored(login))
    }
}

impl LoginSource {
    /// Blocks while it reads the file.
    pub fn find(environment: &Environment, artifact: &Artifact) -> Result<Self> {
        // The variable may come from a pod, so no helper that it names is run.
        if let Some(text) = environment.get(INLINE_CONFIG)
            && let Some(login) = take_for(&mut parse(text, INLINE_CONFIG)?.auths, artifact)
        {
            return login.into_source(INLINE_CONFIG);
        }
        let Some(file) = config_file(environment) else { return Ok(Self::None) };
        let name = file.display().to_string();
        let mut config = match tierio_types::text::read(&file) {
            Ok(text) => parse(&text, &name)?,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Self::None),
            Err(error) => return Err(Error::Invalid(format!("cannot read {name}: {error}"))),
        };
        match take_for(&mut config.cred_helpers, artifact).unwrap_or(config.creds_store) {
            helper if !helper.is_empty() => Ok(Self::Helper(helper)),
            _ => take_for(&mut config.auths, artifact).unwrap_or_default().into_source(&name),
        }
    }

    /// See [`crate::credentials::Credentials::principal`]. A password is left out, as it may rotate.
    pub fn principal(&self, environment: &Environment) -> String {
        let user = match self {
            Self::None => return String::new(),
            Self::Stored(Login::Password { user, .. }) => user,
            Self::Stored(Login::IdentityToken(token)) => token,
            Self::Helper(name) => name,
        };
        format!("{user} {:?} {:?}", config_file(environment), environment.get(INLINE_CONFIG))
    }

    pub async fn login(self, providers: &Providers, registry: &str) -> Result<Option<Login>> {
        let program = match self {
            Self::None => return Ok(None),
            Self::Stored(login) => return Ok(Some(login)),
            Self::Helper(name) => format!("docker-credential-{name}"),
        };
        let server = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
        let running = async {
            let mut command = providers.command(&program, &["get"]);
            let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
            let mut helper = piped.spawn()?;
            if let Some(mut input) = helper.stdin.take() {
                let _it_may_not_read = input.write_all(server.as_bytes()).await;
            }
            helper.wait_with_output().await
        };
        let output = running.await.map_err(|error| {
            Error::Invalid(format!("cannot run {program}, which Docker's settings name: {error}"))
        })?;
        if !output.status.success() {
            let has_none =
                String::from_utf8_lossy(&output.stdout).contains("credentials not found");
            let failure = command_failure(&program, &output.status.to_string());
            return if has_none { Ok(None) } else { Err(failure) };
        }
        let HelperAnswer { username, secret } = serde_json::from_slice(&output.stdout)
            .map_err(|_| command_failure(&program, "its output is not a helper's JSON"))?;
        Ok(match &*username {
            _ if secret.is_empty() => None,
            TOKEN_USER => Some(Login::IdentityToken(secret)),
            _ => Some(Login::Password { user: username, password: secret }),
        })
    }
}
