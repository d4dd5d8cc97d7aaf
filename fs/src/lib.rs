//! The FUSE front end: it turns the kernel's file system requests into calls on the cache.
//!
//! There are two file systems. `read_only` serves a view of an origin, and can hand fully cached
//! files to the kernel by passthrough. `writable` serves anything that implements the cache's
//! `Store` trait, which is an origin or a KV namespace. Neither decides where bytes live. This
//! crate keeps only what belongs to the kernel's side: inode numbers, open handles, locks and
//! errno.
//!
//! A few threads read requests from `/dev/fuse`. Each request becomes a future that is polled once
//! on that thread and moves to the async runtime only if it must wait, so a cache hit costs no
//! thread switch (`serving`). A request that waits ends early if its process is killed (`callers`).
//!
//! The kernel's side outlives this process, since a supervisor holds the mount's device. So all of it
//! is also kept in the [stash](tierio_io::stash), and a successor takes the device over
//! (`connection`). The kernel then sends the unanswered requests again.
//!
//! Start with [`Mount::start`] in `session`, and then follow `read` from `read_only/mod.rs`.

mod attributes;
mod callers;
mod connection;
mod counters;
mod errno;
mod handle_tokens;
mod handles;
pub mod mountpoint;
mod passthrough;
mod probe;
mod read_only;
mod served_names;
mod serving;
mod session;
pub mod signal_masks;
mod stand_in;
mod writable;

pub use connection::{KernelAttachment, KernelTerms};
pub use probe::{KernelSupport, probe};
pub use read_only::REMOVED_FOLDER;
pub use session::{FileSystem, Mount, MountSource};
pub use stand_in::StandIn;
