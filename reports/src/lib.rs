//! Turns what a node reports into something to read.
//!
//! A node describes itself once, as the [`tierio_local::report::Stats`] that `stats --json` prints.
//! `stats` makes the rows of `tierio stats` from that, `screen` what `top` draws, and `metrics` the
//! page that Prometheus scrapes. None talks to a node, so each can be given any figures. `text` spells
//! sizes and times, and keeps names from steering a terminal.
//!
//! Start with [`stats::page`].

pub mod loads;
pub mod metrics;
pub mod screen;
pub mod stats;
pub mod text;
mod trends;
