//! The entries of one class in order of last use, one queue for each group.

use super::entry::{NO_SLOT, PolicyEntry};
use super::{Group, Groups, Slot, Tick};

#[derive(Clone, Copy)]
struct Ends {
    oldest: Slot,
    newest: Slot,
}

const EMPTY: Ends = Ends { oldest: NO_SLOT, newest: NO_SLOT };
const NO_CONTENDER: (Tick, Slot) = (Tick::MAX, NO_SLOT);

#[derive(Default)]
pub struct Queues {
    /// Each group's queue. The length is a power of two.
    ends: Vec<Ends>,
    /// A tournament between the groups' oldest entries: node `n` holds the older of nodes `2n` and
    /// `2n + 1`. It stands in for a queue across groups, for whose links an entry has no room.
    tournament: Vec<(Tick, Slot)>,
}

impl Queues {
    pub fn oldest(&self, Groups { first, last }: Groups) -> Option<Slot> {
        let leaves = self.ends.len();
        let (mut start, mut end) =
            (leaves + usize::from(first), leaves + leaves.min(usize::from(last) + 1));
        let mut oldest = NO_CONTENDER;
        // A node at either end counts by itself if its sibling is outside the range.
        while start < end {
            if start % 2 == 1 {
                oldest = oldest.min(self.tournament[start]);
            }
            if end % 2 == 1 {
                oldest = oldest.min(self.tournament[end - 1]);
            }
            (start, end) = (start.div_ceil(2), end / 2);
        }
        Some(oldest.1).filter(|&slot| slot != NO_SLOT)
    }

    pub fn push_newest(&mut self, entries: &mut [PolicyEntry], slot: Slot) {
        let group = usize::from(entries[slot as usize].group());
        if group >= self.ends.len() {
            self.grow(entries, group + 1);
        }
        self.link(entries, slot, self.ends[group].newest, NO_SLOT);
    }

    /// Puts back an entry that was taken out, at the end nearer to its age: finding its exact place
    /// would take a search.
    pub fn put_back(&mut self, entries: &mut [PolicyEntry], slot: Slot, now: Tick) {
        let age = |slot: Slot| now - entries[slot as usize].last_used();
        match self.oldest(Groups::only(entries[slot as usize].group())) {
            Some(oldest) if age(slot) >= age(oldest) => self.link(entries, slot, NO_SLOT, oldest),
            // Behind the oldest, or a run of ever younger entries would reverse the queue.
            Some(oldest) if age(slot) > age(oldest) / 2 => {
                self.link(entries, slot, oldest, entries[oldest as usize].newer);
            }
            _ => self.push_newest(entries, slot),
        }
    }

    /// Does nothing to an entry that is not queued.
    pub fn take_out(&mut self, entries: &mut [PolicyEntry], slot: Slot) {
        let entry = &mut entries[slot as usize];
        if entry.is_queued() {
            entry.mark_queued(false);
            let (group, older, newer) = (entry.group(), entry.older, entry.newer);
            self.join(entries, group, older, newer);
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.ends.capacity() * size_of::<Ends>()
            + self.tournament.capacity() * size_of::<(Tick, Slot)>()
    }

    fn link(&mut self, entries: &mut [PolicyEntry], slot: Slot, older: Slot, newer: Slot) {
        let entry = &mut entries[slot as usize];
        entry.mark_queued(true);
        let group = entry.group();
        self.join(entries, group, older, slot);
        self.join(entries, group, slot, newer);
    }

    /// Makes two entries neighbours. `NO_SLOT` stands for the queue's end on that side.
    fn join(&mut self, entries: &mut [PolicyEntry], group: Group, older: Slot, newer: Slot) {
        let group = usize::from(group);
        match newer {
            NO_SLOT => self.ends[group].newest = older,
            _ => entries[newer as usize].older = older,
        }
        match older {
            NO_SLOT => {
                self.ends[group].oldest = newer;
                self.enter_tournament(entries, group);
            }
            _ => entries[older as usize].newer = newer,
        }
    }

    fn enter_tournament(&mut self, entries: &[PolicyEntry], group: usize) {
        let mut node = self.ends.len() + group;
        self.tournament[node] = match self.ends[group].oldest {
            NO_SLOT => NO_CONTENDER,
            oldest => (entries[oldest as usize].last_used(), oldest),
        };
        while node > 1 {
            node /= 2;
            self.tournament[node] = self.tournament[2 * node].min(self.tournament[2 * node + 1]);
        }
    }

    fn grow(&mut self, entries: &[PolicyEntry], groups: usize) {
        self.ends.resize(groups.next_power_of_two(), EMPTY);
        self.tournament = vec![NO_CONTENDER; 2 * self.ends.len()];
        for group in 0..self.ends.len() {
            self.enter_tournament(entries, group);
        }
    }
}
