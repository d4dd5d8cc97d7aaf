//! What nodes say to one another about keys.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tierio_index::ValueInfo;
use tierio_local::wire::kv::{MAX_KEY_BYTES, MAX_VALUE_BYTES, check_stored_name};
use tierio_net::{ConnectionPool, MAX_HEAD_BYTES};
use tierio_policy::Slot;
use tierio_replication::{CallingNode, Intact, Offer, Pull, Push, Remote, Write};
use tierio_types::version::KvVersion;

use super::DIRECTORIES;

/// The most bytes that a call or its answer spends on one key, besides the key itself.
const ITEM_BYTES: usize = 96;
/// The part of a message's head that is for keys. The rest is for the namespace and a parent.
pub const ITEMS_BYTES: usize = MAX_HEAD_BYTES - (8 << 10);

pub type KeyBytes = tierio_replication::Key;
pub type KeyWrite = Write<ValueInfo>;
pub type KeyOffer = Offer<ValueInfo, Chain>;
pub type RemoteValue = Remote<ValueInfo, Arc<ConnectionPool>>;
pub type Resolution = tierio_replication::Resolution<ValueInfo, Arc<ConnectionPool>>;

/// Says that an offer's values are a chain, and which key that follows.
#[derive(Clone, Serialize, Deserialize)]
pub struct Chain(pub Option<KeyBytes>);

