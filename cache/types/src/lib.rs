//! The types that all parts of the cache share.
//!
//! A name at an origin means an [`entry::Entry`]. If that is a file, its version is an
//! [`object::Object`], which never changes and is cached in blocks of one size. So a cached block
//! is never out of date: only the meaning of a name can be. Whatever fails does so with an
//! [`error::Error`], whose kind decides whether it is tried again and which number a program sees.
//!
//! Time comes from the [`clock`], which tests can drive. Start with [`object`].

pub mod attributes;
pub mod clock;
pub mod counter;
pub mod durable;
pub mod entry;
pub mod error;
pub mod fingerprint;
pub mod load;
pub mod notes;
pub mod object;
pub mod paths;
pub mod pending_closes;
pub mod stashed;
pub mod text;
pub mod timer;
pub mod usage;
pub mod version;
pub mod weak_maps;
pub mod xattrs;
