//! Where the pages of one read go: straight into the caller's memory, or into a bounce buffer.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use io_uring::{opcode, squeue, types};

use super::{Part, Read, ReadTally};
use crate::arena::{Buffer, PAGE_BYTES};
use crate::checksum::checksum_of;
use crate::copy::Copier;
use crate::disk::PageRange;
use crate::to_usize;

/// Ranges here count from the start of the read's first page.
pub struct Layout<'a> {
    pub read: Read<'a>,
    lead: usize,
    /// For each part, the pages that go straight into it.
    direct: Vec<Range<usize>>,
    /// This buffer is as long as all the pages, so that a range has the same offset in both.
    pub bounce: Option<Buffer>,
    vectors: Vec<PageRange>,
    done_bytes: usize,
}

impl<'a> Layout<'a> {
    pub fn new(mut read: Read<'a>, may_go_direct: bool) -> Self {
        read.parts.sort_unstable_by_key(|part| part.at);
        assert!(read.parts.iter().all(|part| part.at + part.into.len() <= read.len));
        let lead = to_usize(read.position) % PAGE_BYTES;
        let is_apart = |pair: &[Part<'_>]| pair[0].at + pair[0].into.len() <= pair[1].at;
        let may_go_direct = may_go_direct && read.parts.windows(2).all(is_apart);
        let direct = |part: &Part<'_>| {
            let (start, end) = (lead + part.at, lead + part.at + part.into.len());
            let pages = start.next_multiple_of(PAGE_BYTES)..end - end % PAGE_BYTES;
            let is_aligned = part.into.as_ptr().addr() % PAGE_BYTES == start % PAGE_BYTES;
            if may_go_direct && is_aligned && !pages.is_empty() { pages } else { end..end }
        };
        let direct = read.parts.iter().map(direct).collect();
        Self { read, lead, direct, bounce: None, vectors: Vec::new(), done_bytes: 0 }
    }

    pub fn page_bytes(&self) -> usize {
        (self.lead + self.read.len).next_multiple_of(PAGE_BYTES)
    }

    pub fn direct_bytes(&self) -> usize {
        self.direct.iter().map(Range::len).sum()
    }

    /// The memory that takes `range` of the pages, in order.
    fn places(&mut self, range: Range<usize>) -> Vec<&mut [u8]> {
        let mut bounce = self.bounce.as_deref_mut().unwrap_or_default();
        let (mut places, mut at) = (Vec::new(), 0);
        let mut add = |place: Range<usize>, memory| {
            let memory: &mut [u8] = memory;
            let (start, end) = (range.start.max(place.start), range.end.min(place.end));
            places
                .extend((start < end).then(|| &mut memory[start - place.start..end - place.start]));
        };
        for (part, pages) in self.read.parts.iter_mut().zip(&self.direct) {
            if !pages.is_empty() {
                add(at..pages.start, bounce.split_off_mut(..pages.start - at).unwrap_or_default());
                let _passed_over = bounce.split_off_mut(..pages.len());
                add(pages.clone(), &mut part.into[pages.start - self.lead - part.at..]);
                at = pages.end;
            }
        }
        add(at..at + bounce.len(), bounce);
        places
    }

    fn next_step(&mut self) -> (i32, *const libc::iovec, u16, u64) {
        let places = self.places(self.done_bytes..self.page_bytes());
        self.vectors = places.into_iter().map(|place| std::ptr::from_mut(place).into()).collect();
        let count = u16::try_from(self.vectors.len()).expect("each is a page at least");
        let offset = self.read.position - self.lead as u64 + self.done_bytes as u64;
        (self.read.file.as_raw_fd(), self.vectors.as_ptr().cast(), count, offset)
    }

    /// Builds the next step for a ring. The entry points into the heap, so `self` may move, but
    /// must be left alone until the step completes.
    pub fn next_entry(&mut self) -> squeue::Entry {
        let (fd, vectors, count, offset) = self.next_step();
        opcode::Readv::new(types::Fd(fd), vectors, count.into()).offset(offset).build()
    }

    pub fn read_blocking(&mut self) -> io::Result<()> {
        loop {
            let (fd, vectors, count, offset) = self.next_step();
            // SAFETY: the vectors point into memory that `self` has exclusively.
            let result = unsafe { libc::preadv(fd, vectors, count.into(), offset.cast_signed()) };
            if let Some(outcome) =
                self.advance(usize::try_from(result).map_err(|_| io::Error::last_os_error()))
            {
                return outcome;
            }
        }
    }

    /// Takes the result of a step. Gives `None` if it needs another.
    pub fn advance(&mut self, step: io::Result<usize>) -> Option<io::Result<()>> {
        match step {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => None,
            Err(error) => Some(Err(error)),
            Ok(count) if self.done_bytes + count >= self.lead + self.read.len => Some(Ok(())),
            // Only a file's end stops a read in the middle of a page.
            Ok(count) if count == 0 || count % PAGE_BYTES != 0 => {
                Some(Err(io::ErrorKind::UnexpectedEof.into()))
            }
            Ok(count) => {
                self.done_bytes += count;
                None
            }
        }
    }

    /// Checks a finished read, and copies its bounced bytes to their parts. Bytes that do not match
    /// their checksum give `InvalidData`.
    pub fn deliver(&mut self, tally: &mut ReadTally) -> io::Result<()> {
        if let Some(expected) = self.read.checksum {
            let places = self.places(self.lead..self.lead + self.read.len);
            if checksum_of(places.iter().map(|place| &**place)) != expected {
                return Err(io::ErrorKind::InvalidData.into());
            }
        }
        let wanted_bytes: usize = self.read.parts.iter().map(|part| part.into.len()).sum();
        let bounced_bytes = wanted_bytes - self.direct_bytes();
        tally.bytes += wanted_bytes as u64;
        tally.bounced_bytes += bounced_bytes as u64;
        let Some(bounce) = &self.bounce else { return Ok(()) };
        let mut copier = Copier::for_value(bounced_bytes);
        for (part, pages) in self.read.parts.iter_mut().zip(&self.direct) {
            let start = self.lead + part.at;
            let (before, rest) = part.into.split_at_mut(pages.start - start);
            let after = &mut rest[pages.len()..];
            let from = &bounce[pages.end..][..after.len()];
            copier.copy(before, &bounce[start..pages.start]);
            copier.copy(after, from);
        }
        Ok(())
    }
}
