//! Chooses which key the KV cache evicts.
//!
//! Plain LRU loses shared prefixes to keys that are never read again, so the policy learns from
//! reuse. Time is counted in *ticks*, one for each insert. A *group* is a namespace. Keys form
//! *chains*, in which a child is useless without its *parent*, so a chain is evicted from its tail.
//!
//! Entries fall into classes by how often their key has been reused, and each class is queued by
//! last use. The victim is the oldest entry of one class: the one that the [`Forecast`] expects the
//! fewest hits from. A [`GhostHistory`] of evicted keys gives a returning key its class back, and
//! shows the forecast the hits that a longer stay would have earned. The newest entries go last: an
//! eighth of them, or more while the policy is [losing to LRU](caution).
//!
//! Every entry that may be evicted is queued. One that has a child, or is *set aside* because it is
//! pinned or held, may be *parked*: left out of its queue until it may be evicted or is used again.
//! Start with [`Policy::insert`] and [`Policy::victim`].

mod caution;
mod clock;
mod entry;
mod forecast;
mod history;
mod population;
mod queues;
#[cfg(test)]
mod tests;
mod victim;

use serde::{Deserialize, Serialize};

use entry::{CLASSES, PolicyEntry, ReuseClass, promoted};
use forecast::Forecast;
use history::{Evicted, GhostHistory};
use population::Population;
use queues::Queues;

/// A dense index that the caller allocates and may reuse.
pub type Slot = u32;
/// A namespace's index. Memory grows with the highest in use.
pub type Group = u16;
/// A range of groups, of which both ends are in it.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    pub first: Group,
    pub last: Group,
}

impl Groups {
    pub const ALL: Self = Self { first: 0, last: Group::MAX };

    pub fn only(group: Group) -> Self {
        Self { first: group, last: group }
    }

    pub fn contains(self, group: Group) -> bool {
        (self.first..=self.last).contains(&group)
    }
}

/// An array by slot starts this large. Untouched it costs nothing, and it is then beyond the size
/// up to which the allocator would grow it by copying and keep the old copies.
pub const RESERVED_SLOTS: usize = 1 << 20;
/// Time, counted in inserts: only they use up room.
type Tick = u64;

/// What another process needs to give a key about the same turn for eviction.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Seniority {
    /// A parent is born before its children.
    pub born: Tick,
    pub last_used: Tick,
    class: ReuseClass,
}

#[derive(Default)]
pub struct Policy {
    entries: Vec<PolicyEntry>,
    queues: [Queues; CLASSES],
    everyone: Population,
    groups: Vec<Population>,
    history: GhostHistory,
    forecast: Forecast,
    now: Tick,
    sampled_at: Tick,
    parked_since_removal: usize,
}

impl Policy {
    /// The memory that an entry takes, with its share of a full history.
    pub const BYTES_PER_ENTRY: usize = size_of::<PolicyEntry>() + 16;

    /// Adds a key. `parent` is a live slot of the same group.
    pub fn insert(&mut self, slot: Slot, group: Group, fingerprint: u64, parent: Option<Slot>) {
        self.tick();
        let (mut class, mut last_used) = (0, None);
        if let Some(evicted) = self.history.take(fingerprint, self.now) {
            self.forecast.record_reuse(evicted.class, evicted.age);
            class = promoted(evicted.class);
            last_used = Some(self.now - evicted.age);
        }
        self.grow_to_hold(slot, group);
        debug_assert!(!self.entries[slot as usize].is_live());
        self.entries[slot as usize] = PolicyEntry::new(self.now, group, class, parent);
        if let Some(parent) = self.parent(slot) {
            self.entries[parent as usize].children += 1;
        }
        self.for_populations(group, |population, now| population.add(last_used, now));
        self.enqueue(slot, class);
    }

    /// Records a hit. Along a chain, call it head first.
    pub fn reuse(&mut self, slot: Slot) {
        let entry = self.entries[slot as usize];
        self.forecast.record_reuse(entry.class(), self.now - entry.last_used());
        self.for_populations(entry.group(), |population, now| {
            population.record_hit(entry.last_used(), now);
        });
        self.touch(slot, promoted(entry.class()));
    }

    /// Records a use that is no evidence of reuse, such as the get that follows a lookup.
    pub fn refresh(&mut self, slot: Slot) {
        self.touch(slot, self.entries[slot as usize].class());
    }

    pub fn seniority(&self, slot: Slot) -> Option<Seniority> {
        let entry = self.entries.get(slot as usize).filter(|entry| entry.is_live())?;
        Some(Seniority { born: entry.born(), last_used: entry.last_used(), class: entry.class() })
    }

