//! Seeded workloads of about `blocks` blocks, with working sets in proportion to `size`.

use fastrand::Rng;

use super::replay::Request;

pub type Workload = fn(rng: &mut Rng, size: usize, blocks: usize) -> Vec<Request>;

/// Reuse depends on the place in the LRU stack alone and falls with it, so LRU is optimal.
pub fn recency(rng: &mut Rng, size: usize, blocks: usize) -> Vec<Request> {
    let mut stack = Vec::new();
    let mut next = |fresh| {
        let reach = rng.usize(1..=3 * size);
        let key = match stack.len().checked_sub(rng.usize(1..=reach)) {
            Some(index) if rng.u8(..5) != 0 => stack.remove(index),
            _ => fresh,
        };
        stack.push(key);
        vec![key]
    };
    (0..blocks as u64).map(&mut next).collect()
}

pub fn zipf(rng: &mut Rng, size: usize, blocks: usize) -> Vec<Request> {
    let mut total = 0.0;
    let cumulative: Vec<f64> = (1..=20 * size)
        .map(|rank| {
            total += (rank as f64).powf(-0.9);
            total
        })
        .collect();
    let draws = (0..blocks).map(|_| rng.f64() * total);
    draws.map(|draw| vec![cumulative.partition_point(|&sum| sum < draw) as u64]).collect()
}

/// A hot set of half the size, read once for every three keys of an endless scan.
pub fn scan(rng: &mut Rng, size: usize, blocks: usize) -> Vec<Request> {
    let size = size as u64;
    let next = |at| vec![if at < 2 * size || at % 4 == 0 { rng.u64(..size / 2) } else { at }];
    (0..blocks as u64).map(next).collect()
}

/// A working set that just fits, and is replaced once each key has been read about eight times.
pub fn shifting(rng: &mut Rng, size: usize, blocks: usize) -> Vec<Request> {
    let set = size as u64 * 9 / 10;
    (0..blocks as u64).map(|at| vec![at / (8 * set) * set + rng.u64(..set)]).collect()
}

/// Each key is read once, half a cacheful after it was put: having been reused is a bad sign.
pub fn handoff(_: &mut Rng, size: usize, blocks: usize) -> Vec<Request> {
    let delay = size as u64 * 2 / 5;
    (0..blocks as u64 / 2).flat_map(|at| [vec![at + delay], vec![at]]).collect()
}

/// Chats under a few system prompts, each turn adding blocks. Most end early and some go on.
pub fn chats(rng: &mut Rng, size: usize, blocks: usize) -> Vec<Request> {
    let mut open = vec![Request::new(); size / 4];
    let (mut requests, mut served, mut fresh) = (Vec::new(), 0, 3..);
    while served < blocks {
        let chat = &mut open[rng.usize(..size / 4)];
        let ends_one_in = if chat.len() < 8 { 2 } else { 5 };
        if chat.is_empty() || rng.u8(..ends_one_in) == 0 {
            *chat = vec![rng.u64(..3)];
        }
        chat.extend(fresh.by_ref().take(rng.usize(1..6)));
        served += chat.len();
        requests.push(chat.clone());
    }
    requests
}

/// Phases that reward frequency, then recency, then first reads, so what was learnt turns wrong.
pub fn changing(rng: &mut Rng, size: usize, blocks: usize) -> Vec<Request> {
    let phases: [Workload; 6] = [scan, recency, zipf, handoff, chats, shifting];
    let mut requests = Vec::new();
    for (phase, workload) in (0_u64..).zip(phases) {
        let mut part = workload(rng, size, blocks / phases.len());
        part.iter_mut().flatten().for_each(|key| *key += phase << 32);
        requests.append(&mut part);
    }
    requests
}
