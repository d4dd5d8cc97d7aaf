//! The client of a tierio node.
//!
//! Requests go over the node's socket and values through its shared memory, with one copy.
//! [`File`] and [`Kv::get_direct_into`] read from the disk or the pool with none. Every
//! handle may be shared between threads, and all but [`Queue`] and [`CudaMemory`] work on in a
//! forked child.
//!
//! What this reference does not show is for tierio's own libraries, and may change in any release.
//!
//! ```no_run
//! use tierio_sdk::{Node, Options, PutOptions};
//!
//! let kv = Node::connect(Options::default())?.kv("llama-8b")?;
//! let keys = ["block-0", "block-1"];
//! kv.put_many(&keys, &[vec![1; 65536], vec![2; 65536]], &PutOptions::default())?;
//!
//! let cached = kv.longest_prefix(&keys)?;
//! let mut buffers = vec![vec![0; 65536]; cached];
//! let lengths = kv.get_many_into(&keys[..cached], &mut buffers)?;
//! # Ok::<(), tierio_sdk::Error>(())
//! ```
#![warn(missing_docs)]

#[cfg(feature = "accelerators")]
mod device;
mod digest;
mod direct;
mod error;
mod get;
mod kv;
mod launch;
mod node;
mod options;
mod parts;
mod per_process;
mod put;
mod queue;
mod session;
mod watch;

#[cfg(feature = "accelerators")]
pub use device::{CudaMemory, DeviceCopy, DeviceMemory, Staging};
#[doc(hidden)]
pub use digest::FileVersion;
pub use tierio_local::wire::kv::{
    MAX_BATCH_KEY_BYTES, MAX_BATCH_KEYS, MAX_KEY_BYTES, MAX_NAMESPACE_BYTES, MAX_VALUE_BYTES,
};

pub use direct::{File, SharedBuffer};
pub use error::{Error, ErrorKind, Result};
pub use get::Value;
pub use kv::{KeyInfo, Kv, NamespaceInfo};
pub use node::Node;
pub use options::Options;
pub use parts::{Sink, Source};
pub use put::{Put, PutOptions};
pub use queue::{Queue, Ticket};
#[doc(hidden)]
pub use watch::Watch;