    /// Gives an entry the class that it had in another process. Call it in the order of last use.
    pub fn resume(&mut self, slot: Slot, Seniority { class, .. }: Seniority) {
        self.tick();
        self.touch(slot, if usize::from(class) < CLASSES { class } else { 0 });
    }

    /// Keeps an entry, and so its ancestors, from being a victim until [`Self::restore`].
    pub fn set_aside(&mut self, slot: Slot) {
        self.entries[slot as usize].mark_set_aside(true);
    }

    pub fn restore(&mut self, slot: Slot) {
        self.entries[slot as usize].mark_set_aside(false);
        self.unpark_if_evictable(slot);
    }

    /// Drops an entry for lack of room, and remembers its key.
    pub fn evict(&mut self, slot: Slot, fingerprint: u64) {
        let entry = self.entries[slot as usize];
        self.remove(slot);
        let evicted = Evicted { class: entry.class(), age: self.now - entry.last_used() };
        self.history.remember(fingerprint, evicted, self.now, self.everyone.len());
    }

    /// Remembers a key that was never let in.
    pub fn turn_away(&mut self, fingerprint: u64) {
        if !self.remembers(fingerprint) {
            let refused = Evicted { class: 0, age: 0 };
            self.history.remember(fingerprint, refused, self.now, self.everyone.len());
        }
    }

    /// Whether the key was evicted or turned away lately. It errs for one key in thousands.
    pub fn remembers(&self, fingerprint: u64) -> bool {
        self.history.has(fingerprint)
    }

    /// Drops an entry that was deleted or has expired. Its children become heads.
    pub fn remove(&mut self, slot: Slot) {
        self.parked_since_removal = 0;
        let parent = self.parent(slot);
        self.park(slot);
        let entry = std::mem::replace(&mut self.entries[slot as usize], PolicyEntry::VACANT);
        self.for_populations(entry.group(), |population, _| population.subtract());
        self.history.release_unless_fit_for(self.everyone.len());
        if let Some(parent) = parent {
            self.entries[parent as usize].children -= 1;
            self.unpark_if_evictable(parent);
        }
    }

    /// `None` once the parent has gone, even if its slot has been reused.
    pub fn parent(&self, slot: Slot) -> Option<Slot> {
        let entry = &self.entries[slot as usize];
        self.entries.get(entry.parent as usize)?.predates(entry).then_some(entry.parent)
    }

    pub fn has(&self, slot: Slot) -> bool {
        self.entries.get(slot as usize).is_some_and(PolicyEntry::is_live)
    }

    pub fn has_children(&self, slot: Slot) -> bool {
        self.entries[slot as usize].children > 0
    }

    pub fn memory_bytes(&self) -> usize {
        self.entries.len() * size_of::<PolicyEntry>()
            + self.groups.capacity() * size_of::<Population>()
            + self.queues.iter().map(Queues::memory_bytes).sum::<usize>()
            + self.history.memory_bytes()
            + self.forecast.memory_bytes()
    }

    fn grow_to_hold(&mut self, slot: Slot, group: Group) {
        let slots = slot as usize + 1;
        if slots > self.entries.capacity() {
            self.entries.reserve(slots.max(RESERVED_SLOTS) - self.entries.len());
        }
        if slots > self.entries.len() {
            self.entries.resize(slots, PolicyEntry::VACANT);
        }
        if usize::from(group) >= self.groups.len() {
            self.groups.resize(usize::from(group) + 1, Population::default());
        }
    }

    fn for_populations(&mut self, group: Group, update: impl Fn(&mut Population, Tick)) {
        update(&mut self.everyone, self.now);
        update(&mut self.groups[usize::from(group)], self.now);
    }

    fn touch(&mut self, slot: Slot, class: ReuseClass) {
        let entry = self.entries[slot as usize];
        self.for_populations(entry.group(), |population, now| {
            population.record_use(Some(entry.last_used()), now);
        });
        self.park(slot);
        self.entries[slot as usize].mark_used(self.now, class);
        self.enqueue(slot, class);
    }

    fn enqueue(&mut self, slot: Slot, class: ReuseClass) {
        self.queues[usize::from(class)].push_newest(&mut self.entries, slot);
        // A parent ahead of its child in one queue is bound to be parked. Doing so now spares
        // `victim` a run of millions of them.
        if let Some(parent) = self.parent(slot)
            && self.entries[parent as usize].class() == class
        {
            self.park(parent);
        }
    }

    fn park(&mut self, slot: Slot) {
        let class = self.entries[slot as usize].class();
        self.queues[usize::from(class)].take_out(&mut self.entries, slot);
    }

    fn unpark_if_evictable(&mut self, slot: Slot) {
        let entry = self.entries[slot as usize];
        if entry.is_evictable() && !entry.is_queued() {
            self.queues[usize::from(entry.class())].put_back(&mut self.entries, slot, self.now);
        }
    }
}
