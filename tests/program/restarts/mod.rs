//! A crash or an upgrade of the serving process is a pause. Writable mounts have more tests in
//! `writes::restarts`.

mod readers;
mod storm;
mod supervisor;
mod upgrades;
mod values;

use std::time::Duration;

use crate::support::*;

/// Runs `check` after a crash, and again after an upgrade.
pub fn on_both(world: &World, mut check: impl FnMut()) {
    world.crash();
    check();
    world.upgrade();
    check();
}

/// Crashes or upgrades the node at moments that `TIERIO_TEST_SEED` picks, for as long as `goes_on`
/// says. That is given the number of rounds so far, which is also returned.
pub fn disturb(world: &World, mut goes_on: impl FnMut(usize) -> bool) -> usize {
    let seed = std::env::var("TIERIO_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, mut rounds) = (fastrand::Rng::with_seed(seed), 0);
    while goes_on(rounds) {
        std::thread::sleep(Duration::from_millis(rng.u64(110..350)));
        if rng.u8(..3) == 0 {
            world.upgrade()
        } else {
            world.crash()
        }
        rounds += 1;
    }
    rounds
}
