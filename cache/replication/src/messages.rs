//! What nodes say to one another.

use serde::{Deserialize, Serialize};
use tierio_types::version::{KvVersion, Versioned};

use crate::journal::{ChangeRun, Heads, Page};
use crate::voids::VoidedNamespaces;

pub type Key = serde_bytes::ByteBuf;

/// What a node says of itself in each exchange of changes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Status {
    pub instance: u64,
    /// Rises whenever the rest changes, since messages may overtake one another.
    pub serial: u64,
    /// A hash of the members that it places keys on, if it uses any.
    pub view: Option<u64>,
    /// The namespaces in which it reads its own copies without asking.
    pub read_locally: VoidedNamespaces,
    /// How often it has lost copies that others could give it again.
    pub losses: u64,
    pub is_leaving: bool,
}

/// A member as a writer knew it before an offer. It still has what it took unless this has changed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Intact {
    pub instance: u64,
    pub losses: u64,
}

/// Asks for the changes that the caller lacks.
#[derive(Serialize, Deserialize)]
pub struct Pull {
    pub status: Status,
    pub heads: Heads,
    /// The two may have been out of touch, so the other node is to catch up in its turn.
    pub is_greeting: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Pulled {
    pub status: Status,
    pub clock: KvVersion,
    pub page: Page,
    /// With the last page, the epoch of the journal that the caller now has all of.
    pub complete_at: Option<u64>,
}

/// Has the other node learn a writer's changes up to `head`. It pulls any that `run` lacks.
#[derive(Serialize, Deserialize)]
pub struct Push {
    pub status: Status,
    pub run: ChangeRun,
    pub head: u64,
    pub must_last: bool,
    /// The other node passes the changes on to those that read these namespaces locally.
    pub relay: VoidedNamespaces,
}

#[derive(Serialize, Deserialize)]
pub struct Pushed {
    pub status: Status,
    pub is_saved: bool,
    /// The namespaces that any of its peers reads locally.
    pub read_by_peers: VoidedNamespaces,
}

/// Comes with each call about copies. The answer may only show copies that are current as far as
/// the caller's journal went at the start of `epoch`, since the caller is about to forget that.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CallingNode {
    pub instance: u64,
    pub epoch: u64,
}

/// What one node knows of a key.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct KeyReport<D> {
    pub found: Option<Versioned<D>>,
    /// Older versions than this are void.
    pub voided: KvVersion,
    /// The journal has a change of this very key.
    pub was_changed: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Reports<D> {
    pub clock: KvVersion,
    /// The epoch of the node's journal. What it has forgotten is in no report.
    pub epoch: u64,
    pub keys: Vec<KeyReport<D>>,
}

/// What a write does to the key's other values.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Effect {
    /// It only makes another copy.
    Copies,
    /// Any other value of the key has the same bytes, so none is outdated.
    Adds,
    /// No other value is known, though one could lie where nobody looks.
    MayReplace,
    Replaces,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Write<D> {
    pub key: Key,
    pub version: KvVersion,
    /// A delete has none.
    pub value: Option<D>,
    pub effect: Effect,
}

/// Asks a member to keep values. It calls back for the bytes of those that it lacks.
#[derive(Serialize, Deserialize)]
pub struct Offer<D, C> {
    pub namespace: String,
    pub writes: Vec<Write<D>>,
    pub chain: Option<C>,
    /// The view under which the member is their replica.
    pub view: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Taken {
    /// The member has the value, or knows that it is outdated.
    Yes,
    NoRoom,
    NotNow,
}
