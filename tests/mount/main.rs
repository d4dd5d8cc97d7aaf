//! The built program on real mounts. `make test` provides the tools and the root that these need.

mod bad_input;
mod cache_disk;
mod clouds;
mod commands;
mod hub;
mod model;
mod names;
mod outages;
mod prefetch;
mod restricted;
mod semantics;
mod support;
mod transformers;
mod web;
