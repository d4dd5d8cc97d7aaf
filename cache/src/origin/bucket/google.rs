//! Google Cloud Storage, through its XML API.

use std::path::PathBuf;

use async_trait::async_trait;
use http::header::{self, HeaderValue};
use object_store::client::HttpRequest;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};

use super::Service;
use super::credentials::{Credentials, no_retries, unusable};
use crate::error::Result;
use crate::origin::{Environment, web};

const VARIABLES: &str = "GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_BEARER_TOKEN";

pub struct Google {
    url: String,
    credentials: Option<Credentials<GcpCredential>>,
}

impl Google {
    pub async fn open(bucket: &str, environment: &Environment) -> Result<Self> {
        let endpoint =
            environment.get("GOOGLE_BASE_URL").unwrap_or("https://storage.googleapis.com");
        let url = format!("{}/{bucket}", web::shown(&web::endpoint("GOOGLE_BASE_URL", endpoint)?));
        Ok(Self { url, credentials: credentials(bucket, environment).await? })
    }
}

fn credentials_file(environment: &Environment) -> Option<PathBuf> {
    environment.path("GOOGLE_APPLICATION_CREDENTIALS").or_else(|| {
        let gcloud =
            environment.path("CLOUDSDK_CONFIG").or(environment.in_home(".config/gcloud"))?;
        Some(gcloud.join("application_default_credentials.json")).filter(|file| file.exists())
    })
}

async fn credentials(
    bucket: &str,
    environment: &Environment,
) -> Result<Option<Credentials<GcpCredential>>> {
    if environment.is_true("GOOGLE_SKIP_SIGNATURE") {
        return Ok(None);
    }
    let builder =
        GoogleCloudStorageBuilder::new().with_bucket_name(bucket).with_retry(no_retries());
    let (builder, principal) = if let Some(token) = environment.get("GOOGLE_BEARER_TOKEN") {
        (builder.with_bearer_token(token), Some(token.to_owned()))
    } else if let Some(key) = environment.get("GOOGLE_SERVICE_ACCOUNT_KEY") {
        (builder.with_service_account_key(key), Some(key.to_owned()))
    } else if let Some(file) = credentials_file(environment) {
        let file = file.to_string_lossy().into_owned();
        (builder.with_application_credentials(&file), Some(file))
    } else {
        (builder, None)
    };
    let provider = builder.build().map_err(unusable(VARIABLES))?.credentials().clone();
    Ok(match principal {
        Some(principal) => Some(Credentials { provider, principal }),
        None => Credentials::of_instance(provider, environment).await,
    })
}

#[async_trait]
impl Service for Google {
    fn url(&self) -> String {
        self.url.clone()
    }

    fn principal(&self) -> Option<&str> {
        self.credentials.as_ref().map(|credentials| credentials.principal.as_str())
    }

    async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        // Otherwise an object stored with gzip is unpacked on its way, and ranges are ignored.
        if request.uri().query().is_none() {
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        if let Some(credentials) = &self.credentials {
            let bearer = format!("Bearer {}", credentials.get().await?.bearer);
            let bearer = web::secret_header("the token", &bearer)?;
            request.headers_mut().insert(header::AUTHORIZATION, bearer);
        }
        Ok(())
    }

    fn credential_variables(&self) -> &'static str {
        VARIABLES
    }
}
