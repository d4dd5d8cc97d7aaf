//! Runs the credential providers of `reqsign` with one mount's variables, files and network.
//!
//! The makers' own crates read the variables of the process, which all mounts of a node share.
//! These providers do all their I/O through us, so we also see how it failed. Their own errors are
//! not shown then, since those quote what the server or the command said.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use reqsign_core::ProvideCredential;
use reqsign_core::{CommandExecute, CommandOutput, Context, Env, FileRead, HttpSend};
use reqwest::redirect::Policy;
use reqwest::{Client, StatusCode};
use tierio_types::error::{Error, Result};

use super::Crypto;
use crate::Environment;
use crate::web::{self, HttpFailure};

/// The pause after a failed command, which is costly to start and unlikely to work a moment later.
const PAUSE_AFTER_COMMAND: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Providers {
    pub environment: Arc<Environment>,
    client: Client,
    was_answered: Arc<AtomicBool>,
}

/// The I/O of one fetch.
#[derive(Clone)]
struct Io {
    providers: Providers,
    /// The error of the last I/O step, if it failed.
    failure: Arc<Mutex<Option<Error>>>,
}

/// Reads a secret from a file, without the whitespace that editors put around it.
pub async fn read_text(path: &Path) -> Result<String> {
    let owned = path.to_owned();
    match tierio_io::on_thread(move || tierio_types::text::read(&owned)).await {
        Ok(text) => Ok(text.trim().into()),
        Err(error) => Err(Error::Invalid(format!("cannot read {}: {error}", path.display()))),
    }
}

pub fn command_failure(what: &str, cause: &str) -> Error {
    Error::Unavailable {
        cause: format!("{what} gave no credentials ({cause}); run it by hand to see why"),
        retry_after: Some(PAUSE_AFTER_COMMAND),
    }
}

impl Providers {
    pub fn new(environment: &Environment, client: &Client) -> Self {
        let environment = environment.clone().into();
        Self { environment, client: client.clone(), was_answered: Arc::default() }
    }

    /// Providers for a local or link-local server. They bypass proxies, which would get their own
    /// role.
    pub fn local(environment: &Environment) -> Result<Self> {
        Ok(Self::new(environment, &web::build(web::client_builder(Policy::none()).no_proxy())?))
    }

    /// Whether a server has ever answered.
    pub fn was_answered(&self) -> bool {
        self.was_answered.load(Relaxed)
    }

    pub async fn ask<P: ProvideCredential>(&self, provider: P) -> Result<P::Credential> {
        let io = Io { providers: self.clone(), failure: Arc::default() };
        let context = Context::new()
            .with_env(io.clone())
            .with_file_read(io.clone())
            .with_http_send(io.clone())
            .with_command_execute(io.clone())
            .with_crypto(Crypto);
        let cause = match provider.provide_credential(&context).await {
            Ok(Some(credential)) => return Ok(credential),
            Ok(None) => "their source is empty".into(),
            // A parser's message follows the colon, and can quote a secret.
            Err(error) => error.to_string().split(": ").next().unwrap_or_default().to_owned(),
        };
        let failure = io.failure.lock().take();
        Err(failure.unwrap_or(Error::Invalid(format!("cannot use the credentials: {cause}"))))
    }

    /// A command in the environment of whoever mounted.
    pub fn command(&self, program: &str, arguments: &[&str]) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).env_clear().envs(&self.environment.0).kill_on_drop(true);
        if self.environment.working_directory().is_dir() {
            command.current_dir(self.environment.working_directory());
        }
        command
    }

    /// Runs a command and returns its output. Errors call it `what`, since its arguments may hold a
    /// secret.
    pub async fn run(&self, what: &str, program: &str, arguments: &[&str]) -> Result<Vec<u8>> {
        let cause = match self.command(program, arguments).stdin(Stdio::null()).output().await {
            Ok(output) if output.status.success() => return Ok(output.stdout),
            Ok(output) => output.status.to_string(),
            Err(error) => error.to_string(),
        };
        Err(command_failure(what, &cause))
    }

    /// Sends a request. Returns the response, and the error that it stands for if it is no success.
    async fn exchange(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<(http::Response<Bytes>, Option<Error>)> {
        let (parts, body) = request.into_parts();
        let url = web::endpoint("the address of the credentials", &parts.uri.to_string())?;
        // The label leaves out the path, which is all that guards a container's credentials.
        let server = url.origin().ascii_serialization();
        let label = format!("{} {server} for credentials", parts.method);
        let request = self.client.request(parts.method, url).headers(parts.headers).body(body);
        let response = web::send(request.timeout(REQUEST_TIMEOUT), label).await?;
        self.was_answered.store(true, Relaxed);
        let status = response.status();
        let (body, failure) = match status.is_success() {
            true => (web::document(response).await?, None),
            false => (Vec::new(), Some(HttpFailure::of(response).await.error)),
        };
        let mut answer = http::Response::new(body.into());
        *answer.status_mut() = status;
        let failure = failure.map(|error| match error {
            _ if error.is_outage() => error,
            // Azure's metadata service answers 410 while it is being updated.
            _ if status == StatusCode::GONE => Error::unavailable(error.to_string()),
            _ => Error::Denied(error.to_string()),
        });
        Ok((answer, failure))
    }

    pub async fn fetch(&self, request: http::Request<Bytes>) -> Result<Bytes> {
        let (answer, failure) = self.exchange(request).await?;
        failure.map_or(Ok(answer.into_body()), Err)
    }
}

impl Io {
    fn noted<T>(&self, outcome: Result<T>) -> reqsign_core::Result<T> {
        *self.failure.lock() = outcome.as_ref().err().cloned();
        outcome.map_err(|error| reqsign_core::Error::unexpected(error.to_string()))
    }
}

impl fmt::Debug for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Io").finish_non_exhaustive()
    }
}

impl Env for Io {
    fn var(&self, name: &str) -> Option<String> {
        self.providers.environment.get(name).map(String::from)
    }

    fn vars(&self) -> HashMap<String, String> {
        let names = self.providers.environment.0.keys();
        names.filter_map(|name| Some((name.clone(), self.var(name)?))).collect()
    }

    fn home_dir(&self) -> Option<PathBuf> {
        self.providers.environment.in_home("")
    }
}

impl FileRead for Io {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        let path = self.providers.environment.resolve(path).unwrap_or(path.into());
        self.noted(read_text(&path).await.map(String::into_bytes))
    }
}

impl HttpSend for Io {
    async fn http_send(
        &self,
        request: http::Request<Bytes>,
    ) -> reqsign_core::Result<http::Response<Bytes>> {
        let (answer, failure) = self.noted(self.providers.exchange(request).await)?;
        *self.failure.lock() = failure;
        Ok(answer)
    }
}

impl CommandExecute for Io {
    async fn command_execute(
        &self,
        program: &str,
        arguments: &[&str],
    ) -> reqsign_core::Result<CommandOutput> {
        let printed = self.providers.run(&format!("`{program}`"), program, arguments).await;
        Ok(CommandOutput { status: 0, stdout: self.noted(printed)?, stderr: Vec::new() })
    }
}
