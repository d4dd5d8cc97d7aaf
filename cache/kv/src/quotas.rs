//! The quotas of namespaces, and the file that keeps them across restarts.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tierio_index::{SharedIndex, too_many_namespaces};
use tierio_local::wire::kv::{Refusal, check_stored_name};
use tierio_types::durable;
use tierio_types::error::newer_format;

use crate::DiskTier;

const FILE: &str = "quotas.json";
const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
struct SavedQuotas {
    version: u32,
    #[serde(default)]
    bytes: BTreeMap<String, usize>,
}

/// A file of a newer format gives `Unsupported`.
pub fn read(folder: &Path) -> io::Result<BTreeMap<String, usize>> {
    let read = std::fs::read(folder.join(FILE)).and_then(|text| Ok(serde_json::from_slice(&text)?));
    match read {
        Ok(SavedQuotas { version: ..=VERSION, bytes }) => Ok(bytes),
        Ok(SavedQuotas { version, .. }) => {
            Err(newer_format("its KV quotas have", version, VERSION))
        }
        Err(error) => {
            if error.kind() != io::ErrorKind::NotFound {
                tracing::warn!("going on without the KV quotas, which cannot be read: {error}");
            }
            Ok(BTreeMap::new())
        }
    }
}

pub struct Quotas {
    index: Arc<SharedIndex>,
    disk_tier: Arc<DiskTier>,
    changes: tokio::sync::Mutex<()>,
}

impl Quotas {
    pub(crate) fn new(index: Arc<SharedIndex>, disk_tier: Arc<DiskTier>) -> Self {
        Self { index, disk_tier, changes: Default::default() }
    }

    /// The quota is saved first, so that one which a restart would forget evicts nothing.
    pub async fn set(&self, name: String, bytes: Option<usize>) -> Result<(), Refusal> {
        check_stored_name(&name)?;
        let _turn = self.changes.lock().await;
        let mut quotas: BTreeMap<String, usize> = {
            let index = self.index.lock();
            let namespaces = &index.table().namespaces;
            if bytes.is_some() && !namespaces.has_room_for(&name) {
                return Err(too_many_namespaces(&name));
            }
            let all = namespaces.all();
            all.filter_map(|one| Some((one.name.to_string(), one.quota_bytes?))).collect()
        };
        if quotas.remove(&name) == bytes {
            return Ok(());
        }
        quotas.extend(bytes.map(|bytes| (name.clone(), bytes)));
        let contents = SavedQuotas { version: VERSION, bytes: quotas };
        let save = move |folder: &Path| {
            durable::replace(&folder.join(FILE), serde_json::to_vec_pretty(&contents)?)
        };
        let saved = self.disk_tier.in_folder(save).await;
        saved.map_err(|error| Refusal::Disk(format!("cannot save the quota: {error}")))?;
        let has_room = self.index.lock().apply_quota(&name, bytes);
        has_room.then_some(()).ok_or_else(|| too_many_namespaces(&name))
    }
}
