//! The profiles in `~/.aws`, which `object_store` does not read.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};
use ini::{Ini, ParseOption};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::error::{Error, Result};
use crate::origin::Environment;

const RENEW_BEFORE_EXPIRY: TimeDelta = TimeDelta::minutes(2);
/// Other tools rotate the keys in the files.
const REREAD_FILES_AFTER: TimeDelta = TimeDelta::minutes(1);

pub struct Profile {
    pub name: String,
    settings: HashMap<String, String>,
}

fn read_section(file: Option<PathBuf>, names: &[&str]) -> Result<Option<Vec<(String, String)>>> {
    let Some(file) = file.filter(|file| file.exists()) else { return Ok(None) };
    let literal = ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
    let ini = Ini::load_from_file_opt(&file, literal).map_err(|error| {
        let cause = match error {
            ini::Error::Io(error) => error.to_string(),
            ini::Error::Parse(error) => format!("mend line {}", error.line),
        };
        Error::Invalid(format!("cannot read {}: {cause}", file.display()))
    })?;
    let section = names.iter().find_map(|name| ini.section(Some(*name)));
    Ok(section.map(|section| section.iter().map(|(k, v)| (k.to_lowercase(), v.into())).collect()))
}

impl Profile {
    pub fn load(environment: &Environment) -> Result<Self> {
        let chosen = environment.first_of(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]);
        let name = chosen.unwrap_or("default");
        let file = |variable, usual| environment.path(variable).or(environment.in_home(usual));
        let config = file("AWS_CONFIG_FILE", ".aws/config");
        let keys = file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials");
        let sections = [
            read_section(config, &[&format!("profile {name}"), name])?,
            read_section(keys, &[name])?,
        ];
        if chosen.is_some() && sections.iter().all(Option::is_none) {
            return Err(Error::Invalid(format!(
                "there is no profile {name:?} in ~/.aws/config or ~/.aws/credentials; check AWS_PROFILE"
            )));
        }
        Ok(Self { name: name.into(), settings: sections.into_iter().flatten().flatten().collect() })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.settings.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn credentials(&self, environment: &Environment) -> Result<Option<ProfileCredentials>> {
        Ok((self.command().is_some() || self.keys()?.is_some()).then(|| ProfileCredentials {
            environment: environment.clone(),
            current: Mutex::default(),
        }))
    }

    /// Roles and single sign-on are left to the AWS CLI, which keeps their sessions.
    fn command(&self) -> Option<&str> {
        let needs_cli = ["role_arn", "sso_session", "sso_start_url", "login_session"];
        match needs_cli.iter().any(|key| self.get(key).is_some()) {
            true => Some("aws configure export-credentials --format process"),
            false => self.get("credential_process"),
        }
    }

    fn keys(&self) -> Result<Option<Keys>> {
        match (self.get("aws_access_key_id"), self.get("aws_secret_access_key")) {
            (None, None) => Ok(None),
            (Some(id), Some(secret)) => Ok(Some(Keys {
                access_key_id: id.into(),
                secret_access_key: secret.into(),
                session_token: self.get("aws_session_token").map(String::from),
                expiration: Some(Utc::now() + RENEW_BEFORE_EXPIRY + REREAD_FILES_AFTER),
            })),
            _ => Err(Error::Invalid(format!(
                "profile {:?} needs both aws_access_key_id and aws_secret_access_key",
                self.name
            ))),
        }
    }
}

/// As a `credential_process` prints them.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Keys {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<DateTime<Utc>>,
}

pub struct ProfileCredentials {
    environment: Environment,
    current: Mutex<Option<Keys>>,
}

impl fmt::Debug for ProfileCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProfileCredentials").finish_non_exhaustive()
    }
}

impl ProfileCredentials {
    async fn renew(&self) -> Result<Keys> {
        let profile = Profile::load(&self.environment)?;
        let name = &profile.name;
        let Some(command) = profile.command() else {
            let lost = || Error::Invalid(format!("profile {name:?} has lost its keys"));
            return profile.keys()?.ok_or_else(lost);
        };
        let output = tokio::process::Command::new("/bin/sh")
            .args(["-c", command])
            .env_clear()
            .envs(&self.environment.0)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await;
        let output = output.ok().filter(|output| output.status.success());
        output.and_then(|output| serde_json::from_slice(&output.stdout).ok()).ok_or_else(|| {
            Error::Invalid(format!(
                "profile {name:?} gave no credentials (see why with `aws sts get-caller-identity`)"
            ))
        })
    }
}

#[async_trait]
impl CredentialProvider for ProfileCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        let lasts = |keys: &Keys, time| keys.expiration.is_none_or(|end| Utc::now() + time < end);
        let keys = match current.take() {
            Some(keys) if lasts(&keys, RENEW_BEFORE_EXPIRY) => keys,
            old => {
                let still_valid =
                    |error| old.filter(|keys| lasts(keys, TimeDelta::zero())).ok_or(error);
                let failed = |error: Error| object_store::Error::Generic {
                    store: "S3",
                    source: error.into(),
                };
                self.renew().await.or_else(still_valid).map_err(failed)?
            }
        };
        let keys = current.insert(keys);
        Ok(Arc::new(AwsCredential {
            key_id: keys.access_key_id.clone(),
            secret_key: keys.secret_access_key.clone(),
            token: keys.session_token.clone(),
        }))
    }
}
