//! Listing the keys and namespaces of the whole pool.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use tierio_folders::spelling::path_of;
use tierio_index::Now;
use tierio_kv::SLOTS_PER_LISTING;
use tierio_local::wire::kv::{KvResponse, ListedKey, ListedNamespace, Refusal, check_stored_name};
use tierio_local::wire::tenant::{split_stored_name, stored_name};
use tierio_net::{ConnectionPool, Lane};
use tierio_policy::Slot;
use tierio_types::version::Role;

use super::messages::{ITEMS_BYTES, KeyBytes, KvCall, ListScope, NamePage, item_bytes};
use super::{Replica, ReplicatedKv};
use crate::Pool;
use crate::messages::ask;

/// Each step takes the index's lock anew.
const STEPS_PER_PAGE: usize = 16;
const NAMESPACES_PER_PAGE: usize = 256;

impl Replica {
    pub(super) fn namespaces_for_peer(&self, after: &str) -> Vec<ListedNamespace> {
        Lister(&self.kv).own_namespaces(after, NAMESPACES_PER_PAGE)
    }

    /// Lists a page of names for another node. Spare copies are left to their replicas.
    pub(super) fn list_for_peer(
        &self,
        namespace: &str,
        scope: &ListScope,
        mut from: Slot,
    ) -> NamePage {
        let (mut names, mut bytes) = (BTreeSet::<KeyBytes>::new(), 0);
        for _ in 0..STEPS_PER_PAGE {
            let (index, now) = (self.kv.local.index(), Now::read());
            let end = from.saturating_add(SLOTS_PER_LISTING).min(index.table().end());
            for slot in index.keys_among(namespace, from..end, now) {
                let is_listed = matches!(index.versions().tag(slot).role, Role::Kept | Role::Owed);
                let Some(name) = name_in(scope, index.table().key(slot)).filter(|_| is_listed)
                else {
                    continue;
                };
                let name_bytes = item_bytes(&name);
                if bytes + name_bytes > ITEMS_BYTES {
                    return NamePage { names: names.into_iter().collect(), next: Some(slot) };
                }
                bytes += usize::from(names.insert(name)) * name_bytes;
            }
            if end == index.table().end() {
                return NamePage { names: names.into_iter().collect(), next: None };
            }
            from = end;
        }
        NamePage { names: names.into_iter().collect(), next: Some(from) }
    }
}

/// Lists what this node and the members that are up have.
pub(super) struct Lister<'a>(pub &'a ReplicatedKv);

impl Lister<'_> {
    /// This node's first few namespaces that have keys, that have the same tenant as the stored name
    /// `after`, and that come after it.
    fn own_namespaces(&self, after: &str, most: usize) -> Vec<ListedNamespace> {
        let (tenant, after) = split_stored_name(after);
        let all = self.0.local.namespaces(tenant).into_iter();
        let wanted = all.filter(|one| one.keys > 0 && *one.name > *after).take(most);
        wanted
            .map(|one| ListedNamespace {
                name: one.name,
                keys: one.keys,
                value_bytes: one.value_bytes,
            })
            .collect()
    }

    /// A tenant's or the owner's namespaces, on this node and on the members that are up, sorted.
    pub async fn namespaces(&self, tenant: Option<&str>) -> Vec<ListedNamespace> {
        let prefix = tenant.map(|tenant| stored_name(tenant, "")).unwrap_or_default();
        let mut found = self.own_namespaces(&prefix, usize::MAX);
        if let Some(pool) = self.0.pool() {
            let ring = pool.ring().await;
            let others = ring.members.iter().filter_map(|member| member.connection_pool());
            found.extend(
                join_all(Vec::from_iter(others.map(|other| namespaces_of(other, &prefix))))
                    .await
                    .concat(),
            );
        }
        let mut sums = BTreeMap::<String, (u64, u64)>::new();
        for ListedNamespace { name, keys, value_bytes } in found {
            let sum = sums.entry(name).or_default();
            *sum = (sum.0 + keys, sum.1 + value_bytes);
        }
        sums.into_iter()
            .map(|(name, (keys, value_bytes))| ListedNamespace { name, keys, value_bytes })
            .collect()
    }

    /// Gives a page of the namespace's keys, wherever they are.
    pub async fn list(
        &self,
        namespace: &str,
        prefix: &[u8],
        cursor: u64,
    ) -> Result<KvResponse, Refusal> {
        check_stored_name(namespace)?;
        if let Some(pool) = self.0.pool() {
            return Ok(self.list_pool(pool, namespace, prefix, cursor).await);
        }
        let (keys, next) =
            self.0.local.list(namespace, prefix, cursor.try_into().unwrap_or(Slot::MAX));
        Ok(KvResponse::Listed { keys, next_cursor: next.map(u64::from) })
    }

    /// The upper half of the cursor is zero for this node, and then counts the others.
    async fn list_pool(
        &self,
        pool: &Pool,
        namespace: &str,
        prefix: &[u8],
        cursor: u64,
    ) -> KvResponse {
        let ring = pool.ring().await;
        let others: Vec<_> =
            ring.members.iter().filter_map(|member| member.connection_pool()).collect();
        let (source, from) =
            (cursor >> 32, Slot::try_from(cursor & u64::from(Slot::MAX)).unwrap_or(0));
        let NamePage { names, next } = match source.checked_sub(1) {
            None => {
                let (keys, next) = self.0.local.list(namespace, prefix, from);
                NamePage { names: keys.into_iter().map(|listed| listed.key.into()).collect(), next }
            }
            Some(place) => {
                let other = others.get(tierio_io::to_usize(place));
                let scope = ListScope::Prefix(prefix.to_vec().into());
                page_of(other.map(|other| &***other), namespace, &scope, from).await
            }
        };
        let keys: Vec<_> = names.iter().map(|key| &key[..]).collect();
        let lengths = self.0.lengths_in_pool(namespace, &keys).await;
        let listed =
            |(key, len): (&[u8], Option<usize>)| Some(ListedKey { key: key.into(), len: len? });
        let next_cursor = match next {
            Some(slot) => Some(source << 32 | u64::from(slot)),
            None => (source < others.len() as u64).then(|| (source + 1) << 32),
        };
        KvResponse::Listed {
            keys: keys.into_iter().zip(lengths).filter_map(listed).collect(),
            next_cursor,
        }
    }
}

