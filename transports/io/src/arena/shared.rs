//! A node's arena as its clients see it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;

use super::mapping::Mapping;
use super::regions::Regions;
use super::{Run, sealed_memfd};
use crate::copy::Copier;
use crate::to_usize;

/// The node lends each run to one writer or to any number of readers, until they give it back or
/// exit. The mapping outlives the node, so a copy that has begun can always end.
pub struct SharedArena {
    mapping: Mapping,
    populated: Regions,
}

impl SharedArena {
    pub fn map(memfd: impl AsFd) -> io::Result<Self> {
        let len = to_usize(rustix::fs::fstat(&memfd)?.st_size.cast_unsigned());
        Ok(Self { mapping: Mapping::new(memfd, len)?, populated: Regions::new(len) })
    }

    /// Memory of the client's own, for values that pass through the socket.
    pub fn private(len: usize) -> io::Result<Self> {
        Self::map(sealed_memfd("tierio-streamed", len)?)
    }

    pub fn contains(&self, run: Run) -> bool {
        run.offset.checked_add(run.len).is_some_and(|end| end <= self.mapping.len())
    }

    fn pointer(&self, run: Run) -> *mut [u8] {
        self.populated.prepare(run.range(), |region| self.mapping.populate(region));
        self.mapping.pointer(run.range())
    }

    /// `run` must have been lent for reading, and the slice dropped before it is given back.
    pub fn read(&self, run: Run) -> &[u8] {
        // SAFETY: the range is mapped, and nobody writes to a run that is lent for reading.
        unsafe { &*self.pointer(run) }
    }

    /// `run` must have been lent for writing.
    pub fn write<'a>(&'a self, run: Run, bytes: &[u8], copier: &mut Copier<'a>) {
        // SAFETY: the range is mapped, and a run is lent for writing to one caller alone.
        copier.copy(unsafe { &mut *self.pointer(run) }, bytes);
    }
}
