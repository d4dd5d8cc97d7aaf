//! The KV interface, through the Rust and C SDKs and the commands. The Python package has its own
//! tests, which include the model of concurrent clients.

mod budgets;
mod c_library;
mod clients;
mod commands;
mod disk_faults;
mod eviction;
mod interface;
mod last_run;
mod restarts;
pub mod stepper;
mod ubs_io;

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use tierio_sdk::{Kv, Node, Options, Put, PutOptions};

use crate::support::*;

pub const KIB: usize = 1 << 10;

pub fn connect(world: &World) -> Node {
    let mut options = Options::default();
    (options.cache_dir, options.start) = (Some(world.cache.clone()), false);
    Node::connect(options).unwrap()
}

/// It gives up on a node that is silent for so long.
pub fn connect_impatiently(world: &World, seconds: u64) -> Node {
    let mut options = Options::default();
    (options.cache_dir, options.timeout) =
        (Some(world.cache.clone()), Duration::from_secs(seconds));
    Node::connect(options).unwrap()
}

pub fn open(world: &World) -> Kv {
    connect(world).kv("model").unwrap()
}

/// Puts a library that was built into the world's `lib`, and gives that.
pub fn install_library(world: &World, name: &str) -> PathBuf {
    let (install, folder) = (repository().join("tools/install-library.sh"), world.root.join("lib"));
    succeed(Command::new(install).arg(world.program.with_file_name(name)).arg(&folder));
    folder
}

/// Makes the world's `client`, of `libtierio.so`, from `source` under `tests/program`.
pub fn compile_client(world: &World, source: &str, more: &[&str]) {
    let libraries = install_library(world, "libtierio.so");
    let mut cc = Command::new("cc");
    cc.args(["-std=c11", "-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers", "-I"]);
    cc.args([repository().join("sdk/c/include"), repository().join("tests/program").join(source)]);
    cc.args(["-L", "-Wl,-rpath,"].map(|flag| format!("{flag}{}", libraries.display())));
    succeed(cc.arg("-ltierio").args(more).arg("-o").arg(world.root.join("client")));
    // It must need only the versioned name.
    std::fs::remove_file(libraries.join("libtierio.so")).unwrap();
}

pub fn c_program(world: &World, source: &str) -> Command {
    compile_client(world, source, &[]);
    world.command(world.root.join("client"))
}

fn served(options: &[&str]) -> (World, Kv) {
    let world = World::new();
    world.serve(options);
    let kv = open(&world);
    (world, kv)
}

pub fn keys(numbers: Range<usize>) -> Vec<String> {
    numbers.map(|number| format!("key-{number}")).collect()
}

pub fn value(number: usize, len: usize) -> Vec<u8> {
    random_bytes(number as u64, len)
}

pub fn options(change: impl FnOnce(&mut PutOptions)) -> PutOptions {
    let mut options = PutOptions::default();
    change(&mut options);
    options
}

/// As unrelated keys.
#[track_caller]
pub fn fill(kv: &Kv, numbers: Range<usize>, len: usize) {
    let values: Vec<_> = numbers.clone().map(|number| value(number, len)).collect();
    let puts = kv.put_many(&keys(numbers), &values, &options(|o| o.chain = false)).unwrap();
    assert!(puts.iter().all(|&put| put == Put::Stored), "{puts:?}");
}

/// How many of the keys have a value. Each that does must have the one that `fill` gave it.
#[track_caller]
pub fn hits(kv: &Kv, numbers: Range<usize>, len: usize) -> usize {
    let mut buffers = vec![vec![0; len]; numbers.len()];
    let lengths = kv.get_many_into(&keys(numbers.clone()), &mut buffers).unwrap();
    for ((number, length), buffer) in numbers.zip(&lengths).zip(buffers) {
        let is_right = length.is_none() || (*length == Some(len) && buffer == value(number, len));
        assert!(is_right, "key {number} has wrong bytes");
    }
    lengths.iter().flatten().count()
}

/// What the cache's data really takes of its file system.
fn allocated_bytes(world: &World) -> usize {
    let files = ["kv", "mirrors"].into_iter().flat_map(|name| files_under(&world.cache.join(name)));
    let blocks: u64 = files.filter_map(|file| Some(file.metadata().ok()?.blocks())).sum();
    usize::try_from(blocks).unwrap() * 512
}
