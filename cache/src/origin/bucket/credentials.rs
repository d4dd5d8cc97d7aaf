//! Who a mount reads a bucket as.

use std::sync::Arc;
use std::time::Duration;

use object_store::{CredentialProvider, RetryConfig};

use crate::error::{Error, Result, root_cause};
use crate::origin::Environment;

const INSTANCE_TIMEOUT: Duration = Duration::from_millis(1500);

pub type Provider<T> = Arc<dyn CredentialProvider<Credential = T>>;

/// Not `Debug`: the principal may be a token.
pub struct Credentials<T> {
    pub provider: Provider<T>,
    pub principal: String,
}

impl<T> Credentials<T> {
    /// The machine's own role, if it has one. Without one, the bucket is read anonymously.
    pub async fn of_instance(provider: Provider<T>, environment: &Environment) -> Option<Self> {
        if !environment.allows_instance_metadata() {
            return None;
        }
        tokio::time::timeout(INSTANCE_TIMEOUT, provider.get_credential()).await.ok()?.ok()?;
        Some(Self { provider, principal: "instance".into() })
    }

    pub async fn get(&self) -> Result<Arc<T>> {
        self.provider.get_credential().await.map_err(|error| {
            // The status is only to be had as text. What follows it may quote a secret.
            let cause = root_cause(&error).to_string();
            let status = cause.split_once("status code: ").and_then(|(_, rest)| rest.get(..3));
            match status {
                Some(status @ ("400" | "401" | "403")) => {
                    Error::Denied(format!("the credentials service answered {status}"))
                }
                Some(status) => {
                    Error::unavailable(format!("the credentials service answered {status}"))
                }
                None => Error::unavailable(format!("cannot get credentials: {cause}")),
            }
        })
    }
}

/// The link retries, with the mount's own deadline.
pub fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

pub fn unusable(variables: &str) -> impl Fn(object_store::Error) -> Error {
    move |error| {
        let cause = root_cause(&error);
        // A parser's message can quote the secret that it could not parse.
        let cause = match cause.is::<serde_json::Error>() {
            true => "they are not in the expected JSON form".into(),
            false => cause.to_string(),
        };
        Error::Invalid(format!("cannot use the credentials: {cause}; check {variables}"))
    }
}
