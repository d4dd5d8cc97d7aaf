//! Where a node serves its metrics, and who may read them.

use std::ffi::OsString;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tierio_net::PeerAddress;

use super::{Sources, Spelling, addresses, keys};
use crate::cli::NodeArgs;

const HOW_TO_MAKE_A_KEY: &str = "make one with `(umask 077; head -c 32 /dev/urandom | base64 > metrics.key)`, and give it to Prometheus as authorization.credentials_file";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MetricsOptions {
    address: Option<PeerAddress>,
    key_file: Option<OsString>,
}

pub struct MetricsSettings {
    pub address: PeerAddress,
    /// The hash of the bearer token, which unlike the token compares in constant time.
    pub key: Option<blake3::Hash>,
}

fn address(text: &str) -> Result<PeerAddress> {
    let address = addresses::address(text).ok().filter(|address| address.fabric.is_none());
    address.ok_or_else(|| anyhow!("is not HOST:PORT; write one such as 127.0.0.1:9730"))
}

impl MetricsOptions {
    pub fn read(sources: &Sources, args: &NodeArgs) -> Result<Self> {
        let key_file = sources.path("metrics-key-file", args.metrics_key_file.as_deref());
        Ok(Self {
            address: sources.unless_empty("metrics", &args.metrics, address)?,
            key_file: key_file.context("cannot use --metrics-key-file")?.map(Into::into),
        })
    }

    pub fn resolve(&self) -> Result<Option<MetricsSettings>> {
        let Some(address) = self.address.clone() else { return Ok(None) };
        let read = |path: &OsString| {
            let key = keys::read("--metrics-key-file", path.as_ref(), HOW_TO_MAKE_A_KEY)?;
            ensure!(
                key.iter().all(u8::is_ascii_graphic),
                "--metrics-key-file {} must be one word of ASCII, to go in a header; {HOW_TO_MAKE_A_KEY}",
                path.display()
            );
            Ok(blake3::hash(&key))
        };
        let key = self.key_file.as_ref().map(read).transpose()?;
        ensure!(
            key.is_some()
                || keys::is_loopback(&address)
                    .with_context(|| format!("cannot resolve --metrics {address}"))?,
            "--metrics {address} is beyond loopback, and so needs --metrics-key-file; {HOW_TO_MAKE_A_KEY}"
        );
        Ok(Some(MetricsSettings { address, key }))
    }

    pub fn spellings(&self) -> [Spelling; 2] {
        [
            ("metrics", self.address.as_ref().map(PeerAddress::to_string)),
            ("metrics-key-file", self.key_file.as_ref().map(|path| path.display().to_string())),
        ]
    }
}
