//! Speaks FUSE: inodes, handles and errno, over a view of the cache.

mod callers;
mod directories;
mod errno;
mod files;
mod filesystem;
mod handles;
mod inodes;
pub mod mountpoint;
mod session;
pub mod signal_masks;

pub use session::Mount;
