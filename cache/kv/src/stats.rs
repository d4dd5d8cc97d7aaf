//! What `stats` shows of KV.

use tierio_local::report::{KvEvents, KvStats, NamespaceStats};
use tierio_local::wire::tenant::split_stored_name;
use tierio_types::counter::Counter;

use crate::Kv;
use crate::disk::Disk;

/// What has become of clients' requests. These are counted outside the index's lock.
#[derive(Default)]
pub struct Events {
    pub lookup_hits: Counter,
    pub lookup_misses: Counter,
    pub memory_hits: Counter,
    pub disk_hits: Counter,
    pub misses: Counter,
    pub puts: Counter,
    pub refused_puts: Counter,
}

/// Internal namespaces begin with a NUL, which no client can use.
fn is_hidden(name: &str) -> bool {
    name.starts_with('\0')
}

impl Kv {
    /// The namespaces of a tenant or of the node's owner, by the names that their clients know.
    pub fn namespaces(&self, tenant: Option<&str>) -> Vec<NamespaceStats> {
        let index = self.index();
        let all = index.table().namespaces.all().filter(|one| !is_hidden(&one.name));
        let own = all.filter(|one| split_stored_name(&one.name).0 == tenant);
        Vec::from_iter(own.map(|namespace| NamespaceStats {
            name: split_stored_name(&namespace.name).1.into(),
            keys: namespace.keys as u64,
            value_bytes: namespace.value_bytes as u64,
            quota_bytes: namespace.quota_bytes.map(|bytes| bytes as u64),
        }))
    }

    /// The tenants that this node serves.
    pub fn tenants(&self) -> Vec<String> {
        self.index().table().namespaces.accounts.served().map(|(name, ..)| name.into()).collect()
    }

    /// The connections and latencies are left for whoever serves the clients to fill in.
    pub fn stats(&self) -> KvStats {
        let namespaces = self.namespaces(None);
        let (index, heap) = (self.index(), &self.memory.values);
        let events = KvEvents {
            lookup_hits: self.events.lookup_hits.get(),
            lookup_misses: self.events.lookup_misses.get(),
            memory_hits: self.events.memory_hits.get(),
            disk_hits: self.events.disk_hits.get(),
            misses: self.events.misses.get(),
            puts: self.events.puts.get(),
            refused_puts: self.events.refused_puts.get(),
            evictions: index.evictions(),
            expirations: index.expirations(),
        };
        let hidden = index.table().namespaces.all().filter(|one| is_hidden(&one.name));
        let hidden_keys: usize = hidden.map(|namespace| namespace.keys).sum();
        let of_disk = |count: fn(&Disk) -> u64| self.disk().map_or(0, |disk| count(disk));
        KvStats {
            keys: (index.table().len() - hidden_keys) as u64,
            value_bytes: index.value_bytes() as u64,
            pinned_keys: index.pinned_keys() as u64,
            memory_bytes: heap.used_bytes() as u64,
            lent_bytes: heap.lent_bytes() as u64,
            index_bytes: index.memory_bytes() as u64,
            unwritten_bytes: index.backlog().bytes() as u64,
            disk_bytes: of_disk(|disk| disk.mirrors.as_ref().map_or(0, |one| one.lent_bytes())),
            read_bytes: of_disk(|disk| disk.store.read_bytes.get()),
            written_bytes: of_disk(|disk| disk.written_bytes.get()),
            rewritten_bytes: of_disk(|disk| disk.rewritten_bytes.get()),
            events,
            namespaces,
            ..KvStats::default()
        }
    }
}
