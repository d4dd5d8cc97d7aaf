//! Plans that know nothing but the files' sizes.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::prefetch::plan::MAX_EARNED_PER_TOUCH;

fn model(shards: usize, blocks: usize) -> PrefetchPlan {
    plan_of(&vec![blocks; shards], 2)
}

#[test]
fn reading_every_header_earns_nothing() {
    let mut plan = model(163, 4000);
    for place in 0..163 {
        plan.touch(place, 0);
        plan.touch(place, 1);
    }
    assert_eq!(drain(&mut plan, WHOLE), []);
}

#[test]
fn a_loader_gets_its_own_shard_first_and_then_the_others() {
    let mut plan = model(3, 100);
    (50..80).for_each(|block| _ = plan.touch(1, block));
    let expected = run(1, 80..100).chain(run(1, 0..50)).chain(run(2, 0..100)).chain(run(0, 0..100));
    assert_eq!(drain(&mut plan, WHOLE), expected.collect::<Vec<_>>());
}

#[test]
fn without_a_disk_only_the_window_is_fetched_and_it_runs_into_the_next_shard() {
    let mut plan = model(2, 100);
    (50..80).for_each(|block| _ = plan.touch(0, block));
    let fetched = drain(&mut plan, WINDOW);
    assert_eq!(fetched[0], (0, 80));
    assert!((64..64 + 8).contains(&fetched.len()) && fetched[63] == (1, 43), "{fetched:?}");
}

#[test]
fn scattered_reads_of_a_file_too_large_for_the_disk_earn_nothing() {
    let mut plan = model(1, 1 << 20);
    (0..1000).for_each(|n| _ = plan.touch(0, n * 7919 % (1 << 20)));
    assert_eq!(drain(&mut plan, WINDOW), []);
}

#[test]
fn a_miss_has_blocks_that_were_read_fetched_again_only_on_a_second_pass() {
    let mut plan = model(1, 100);
    assert!(misses(&mut plan, run(0, 0..100)) < 5);
    let mut miss = |block| {
        plan.touch(0, block);
        plan.doubt(0, block, 64);
        drain(&mut plan, WINDOW).len()
    };
    assert_eq!(miss(10), 0);
    assert!((11..30).map(miss).sum::<usize>() > 30);
}

#[test]
fn the_disk_is_read_ahead_of_a_loader_and_into_its_next_shard_but_not_for_headers() {
    let near = |plan: &mut PrefetchPlan| {
        let next = || plan.next_near(32).inspect(|&(place, block)| plan.cover_near(place, block));
        Vec::from_iter(std::iter::from_fn(next))
    };
    let mut plan = model(2, 100);
    run(0, 0..2).chain(run(1, 0..2)).for_each(|(place, block)| _ = plan.touch(place, block));
    assert_eq!(near(&mut plan), []);
    let mut plan = model(2, 100);
    (50..80).for_each(|block| _ = plan.touch(0, block));
    assert_eq!(near(&mut plan), Vec::from_iter(run(0, 80..100).chain(run(1, 0..12))));
}

#[test]
fn prefetch_keeps_only_amply_ahead_of_a_busy_reader_and_fetches_the_rest_once_it_pauses() {
    let (mut plan, busy) = (model(3, 400), PrefetchLimits { has_busy_reader: true, ..WHOLE });
    (0..100).for_each(|block| _ = plan.touch(0, block));
    assert!((256..270).contains(&drain(&mut plan, busy).len()));
    (100..200).for_each(|block| _ = plan.touch(0, block));
    assert!((90..110).contains(&drain(&mut plan, busy).len()));
    drain(&mut plan, WHOLE);
    assert_eq!(plan.uncovered_blocks, 0);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn nothing_is_fetched_twice_and_waste_is_bounded(
        touches in prop::collection::vec((0..3usize, 0..300usize), 0..100),
        whole: bool,
    ) {
        let mut plan = model(3, 300);
        let mut seen = std::collections::HashSet::new();
        for (count, &(place, block)) in touches.iter().enumerate() {
            plan.touch(place, block);
            seen.insert((place, block));
            for fetched in drain(&mut plan, PrefetchLimits { whole, ..WHOLE }) {
                prop_assert!(seen.insert(fetched));
            }
            prop_assert!(seen.len() <= (count + 1) * (MAX_EARNED_PER_TOUCH + 1));
            prop_assert_eq!(plan.uncovered_blocks, 900 - seen.len());
        }
    }
}
