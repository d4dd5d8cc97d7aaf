//! KV in a pool: the replication protocol, wrapped around the node's own [`Kv`].
//!
//! The protocol is in `tierio-replication`, and does no I/O. Here it gets its `host`: the node's
//! index, the connections and a file for its journal. The rest is what the protocol need not know
//! of, such as how bytes are pulled into the arena, pins, listings and directories.
//!
//! [`ReplicatedKv`] is the side that acts for this node's clients, and on a node that has never had
//! a pool it only passes their requests on. [`Replica`] is the side that answers other nodes.
//! Listings, pins, direct reads and a [`MemberDrain`] are built on the two, each as a type of its own.
//! Start with [`KvSession`], and follow a put into `querying` and `sharing`.

mod copies;
mod deleting;
mod directories;
mod draining;
mod flushing;
mod host;
mod listing;
mod messages;
mod pins;
mod pull;
mod querying;
mod serving;
mod session;
mod sharing;
mod zero_copy;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tierio_io::stash::Stash;
use tierio_kv::Kv;
use tierio_local::report::KvStats;
use tierio_replication::Replicator;
use tierio_types::timer::Timer;
use tierio_types::version::Role;

use crate::Pool;
use copies::ReadCounts;
pub use directories::{DIRECTORIES, marker_of};
pub use draining::MemberDrain;
pub use flushing::Flushes;
use host::NodeHost;
pub use listing::names_in_pool;
pub(crate) use messages::KvCall;
pub use messages::{KeyWrite, QueryPurpose, RemoteValue, Resolution};
pub(crate) use serving::Replica;
pub use session::KvSession;
pub use sharing::PRIVATE_FOR;
pub use tierio_replication::Effect;
pub use zero_copy::ValueLocator;

/// The timers of whole batches, including the client's copying.
#[derive(Default)]
struct Timers {
    get: Timer,
    put: Timer,
    lookup: Timer,
}

pub struct ReplicatedKv {
    pub local: Arc<Kv>,
    pub flushes: Flushes,
    /// This is set if the node has a pool, or has had one.
    replicator: OnceLock<Arc<Replicator<NodeHost>>>,
    remote_reads: ReadCounts,
    sessions: AtomicUsize,
    timers: Timers,
}

/// What other members have yet to get from this node.
#[derive(Default)]
pub struct ReplicationBacklog {
    pub owed_changes: u64,
    pub under_replicated_values: u64,
    pub is_draining: bool,
}

impl ReplicatedKv {
    pub fn new(local: Arc<Kv>, stash: &Stash) -> Arc<Self> {
        let flushes = Flushes::inherit(stash);
        let (replicator, remote_reads, sessions, timers) = Default::default();
        Arc::new(Self { local, flushes, replicator, remote_reads, sessions, timers })
    }

    /// Blocks while it reads the journal. A node that has been in a pool calls this even without
    /// one, so that the pool learns of what changes meanwhile.
    pub fn start_replicating(
        self: &Arc<Self>,
        directory: &Path,
        pool: Option<&Arc<Pool>>,
    ) -> io::Result<()> {
        let replicator = host::start(self, directory, pool)?;
        assert!(self.replicator.set(replicator).is_ok(), "a node starts once");
        Ok(())
    }

    /// Whether changes have to be shared, now or once the node has its pool again.
    pub fn is_replicated(&self) -> bool {
        self.replicator.get().is_some()
    }

    /// The pool, if the node has members to use.
    pub fn pool(&self) -> Option<&Arc<Pool>> {
        self.replicator.get()?.host().pool.as_ref()
    }

    /// The role of a value that has just been written here.
    pub fn first_role(&self) -> Role {
        if self.pool().is_some() { Role::Owed } else { Role::Kept }
    }

    pub fn backlog(&self) -> ReplicationBacklog {
        let (Some(replicator), Some(pool)) = (self.replicator.get(), self.pool()) else {
            return ReplicationBacklog::default();
        };
        let (progress, due) = (replicator.progress(), self.local.index().versions().due_count());
        let has_too_few = progress.staying_members < pool.settings.replicas;
        ReplicationBacklog {
            owed_changes: progress.untold_changes + due as u64,
            under_replicated_values: match progress.is_staying_member && has_too_few {
                true => self.local.stats().keys,
                // Until repair has listed them, it is only known that there may be some.
                false => (progress.pending_values + due).max((!progress.is_repaired).into()) as u64,
            },
            is_draining: progress.is_leaving,
        }
    }

    pub fn stats(&self) -> KvStats {
        KvStats {
            connections: self.sessions.load(Ordering::Relaxed) as u64,
            get_latency: self.timers.get.latency(),
            put_latency: self.timers.put.latency(),
            lookup_latency: self.timers.lookup.latency(),
            ..self.local.stats()
        }
    }
}
