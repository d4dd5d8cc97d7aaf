//! The messages of direct storage, within a session. The node says where bytes are, and the client
//! fetches them itself.
//!
//! A block or value is *lent*, as a range of the arena or of a file whose descriptor the client is
//! passed, or it is *landed*: the node has the pool's bytes written straight into a buffer that the
//! client has registered.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tierio_io::arena::{MAX_BUFFER_BYTES, Runs};

use super::kv::Batch;
use crate::report::DirectTraffic;

/// Files are cached, checksummed and located in blocks of this size.
pub const BLOCK_BYTES: usize = MAX_BUFFER_BYTES;
pub const MAX_BLOCKS_PER_REQUEST: usize = 1024;

/// An open file of one of the node's mounts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MountedFile {
    pub mount: u64,
    pub handle: u64,
    /// Only the mount can make this, so it shows that the client has had the file open.
    pub proof: u128,
}

/// Room in a registered buffer, in order.
#[derive(Clone, Serialize, Deserialize)]
pub struct Target {
    pub buffer: u64,
    pub runs: Runs,
}

/// What is wanted of one value.
#[derive(Serialize, Deserialize)]
pub struct Want {
    pub offset: usize,
    pub capacity: usize,
    pub target: Option<Target>,
}

/// Any answer may come after some `Waiting` messages. What an answer lends is given back by the
/// next request.
#[derive(Serialize, Deserialize)]
pub enum DirectRequest {
    /// Answered by `Blocks`, which covers at least the first block, or by `UseKernel`.
    Locate { file: MountedFile, size: u64, blocks: Vec<usize>, may_lend_disk: bool },
    /// Answered by `Landed`, or by `UseKernel`. Only blocks that the pool alone has are landed.
    Land { file: MountedFile, size: u64, blocks: Vec<(usize, Target)> },
    /// Answered by `Values`. With `are_whole`, a value that exceeds its capacity is refused.
    Values { batch: Batch, wants: Vec<Want>, are_whole: bool },
    /// Answered by `Lent` if the whole file may be read without checks, or by `UseKernel`.
    Unchecked { file: MountedFile, size: u64 },
    /// Answered by nothing but that descriptor.
    Descriptor(usize),
    /// Answered by `Ready`. The client then sends its memory's descriptor, and gets `Registered`.
    /// The buffer is the node's to write to until the session ends.
    Register,
    /// Reports the client's traffic, and has no answer. Descriptors are then numbered afresh.
    Report(DirectTraffic),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum DirectResponse {
    /// The file is for the kernel to read, as for any other program.
    UseKernel,
    Blocks(Vec<Place>),
    Landed(Vec<bool>),
    /// Each value's length and place, or `None` for a miss.
    Values(Vec<Option<(usize, Place)>>),
    Lent(usize),
    Ready,
    Registered(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Place {
    Memory(Runs),
    /// The stretches, end to end, hold the block or value from offset `start` on.
    Disk {
        start: usize,
        stretches: SmallVec<[Stretch; 1]>,
    },
    /// The bytes have been written to the request's target.
    Landed,
    /// The client has to fetch this value with an ordinary get.
    WithNode,
}

/// Bytes of a lent file that have one checksum. They and the page before them fit in a block.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stretch {
    pub descriptor: usize,
    pub position: u64,
    pub len: usize,
    pub checksum: u64,
}
