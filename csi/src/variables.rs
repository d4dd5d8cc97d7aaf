//! The variables that a pod may give its volume's origin.
//!
//! The node reads files, runs commands and calls servers as root and from its own network. So a pod
//! may pass only what is a credential by itself, and name only servers that the administrator lists.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tierio_origin::Environment;
use url::Url;

use crate::Strings;

/// These are only ever sent to the origin, or turn something on.
const HARMLESS: [&str; 20] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_NO_SIGN_REQUEST",
    "AWS_REQUEST_PAYER",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_CLIENT_ID",
    "AZURE_CLIENT_SECRET",
    "AZURE_SKIP_SIGNATURE",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_KEY",
    "AZURE_STORAGE_SAS_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_STORAGE_TOKEN",
    "DOCKER_AUTH_CONFIG",
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SKIP_SIGNATURE",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "MODELSCOPE_API_TOKEN",
    "OCI_PLAIN_HTTP",
];
/// These become part of a URL.
const NAMES: [&str; 5] = [
    "AWS_DEFAULT_REGION",
    "AWS_REGION",
    "AZURE_STORAGE_ACCOUNT",
    "AZURE_STORAGE_ACCOUNT_NAME",
    "AZURE_TENANT_ID",
];
const SERVERS: [&str; 7] = [
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AZURE_AUTHORITY_HOST",
    "AZURE_STORAGE_ENDPOINT",
    "GOOGLE_BASE_URL",
    "HF_ENDPOINT",
    "MODELSCOPE_ENDPOINT",
];
/// The key of a Secret that is made for pulling images.
const PULL_SECRET: &str = ".dockerconfigjson";
const GOOGLE_KEY: &str = "GOOGLE_SERVICE_ACCOUNT_KEY";
const GOOGLE_TOKEN_URL: &str = "https://oauth2.googleapis.com/token";

/// The servers that pods may name, besides those of the clouds and of the hubs.
pub struct AllowedServers(Vec<url::Origin>);

fn server_of(url: &str) -> Option<url::Origin> {
    Url::parse(url)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()))
        .map(|it| it.origin())
}

impl AllowedServers {
    pub fn parse(urls: &[String]) -> Result<Self> {
        let parse = |url: &String| {
            let example = "write one such as https://minio.example.com:9000";
            server_of(url).with_context(|| format!("{url:?} is not a server; {example}"))
        };
        urls.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    /// An error does not repeat `url`, which may hold a password or a signature.
    pub(crate) fn require(&self, url: &str) -> Result<()> {
        let server = server_of(url).context("it is no http:// or https:// URL")?;
        ensure!(
            self.0.contains(&server),
            "pods may not name the server {}; the administrator can add it to allowedServers",
            server.ascii_serialization()
        );
        Ok(())
    }

    /// Gives the variables that configure origins. A Secret may hold others for the pod itself.
    pub(crate) fn check_variables(&self, given: &Strings) -> Result<Strings> {
        let named = given.iter().map(|(name, value)| {
            (if name == PULL_SECRET { "DOCKER_AUTH_CONFIG" } else { name }, value)
        });
        let own = named.filter(|(name, _)| Environment::configures_origins(name));
        let own = own.map(|(name, value)| (name, value.trim())).filter(|(_, it)| !it.is_empty());
        let check = |(name, value): (&str, &str)| {
            let checked = self.check_variable(name, value).with_context(|| name.to_owned())?;
            Ok((name.into(), checked))
        };
        own.map(check).collect()
    }

    fn check_variable(&self, name: &str, value: &str) -> Result<String> {
        if name == GOOGLE_KEY {
            return self.check_google_key(value);
        } else if SERVERS.contains(&name) {
            self.require(value)?;
        } else if NAMES.contains(&name) {
            let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            ensure!(is_plain, "it may have only letters, digits and dashes");
        } else if !HARMLESS.contains(&name) {
            bail!("it is misspelt, or a pod may not set it; credentials must be keys or a token");
        }
        Ok(value.into())
    }

    /// The other kinds of account name files and servers from which to take a token.
    fn check_google_key(&self, json: &str) -> Result<String> {
        // A parser's message can quote the secret that it could not parse.
        let key: Value = serde_json::from_str(json).ok().context("it is not JSON")?;
        ensure!(
            key["type"] == "service_account" || key["type"] == "authorized_user",
            "a pod may give only a service_account or an authorized_user"
        );
        if !key["token_uri"].is_null() && key["token_uri"] != GOOGLE_TOKEN_URL {
            self.require(key["token_uri"].as_str().unwrap_or_default())?;
        }
        // The node must not read a repeated field differently.
        Ok(key.to_string())
    }
}
