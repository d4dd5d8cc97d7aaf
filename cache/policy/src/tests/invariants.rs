//! Random operations, checked against a model that holds only what the API promises.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::clock::scramble;
use crate::{Group, Groups, Policy, Slot};

const SLOTS: Slot = 24;
const GROUPS: [Group; 4] = [0, 1, 2, 9];

#[derive(Clone, Debug)]
enum Operation {
    Insert { group: Group, key: u64, parent: Slot },
    Reuse,
    Refresh,
    SetAside,
    Restore,
    Evict,
    Remove,
    EvictVictim(Groups),
}

struct Modelled {
    group: Group,
    key: u64,
    parent: Option<Slot>,
    set_aside: bool,
}

#[derive(Default)]
struct Pair {
    policy: Policy,
    model: BTreeMap<Slot, Modelled>,
}

impl Pair {
    fn apply(&mut self, slot: Slot, operation: Operation) {
        match (operation, self.model.get_mut(&slot)) {
            (Operation::Insert { group, key, parent }, None) => {
                let inherited = self.model.get(&parent).map(|parent| parent.group);
                let (group, parent) = (inherited.unwrap_or(group), inherited.map(|_| parent));
                self.policy.insert(slot, group, scramble(key), parent);
                self.model.insert(slot, Modelled { group, key, parent, set_aside: false });
            }
            (Operation::EvictVictim(group), _) => {
                if let Some(victim) = self.checked_victim(group) {
                    self.apply(victim, Operation::Evict);
                }
            }
            (Operation::Insert { .. }, Some(_)) | (_, None) => {}
            (Operation::Reuse, _) => self.policy.reuse(slot),
            (Operation::Refresh, _) => self.policy.refresh(slot),
            (Operation::SetAside, Some(entry)) => {
                entry.set_aside = true;
                self.policy.set_aside(slot);
            }
            (Operation::Restore, Some(entry)) => {
                entry.set_aside = false;
                self.policy.restore(slot);
            }
            (Operation::Evict, Some(entry)) => {
                self.policy.evict(slot, scramble(entry.key));
                self.forget(slot);
            }
            (Operation::Remove, _) => {
                self.policy.remove(slot);
                self.forget(slot);
            }
        }
    }

    fn forget(&mut self, slot: Slot) {
        self.model.remove(&slot);
        for entry in self.model.values_mut() {
            entry.parent.take_if(|parent| *parent == slot);
        }
    }

    fn checked_victim(&mut self, groups: Groups) -> Option<Slot> {
        let may_go = |slot: Slot| {
            let entry = &self.model[&slot];
            !entry.set_aside
                && groups.contains(entry.group)
                && self.model.values().all(|other| other.parent != Some(slot))
        };
        let victim = self.policy.victim(groups);
        match victim {
            Some(victim) => assert!(may_go(victim)),
            None => assert!(!self.model.keys().copied().any(may_go)),
        }
        assert_eq!(self.policy.victim(groups), victim);
        victim
    }
}

fn operation() -> impl Strategy<Value = Operation> {
    let group = || prop::sample::select(&GROUPS[..]);
    prop_oneof![
        8 => (group(), 0..40_u64, 0..SLOTS)
            .prop_map(|(group, key, parent)| Operation::Insert { group, key, parent }),
        3 => Just(Operation::Reuse),
        1 => Just(Operation::Refresh),
        2 => Just(Operation::SetAside),
        2 => Just(Operation::Restore),
        1 => Just(Operation::Evict),
        1 => Just(Operation::Remove),
        2 => (group(), group())
            .prop_map(|(a, b)| Operation::EvictVictim(Groups { first: a.min(b), last: a.max(b) })),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn victims_and_parents_follow_the_model(
        steps in prop::collection::vec((0..SLOTS, operation()), 0..1200),
        // A new policy, or one that has run for decades.
        now in prop::sample::select(&[0, 1 << 50][..]),
    ) {
        let mut pair = Pair { policy: Policy { now, ..Policy::default() }, ..Pair::default() };
        for (slot, operation) in steps {
            pair.apply(slot, operation);
            for (&slot, entry) in &pair.model {
                prop_assert_eq!(pair.policy.parent(slot), entry.parent);
            }
        }
        (0..SLOTS).for_each(|slot| pair.apply(slot, Operation::Restore));
        while let Some(victim) = pair.checked_victim(Groups::ALL) {
            pair.apply(victim, Operation::Evict);
        }
        prop_assert!(pair.model.is_empty());
    }
}
