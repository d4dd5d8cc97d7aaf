//! Giving freed memory back. The allocator does that by itself only at the top of a heap, so a node
//! would otherwise stay as large as its worst moment, and creep as its heaps fragment.

use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;

const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
/// Allocations wait meanwhile, so it gets no more than this share of the time.
const TIME_SHARE: u32 = 1000;

/// In ticks of the kernel's clock, which an idle node does not use up.
fn cpu_time() -> Option<u64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let user_and_system = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<u64>().ok()).sum()
}

pub async fn keep_trimming() {
    let (mut pause, mut trimmed_at) = (SHORTEST_PAUSE, None);
    loop {
        tokio::time::sleep(pause).await;
        if trimmed_at.is_some() && cpu_time() == trimmed_at {
            continue;
        }
        let trim = || {
            let began = Instant::now();
            tierio_transports::allocator::release_freed_memory();
            began.elapsed()
        };
        let took = spawn_blocking(trim).await.unwrap_or_default();
        pause = (took * TIME_SHARE).clamp(SHORTEST_PAUSE, 12 * SHORTEST_PAUSE);
        trimmed_at = cpu_time();
    }
}
