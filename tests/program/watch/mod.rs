//! What an operator watches and steers a node with.

mod bench;
pub mod doctor;
mod loads;
mod log;
mod metrics;
mod reports;
mod settings;
mod stats;
mod supervision;
mod top;
