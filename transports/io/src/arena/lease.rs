//! The two ways to a value's bytes: a draft writes them, and leases read them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::{Heap, MAX_SMALL_BYTES, PAGE_BYTES, Runs, Stored, slice_runs};
use crate::copy::Copier;
use crate::disk::PageRange;

/// Keeps a value's room from being reused, even after the value has been freed.
pub struct Lease {
    pub(super) heap: Arc<Heap>,
    /// The value's runs, including the padding after its last byte.
    pub(super) room: Runs,
    pub(super) len: usize,
}

impl Lease {
    pub fn bytes(&self) -> usize {
        self.len
    }

    pub fn runs(&self) -> Runs {
        slice_runs(&self.room, 0..self.len).collect()
    }

    /// As [`Heap::room_of`].
    pub fn room(&self) -> &Runs {
        &self.room
    }

    pub fn chunks(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the lease keeps the room, which only a draft writes, and that has no leases.
        self.pointers(range).map(|chunk| unsafe { &*chunk })
    }

    pub fn heap(&self) -> &Arc<Heap> {
        &self.heap
    }

    /// `stored` must be of the same heap.
    pub fn is_of(&self, stored: &Stored) -> bool {
        self.room[0].offset == stored.offset()
    }

    pub fn pages(&self, range: Range<usize>) -> Vec<PageRange> {
        self.pointers(range.start..range.end.next_multiple_of(PAGE_BYTES))
            .map(PageRange::from)
            .collect()
    }

    fn pointers(&self, range: Range<usize>) -> impl Iterator<Item = *mut [u8]> {
        slice_runs(&self.room, range).map(|run| self.heap.arena().mapping.pointer(run.range()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The room is empty if another draft has taken it over.
        if !self.room.is_empty() {
            self.heap.end_lease(&self.room);
        }
    }
}

/// Room for a value that nobody else can see yet. Dropping it frees the room.
pub struct Draft(pub(super) Lease);

impl Draft {
    pub fn bytes(&self) -> usize {
        self.0.len
    }

    pub fn runs(&self) -> Runs {
        self.0.runs()
    }

    pub fn chunks(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        self.0.chunks(range)
    }

    pub fn chunks_mut(&mut self, range: Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        // SAFETY: a draft is the only way to its room, and is borrowed exclusively.
        self.0.pointers(range).map(|chunk| unsafe { &mut *chunk })
    }

    pub fn write_at(&mut self, offset: usize, mut bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.bytes());
        let mut copier = Copier::for_value(bytes.len());
        for chunk in self.chunks_mut(offset..offset + bytes.len()) {
            let part = bytes.split_off(..chunk.len()).expect("the chunks add up to the bytes");
            copier.copy(chunk, part);
        }
    }

    /// Fills the draft with the value's bytes from `start` on, which may be in another heap.
    pub fn copy_from(&mut self, value: &Lease, start: usize) {
        let mut offset = 0;
        for chunk in value.chunks(start..start + self.bytes()) {
            self.write_at(offset, chunk);
            offset += chunk.len();
        }
        self.clear_padding();
    }

    pub fn heap(&self) -> &Arc<Heap> {
        &self.0.heap
    }

    /// Keeps the bytes of the room's last user from reaching a disk as padding.
    pub fn clear_padding(&mut self) {
        self.chunks_mut(self.bytes()..usize::MAX).for_each(|chunk| chunk.fill(0));
    }

    /// Adds another draft's room to the end. Both drafts must be one or more whole pages.
    pub fn append(&mut self, mut more: Self) {
        let is_pages = |len: usize| len > 0 && len.is_multiple_of(PAGE_BYTES);
        assert!(is_pages(self.bytes()) && is_pages(more.bytes()));
        assert!(Arc::ptr_eq(&self.0.heap, &more.0.heap));
        self.0.heap.join(&mut self.0.room, std::mem::take(&mut more.0.room));
        self.0.len += more.bytes();
    }

    /// Shortens the draft and frees the rest. `len` must be above [`MAX_SMALL_BYTES`].
    pub fn truncate(&mut self, len: usize) {
        assert!(MAX_SMALL_BYTES < len && len <= self.bytes());
        self.0.heap.trim(&mut self.0.room, len);
        self.0.len = len;
    }

    /// The value stays until [`Heap::free`].
    pub fn keep(self) -> (Stored, Lease) {
        (self.0.heap.keep(&self.0.room), self.0)
    }

    /// The value stays until the lease ends.
    pub fn into_lease(self) -> Lease {
        self.0
    }

    pub fn pages(&self) -> Vec<PageRange> {
        self.0.pages(0..self.0.len)
    }
}
