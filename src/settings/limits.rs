//! The process's limits on descriptors and address space, and what a node makes of them.

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tierio_reports::text;
use tierio_store::memory::MIN_MEMORY_BYTES;

const MIN_DESCRIPTORS: u64 = 128;
/// The limit is high because directory origins take a thread for each call, and a hung call keeps
/// it.
const MAX_BLOCKING_THREADS: u64 = 8192;
const STACK_BYTES: u64 = 2 << 20;
/// Address space for the program, its heap, a few mounts with their buffers, and 64 blocking
/// threads.
const BASE_ADDRESS_BYTES: u64 = 768 << 20;
/// glibc reserves a heap of 64 MiB for each core, and twice that while it aligns one.
const ADDRESS_BYTES_PER_CORE: u64 = 96 << 20;
const BASE_BLOCKING_THREADS: u64 = 64;

/// Raises the soft limit as far as it goes.
pub fn claim_descriptors() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let count = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    ensure!(
        count >= MIN_DESCRIPTORS,
        "a node needs {MIN_DESCRIPTORS} descriptors and may have only {count}; raise `ulimit -n`"
    );
    Ok(())
}

/// What `ulimit -v` and `ulimit -d` leave beyond a node's fixed needs, in four equal shares: for the
/// arena, for locked pages, for threads, and for the heap to grow by.
fn address_share_bytes() -> Result<u64> {
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let Some(limit) = limits.into_iter().flatten().min() else { return Ok(u64::MAX) };
    let cores = tierio_io::cores() as u64;
    let fixed = BASE_ADDRESS_BYTES + cores * ADDRESS_BYTES_PER_CORE;
    let least = fixed + 4 * MIN_MEMORY_BYTES;
    ensure!(
        limit >= least,
        "a node needs {} of address space and may have only {}; raise `ulimit -v` and `ulimit -d`",
        text::size(least),
        text::size(limit)
    );
    Ok((limit - fixed) / 4)
}

pub fn max_memory_bytes() -> Result<u64> {
    address_share_bytes()
}

pub fn max_blocking_threads() -> Result<usize> {
    let threads = BASE_BLOCKING_THREADS + address_share_bytes()? / STACK_BYTES;
    Ok(tierio_io::to_usize(threads.min(MAX_BLOCKING_THREADS)))
}
