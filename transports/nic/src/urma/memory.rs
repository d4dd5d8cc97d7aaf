//! The arena and clients' memory, as one device has registered them.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use tierio_io::arena::{Arena, ClientMemory};

use super::context::{UrmaContext, random_token};
use super::endpoint_info::UrmaDescriptor;
use super::library::{created, succeeded};
use super::sys::*;
use crate::driver::endpoint_info::MemorySpan;
use crate::fabric::{Delivery, MemoryRegistration};

pub struct UrmaMemory {
    /// The memory that our own requests read or fill.
    pub local: Segment,
    /// The memory that peers' requests read or fill.
    pub offered: Segment,
}

/// The access that a peer's requests get. liburma cannot grant writing without reading.
pub fn remote_access(delivery: Delivery) -> u32 {
    match delivery {
        Delivery::Written => URMA_ACCESS_READ | URMA_ACCESS_WRITE,
        Delivery::Read => URMA_ACCESS_READ,
    }
}

impl UrmaMemory {
    pub fn register(
        context: &Arc<UrmaContext>,
        arena: &Arc<Arena>,
        bounce_region: Range<usize>,
        delivery: Delivery,
    ) -> io::Result<Self> {
        let (local, offered) = match delivery {
            Delivery::Written => (0..arena.capacity_bytes(), bounce_region),
            Delivery::Read => (bounce_region, 0..arena.capacity_bytes()),
        };
        let segment =
            |range, access| Segment::new(context, arena.clone(), arena.pointer(range), access);
        Ok(Self {
            local: segment(local, URMA_ACCESS_LOCAL_ONLY)?,
            offered: segment(offered, remote_access(delivery))?,
        })
    }
}

pub struct Segment {
    pub raw: *mut urma_target_seg_t,
    pub span: MemorySpan,
    token: urma_token_t,
    context: Arc<UrmaContext>,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: liburma may be called from any thread.
unsafe impl Send for Segment {}
// SAFETY: it is only read.
unsafe impl Sync for Segment {}

impl Segment {
    /// Registers a client's memory, so that our own reads can fill it.
    pub fn of_client(context: &Arc<UrmaContext>, memory: &Arc<ClientMemory>) -> io::Result<Self> {
        let bytes = memory.pointer(0..memory.bytes());
        Self::new(context, memory.clone(), bytes, URMA_ACCESS_LOCAL_ONLY)
    }

    fn new(
        context: &Arc<UrmaContext>,
        owner: Arc<dyn Send + Sync>,
        bytes: *mut [u8],
        access: u32,
    ) -> io::Result<Self> {
        let token = random_token()?;
        let span =
            MemorySpan { address: bytes.expose_provenance() as u64, bytes: bytes.len() as u64 };
        let mut config = urma_seg_cfg_t {
            va: span.address,
            len: span.bytes,
            token_value: token,
            flag: URMA_TOKEN_PLAIN_TEXT | access << SEG_ACCESS_SHIFT,
            ..Default::default()
        };
        // SAFETY: the bytes are mapped for as long as the segment keeps their owner.
        let register =
            || unsafe { (context.library.urma_register_seg)(context.raw, &raw mut config) };
        let raw = created(register)?;
        Ok(Self { raw, span, token, context: context.clone(), _owner: owner })
    }

    pub fn describe(&self) -> io::Result<UrmaDescriptor<urma_seg_t>> {
        let (library, mut raw, mut len) = (self.context.library, null_mut(), 0);
        // SAFETY: the segment is registered, and its description is freed once it is copied.
        unsafe {
            succeeded((library.urma_get_seg_ctx)(self.raw, &raw mut raw, &raw mut len))?;
            let descriptor = UrmaDescriptor::copy(raw, len, self.token);
            (library.urma_put_seg_ctx)(raw);
            Ok(descriptor)
        }
    }
}

impl MemoryRegistration for Segment {
    fn key(&self) -> u64 {
        self.raw.expose_provenance() as u64
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: it is released once, after the jetties that used it.
        unsafe { (self.context.library.urma_unregister_seg)(self.raw) };
    }
}
