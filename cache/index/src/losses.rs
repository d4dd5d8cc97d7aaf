//! What the next flush has to report, even if it comes to another process.

use serde::{Deserialize, Serialize};
use tierio_io::stash::Stashed;

#[derive(Default, Serialize, Deserialize)]
pub struct Losses {
    /// Why values may have been lost since the last flush.
    pub untold: Option<String>,
    /// Neither the disk nor the stash has some change, so a crash now would lose it.
    pub has_unstashed_changes: bool,
    /// How many processes in a row have begun to restore the stashed keys and not taken over.
    pub restorations: u32,
}

impl Stashed for Losses {
    const KIND: [u8; 8] = *b"kv-loss ";
}

impl Losses {
    pub fn note(&mut self, cause: &str) {
        let message = format!("some values may be lost: {cause}");
        tracing::warn!("{message}");
        self.untold = Some(message);
    }
}
