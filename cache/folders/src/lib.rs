//! A KV namespace as a tree of directories, for the mounts that show it as files.
//!
//! A namespace is flat, so the tree is derived from its keys. Every key has one [`spelling`] as a
//! path, and the slashes in those imply the [`folders`]. What the keys cannot say of a directory,
//! such as its owner, is kept in a [`directory_log`] on the disk.
//!
//! Nothing here knows a value. The index in `tierio-kv` keeps the folders in step with its keys, and
//! `tierio-writes` is the file system. Start with [`folders::Folders`].

pub mod directory_log;
pub mod folders;
pub mod spelling;
