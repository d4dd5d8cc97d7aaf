//! Hit rates beside LRU's on synthetic workloads.

use fastrand::Rng;

use super::replay::{hit_rate_beside, lru_hit_rate, policy_hit_rate};
use super::workloads::{Workload, changing, chats, handoff, recency, scan, shifting, zipf};

#[track_caller]
fn assert_times_lru(workload: Workload, at_least: f64) {
    for capacity in [8, 100, 400] {
        let requests = workload(&mut Rng::with_seed(1), capacity, 4000 + 20 * capacity);
        let (ours, lru) = (policy_hit_rate(&requests, capacity), lru_hit_rate(&requests, capacity));
        assert!(ours >= at_least * lru, "{ours:.3} to LRU's {lru:.3} at {capacity} entries");
    }
}

#[test]
fn stays_near_lru_where_lru_is_best() {
    assert_times_lru(recency, 0.96);
    assert_times_lru(shifting, 0.97);
    assert_times_lru(handoff, 0.99);
}

#[test]
fn matches_or_beats_lru_where_past_reuse_tells() {
    assert_times_lru(zipf, 0.98);
    assert_times_lru(chats, 0.99);
    assert_times_lru(scan, 1.5);
}

#[test]
fn follows_a_workload_that_changes() {
    assert_times_lru(changing, 0.98);
}

#[test]
fn a_large_neighbour_with_other_habits_costs_a_namespace_little() {
    let (quota, scale) = (100, 8);
    let others = scan(&mut Rng::with_seed(2), scale * quota, scale * 4000);
    for workload in [recency, shifting, handoff] {
        let requests = workload(&mut Rng::with_seed(1), quota, 4000);
        let ours = hit_rate_beside(&requests, quota, &others, scale);
        let lru = lru_hit_rate(&requests, quota);
        assert!(ours >= 0.92 * lru, "{ours:.3} to LRU's {lru:.3}");
    }
}
