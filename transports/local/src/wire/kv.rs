//! The messages of a KV session. Values are seldom in them: they pass through the arena.
//!
//! A put or a get takes steps. In each the node lends room for the next few keys, and the client
//! copies and sends `Next`. Any other request ends the batch and gives back what was lent.
//!
//! When clients hold all that the node will lend, a step's values are *streamed* through the socket
//! instead, in `Part`s. The node can take such a step back from a client that stalls. It then
//! offers the same keys again.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tierio_io::arena::Runs;

use super::direct::{DirectRequest, DirectResponse};
use super::tenant::split_stored_name;

/// The longest name of a namespace.
pub const MAX_NAMESPACE_BYTES: usize = 255;
/// The longest key, which is as long as a path.
pub const MAX_KEY_BYTES: usize = 4096;
/// The largest value. A node's memory or a quota may allow less.
pub const MAX_VALUE_BYTES: usize = 2 << 30;
/// The most keys of one call.
pub const MAX_BATCH_KEYS: usize = 1 << 18;
/// The most bytes of one call's keys together.
pub const MAX_BATCH_KEY_BYTES: usize = 48 << 20;
/// The most bytes of streamed values in one message.
pub const PART_BYTES: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
pub enum KvRequest {
    /// Answered by `Lengths`, which stop before the first miss if `until_miss`.
    Lookup {
        batch: Batch,
        until_miss: bool,
    },
    /// Answered by `Values`. `capacities` is empty, or has the size of each key's buffer.
    Get {
        batch: Batch,
        capacities: Vec<usize>,
    },
    /// Answered by `Room`.
    Put(PutRequest),
    Next,
    /// Gives back the last values of a get. It has no answer.
    Release,
    /// These three are answered by `Flags`.
    Delete(Batch),
    Pin(Batch),
    Unpin(Batch),
    /// Answered by `Listed`. The first cursor is 0.
    List {
        namespace: String,
        prefix: Vec<u8>,
        cursor: u64,
    },
    /// Answered by any number of `Waiting`, then `Done`.
    Flush,
    SetQuota {
        namespace: String,
        quota_bytes: Option<u64>,
    },
    /// Answered by `Lost`, which comes soon even if no key has been lost.
    Losses {
        namespace: String,
    },
    Direct(DirectRequest),
    /// Answered by any number of `Waiting`, then `Done`.
    Clear {
        namespace: String,
    },
    Namespaces,
    /// The next bytes of the values that `RoomToStream` has asked for. It has no answer.
    Part(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Answered by the `Flags` that a `Delete` would get now.
    WouldDelete(Batch),
}

impl KvRequest {
    pub fn namespace_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Lookup { batch, .. }
            | Self::Get { batch, .. }
            | Self::Put(PutRequest { batch, .. })
            | Self::Delete(batch)
            | Self::WouldDelete(batch)
            | Self::Pin(batch)
            | Self::Unpin(batch)
            | Self::Direct(DirectRequest::Values { batch, .. }) => Some(&mut batch.namespace),
            Self::List { namespace, .. }
            | Self::SetQuota { namespace, .. }
            | Self::Losses { namespace }
            | Self::Clear { namespace } => Some(namespace),
            Self::Direct(
                DirectRequest::Locate { .. }
                | DirectRequest::Land { .. }
                | DirectRequest::Unchecked { .. }
                | DirectRequest::Descriptor(_)
                | DirectRequest::Register
                | DirectRequest::Report(_),
            ) => None,
            Self::Next | Self::Release | Self::Flush | Self::Namespaces | Self::Part(_) => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct PutRequest {
    pub batch: Batch,
    pub lengths: Vec<usize>,
    pub after: Option<Vec<u8>>,
    pub chain: bool,
    pub ttl: Option<Duration>,
    pub if_absent: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum KvResponse {
    Done,
    Failed(Refusal),
    Waiting,
    Lengths(Vec<Option<usize>>),
    Values(Vec<Option<Runs>>),
    /// What became of the keys of the last step, and room for the next. A key without room needs
    /// no copy.
    Room {
        outcomes: Vec<PutOutcome>,
        room: Vec<Option<Runs>>,
    },
    Flags(Vec<bool>),
    Listed {
        keys: Vec<ListedKey>,
        next_cursor: Option<u64>,
    },
    /// The keys that have left this node since the session last asked, unless that is not known.
    Lost(Option<Vec<Vec<u8>>>),
    Direct(DirectResponse),
    Namespaces(Vec<ListedNamespace>),
    /// Some of the bytes of a step's values, which lie end to end. A step may begin again.
    Part {
        offset: usize,
        total_bytes: usize,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// It stands for `Values`, and has the lengths of those that the parts have brought.
    StreamedValues(Vec<Option<usize>>),
    /// It stands for `Room`. The client sends the values that have a length, and then `Next`.
    RoomToStream {
        outcomes: Vec<PutOutcome>,
        lengths: Vec<Option<usize>>,
    },
}

/// In a pool, each copy of a key counts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedNamespace {
    pub name: String,
    pub keys: u64,
    pub value_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PutOutcome {
    Stored,
    Present,
    NoRoom,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListedKey {
    #[serde(with = "serde_bytes")]
    pub key: Vec<u8>,
    pub len: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Refusal {
    Invalid(String),
    TooLarge(String),
    BufferTooSmall(String),
    Disk(String),
    /// A file's error, with the error number that the mount would give.
    File(i32, String),
}

impl Refusal {
    pub fn cause(&self) -> &str {
        let (Self::Invalid(cause)
        | Self::TooLarge(cause)
        | Self::BufferTooSmall(cause)
        | Self::Disk(cause)
        | Self::File(_, cause)) = self;
        cause
    }

    pub fn buffer_too_small(index: usize, len: usize, capacity: usize) -> Self {
        Self::BufferTooSmall(format!(
            "the value of key {index} of the batch has {len} bytes, and its buffer only {capacity}"
        ))
    }
}

pub fn check_namespace(name: &str) -> Result<(), Refusal> {
    match name.len() {
        0 => Err(Refusal::Invalid("the namespace's name is empty".into())),
        1..=MAX_NAMESPACE_BYTES if name.contains(char::is_control) => {
            Err(Refusal::Invalid(format!("the namespace {name:?} has a control character")))
        }
        1..=MAX_NAMESPACE_BYTES => Ok(()),
        len => Err(Refusal::TooLarge(format!(
            "the namespace's name has {len} bytes, and the limit is {MAX_NAMESPACE_BYTES}"
        ))),
    }
}

/// As [`check_namespace`], for a name that may be a tenant's.
pub fn check_stored_name(name: &str) -> Result<(), Refusal> {
    check_namespace(split_stored_name(name).1)
}

fn check_key(key: &[u8], which: impl Fn() -> String) -> Result<(), Refusal> {
    match key.len() {
        0 => Err(Refusal::Invalid(format!("{} is empty", which()))),
        1..=MAX_KEY_BYTES => Ok(()),
        len => Err(Refusal::TooLarge(format!(
            "{} has {len} bytes, and the limit is {MAX_KEY_BYTES}",
            which()
        ))),
    }
}

/// Keys of one namespace, end to end in one buffer.
#[derive(Clone, Serialize, Deserialize)]
pub struct Batch {
    pub namespace: String,
    /// The client says that a key there never gets other bytes than it had.
    pub is_immutable: bool,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Batch {
    pub fn new(namespace: &str, keys: &[impl AsRef<[u8]>]) -> Self {
        let mut bytes = Vec::with_capacity(keys.iter().map(|key| key.as_ref().len()).sum());
        let ends = keys.iter().map(|key| {
            bytes.extend_from_slice(key.as_ref());
            bytes.len()
        });
        let ends = ends.collect();
        Self { namespace: namespace.into(), is_immutable: false, bytes, ends }
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    /// The batch must have passed [`Self::check`].
    pub fn key(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start..self.ends[index]]
    }

    /// The batch must have passed [`Self::check`].
    pub fn keys(&self) -> Vec<&[u8]> {
        (0..self.count()).map(|index| self.key(index)).collect()
    }

    pub fn check(&self) -> Result<(), Refusal> {
        check_stored_name(&self.namespace)?;
        let (count, bytes) = (self.count(), self.bytes.len());
        if count > MAX_BATCH_KEYS {
            let problem = format!("the batch has {count} keys, and the limit is {MAX_BATCH_KEYS}");
            return Err(Refusal::TooLarge(problem));
        }
        if !self.ends.is_sorted() || self.ends.last().unwrap_or(&0) != &bytes {
            return Err(Refusal::Invalid("the batch's keys do not add up to its bytes".into()));
        }
        for index in 0..count {
            let which = || if count == 1 { "the key".into() } else { format!("key {index}") };
            check_key(self.key(index), which)?;
        }
        if bytes > MAX_BATCH_KEY_BYTES {
            return Err(Refusal::TooLarge(format!(
                "the batch's keys have {bytes} bytes in all, and the limit is {MAX_BATCH_KEY_BYTES}"
            )));
        }
        Ok(())
    }

    /// `what` names the things that there must be one of for each key.
    pub fn check_one_each(&self, count: usize, what: &str) -> Result<(), Refusal> {
        if count == self.count() {
            return Ok(());
        }
        let keys = self.count();
        Err(Refusal::Invalid(format!("the batch has {keys} keys but {count} {what}")))
    }
}

impl PutRequest {
    pub fn check(&self) -> Result<(), Refusal> {
        self.batch.check()?;
        self.batch.check_one_each(self.lengths.len(), "values")?;
        if let Some(after) = &self.after {
            check_key(after, || "the key given as `after`".into())?;
            if !self.chain {
                return Err(Refusal::Invalid("`after` continues a chain, so needs `chain`".into()));
            }
        }
        if self.ttl.is_some_and(|ttl| ttl.is_zero()) {
            return Err(Refusal::Invalid("the TTL is zero; give none to keep a value".into()));
        }
        self.check_lengths(MAX_VALUE_BYTES, || "the limit".into())
    }

    pub fn check_lengths(
        &self,
        limit_bytes: usize,
        limit_name: impl FnOnce() -> String,
    ) -> Result<(), Refusal> {
        let Some(index) = self.lengths.iter().position(|&len| len > limit_bytes) else {
            return Ok(());
        };
        let which =
            if self.lengths.len() == 1 { "the value".into() } else { format!("value {index}") };
        let (len, limit_name) = (self.lengths[index], limit_name());
        Err(Refusal::TooLarge(format!(
            "{which} has {len} bytes, and {limit_name} is {limit_bytes}"
        )))
    }
}
