//! The pool: other nodes' memory and disks as one more tier.
//!
//! Nodes learn of one another through `discovery`, and each keeps connections to all the others. No
//! member is in charge: every node ranks the members for an item by the same hash (`ring`),
//! and the first few that are up are that item's replicas. A member that is down is passed over, so
//! its loss costs a miss at worst.
//!
//! Two things are built on that. Blocks of files never change, so `blocks` only has to see that the
//! origin is read once. KV values do change, so [`ReplicatedKv`] runs the protocol of `tierio-
//! replication` around the node's own KV. Start with `ring`, then whichever of the two you are
//! after.

mod blocks;
mod discovery;
mod identity;
pub mod kv;
mod members;
mod messages;
mod orders;
mod ring;
mod service;
mod settings;
mod stats;
mod zero_copy;

use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use tierio_net::{Endpoint, NicSet};
use tierio_store::memory::Memory;
use tierio_types::counter::Counter;

pub use discovery::EtcdAccess;
use discovery::Watcher;
pub use identity::is_saved as has_been_joined;
pub use kv::{KvSession, ReplicatedKv};
use members::Members;
pub use orders::{FleetOrder, Follower, MemberProgress};
use ring::Ring;
pub use service::PoolService;
pub use settings::{Discovery, PoolSettings};
pub use zero_copy::{ClientBuffers, RegisteredBuffer};

pub struct Pool {
    blocks: blocks::SharedBlocks,
    pub kv_hits: Counter,
    settings: PoolSettings,
    endpoint: Arc<Endpoint>,
    members: Arc<Members>,
    watcher: OnceLock<Watcher>,
}

impl Pool {
    fn new(
        settings: PoolSettings,
        directory: &Path,
        capacity_bytes: u64,
        nics: Option<Arc<NicSet>>,
        memory: &Memory,
        service: Weak<PoolService>,
    ) -> Arc<Self> {
        let identity = identity::of(directory, capacity_bytes);
        let endpoint = Endpoint::new(settings.net.clone(), identity, nics, service);
        Arc::new(Self {
            blocks: blocks::SharedBlocks::new(memory.capacity_blocks()),
            kv_hits: Counter::default(),
            members: Members::new(endpoint.clone()),
            watcher: OnceLock::new(),
            settings,
            endpoint,
        })
    }

    /// Blocks while it begins to listen.
    pub fn start(&self, directory: &Path) -> io::Result<()> {
        self.endpoint.listen()?;
        let address = self.endpoint.address();
        address.iter().for_each(|address| tracing::info!("listening on {address}"));
        tracing::info!("lanes: {}", self.lanes());
        if let Some(discovery) = self.settings.members.clone() {
            let (access, is_dns) =
                (self.settings.etcd.clone(), matches!(discovery, Discovery::Dns { .. }));
            let watcher =
                Watcher::start(discovery, access, address, directory.join("members.json"));
            tokio::spawn(self.members.clone().follow(watcher.address_list(), is_dns));
            let _ = self.watcher.set(watcher);
        }
        Ok(())
    }

    pub async fn leave(&self) {
        if let Some(watcher) = self.watcher.get() {
            watcher.leave().await;
        }
    }

    /// Whether the node was told where to find members. If not, it only serves others.
    pub fn has_members(&self) -> bool {
        self.settings.members.is_some()
    }

    /// The members as they are now. Just after the start it waits for the first word from each.
    async fn ring(&self) -> Ring {
        Ring::new(&*self.members.membership().await, self.settings.replicas)
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    pub fn instance(&self) -> u64 {
        self.endpoint.identity.instance
    }

    fn timeout(&self) -> Duration {
        self.settings.net.timeout
    }
}
