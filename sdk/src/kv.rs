//! A namespace, and the calls on it that move no values.

use std::sync::Arc;

use tierio_local::wire::kv::{Batch, KvRequest, KvResponse, ListedNamespace};

use crate::session::{NodeSession, SessionError, SessionResult, protocol_error, stopped};
use crate::{Error, Node, Result};

/// The keys of one namespace. A call on many keys has a result for each, in their order.
#[derive(Clone)]
pub struct Kv {
    pub(crate) node: Node,
    namespace: Arc<str>,
    is_immutable: bool,
}

/// One key of a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyInfo {
    /// The key.
    pub key: Vec<u8>,
    /// The length of its value.
    pub len: usize,
}

/// One namespace of a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NamespaceInfo {
    /// The name.
    pub name: String,
    /// How many keys it has. In a pool, each copy counts.
    pub keys: u64,
    /// The bytes of their values.
    pub value_bytes: u64,
}

impl Node {
    /// The namespaces that have keys on the node, or on a member of its pool that is up, sorted.
    pub fn namespaces(&self) -> Result<Vec<NamespaceInfo>> {
        let describe =
            |ListedNamespace { name, keys, value_bytes }| NamespaceInfo { name, keys, value_bytes };
        self.call(|session| match session.ask(&KvRequest::Namespaces)? {
            KvResponse::Namespaces(all) => Ok(all.into_iter().map(describe).collect()),
            _ => Err(protocol_error()),
        })
    }
}

fn flags(session: &mut NodeSession, request: &KvRequest) -> SessionResult<Vec<bool>> {
    match session.ask(request)? {
        KvResponse::Flags(flags) => Ok(flags),
        _ => Err(protocol_error()),
    }
}

impl Kv {
    pub(crate) fn new(node: Node, namespace: &str) -> Self {
        Self { node, namespace: namespace.into(), is_immutable: false }
    }

    /// Says that a key here always stands for the same bytes, as a hash of its content does. In a
    /// pool, a hit on the node itself then asks no other, and a value that is read often is kept
    /// where it is read. Deletes still hold, but wait for every node that reads in this way.
    #[must_use]
    pub fn immutable(self) -> Self {
        Self { is_immutable: true, ..self }
    }

    pub(crate) fn unchecked_batch(&self, keys: &[impl AsRef<[u8]>]) -> Batch {
        let mut batch = Batch::new(&self.namespace, keys);
        batch.is_immutable = self.is_immutable;
        batch
    }

    pub(crate) fn batch(&self, keys: &[impl AsRef<[u8]>]) -> Result<Batch> {
        let batch = self.unchecked_batch(keys);
        batch.check().map_err(Error::refused)?;
        Ok(batch)
    }

    /// The namespace's name.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    fn lookup(&self, keys: &[impl AsRef<[u8]>], until_miss: bool) -> Result<Vec<Option<usize>>> {
        let request = KvRequest::Lookup { batch: self.batch(keys)?, until_miss };
        self.node.call(|session| match session.ask(&request)? {
            KvResponse::Lengths(lengths) => Ok(lengths),
            _ => Err(protocol_error()),
        })
    }

    /// The length of each value. Like every lookup, it holds the keys that it finds for a few
    /// seconds, so that they are still there to load.
    pub fn lengths(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Option<usize>>> {
        self.lookup(keys, false)
    }

    /// Whether the key has a value.
    pub fn exists(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        Ok(self.longest_prefix(&[key])? == 1)
    }

    /// Whether each key has a value.
    pub fn exists_many(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        Ok(self.lengths(keys)?.iter().map(Option::is_some).collect())
    }

    /// How many keys, from the first on, have a value.
    pub fn longest_prefix(&self, keys: &[impl AsRef<[u8]>]) -> Result<usize> {
        Ok(self.lookup(keys, true)?.len())
    }

    /// Returns whether the key had a value.
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        Ok(self.delete_many(&[key])? == [true])
    }

    /// Returns whether each key had a value.
    pub fn delete_many(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let batch = self.batch(keys)?;
        let (look, delete) = (KvRequest::WouldDelete(batch.clone()), KvRequest::Delete(batch));
        // A call that is repeated does not find the values that its first attempt has deleted.
        let mut were_there = None;
        self.node.call(|session| {
            let Some(were_there) = &were_there else {
                were_there = Some(flags(session, &look)?);
                return flags(session, &delete);
            };
            Ok(flags(session, &delete)?.iter().zip(were_there).map(|(is, was)| is | was).collect())
        })
    }

    /// Deletes every key of the namespace. In a pool that holds on every node, also on those that
    /// are away now. The namespace keeps its quota.
    pub fn clear(&self) -> Result<()> {
        let request = KvRequest::Clear { namespace: self.namespace().into() };
        self.node.call(|session| {
            session.send(&request)?;
            while let KvResponse::Waiting = session.receive()? {
                if self.node.should_stop() {
                    return Err(stopped());
                }
            }
            Ok(())
        })
    }

    /// Keeps keys from eviction until as many unpins, or until this client or the node ends.
    /// A key gives `false` if it has no value, or if pins would then fill the cache.
    pub fn pin_many(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let request = KvRequest::Pin(self.batch(keys)?);
        self.node.call_for_pins(|session| flags(session, &request))
    }

    /// Returns whether this client had a pin on each key.
    pub fn unpin_many(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let request = KvRequest::Unpin(self.batch(keys)?);
        self.node.call_for_pins(|session| flags(session, &request))
    }

    /// The keys that start with `prefix`, sorted. It reads the node's whole index.
    pub fn list(&self, prefix: impl AsRef<[u8]>) -> Result<Vec<KeyInfo>> {
        let mut listed = self.node.call(|session| {
            let (mut listed, mut next) = (Vec::new(), Some(0));
            while let Some(cursor) = next {
                let (namespace, prefix) = (self.namespace().into(), prefix.as_ref().into());
                let request = KvRequest::List { namespace, prefix, cursor };
                let KvResponse::Listed { keys, next_cursor } = session.ask(&request)? else {
                    return Err(protocol_error());
                };
                listed.extend(keys.into_iter().map(|one| KeyInfo { key: one.key, len: one.len }));
                next = next_cursor;
            }
            Ok(listed)
        })?;
        listed.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        listed.dedup_by(|a, b| a.key == b.key);
        Ok(listed)
    }

    /// Limits the bytes of the namespace's values, in memory and on disk together, and evicts
    /// down to that. The node remembers it. `None` lifts the limit.
    pub fn set_quota(&self, quota_bytes: Option<u64>) -> Result<()> {
        let request = KvRequest::SetQuota { namespace: self.namespace().into(), quota_bytes };
        self.node.call(|session| match session.ask(&request)? {
            KvResponse::Done => Ok(()),
            _ => Err(protocol_error()),
        })
    }

    /// Waits until all that the node has taken so far is written to its disk and synced.
    pub fn flush(&self) -> Result<()> {
        let mut begun_in = None;
        self.node.call(|session| {
            if begun_in.is_some_and(|lineage| lineage != session.lineage) {
                let message = "the node ended during the flush, so recent puts may be lost";
                return Err(SessionError::Refused(Error::unavailable(message)));
            }
            session.send(&KvRequest::Flush)?;
            while let KvResponse::Waiting = session.receive()? {
                begun_in = Some(session.lineage);
                if self.node.should_stop() {
                    return Err(stopped());
                }
            }
            Ok(())
        })
    }
}
