//! Azure Blob Storage.

use async_trait::async_trait;
use http::HeaderValue;
use object_store::azure::{AzureAuthorizer, AzureCredential, MicrosoftAzureBuilder};
use object_store::client::HttpRequest;

use super::Service;
use super::credentials::{Credentials, no_retries, unusable};
use super::listing::Dialect;
use crate::error::{Error, Result};
use crate::origin::{Environment, web};

const VARIABLES: &str = "AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN";
/// Signed requests carry it already. Without it, an anonymous one gets the oldest behaviour.
const API_VERSION: &str = "2023-11-03";

/// Our variable, its name in Azure's own tools, and its key in a connection string.
const SPELLINGS: [(&str, &str, &str); 4] = [
    ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT", "AccountName"),
    ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY", "AccountKey"),
    ("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY", "SharedAccessSignature"),
    ("AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_SERVICE_ENDPOINT", "BlobEndpoint"),
];

pub struct Azure {
    url: String,
    account: String,
    credentials: Option<Credentials<AzureCredential>>,
}

fn in_one_spelling(given: &Environment) -> Environment {
    let connection = given.get("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let mut environment = given.clone();
    for (ours, theirs, key) in SPELLINGS {
        let connected = connection.split(';').find_map(|p| p.strip_prefix(key)?.strip_prefix('='));
        if let Some(value) = given.first_of(&[ours, theirs]).or(connected) {
            environment.0.insert(ours.into(), value.into());
        }
    }
    environment
}

impl Azure {
    pub async fn open(container: &str, environment: &Environment) -> Result<Self> {
        let environment = &in_one_spelling(environment);
        let account = environment
            .get("AZURE_STORAGE_ACCOUNT_NAME")
            .filter(|name| name.chars().all(|c| c.is_ascii_alphanumeric()))
            .ok_or_else(|| {
                Error::Invalid("set AZURE_STORAGE_ACCOUNT_NAME to the container's account".into())
            })?;
        let usual = format!("https://{account}.blob.core.windows.net");
        let endpoint = environment.get("AZURE_STORAGE_ENDPOINT").unwrap_or(&usual);
        let endpoint = web::endpoint("AZURE_STORAGE_ENDPOINT", endpoint)?;
        Ok(Self {
            url: format!("{}/{container}", web::shown(&endpoint)),
            account: account.into(),
            credentials: credentials(container, environment).await?,
        })
    }
}

async fn credentials(
    container: &str,
    environment: &Environment,
) -> Result<Option<Credentials<AzureCredential>>> {
    if environment.is_true("AZURE_SKIP_SIGNATURE") {
        return Ok(None);
    }
    let mut builder = environment
        .settings("AZURE_")
        .fold(MicrosoftAzureBuilder::new(), |builder, (key, value)| {
            builder.with_config(key, value)
        });
    if let Some(endpoint) = environment.get("IDENTITY_ENDPOINT") {
        builder = builder.with_msi_endpoint(endpoint);
    }
    let builder = builder.with_container_name(container).with_retry(no_retries());
    let provider = builder.build().map_err(unusable(VARIABLES))?.credentials().clone();

    let secrets = ["AZURE_STORAGE_TOKEN", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"];
    let proof = environment.first_of(&["AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"]);
    let application =
        proof.and(environment.get("AZURE_TENANT_ID")).and(environment.get("AZURE_CLIENT_ID"));
    let cli = environment.is_true("AZURE_USE_AZURE_CLI").then_some("cli");
    Ok(match environment.first_of(&secrets).or(application).or(cli) {
        Some(principal) => Some(Credentials { provider, principal: principal.into() }),
        None => Credentials::of_instance(provider, environment).await,
    })
}

#[async_trait]
impl Service for Azure {
    fn url(&self) -> String {
        self.url.clone()
    }

    fn principal(&self) -> Option<&str> {
        self.credentials.as_ref().map(|credentials| credentials.principal.as_str())
    }

    fn dialect(&self) -> Dialect {
        Dialect::Azure
    }

    async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        let Some(credentials) = &self.credentials else {
            request.headers_mut().insert("x-ms-version", HeaderValue::from_static(API_VERSION));
            return Ok(());
        };
        let credential = credentials.get().await?;
        // The signer panics on what cannot be a header.
        if let AzureCredential::BearerToken(token) = &*credential {
            web::secret_header("the token", token)?;
        }
        AzureAuthorizer::new(&credential, &self.account)
            .try_authorize(request)
            .map_err(unusable(VARIABLES))
    }

    fn credential_variables(&self) -> &'static str {
        VARIABLES
    }
}
