//! Replays requests as the store does, through the policy and through plain LRU.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use crate::clock::scramble;
use crate::{Group, Groups, Policy, Slot};

/// The keys of a prefix chain, head first.
pub type Request = Vec<u64>;

/// A cache with a fixed set of slots. Several tenants with quotas may share one policy.
pub struct Tenant {
    /// `None` if the tenant has the whole cache.
    group: Option<Group>,
    free: Range<Slot>,
    slots: HashMap<u64, Slot>,
    keys: HashMap<Slot, u64>,
}

impl Tenant {
    pub fn alone(capacity: usize) -> Self {
        Self { group: None, ..Self::with_quota(0, 0..capacity) }
    }

    fn with_quota(group: Group, slots: Range<usize>) -> Self {
        let free = slots.start.try_into().unwrap()..slots.end.try_into().unwrap();
        Self { group: Some(group), free, slots: HashMap::new(), keys: HashMap::new() }
    }

    pub fn holds(&self, key: u64) -> bool {
        self.slots.contains_key(&key)
    }

    /// Returns the number of leading hits.
    pub fn serve(&mut self, policy: &mut Policy, request: &[u64]) -> usize {
        let leading = request.iter().map_while(|key| self.slots.get(key));
        let hits = leading.map(|&slot| policy.reuse(slot)).count();
        let mut parent = None;
        for &key in request {
            if let Some(&slot) = self.slots.get(&key) {
                policy.refresh(slot);
                parent = Some(slot);
                continue;
            }
            let Some(slot) = self.free.next().or_else(|| self.evict(policy, parent)) else { break };
            policy.insert(slot, self.group.unwrap_or(0), self.fingerprint(key), parent);
            self.slots.insert(key, slot);
            self.keys.insert(slot, key);
            parent = Some(slot);
        }
        hits
    }

    fn evict(&mut self, policy: &mut Policy, parent: Option<Slot>) -> Option<Slot> {
        parent.inspect(|&parent| policy.set_aside(parent));
        let victim = policy.victim(self.group.map_or(Groups::ALL, Groups::only));
        if let Some(victim) = victim {
            let key = self.keys[&victim];
            policy.evict(victim, self.fingerprint(key));
            self.slots.remove(&key);
        }
        parent.inspect(|&parent| policy.restore(parent));
        victim
    }

    fn fingerprint(&self, key: u64) -> u64 {
        scramble(key ^ u64::from(self.group.unwrap_or(0)) << 48)
    }
}

pub fn policy_hit_rate(requests: &[Request], capacity: usize) -> f64 {
    let (mut policy, mut tenant) = (Policy::default(), Tenant::alone(capacity));
    hit_rate(requests, |request| tenant.serve(&mut policy, request))
}

/// The hit rate within a quota, while a neighbour with `scale` times the quota serves `scale` times
/// the requests.
pub fn hit_rate_beside(
    requests: &[Request],
    quota: usize,
    others: &[Request],
    scale: usize,
) -> f64 {
    let mut policy = Policy::default();
    let mut tenant = Tenant::with_quota(0, 0..quota);
    let mut neighbour = Tenant::with_quota(1, quota..quota + scale * quota);
    let mut others = others.iter().cycle();
    hit_rate(requests, |request| {
        for other in others.by_ref().take(scale) {
            neighbour.serve(&mut policy, other);
        }
        tenant.serve(&mut policy, request)
    })
}

pub fn lru_hit_rate(requests: &[Request], capacity: usize) -> f64 {
    let (mut last_used, mut by_age, mut now) = (HashMap::new(), BTreeMap::new(), 0_u64);
    hit_rate(requests, |request| {
        let hits = request.iter().take_while(|key| last_used.contains_key(*key)).count();
        for &key in request {
            now += 1;
            if let Some(before) = last_used.insert(key, now) {
                by_age.remove(&before);
            }
            by_age.insert(now, key);
            if by_age.len() > capacity {
                last_used.remove(&by_age.pop_first().unwrap().1);
            }
        }
        hits
    })
}

fn hit_rate(requests: &[Request], mut serve: impl FnMut(&[u64]) -> usize) -> f64 {
    let hits: usize = requests.iter().map(|request| serve(request)).sum();
    hits as f64 / requests.iter().map(Vec::len).sum::<usize>() as f64
}
