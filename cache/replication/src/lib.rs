//! The protocol that replicates KV among the nodes of a pool.
//!
//! This crate does no I/O, reads no clock and starts no task. Its procedures are futures that reach
//! the network, the node's values and the time through a [`Host`]. `tierio-pool` is the real host.
//! The other is in `simulation`, which runs the same code on virtual time, with seeded faults.
//!
//! Two things are kept apart: where a value is, and whether it is current.
//!
//! **Where it is** follows from hashing. A key's first few members that are up are its *replicas*
//! (`ring`). A writer offers them the value (`copying`), and when the members change, those that
//! have it offer it to its new replicas (`repair`). A mistake here costs a miss at worst.
//!
//! **Whether it is current** does not depend on where it is. Every write that may outdate a value
//! is a *change* in a `journal`, of which each node keeps a copy on its disk. A node drops whatever
//! its journal outdates, so a copy is safe wherever it lies, once its node has caught up
//! (`gossip`). The journal is bounded. A node that has missed changes which the others have
//! forgotten drops all that they might have outdated.
//!
//! Changes reach most nodes a moment after their write returns. To hide that, a writer first tells
//! the replicas and one more member, the *witness*, and a reader asks these (`reading`). That works
//! while both have the same *view* of who is up. So nodes announce each new view before they read
//! under it, and a writer also tells those whose view is not its own (`peers`). A node that reads
//! an *immutable* namespace without asking announces that in the same way.
//!
//! None of that helps a reader that the writer cannot reach. So a change also needs a `majority` of
//! the members, and a node that cannot hear from half of them reads only immutable namespaces.
//!
//! Start with [`Replicator`], then `journal`.

mod copying;
mod flush;
mod gossip;
mod handover;
mod host;
mod journal;
mod majority;
mod messages;
mod peers;
pub mod placement;
mod reading;
mod repair;
mod replicator;
mod ring;
mod safeguards;
mod shifts;
#[cfg(test)]
mod simulation;
mod telling;
mod uncommitted;
mod voids;

pub use gossip::{JournalScreen, Ticket};
pub use handover::Handover;
pub use host::{Fetched, Host, Listed, MemberListing, Network, ReplicaStore, Settlement, Slot};
pub use journal::{Journal, Limits, MAX_CHANGE_BYTES, MAX_WRITER_BYTES, Page, Saving};
pub use majority::{PauseWatch, RETURNS_WITHIN};
pub use messages::{
    CallingNode, Effect, Intact, Key, KeyReport, Offer, Pull, Pulled, Push, Pushed, Reports, Taken,
    Write,
};
pub use reading::{Remote, Resolution};
pub use replicator::{Progress, ReplicationSettings, Replicator};
pub use voids::{NamespaceVoids, Voids};