/// What other members have in the directory. The files among them may be stale.
pub async fn names_in_pool(kv: &ReplicatedKv, namespace: &str, directory: &str) -> Vec<String> {
    let Some((replicator, pool)) = kv.replicator.get().zip(kv.pool()) else { return Vec::new() };
    let mut pauses = replicator.watch_for_pauses();
    loop {
        let names = names_of_members(pool, namespace, directory).await;
        replicator.follow_members().await;
        if !pauses.may_have_hidden_values().await {
            return names;
        }
    }
}

async fn names_of_members(pool: &Pool, namespace: &str, directory: &str) -> Vec<String> {
    let (ring, scope) = (pool.ring().await, &ListScope::Directory(directory.into()));
    let list = |other| async move {
        let (mut names, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let page = page_of(Some(other), namespace, scope, from).await;
            names.extend(
                page.names.into_iter().filter_map(|name| String::from_utf8(name.into_vec()).ok()),
            );
            next = page.next.filter(|&next| next > from);
        }
        names
    };
    let others = ring.members.iter().filter_map(|member| Some(&**member.connection_pool()?));
    join_all(others.map(list).collect::<Vec<_>>()).await.concat()
}

fn name_in(scope: &ListScope, key: &[u8]) -> Option<KeyBytes> {
    let name = match scope {
        ListScope::Prefix(prefix) => key.starts_with(prefix).then(|| key.to_vec())?,
        ListScope::Directory(directory) => {
            let path = path_of(key);
            let rest = match &**directory {
                "" => &path,
                _ => path.strip_prefix(directory)?.strip_prefix('/')?,
            };
            rest.split_inclusive('/').next()?.into()
        }
    };
    Some(name.into())
}

/// A failure counts as the end of the member's namespaces.
async fn namespaces_of(member: &ConnectionPool, prefix: &str) -> Vec<ListedNamespace> {
    let mut all = Vec::<ListedNamespace>::new();
    loop {
        let after = format!("{prefix}{}", all.last().map_or("", |last| &last.name));
        let page: Vec<_> =
            ask(member, Lane::Demand, KvCall::Namespaces { after }).await.unwrap_or_default();
        let is_last = page.len() < NAMESPACES_PER_PAGE;
        all.extend(page);
        if is_last {
            return all;
        }
    }
}

/// Asks a member for a page of names. A failure counts as the end of its names.
async fn page_of(
    other: Option<&ConnectionPool>,
    namespace: &str,
    scope: &ListScope,
    from: Slot,
) -> NamePage {
    let list = KvCall::List { namespace: namespace.into(), scope: scope.clone(), from };
    let page = async { ask(other?, Lane::Demand, list).await.ok() };
    page.await.unwrap_or(NamePage { names: Vec::new(), next: None })
}
