//! One node's KV alone: in memory, without a client, and on a clock that the tests move.

use std::ops::Range;

use futures::FutureExt;
use tierio_index::OwnPins;
use tierio_io::arena::Arena;
use tierio_io::stash::Stash;
use tierio_local::wire::kv::{Batch, PutOutcome, PutRequest};
use tokio::time::{Instant, advance};

use super::*;
use crate::handover::KvInheritance;

const NAMESPACE: &str = "model";
const LEN: usize = 256 << 10;
/// So many values of that length fill KV's part of the arena.
const CAPACITY: usize = 96;
const MILLISECOND: Duration = Duration::from_millis(1);

async fn start() -> (tempfile::TempDir, Arc<Kv>) {
    let (folder, arena) = (tempfile::tempdir().unwrap(), Arena::new(32 << 20).unwrap());
    let memory = Arc::new(Memory::new(arena));
    let found = RecoveredKv::read(folder.path().into(), &memory, false, None, &Arc::default());
    // The seconds of a hold count from the first request of any test, which must be in the past.
    Now::read();
    advance(Duration::from_secs(3600)).await;
    (folder, found.unwrap().start(memory, None, &mut KvInheritance::new(Stash::new().unwrap())))
}

fn batch(numbers: Range<usize>) -> Batch {
    Batch::new(NAMESPACE, &Vec::from_iter(numbers.map(usize::to_le_bytes)))
}

fn request(numbers: Range<usize>) -> PutRequest {
    let (lengths, batch) = (vec![LEN; numbers.len()], batch(numbers));
    PutRequest { batch, lengths, after: None, chain: false, ttl: None, if_absent: false }
}

async fn put(kv: &Arc<Kv>, request: PutRequest) -> Vec<PutOutcome> {
    let (mut putting, mut outcomes) = (Putting::begin(kv.clone(), request).unwrap(), Vec::new());
    while !putting.is_finished() {
        putting.plan().await;
        putting.publish(&mut outcomes, |_, _| ());
    }
    outcomes
}

async fn fill(kv: &Arc<Kv>, numbers: Range<usize>) {
    assert!(put(kv, request(numbers)).await.iter().all(|&one| one == PutOutcome::Stored));
}

/// Counts the keys that are there, without a lookup, which would hold them.
fn present(kv: &Kv, numbers: Range<usize>) -> usize {
    kv.flag_each(&batch(numbers), |_, _| true).into_iter().filter(|&is_there| is_there).count()
}

#[tokio::test(start_paused = true)]
async fn a_key_is_a_miss_once_its_ttl_is_over_and_is_swept_without_being_asked_for() {
    let ((_folder, kv), day) = (start().await, Duration::from_secs(86400));
    put(&kv, PutRequest { ttl: Some(day), ..request(0..2) }).await;
    fill(&kv, 1..2).await;
    advance(day - 100 * MILLISECOND).await;
    assert_eq!(present(&kv, 0..2), 2);
    advance(200 * MILLISECOND).await;
    assert_eq!((present(&kv, 0..1), present(&kv, 1..2)), (0, 1));
    tokio::time::sleep(2 * SWEEPS_APART).await;
    assert_eq!((kv.stats().keys, kv.stats().events.expirations), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_lookup_holds_its_key_for_five_seconds_and_not_for_six() {
    for (seconds, survivor) in [(5, 0), (6, 1)] {
        let (_folder, kv) = start().await;
        fill(&kv, 0..2).await;
        assert_eq!(kv.lookup(&batch(0..1), true, |_| None), [Some(LEN)]);
        // The other key is read later, so only the hold can make it the one to go.
        assert!(Getting::own_value(&kv, NAMESPACE, &1_usize.to_le_bytes()).await.is_some());
        advance(Duration::from_secs(seconds)).await;
        kv.quotas.set(NAMESPACE.into(), Some(LEN)).await.unwrap();
        assert_eq!((present(&kv, 0..2), present(&kv, survivor..survivor + 1)), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn holds_on_everything_stop_no_put_and_cost_one_key() {
    let (_folder, kv) = start().await;
    fill(&kv, 0..CAPACITY).await;
    assert_eq!(kv.lookup(&batch(0..CAPACITY), true, |_| None).len(), CAPACITY);
    fill(&kv, 100..101).await;
    assert_eq!(present(&kv, 0..CAPACITY), CAPACITY - 1);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_follows_an_evicted_one_stays_if_it_is_read() {
    let (_folder, kv) = start().await;
    let after = |number: usize, numbers| PutRequest {
        chain: true,
        after: Some(number.to_le_bytes().into()),
        ..request(numbers)
    };
    fill(&kv, 0..100).await;
    put(&kv, after(0, 200..202)).await;
    assert!(Getting::own_value(&kv, NAMESPACE, &201_usize.to_le_bytes()).await.is_some());
    put(&kv, after(1, 300..301)).await;
    fill(&kv, 100..110).await;
    assert_eq!((present(&kv, 201..202), present(&kv, 300..301)), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_pins_exceeded_is_met_once_they_end() {
    let ((_folder, kv), mut pins) = (start().await, OwnPins::default());
    fill(&kv, 0..10).await;
    kv.flag_each(&batch(0..10), |index, slot| index.pin(slot, &mut pins));
    kv.quotas.set(NAMESPACE.into(), Some(2 * LEN)).await.unwrap();
    assert_eq!(present(&kv, 0..10), 10);
    kv.flag_each(&batch(0..10), |index, slot| index.unpin(slot, &mut pins));
    assert_eq!(present(&kv, 0..10), 2);
}

#[tokio::test(start_paused = true)]
async fn a_put_waits_five_seconds_for_memory_that_clients_have_borrowed_and_evicts_nothing() {
    let ((_folder, kv), mut borrowed) = (start().await, Vec::new());
    fill(&kv, 0..CAPACITY).await;
    kv.flag_each(&batch(0..CAPACITY), |index, slot| {
        borrowed.push(index.lend(slot));
        true
    });
    let began = Instant::now();
    assert_eq!(put(&kv, request(100..101)).await, [PutOutcome::NoRoom]);
    assert_eq!((began.elapsed().as_secs(), present(&kv, 0..CAPACITY)), (5, CAPACITY));
}

#[tokio::test(start_paused = true)]
async fn only_the_readers_of_its_key_wait_for_a_close_and_no_longer_than_it_says() {
    let (closes, key) = (ClosedKeys::default(), 1_usize.to_le_bytes());
    closes.set(7, NAMESPACE, &key, Duration::from_secs(30));
    assert!(closes.wait_for_batch(&batch(2..9)).now_or_never().is_some());
    let began = Instant::now();
    closes.wait_for_batch(&batch(0..2)).await;
    assert_eq!(began.elapsed().as_secs(), 30);
}
