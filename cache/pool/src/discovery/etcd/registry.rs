//! Who counts as a member: those in etcd, and for a while those that an outage may have cost
//! their keys.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tierio_net::PeerAddress;
use tokio::time::Instant;

use super::gateway::{EventKind, Pair, Range, WatchEvent};

pub struct MemberRegistry {
    /// The members by etcd key. `None` is a value that is no address, and has been warned of.
    registered: BTreeMap<Vec<u8>, Option<PeerAddress>>,
    /// Members without a key, until `grace_ends`.
    excused: BTreeSet<PeerAddress>,
    grace: Duration,
    grace_ends: Option<Instant>,
    /// etcd's revision at the last listing. A lower one next time means that it has lost data.
    revision: Option<i64>,
    is_after_outage: bool,
    /// Members deleted during the grace period still count, since an etcd that thaws first lists
    /// the leases that ran out meanwhile, and then ends them.
    excuses_deletions: bool,
}

impl MemberRegistry {
    pub fn new(saved: Vec<PeerAddress>, grace: Duration) -> Self {
        Self {
            registered: BTreeMap::new(),
            excused: saved.into_iter().collect(),
            grace,
            grace_ends: None,
            revision: None,
            is_after_outage: false,
            excuses_deletions: false,
        }
    }

    pub fn note_outage(&mut self) {
        self.is_after_outage = true;
    }

    pub fn replace(&mut self, listing: Range, now: Instant) {
        let before = std::mem::take(&mut self.registered);
        let last_revision = self.revision.replace(listing.header.revision);
        let has_lost_data = last_revision > self.revision;
        if std::mem::take(&mut self.is_after_outage) || has_lost_data {
            self.excused.extend(before.values().flatten().cloned());
            (self.grace_ends, self.excuses_deletions) = (Some(now + self.grace), true);
        } else if last_revision.is_none() {
            self.grace_ends = Some(now + self.grace);
        }
        for pair in listing.pairs {
            let was_warned_of = before.get(&pair.key) == Some(&None);
            self.insert(pair, was_warned_of);
        }
    }

    pub fn apply(&mut self, events: Vec<WatchEvent>, now: Instant) {
        self.end_grace_if_due(now);
        for WatchEvent { kind, pair } in events {
            let before = self.registered.remove(&pair.key);
            match kind {
                EventKind::Put => self.insert(pair, before == Some(None)),
                EventKind::Delete if self.excuses_deletions => {
                    self.excused.extend(before.flatten())
                }
                EventKind::Delete => {}
            }
        }
    }

    pub fn addresses(&mut self, now: Instant) -> Vec<PeerAddress> {
        self.end_grace_if_due(now);
        self.registered.values().flatten().chain(&self.excused).cloned().collect()
    }

    pub fn grace_ends(&self) -> Option<Instant> {
        self.grace_ends
    }

    fn end_grace_if_due(&mut self, now: Instant) {
        if self.grace_ends.take_if(|end| *end <= now).is_some() {
            self.excused.clear();
            self.excuses_deletions = false;
        }
    }

    fn insert(&mut self, pair: Pair, was_warned_of: bool) {
        let address = String::from_utf8_lossy(&pair.value).trim().parse::<PeerAddress>().ok();
        let address = address.filter(|address| address.port != 0);
        if let Some(address) = &address {
            self.excused.remove(address);
        } else if !was_warned_of {
            let key = pair.key.escape_ascii().to_string();
            tracing::warn!("skipping {key:.200} in etcd, whose value is not like tcp://HOST:PORT");
        }
        self.registered.insert(pair.key, address);
    }
}

#[cfg(test)]
mod tests {
    use super::super::gateway::Header;
    use super::*;

    const GRACE: Duration = Duration::from_secs(20);

    fn pair(host: char) -> Pair {
        Pair { key: host.to_string().into(), value: format!("{host}:1").into() }
    }

    fn listing(revision: i64, hosts: &str) -> Range {
        Range { header: Header { revision }, pairs: hosts.chars().map(pair).collect() }
    }

    fn deletion(host: char) -> Vec<WatchEvent> {
        vec![WatchEvent { kind: EventKind::Delete, pair: pair(host) }]
    }

    fn hosts(registry: &mut MemberRegistry, now: Instant) -> String {
        BTreeSet::from_iter(registry.addresses(now)).into_iter().map(|at| at.host).collect()
    }

    #[test]
    fn members_lost_in_an_outage_or_just_after_it_have_a_grace() {
        let (mut registry, now) = (MemberRegistry::new(Vec::new(), GRACE), Instant::now());
        registry.replace(listing(5, "abcd"), now);
        registry.note_outage();
        registry.replace(listing(6, "bcd"), now);
        registry.apply(deletion('b'), now);
        assert_eq!(hosts(&mut registry, now + GRACE / 2), "abcd");
        registry.apply(deletion('c'), now + GRACE);
        assert_eq!(hosts(&mut registry, now + GRACE), "d");
    }

    #[test]
    fn only_an_older_revision_excuses_members_without_an_outage() {
        let (mut registry, now) = (MemberRegistry::new(Vec::new(), GRACE), Instant::now());
        registry.replace(listing(5, "abc"), now);
        registry.replace(listing(6, "bc"), now);
        assert_eq!(hosts(&mut registry, now), "bc");
        registry.replace(listing(2, "c"), now);
        assert_eq!(hosts(&mut registry, now), "bc");
    }

    #[test]
    fn saved_members_have_a_grace_unless_they_are_seen_to_leave() {
        let saved = ["a:1", "b:1"].map(|text| text.parse().unwrap());
        let (mut registry, now) = (MemberRegistry::new(saved.into(), GRACE), Instant::now());
        registry.replace(listing(5, "bc"), now);
        registry.apply(deletion('b'), now);
        assert_eq!(hosts(&mut registry, now), "ac");
        assert_eq!(hosts(&mut registry, now + GRACE), "c");
    }
}
