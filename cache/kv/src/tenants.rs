//! Giving a tenant its memory and budget, and taking them away.

use std::io;
use std::sync::Arc;

use tierio_index::Budget;
use tierio_io::arena::{Arena, Heap};
use tierio_local::report::TenantStats;
use tierio_local::wire::kv::Refusal;
use tierio_local::wire::tenant::{split_stored_name, stored_name};

use crate::Kv;

/// One tenant's part of a node's KV.
pub struct TenantKv<'a> {
    pub kv: &'a Kv,
    pub name: &'a str,
}

impl TenantKv<'_> {
    /// Memory that nobody has had before.
    pub fn new_heap(memory_bytes: usize) -> io::Result<Arc<Heap>> {
        let arena = Arena::new(memory_bytes)?;
        arena.interleave();
        Ok(Heap::untrusted(arena))
    }

    /// The heap that it has, from an earlier call or an earlier process.
    pub fn heap(&self) -> Option<Arc<Heap>> {
        let index = self.kv.index();
        Some(index.heap_for(&stored_name(self.name, "")).clone()).filter(|heap| heap.is_untrusted())
    }

    /// Evicts down to the budget. With another heap, the values that only memory has are lost.
    pub fn set_budget(&self, heap: Arc<Heap>, disk_bytes: usize) {
        let has_account = self.kv.index().set_budget(self.name, Some(Budget { heap, disk_bytes }));
        assert!(has_account, "accounts are kept for as many tenants as a node may have");
        self.kv.wake_writer();
    }

    /// As [`Self::set_budget`], but first lets the disk take the values that are in another heap.
    pub async fn move_to(&self, heap: Arc<Heap>, disk_bytes: usize) {
        let old = self.heap();
        if old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, &heap)) && self.stats().keys > 0 {
            old.into_iter().for_each(|old| self.set_budget(old, disk_bytes));
            self.kv.write_and_sync().await;
        }
        self.set_budget(heap, disk_bytes);
    }

    /// Deletes the tenant's keys and quotas from this node for good, and frees its memory.
    pub async fn remove(&self) -> Result<(), Refusal> {
        let is_own = |namespace: &str| split_stored_name(namespace).0 == Some(self.name);
        for namespace in self.kv.namespaces(Some(self.name)) {
            self.kv.quotas.set(stored_name(self.name, &namespace.name), None).await?;
        }
        self.kv.clear_all(&stored_name(self.name, ""), is_own).await?;
        self.kv.index().set_budget(self.name, None);
        Ok(())
    }

    /// Its settings and what its clients have done are left for whoever serves them to fill in.
    pub fn stats(&self) -> TenantStats {
        let namespaces = self.kv.namespaces(Some(self.name));
        let index = self.kv.index();
        let accounts = &index.table().namespaces.accounts;
        let Some(account) = accounts.find(Some(self.name)).map(|id| &accounts[id]) else {
            return TenantStats::default();
        };
        TenantStats {
            memory_used_bytes: account.budget.as_ref().map_or(0, |it| it.heap.used_bytes() as u64),
            keys: account.keys as u64,
            value_bytes: namespaces.iter().map(|one| one.value_bytes).sum(),
            pinned_bytes: account.pinned_bytes as u64,
            evictions: account.evictions,
            namespaces,
            ..TenantStats::default()
        }
    }
}
