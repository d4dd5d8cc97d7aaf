//! What clients have been promised, and the faults that excuse an older value.
//!
//! A read never shows an older value than a write that returned before it began, if the key is
//! mutable and both nodes have had the same list of members since. Otherwise it
//! may, but only if the reader has been out of touch with the writer, and with every node that had
//! told the writer that the change was on its disk. After a fault has ended, nodes have
//! [`MENDS_WITHIN`] to get back in touch.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use tierio_types::version::KvVersion;

use super::network::Cut;
use super::store::is_immutable;
use crate::{Effect, Slot};

/// Time for a call to fail, for a dial, and for a few late messages.
pub const MENDS_WITHIN: Duration = Duration::from_secs(4);
/// Nobody pushes the changes of a writer that has gone, and a node pulls from one member a second.
const SPREADS_WITHIN: Duration = Duration::from_secs(16);

pub enum Trouble {
    /// A call has failed, or neither node has the other on its list.
    Between(usize, usize),
    Cut(Cut),
    /// The node runs without its pool.
    Apart(usize),
    /// Neither of these is an excuse for what the node reads itself, once it runs.
    Down(usize),
    Paused {
        node: usize,
        from: Duration,
    },
}

pub struct Written {
    pub slots: Vec<Slot>,
    pub version: KvVersion,
    pub effect: Effect,
    pub writer: usize,
    pub time: Range<Duration>,
    /// The other nodes that have it on their disks.
    pub savers: Vec<usize>,
}

#[derive(Default)]
pub struct Promises {
    written: Vec<Written>,
    /// Each with the time at which it ended, or will.
    troubles: Vec<(Trouble, Duration)>,
    /// Each node's list of members, and since when it has had that.
    pub lists: BTreeMap<usize, (BTreeSet<usize>, Duration)>,
    /// By the writer's instance and the other node, how many of its changes are on that one's disk.
    saved: BTreeMap<(u64, usize), u64>,
    pub hits: u64,
}

impl Promises {
    pub fn written_count(&self) -> usize {
        self.written.len()
    }

    pub fn note(&mut self, trouble: Trouble, until: Duration) {
        self.troubles.push((trouble, until));
    }

    /// Ends the node's troubles that had no end yet.
    pub fn note_start(&mut self, node: usize, now: Duration) {
        for (trouble, until) in &mut self.troubles {
            if matches!(*trouble, Trouble::Apart(one) | Trouble::Down(one) if one == node) {
                *until = now.min(*until);
            }
        }
    }

    pub fn note_saved_by(&mut self, node: usize, instance: u64, head: u64) {
        let saved = self.saved.entry((instance, node)).or_default();
        *saved = head.max(*saved);
    }

    /// The nodes whose disks have the instance's first `head` changes.
    pub fn savers(&self, instance: u64, head: u64) -> Vec<usize> {
        let all = self.saved.range((instance, 0)..=(instance, usize::MAX));
        all.filter(|&(_, &saved)| saved >= head).map(|(&(_, node), _)| node).collect()
    }

    fn lists_since(&self, node: usize, member: usize, since: Duration) -> bool {
        self.lists.get(&node).is_some_and(|(list, at)| *at <= since && list.contains(&member))
    }

    fn is_untroubled(&self, reader: usize, source: usize, since: Duration) -> bool {
        let parts = |trouble: &Trouble| match *trouble {
            Trouble::Between(a, b) => [(a, b), (b, a)].contains(&(reader, source)),
            Trouble::Cut(ref cut) => cut.parts(reader, source),
            Trouble::Apart(node) => node == reader || node == source,
            // A node cannot dial those that are not on its list, and has to wait for them.
            Trouble::Down(node) | Trouble::Paused { node, .. } => {
                node == source || (node == reader && !self.lists_since(reader, source, since))
            }
        };
        !self.troubles.iter().any(|(trouble, until)| *until >= since && parts(trouble))
    }

