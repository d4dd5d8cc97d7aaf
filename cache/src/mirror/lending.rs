//! How files and KV share the disk budget.
//!
//! Either may use whatever is free. When nothing is, each can win back up to half from the other.

use std::sync::{Arc, Weak};

use async_trait::async_trait;

use super::Mirrors;
use super::index::{Index, map_cost};
use crate::object::{BLOCK_BYTES, Object};

#[async_trait]
pub trait Borrower: Send + Sync {
    /// Repays some of its loan if the mirrors are still short of `needed_bytes` when its turn has
    /// come. Returns whether asking again may help.
    async fn give_back(&self, needed_bytes: u64) -> bool;
}

/// The most that KV can have while the mirrors hold what they do.
pub fn lendable_bytes(capacity_bytes: u64, index: &Index) -> u64 {
    let kept_bytes = index.used_bytes.min(capacity_bytes / 2).max(index.pinned_bytes);
    capacity_bytes.saturating_sub(kept_bytes)
}

impl Mirrors {
    pub fn set_borrower(&self, borrower: Weak<dyn Borrower>) {
        let _ = self.borrower.set(borrower);
    }

    pub fn lendable_bytes(&self) -> u64 {
        lendable_bytes(self.capacity_bytes, &self.index.lock())
    }

    pub fn lent_bytes(&self) -> u64 {
        self.index.lock().lent_bytes
    }

    pub async fn lend(self: &Arc<Self>, bytes: u64) -> bool {
        let mut evicted = Vec::new();
        let is_lent = {
            let mut index = self.index.lock();
            let lent_bytes = index.lent_bytes + bytes;
            let has_room = lent_bytes <= lendable_bytes(self.capacity_bytes, &index)
                && index.shrink_to(self.capacity_bytes - lent_bytes, None, &mut evicted);
            index.lent_bytes += if has_room { bytes } else { 0 };
            has_room
        };
        if !evicted.is_empty() {
            let removal = self.blocking(move |this| this.remove_evicted(&evicted));
            self.health.unless_hung(&self.health.overdue_writes, removal).await;
        }
        is_lent
    }

    pub fn repay(&self, bytes: u64) {
        self.index.lock().lent_bytes -= bytes;
    }

    pub(super) fn limit_bytes(&self, index: &Index) -> u64 {
        let while_full = index.limit_while_full.filter(|_| self.health.is_full());
        (self.capacity_bytes - index.lent_bytes).min(while_full.unwrap_or(u64::MAX))
    }

    /// Whether that much more would evict a file, though KV has some of the budget.
    pub fn is_short_of(&self, needed_bytes: u64) -> bool {
        let index = self.index.lock();
        index.lent_bytes > 0
            && index.used_bytes + needed_bytes + index.lent_bytes > self.capacity_bytes
    }

    /// Only then does KV lose values to files.
    pub fn has_lent_over_half(&self) -> bool {
        self.lent_bytes() > self.capacity_bytes / 2
    }

    /// Asks KV for the room of a block of `object`.
    pub(super) async fn call_in_loans(&self, object: &Object) {
        let needed_bytes = map_cost(object) + BLOCK_BYTES as u64;
        while self.is_short_of(needed_bytes)
            && let Some(borrower) = self.borrower.get().and_then(Weak::upgrade)
        {
            // A task of its own, since it must not be dropped half way with the command that asked.
            let asking = tokio::spawn(async move { borrower.give_back(needed_bytes).await });
            if !asking.await.unwrap_or(false) {
                return;
            }
        }
    }
}
