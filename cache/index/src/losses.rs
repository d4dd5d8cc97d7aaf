//! Which values a node may have lost, and who has yet to hear of it, from one process to the next.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tierio_io::stash::Stashed;
use tierio_store::extents::DeviceId;

#[derive(Default, Serialize, Deserialize)]
pub struct LossRecord {
    /// How often values have been lost, with a device or in a crash. The pool goes by this.
    pub count: u64,
    /// Why unsynced values may have been lost since the last flush of the node's own clients.
    pub untold: Option<String>,
    /// The devices that have been written to and not seen to leave. One may go with a crash.
    pub written_devices: BTreeSet<DeviceId>,
    /// Keys have left the stash although the ledger lacks them, so a crash now would lose them.
    pub has_ledger_failed: bool,
    /// How many processes in a row have begun to restore the stashed keys and not taken over.
    pub restorations: u32,
}

impl Stashed for LossRecord {
    const KIND: [u8; 8] = *b"kv-loss ";
}

impl LossRecord {
    pub fn note(&mut self, cause: &str) {
        let message = format!("some values may be lost: {cause}");
        tracing::warn!("{message}");
        self.untold = Some(message);
        self.count += 1;
    }
}