    fn is_in_touch(&self, reader: usize, writer: usize, since: Duration) -> bool {
        if self.lists_since(reader, writer, since) || self.lists_since(writer, reader, since) {
            return self.is_untroubled(reader, writer, since);
        }
        // Otherwise they are in touch through the members, if they have the same ones.
        let [Some((list, a)), Some((other, b))] = [reader, writer].map(|one| self.lists.get(&one))
        else {
            return false;
        };
        let reach = |&member: &usize| {
            self.is_untroubled(reader, member, since) && self.is_untroubled(member, writer, since)
        };
        list == other && *a.max(b) <= since && !list.is_empty() && list.iter().all(reach)
    }

    /// Whether some member must be among both those who took the write and those whom the node hears.
    fn shares_a_member(&self, node: usize, write: &Written, began: Duration) -> bool {
        let [(list, a), (other, b)] = [node, write.writer].map(|one| &self.lists[&one]);
        let was_apart = |(trouble, until): &(Trouble, Duration)| match *trouble {
            Trouble::Apart(one) => {
                (one == node && *until >= began)
                    || (one == write.writer && *until >= write.time.start)
            }
            _ => false,
        };
        list == other
            && *a.max(b) + MENDS_WITHIN <= write.time.start
            && !self.troubles.iter().any(was_apart)
    }

    /// The time from which the node has had long enough to get back in touch, by `now`. It mends
    /// nothing while it is paused.
    fn time_to_mend(&self, node: usize, now: Duration) -> Duration {
        let mut since = now.saturating_sub(MENDS_WITHIN);
        for (trouble, until) in self.troubles.iter().rev() {
            if let Trouble::Paused { node: paused, from } = *trouble
                && paused == node
                && *until >= since
            {
                since = since.min(from.saturating_sub(MENDS_WITHIN));
            }
        }
        since
    }

    /// The newest of the key's writes that the node must know of, in a call that began at `began`.
    fn owed(&self, node: usize, slot: Slot, began: Duration, is_put: bool) -> Option<&Written> {
        let since = |time: Duration| began.saturating_sub(time);
        let is_owed = |write: &&Written| {
            let is_spread = |&saver: &usize| {
                let since = since(SPREADS_WITHIN);
                let is_running = |(one, until): &(Trouble, Duration)| {
                    *until < since
                        || !matches!(*one, Trouble::Down(idle) | Trouble::Paused { node: idle, .. } if idle == node)
                };
                saver == node
                    || (write.time.end <= since
                        && self.lists_since(node, saver, since)
                        && self.is_untroubled(node, saver, since)
                        && self.troubles.iter().all(is_running))
            };
            write.slots.contains(&slot)
                && write.time.end < began
                && (write.effect > Effect::Adds || !(is_put || is_immutable(slot)))
                && (write.writer == node
                    || (!is_immutable(slot) && self.shares_a_member(node, write, began))
                    || self.is_in_touch(node, write.writer, self.time_to_mend(node, began))
                    || write.savers.iter().any(is_spread))
        };
        self.written.iter().filter(is_owed).max_by_key(|write| write.version)
    }

    pub fn check_read(&mut self, node: usize, slot: Slot, version: KvVersion, began: Duration) {
        self.hits += 1;
        if let Some(newer) = self.owed(node, slot, began, false).filter(|one| one.version > version)
        {
            let Written { writer, version: new, time, .. } = newer;
            panic!(
                "at {began:?} node {node} read {version:?} of key {slot}, after node {writer} had \
                 written {new:?} during {time:?}"
            );
        }
    }

    /// A write is newer than those that returned before it began, whatever the clocks say.
    pub fn check_write(&mut self, write: Written) {
        for &slot in &write.slots {
            let before = self.owed(write.writer, slot, write.time.start, true);
            let before = before.map(|one| (one.version, one.writer));
            assert!(
                before.is_none_or(|(version, _)| version < write.version),
                "during {:?} node {} gave key {slot} {:?}, after {before:?}",
                write.time,
                write.writer,
                write.version,
            );
        }
        self.written.push(write);
    }
}
