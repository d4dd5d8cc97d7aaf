//! Real mounts.

mod access;
mod addresses;
mod bad_input;
mod cache_disk;
mod commands;
mod contention;
mod directories;
mod limits;
mod model;
pub mod model_order;
mod names;
mod outages;
pub mod passthrough;
mod prefetch;
pub mod restricted;
mod semantics;
mod small_files;
mod transformers;
