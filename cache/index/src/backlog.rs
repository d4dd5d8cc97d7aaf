//! What waits for the disk, and what the disk has refused.
//!
//! Each change that needs a write gets a *serial*. The writer takes them in that order, and a flush
//! waits until none up to its own is left. A *relabel* is a new record for a value whose bytes stay
//! where they are, as after a rename.

use std::collections::{BTreeMap, BTreeSet};

use tierio_io::arena::Heap;
use tierio_policy::Slot;
use tierio_store::placements::Placement;

#[derive(Default)]
pub struct Backlog {
    last_serial: u64,
    /// The last serial that has been given to something for another try.
    last_retry_serial: u64,
    /// The first serial of each batch that is being written.
    batches: Vec<u64>,
    bytes: usize,
    refused_values: usize,
    /// The keys whose record, written or on its way, is out of date, each with its serial.
    due_relabels: BTreeMap<Slot, u64>,
    running_relabels: BTreeSet<Slot>,
    refused_relabels: BTreeSet<Slot>,
    flushes: u64,
}

impl Backlog {
    /// The memory taken by the values that are queued or being written.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    pub(crate) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Marks the last serial as a retry, so that flushes already waiting also wait for it.
    pub fn note_retry(&mut self) {
        self.last_retry_serial = self.last_serial;
    }

    pub fn last_retry_serial(&self) -> u64 {
        self.last_retry_serial
    }

    /// How many flushes have begun.
    pub fn flushes(&self) -> u64 {
        self.flushes
    }

    pub fn begin_flush(&mut self) {
        self.flushes += 1;
    }

    pub fn has_refused(&self) -> bool {
        self.has_refused_values() || !self.refused_relabels.is_empty()
    }

    pub(crate) fn has_refused_values(&self) -> bool {
        self.refused_values > 0
    }

    /// Follows a value of `len` bytes from one placement to the next.
    pub(crate) fn follow(&mut self, len: usize, old: &Placement, new: &Placement) {
        let unwritten = |one: &Placement| usize::from(one.is_unwritten()) * Heap::room_for(len);
        let refused = |one: &Placement| usize::from(matches!(one, Placement::Refused));
        self.bytes = self.bytes - unwritten(old) + unwritten(new);
        self.refused_values = self.refused_values - refused(old) + refused(new);
    }

    /// Adjusts the backlog's bytes when a queued value is replaced.
    pub(crate) fn resize(&mut self, old_len: usize, new_len: usize) {
        self.bytes = self.bytes - Heap::room_for(old_len) + Heap::room_for(new_len);
    }

    pub fn begin_batch(&mut self, first_serial: u64) {
        self.batches.push(first_serial);
    }

    pub fn end_batch(&mut self, first_serial: u64) {
        let position = self.batches.iter().position(|&one| one == first_serial);
        position.map(|at| self.batches.swap_remove(at));
    }

    pub(crate) fn first_being_written(&self) -> Option<u64> {
        self.batches.iter().copied().min()
    }

    pub(crate) fn add_relabel(&mut self, slot: Slot) {
        let serial = self.next_serial();
        self.due_relabels.entry(slot).or_insert(serial);
    }

    /// Gives each key with its serial.
    pub fn due_relabels(&self) -> impl ExactSizeIterator<Item = (Slot, u64)> {
        self.due_relabels.iter().map(|(&slot, &serial)| (slot, serial))
    }

    pub fn is_relabel_due(&self, slot: Slot) -> bool {
        self.due_relabels.contains_key(&slot)
    }

    pub fn has_old_label(&self, slot: Slot) -> bool {
        self.is_relabel_due(slot)
            || self.running_relabels.contains(&slot)
            || self.refused_relabels.contains(&slot)
    }

    /// Drops a due relabel, for a value that gets a new record anyway. Returns whether one was.
    pub fn cancel_relabel(&mut self, slot: Slot) -> bool {
        self.due_relabels.remove(&slot).is_some()
    }

    /// Drops the due or refused relabel of a value that has left the disk.
    pub(crate) fn forget_relabels(&mut self, slot: Slot) {
        self.cancel_relabel(slot);
        self.refused_relabels.remove(&slot);
    }

    /// Returns whether one was due.
    pub fn begin_relabel(&mut self, slot: Slot) -> bool {
        let was_due = self.cancel_relabel(slot);
        self.running_relabels.extend(was_due.then_some(slot));
        was_due
    }

    pub fn end_relabel(&mut self, slot: Slot) {
        self.running_relabels.remove(&slot);
    }

    pub fn refuse_relabel(&mut self, slot: Slot) {
        self.refused_relabels.insert(slot);
    }

    pub(crate) fn take_refused_relabels(&mut self) -> BTreeSet<Slot> {
        std::mem::take(&mut self.refused_relabels)
    }
}
