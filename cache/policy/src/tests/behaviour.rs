//! Which entry goes, in situations where there is one right answer.

use std::ops::Range;

use super::replay::Tenant;
use crate::clock::scramble;
use crate::history::{Evicted, GhostHistory};
use crate::{Groups, Policy, Slot};

struct Cache {
    policy: Policy,
    tenant: Tenant,
}

impl Cache {
    fn new(capacity: u64) -> Self {
        Self { policy: Policy::default(), tenant: Tenant::alone(capacity.try_into().unwrap()) }
    }

    fn read(&mut self, keys: Range<u64>) -> usize {
        keys.map(|key| self.tenant.serve(&mut self.policy, &[key])).sum()
    }

    fn held(&self, keys: Range<u64>) -> u64 {
        keys.map(|key| u64::from(self.tenant.holds(key))).sum()
    }
}

fn unrelated_entries(count: Slot, groups: u16) -> Policy {
    let mut policy = Policy::default();
    for (slot, group) in (0..count).zip((0..groups).cycle()) {
        policy.insert(slot, group, scramble(slot.into()), None);
    }
    policy
}

fn drain(policy: &mut Policy) -> Vec<Slot> {
    std::iter::from_fn(|| policy.victim(Groups::ALL).inspect(|&slot| policy.remove(slot))).collect()
}

#[test]
fn without_reuse_the_oldest_of_all_groups_goes_first() {
    assert_eq!(drain(&mut unrelated_entries(5000, 4097)), Vec::from_iter(0..5000));
}

#[test]
fn a_chain_goes_tail_first_and_ranks_by_its_tail() {
    let mut policy = unrelated_entries(3, 1);
    policy.insert(3, 0, scramble(3), Some(0));
    policy.insert(4, 0, scramble(4), None);
    assert_eq!(drain(&mut policy), [1, 2, 3, 0, 4]);
}

#[test]
fn entries_passed_over_while_set_aside_roughly_keep_their_rank() {
    let mut policy = unrelated_entries(100, 1);
    (0..100).for_each(|slot| policy.set_aside(slot));
    assert_eq!(policy.victim(Groups::ALL), None);
    (0..100).for_each(|slot| policy.restore(slot));
    let order = drain(&mut policy);
    assert_eq!(order[0], 0);
    assert!(order[..49].iter().all(|&slot| slot < 50));
}

#[test]
fn a_long_run_of_parents_is_parked_a_part_at_a_time() {
    let mut policy = unrelated_entries(5000, 1);
    for head in 0..5000 {
        policy.reuse(head);
        policy.insert(5000 + head, 0, scramble((5000 + head).into()), Some(head));
    }
    assert_eq!([policy.victim(Groups::ALL), policy.victim(Groups::ALL)], [Some(5000); 2]);
    assert!(policy.entries[2500].is_queued());
    assert_eq!(drain(&mut policy).len(), 10_000);
}

#[test]
fn the_newest_eighth_is_safe_when_all_else_is_hot() {
    for capacity in [8, 64, 400] {
        let mut cache = Cache::new(capacity);
        for fresh in 1000..1000 + 3 * capacity {
            if fresh % (capacity / 8) == 0 {
                cache.read(0..capacity * 3 / 4);
            }
            cache.read(fresh..fresh + 1);
            let newest = (fresh + 1 - capacity / 8).max(1000)..fresh + 1;
            assert_eq!(cache.held(newest.clone()), newest.end - newest.start);
        }
    }
}

#[test]
fn a_hot_set_survives_a_scan_and_goes_once_it_is_stale() {
    for capacity in [8, 16, 100, 1000] {
        let (mut cache, hot) = (Cache::new(capacity), 0..capacity / 2);
        let mut scan = (1..).map(|part| part * capacity..(part + 1) * capacity);
        for _ in 0..3 {
            cache.read(hot.clone());
        }
        // Read once for every cacheful scanned, which is too seldom for LRU.
        for (round, part) in scan.by_ref().take(30).enumerate() {
            let hits = cache.read(hot.clone());
            // The hot set was once new too, so new keys look promising for the first few rounds.
            assert!(round < 5 || hits == hot.clone().count(), "{hits} of {hot:?} in round {round}");
            cache.read(part);
        }
        for part in scan.take(6) {
            cache.read(part);
        }
        assert_eq!(cache.held(hot), 0);
    }
}

#[test]
fn the_history_exists_only_after_evictions_and_shrinks_with_the_cache() {
    let mut policy = unrelated_entries(10_000, 1);
    assert_eq!(policy.history.memory_bytes(), 0);
    assert!(policy.memory_bytes() < 37 * 10_000);
    for slot in 0..10_000 {
        policy.evict(slot, scramble(slot.into()));
        let allowed = (32 * policy.everyone.len() + 64).max(512);
        assert!((1..=allowed).contains(&policy.history.memory_bytes()));
    }
}

#[test]
fn a_remembered_key_is_forgotten_before_its_age_wraps() {
    let mut history = GhostHistory::default();
    history.remember(scramble(1), Evicted { class: 2, age: 100 }, 100, 1);
    let cell = (0..history.cells()).find(|&cell| history.peek(cell, 100).is_some()).unwrap();
    for now in 101..100_000 {
        history.sweep(now);
        assert!(history.peek(cell, now).is_none_or(|evicted| now - evicted.age < 4));
    }
    assert!(history.take(scramble(1), 100_000).is_none());
}