#[derive(Serialize, Deserialize)]
pub enum KvCall {
    /// The protocol's own calls, which have the protocol's answers.
    Pull(Pull),
    Push(Push),
    Query {
        caller: CallingNode,
        namespace: String,
        keys: Vec<KeyBytes>,
        purpose: QueryPurpose,
    },
    Offer(KeyOffer),
    /// Answered with whether each part is there, and if all are, with their bytes end to end. A
    /// `caller` is given by a replica that takes the values, and not by a reader.
    Read {
        caller: Option<CallingNode>,
        namespace: String,
        parts: Vec<ValuePart>,
    },
    /// Answered with why it failed, if it did.
    Flush(Intact),
    /// Answered with whether each applied.
    Pin {
        namespace: String,
        keys: Vec<KeyBytes>,
        client: u64,
        action: PinAction,
    },
    EndPins {
        client: u64,
    },
    /// Answered with a [`NamePage`].
    List {
        namespace: String,
        scope: ListScope,
        from: Slot,
    },
    /// Answered with the first few namespaces whose names come after this one.
    Namespaces {
        after: String,
    },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum QueryPurpose {
    /// The query does not count as a use of the key.
    Look,
    /// The key is held for the get that will follow.
    Lookup,
    Put,
    /// The query is for the file whose close others wait for, so it waits for no close itself.
    Publish,
    /// See [`tierio_kv::ClosedKeys`].
    Closing {
        handle: u64,
        timeout: Duration,
    },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum PinAction {
    Pin,
    Unpin,
    /// Pins the value unless the client has a pin on it already.
    Keep,
}

#[derive(Serialize, Deserialize)]
pub struct ValuePart {
    pub key: KeyBytes,
    pub version: KvVersion,
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum ListScope {
    Prefix(KeyBytes),
    /// Lists the names in a directory. Those of subdirectories end in a slash.
    Directory(String),
}

#[derive(Serialize, Deserialize)]
pub struct NamePage {
    pub names: Vec<KeyBytes>,
    pub next: Option<Slot>,
}

impl KvCall {
    pub fn is_sound(&self) -> bool {
        let is_key = |key: &KeyBytes| (1..=MAX_KEY_BYTES).contains(&key.len());
        let (namespace, is_sound) = match self {
            Self::Query { namespace, keys, .. } | Self::Pin { namespace, keys, .. } => {
                (namespace, keys.iter().all(is_key))
            }
            Self::Read { namespace, parts, .. } => {
                let fits = |part: &ValuePart| part.offset.max(part.len) <= MAX_VALUE_BYTES;
                (namespace, parts.iter().all(|part| is_key(&part.key) && fits(part)))
            }
            Self::Offer(Offer { namespace, writes, .. }) => {
                (namespace, writes.iter().all(|write| is_key(&write.key) && write.value.is_some()))
            }
            Self::List { namespace, .. } => (namespace, true),
            Self::Pull(_)
            | Self::Push(_)
            | Self::Flush(_)
            | Self::EndPins { .. }
            | Self::Namespaces { .. } => return true,
        };
        is_sound && (namespace == DIRECTORIES || check_stored_name(namespace).is_ok())
    }
}

pub fn item_bytes(key: &[u8]) -> usize {
    key.len() + ITEM_BYTES
}

/// Cuts `items` into runs that each fit one call.
pub fn per_call<'k, T>(items: &[T], key_of: impl Fn(&T) -> &'k [u8]) -> Vec<&[T]> {
    let mut bytes = 0;
    let fits = |first: &T, next: &T| {
        bytes += item_bytes(key_of(first));
        let fits = bytes + item_bytes(key_of(next)) <= ITEMS_BYTES;
        bytes *= usize::from(fits);
        fits
    };
    items.chunk_by(fits).collect()
}

#[cfg(test)]
mod tests {
    use tierio_replication::{Effect, KeyReport};
    use tierio_store::extents::FileFields;
    use tierio_types::version::Versioned;

    use super::*;
    use crate::messages::{PeerRequest, decode};

    #[test]
    fn no_key_takes_more_of_a_head_than_is_allowed_for() {
        let version = KvVersion { time_us: u64::MAX, writer: u32::MAX };
        let (uid, gid, modified) = (u32::MAX, u32::MAX, (i64::MIN, u32::MAX));
        let file = Some(FileFields { mode: u16::MAX, uid, gid, modified });
        let value = ValueInfo { len: MAX_VALUE_BYTES, expires_at_ms: Some(u64::MAX), file };
        let found = Some(Versioned { version, value });
        let report = KeyReport { found, voided: version, was_changed: true };
        assert!(postcard::to_stdvec(&report).unwrap().len() <= ITEM_BYTES);

        let effect = Effect::Replaces;
        let change =
            |len| KeyWrite { key: vec![0; len].into(), version, value: Some(value), effect };
        let changes: Vec<_> = (0..5000).map(|at| change([1, MAX_KEY_BYTES][at / 3000])).collect();
        let places: Vec<_> = (0..changes.len()).collect();
        let calls = per_call(&places, |&at| &changes[at].key);
        assert_eq!(calls.concat(), places);
        for call in calls {
            let writes = call.iter().map(|&at| changes[at].clone()).collect();
            let (namespace, chain) =
                ("n".repeat(255), Some(Chain(Some(change(MAX_KEY_BYTES).key))));
            let offer = Offer { namespace, writes, chain, view: u64::MAX };
            let request = PeerRequest::Kv(KvCall::Offer(offer));
            assert!(postcard::to_stdvec(&request).unwrap().len() <= MAX_HEAD_BYTES);
        }
    }

    #[test]
    fn mangled_requests_are_refused_or_decode_to_what_they_spell() {
        let (mut random, version) = (fastrand::Rng::with_seed(1), KvVersion::default());
        let parts =
            vec![ValuePart { key: b"key".to_vec().into(), version, offset: 5, len: 1 << 20 }];
        let whole = postcard::to_stdvec(&PeerRequest::Kv(KvCall::Read {
            caller: None,
            namespace: "n".into(),
            parts,
        }));
        let (whole, mut refused) = (whole.unwrap(), 0);
        for _ in 0..100_000 {
            let mut bytes = whole.clone();
            bytes.resize_with(random.usize(1..64), || random.u8(..));
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                bytes[at] = [random.u8(..8), random.u8(..)][random.usize(..2)];
            }
            match decode::<PeerRequest>(&bytes) {
                Ok(request) => assert!(postcard::to_stdvec(&request).unwrap().len() <= bytes.len()),
                Err(_) => refused += 1,
            }
        }
        assert!((1000..99_000).contains(&refused), "{refused}");
    }
}
