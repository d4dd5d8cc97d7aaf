//! Sharing blocks of files across the pool, so that the origin is read once however many nodes load
//! the same model.
//!
//! Blocks are placed in *spans*, aligned runs of [`SPAN_BLOCKS`]. A span's *replicas* are the first
//! members that are up in its ranking, and the first of those is its *owner*. A node that misses
//! asks the owner, which has the block, says that another node is filling it, or grants a *lease*.
//! The lease's holder is the *filler*: unless another replica has the block it reads the origin,
//! and it offers the block to the replicas, which call back for the bytes.
//!
//! Blocks never change, so nothing has to be kept consistent. A lost lease costs a second fetch,
//! and a node that the pool keeps failing reads the origin itself. Start with `gathering.rs`, the
//! side that asks, and then `serving.rs`, the side that answers.

mod filling;
mod gathering;
mod leases;
mod serving;
mod zero_copy;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierio_io::arena::Buffer;
use tierio_types::counter::Counter;
use tierio_types::object::{BlockKey, Object, ObjectId};
use tokio::sync::Semaphore;

use filling::Fill;
use leases::Leases;
pub use serving::read_block;

/// The blocks in a span. This is part of the protocol, since it decides where blocks are.
pub const SPAN_BLOCKS: usize = 16;
/// The most blocks that may wait to be shared. Any beyond that are not shared.
const MAX_SHARES: usize = 4096;

#[derive(Serialize, Deserialize)]
pub enum BlockCall {
    /// Answered with a [`Whereabouts`] for each block. Without a filler no lease is granted.
    Find { object: ObjectId, blocks: Vec<usize>, filler: Option<u64> },
    Renew {
        object: ObjectId,
        blocks: Vec<usize>,
        filler: u64,
        /// The filler gives the lease up instead.
        is_over: bool,
    },
    /// Answered with the block as its payload, or without one.
    Read(BlockKey),
    /// The replica calls back to read it. `load` keeps a model's files from evicting one another.
    Share { object: Arc<Object>, index: usize, load: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Whereabouts {
    Here,
    BeingFilled,
    /// This member lacks the block. A caller that asked as a filler now has the lease.
    Missing,
}

pub struct SharedBlocks {
    pub hits: Counter,
    pub filled: Counter,
    leases: Leases,
    /// Blocks that are held in memory until their replicas have them.
    offered: Mutex<HashMap<BlockKey, Weak<Buffer>>>,
    shares: Arc<Semaphore>,
    /// Permits for blocks held for replicas, taken from fillers, and read from the disk for others.
    /// Each kind has a sixteenth of memory, so that prefetch leaves some for demand.
    holding: Arc<Semaphore>,
    taking: Semaphore,
    reading: Semaphore,
}

impl SharedBlocks {
    pub(super) fn new(memory_blocks: usize) -> Self {
        let sixteenth = || Semaphore::new(memory_blocks / 16);
        Self {
            hits: Counter::default(),
            filled: Counter::default(),
            leases: Leases::default(),
            offered: Mutex::default(),
            shares: Arc::new(Semaphore::new(MAX_SHARES)),
            holding: Arc::new(sixteenth()),
            taking: sixteenth(),
            reading: sixteenth(),
        }
    }
}

/// The hash by which a block's span is placed on members.
pub fn item_of((object, index): BlockKey) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&object.0, (index / SPAN_BLOCKS) as u64)
}
