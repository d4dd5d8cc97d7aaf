//! The file that keeps a node's tenants across restarts.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tierio_local::socket::{NewSocket, TenantListener};
use tierio_types::durable;
use tierio_types::error::newer_format;

use crate::supervisor::channel::Held;

const FILE: &str = "tenants.json";
const VERSION: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SocketAccess {
    pub socket: String,
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub allow_other: bool,
}

impl SocketAccess {
    pub async fn bind(&self, is_own: bool) -> io::Result<(NewSocket, TenantListener)> {
        let mode = match (self.allow_other, self.group) {
            (true, _) => 0o666,
            (false, Some(_)) => 0o660,
            (false, None) => 0o600,
        };
        NewSocket::bind(Path::new(&self.socket), [self.user, self.group], mode, is_own).await
    }

    /// The name under which the supervisor holds the socket.
    pub fn held_as(&self) -> Held {
        let text = format!("{:?} {:?} {} {}", self.user, self.group, self.allow_other, self.socket);
        let [a, b, c, d, e, f, g, h, ..] = *blake3::hash(text.as_bytes()).as_bytes();
        Held::TenantSocket(u64::from_le_bytes([a, b, c, d, e, f, g, h]))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TenantSettings {
    #[serde(flatten)]
    pub access: SocketAccess,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

pub type AllSettings = BTreeMap<String, TenantSettings>;

#[derive(Deserialize)]
struct RegistryHead {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct SavedTenants {
    version: u32,
    tenants: AllSettings,
}

/// Only a newer format is an error, since the node's owner and mounts need no tenants.
pub fn read(folder: &Path) -> Result<AllSettings> {
    let text = std::fs::read(folder.join(FILE));
    if let Ok(Ok(RegistryHead { version })) = text.as_deref().map(serde_json::from_slice)
        && version > VERSION
    {
        return Err(newer_format("its tenants have", version, VERSION).into());
    }
    match text.and_then(|text| Ok(serde_json::from_slice(&text)?)) {
        Ok(SavedTenants { tenants, .. }) => return Ok(tenants),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => {
            tracing::error!("add the tenants again, since {FILE} cannot be read: {error}")
        }
    }
    Ok(AllSettings::new())
}

pub async fn save(folder: &Path, tenants: AllSettings) -> Result<()> {
    let text = serde_json::to_vec_pretty(&SavedTenants { version: VERSION, tenants })?;
    let path = folder.join(FILE);
    let saving = tierio_io::on_thread(move || durable::replace(&path, text));
    saving.await.context("cannot save the list of tenants")
}
