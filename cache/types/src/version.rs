//! Which of two writes of a key is the newer, and what a node's copy of one is for.

use serde::{Deserialize, Serialize};

/// The default is older than all others, and stands for a value that was put outside any pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(C, packed(4))]
pub struct KvVersion {
    /// Microseconds since 1970, raised if need be above every version that the writer had seen.
    pub time_us: u64,
    pub writer: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Versioned<T> {
    pub version: KvVersion,
    pub value: T,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// This node is one of the key's replicas.
    #[default]
    Kept,
    /// Other nodes are the key's replicas, and this copy only saves asking them.
    Spare,
    /// The value was written here, and its replicas have not all taken it yet.
    Owed,
    /// A file under what looks like a temporary name. No other node has been told of it.
    Private,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tag {
    pub version: KvVersion,
    pub role: Role,
}

const _: () = assert!(size_of::<Tag>() == 16);
