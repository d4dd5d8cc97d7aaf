//! Histories in which members are lost, replaced and added one at a time, with time to repair
//! between.

use std::collections::{BTreeMap, BTreeSet};

use tierio_types::version::{KvVersion, Role};

use super::histories::SECOND;
use super::pool::{Checked, Pool, REPAIR_AFTER};
use super::promises::MENDS_WITHIN;
use super::store::is_immutable;
use crate::Slot;

pub struct Attrition {
    pool: Pool,
    members: BTreeSet<usize>,
    /// The members that run. The others on the list have died.
    living: Vec<usize>,
    next_number: usize,
    flushed: BTreeMap<Slot, KvVersion>,
}

/// A node that only uses the pool.
const USER: usize = 0;

impl Attrition {
    pub fn new(mut pool: Pool, count: usize) -> Self {
        let members = BTreeSet::from_iter(1..=count);
        for number in 0..=count {
            pool.set_list(number, &members);
            pool.start(number, false);
        }
        pool.run_for(MENDS_WITHIN);
        let living = members.iter().copied().collect();
        Self { pool, members, living, next_number: count + 1, flushed: BTreeMap::new() }
    }

    fn any_member(&mut self) -> usize {
        self.living[self.pool.random.usize(..self.living.len())]
    }

    fn put_and_flush(&mut self, writer: usize) {
        let first = self.pool.random.u32(..40);
        let slots = Vec::from_iter((0..6).map(|step| first + 3 * step));
        let keys = slots.clone();
        let (versions, is_flushed) = self.pool.wait_for(writer, |client| async move {
            let client = Checked(client);
            (client.write(&keys, true).await, client.0.flush().await)
        });
        for (slot, version) in slots.into_iter().zip(versions) {
            self.flushed.remove(&slot);
            self.flushed.extend(is_flushed.then_some((slot, version)));
        }
    }

    fn relist(&self) {
        self.pool.running().into_iter().for_each(|one| self.pool.set_list(one, &self.members));
    }

    fn join(&mut self) -> usize {
        let number = self.next_number;
        self.next_number += 1;
        self.members.insert(number);
        self.living.push(number);
        self.pool.set_list(number, &self.members);
        self.pool.start(number, false);
        self.relist();
        number
    }

    fn retire(&mut self, number: usize) {
        let is_power_cut = self.pool.random.bool();
        self.pool.crash(number, is_power_cut);
        self.living.retain(|&other| other != number);
        // The living stay a majority of the list.
        if self.pool.random.bool() || 2 * self.living.len() <= self.members.len() + 1 {
            self.members.remove(&number);
            self.relist();
        }
    }

    fn hand_over(&mut self, number: usize) {
        self.pool.trace(format_args!("{number} hands over"));
        self.pool.wait_for(number, |client| async move {
            let (node, host) = (&client.0, client.0.host());
            node.begin_leaving().await;
            while !node.progress().has_handed_over || node.offer_due(None).await > 0 {
                host.world.executor.sleep(SECOND / 10).await;
            }
        });
        self.retire(number);
    }

    fn step(&mut self) {
        let (number, has_spare) = (self.any_member(), self.living.len() > self.pool.replicas + 1);
        let is_replicated = self.pool.replicas > 1;
        match self.pool.random.u8(..7) {
            0 | 1 if has_spare && is_replicated => self.retire(number),
            2 if has_spare => self.hand_over(number),
            3 if is_replicated => {
                self.pool.trace(format_args!("{number} loses a device"));
                let node = self.pool.world.node(number).unwrap();
                node.host().values.lock().copies.clear();
                node.note_loss();
            }
            4 => {
                // A writer that cannot reach some members gives their values to others.
                let others = (0..2).map(|_| self.any_member()).collect();
                self.pool.cut([[USER].into(), others], 8 * SECOND);
                self.put_and_flush(USER);
                self.pool.run_for(8 * SECOND);
            }
            _ => {
                // The power fails while values are on their way to the newcomer.
                let (newcomer, time) = (self.join(), self.pool.millis(200..1500));
                self.pool.run_for(time);
                self.pool.crash(newcomer, true);
                self.pool.start(newcomer, false);
            }
        }
    }

    /// Each flushed value is on its replicas and no other member, and can be read.
    fn check(&mut self) {
        let mut holders = BTreeMap::<_, BTreeSet<_>>::new();
        for &member in &self.living {
            let node = self.pool.world.node(member).unwrap();
            assert_eq!(node.progress().pending_values, 0, "node {member} is still repairing");
            for (&slot, copy) in &node.host().values.lock().copies {
                if copy.role != Role::Spare {
                    holders.entry(slot).or_default().insert(member);
                }
            }
        }
        for (slot, version) in self.flushed.clone() {
            let wanted = self.pool.replicas_among(&self.living, slot);
            assert_eq!(holders.get(&slot), Some(&wanted), "the members that have key {slot}");
            let reader = self.any_member();
            let get = move |client| async move { Checked(client).get(slot, false).await };
            let got = self.pool.wait_for(reader, get);
            // All versions of an immutable key have the same bytes.
            assert!(
                got == Some(version) || (got.is_some() && is_immutable(slot)),
                "key {slot} is {got:?}"
            );
        }
    }

    pub fn run(mut self, steps: usize) {
        for _ in 0..steps {
            let writer = if self.pool.random.bool() { USER } else { self.any_member() };
            self.put_and_flush(writer);
            self.step();
            self.pool.run_for(REPAIR_AFTER + 14 * SECOND);
            self.check();
        }
    }
}
