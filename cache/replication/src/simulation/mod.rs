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

use crate::safeguards::{LEFT_OUT, Safeguard};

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
    run_all(2000, histories::changes_under_faults);
}

#[test]
fn nothing_that_was_flushed_is_lost_while_members_come_and_go() {
    run_all(300, histories::losses_with_time_to_repair);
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
    use Safeguard::*;
    let of_changes = [
        SaveOwnChanges,
        SaveOthersChanges,
        DropBeforeSaving,
        DropWhatIsInDoubt,
        CatchUpBeforeReading,
        CatchUpAfterPause,
        CatchUpWhenUnanswered,
        CatchUpWithCaller,
        CatchUpWithGreeter,
        CatchUpWithForgetter,
        ScreenCopies,
        ObserveClocks,
        TellOtherViews,
        TellLocalReaders,
        TellAllAfterFailure,
        Relay,
    ];
    let of_losses = [RecheckStrays, FlushBeforeRelease, RefillAfterLoss];
    let (changes, losses): (fn(_), fn(_)) =
        (histories::changes_under_faults, histories::losses_with_time_to_repair);
    let cases = of_changes.map(|one| (one, changes, 2000)).into_iter();
    let mut needless = Vec::new();
    for (safeguard, history, count) in cases.chain(of_losses.map(|one| (one, losses, 300))) {
        LEFT_OUT.set(Some(safeguard));
        match (0..count).find(|&seed| catch_unwind(|| history(seed)).is_err()) {
            Some(seed) => println!("without {safeguard:?}, seed {seed} fails"),
            None => needless.push(safeguard),
        }
    }
    assert_eq!(needless, []);
}
