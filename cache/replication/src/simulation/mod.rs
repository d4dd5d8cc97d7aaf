//! Pools of simulated nodes, which run the real protocol on virtual time.
//!
//! A *history* is one seed's pool with its clients and its faults (`histories`). The `network`
//! loses, delays and reorders messages, and each `node` has a disk that keeps only what was synced
//! when its power is cut. The `promises` are checked at the end of every read and write, against
//! what the clients did and which faults there were, and never against the protocol's own state.
//!
//! A failure names its seed. `TIERIO_SEED=N` replays that history alone, and prints its steps.

mod attrition;
mod executor;
mod histories;
mod network;
mod node;
mod pool;
mod promises;
mod scale;
mod store;
mod storm;

use std::ops::Range;
use std::panic::catch_unwind;

use crate::safeguards::{ALL, LEFT_OUT, Safeguard};

/// How many histories of each kind are run.
const CHANGES: u64 = 2000;
const LOSSES: u64 = 300;
const DYING_WRITERS: u64 = 200;
const SCENES: u64 = 24;

fn number_in(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().expect("it is a number"))
}

/// `TIERIO_HISTORIES` multiplies the count, for a soak.
fn seeds(count: u64) -> Range<u64> {
    let all = 0..count * number_in("TIERIO_HISTORIES").unwrap_or(1);
    number_in("TIERIO_SEED").map_or(all, |seed| seed..seed + 1)
}

fn run_all(count: u64, history: fn(u64)) {
    for seed in seeds(count) {
        assert!(catch_unwind(|| history(seed)).is_ok(), "replay this with TIERIO_SEED={seed}");
    }
}

#[test]
fn nothing_that_was_replaced_or_deleted_comes_back() {
    run_all(CHANGES, histories::changes_under_faults);
}

#[test]
fn nothing_that_was_flushed_is_lost_while_members_come_and_go() {
    run_all(LOSSES, histories::losses_with_time_to_repair);
}

#[test]
fn an_old_value_is_not_read_after_a_new_one_whose_writer_has_died() {
    run_all(DYING_WRITERS, histories::a_writer_that_dies_in_a_replace);
}

#[test]
fn each_writer_hears_once_that_a_member_has_lost_its_values() {
    run_all(1, histories::a_device_lost_under_two_writers);
}

#[test]
fn one_member_that_is_down_costs_no_put_and_no_other_value() {
    run_all(SCENES, histories::one_member_down);
}

#[test]
fn a_reader_with_another_view_is_told_at_once() {
    run_all(SCENES, histories::a_reader_that_cannot_reach_the_quorum);
}

#[test]
fn a_lease_hides_no_change_from_a_reader_that_is_out_of_reach() {
    run_all(SCENES, histories::a_reader_that_the_writer_cannot_reach);
}

#[test]
fn both_hold_among_many_members() {
    let members = number_in("TIERIO_MEMBERS").map_or(100, |count| count.try_into().unwrap());
    seeds(1).for_each(|seed| histories::among_many(seed, members));
}

#[test]
fn a_seed_always_gives_the_same_history() {
    assert_eq!(histories::digest_of(7), histories::digest_of(7));
    assert_ne!(histories::digest_of(7), histories::digest_of(8));
}

#[test]
fn every_safeguard_is_needed() {
    let kinds: [(u64, fn(u64)); 7] = [
        (SCENES, histories::one_member_down),
        (SCENES, histories::a_reader_that_cannot_reach_the_quorum),
        (SCENES, histories::a_reader_that_the_writer_cannot_reach),
        (1, histories::a_device_lost_under_two_writers),
        (DYING_WRITERS, histories::a_writer_that_dies_in_a_replace),
        (SCENES, histories::losses_with_time_to_repair),
        (CHANGES, histories::changes_under_faults),
    ];
    // Seeds take turns among the kinds, since most safeguards are missed within the first few.
    let histories = (0..CHANGES).flat_map(|seed| {
        kinds
            .iter()
            .filter(move |(count, _)| seed < *count)
            .map(move |(_, history)| (seed, history))
    });
    let is_needless = |safeguard: &&Safeguard| {
        LEFT_OUT.set(Some(**safeguard));
        let failure =
            histories.clone().find(|&(seed, history)| catch_unwind(|| history(seed)).is_err());
        failure.inspect(|(seed, _)| println!("without {safeguard:?}, seed {seed} fails")).is_none()
    };
    assert_eq!(Vec::from_iter(ALL.iter().filter(is_needless).copied()), []);
}
