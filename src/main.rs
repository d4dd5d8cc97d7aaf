//! The `tierio` program, which is both the node and the commands that talk to it.
//!
//! A node is the one process that owns a cache directory. `node` wires the other crates into one,
//! and serves its mounts and its local socket. Most of `commands` are short-lived clients of that
//! socket, and those that need a node start one. `cli` declares the options as plain text, and
//! `settings` parses them, so that a flag, a variable and a key in the file all mean the same.
//!
//! Start with `commands::run`, and follow `mount` into `node::start`.

mod cli;
mod commands;
mod node;
mod settings;
mod supervisor;

use std::process::ExitCode;

use clap::Parser;
use tierio_io::allocator::NodeAllocator;
use tierio_reports::text;

#[global_allocator]
static ALLOCATOR: NodeAllocator = NodeAllocator;

fn main() -> ExitCode {
    match commands::run(cli::Cli::parse()) {
        Ok(code) => code,
        Err(error) if error.is::<text::ClosedPipe>() => ExitCode::SUCCESS,
        Err(error) => {
            text::complain(&format!("{error:#}"));
            ExitCode::from(2)
        }
    }
}
