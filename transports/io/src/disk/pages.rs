//! Pages of the arena for one read or write, with whatever keeps them from being reused.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use crate::arena::{Buffer, Lease, PAGE_BYTES};

/// Laid out as the kernel's `iovec`.
#[repr(C)]
pub struct PageRange {
    start: *mut u8,
    len: usize,
}

// SAFETY: only the kernel goes through the pointer, while the pages' owners are alive.
unsafe impl Send for PageRange {}
// SAFETY: as for `Send`.
unsafe impl Sync for PageRange {}

impl From<*mut [u8]> for PageRange {
    fn from(bytes: *mut [u8]) -> Self {
        Self { start: bytes.cast(), len: bytes.len() }
    }
}

#[derive(Default)]
pub struct Pages {
    pub(super) parts: Vec<PageRange>,
    pub(super) owners: Vec<Arc<dyn Send + Sync>>,
}

impl From<Arc<Buffer>> for Pages {
    /// The pages include the buffer's padding.
    fn from(buffer: Arc<Buffer>) -> Self {
        Self { parts: vec![buffer.pages().into()], owners: vec![buffer] }
    }
}

impl Pages {
    /// `range` starts on a page, and its end is rounded up to one.
    pub fn push_lease(&mut self, lease: Arc<Lease>, range: Range<usize>) {
        self.parts.extend(lease.pages(range));
        self.owners.push(lease);
    }

    /// As [`Self::push_lease`], for a range of a buffer.
    pub fn push_buffer(&mut self, buffer: Arc<Buffer>, range: Range<usize>) {
        let mut all = Self::from(buffer);
        all.split_off_front(range.start);
        let wanted = all.split_off_front(range.len().next_multiple_of(PAGE_BYTES));
        self.parts.extend(wanted.parts);
        self.owners.extend(wanted.owners);
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.len).sum()
    }

    pub(super) fn split_off_front(&mut self, mut bytes: usize) -> Self {
        let mut parts = Vec::new();
        self.parts.retain_mut(|part| {
            let len = part.len.min(bytes);
            parts.extend((len > 0).then_some(PageRange { start: part.start, len }));
            bytes -= len;
            *part = PageRange { start: part.start.wrapping_add(len), len: part.len - len };
            part.len > 0
        });
        Self { parts, owners: self.owners.clone() }
    }
}
