//! Handovers between nodes in one process. Each has a runtime of its own, whose end is its exit.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use futures::FutureExt;
use parking_lot::Mutex;
use tierio_index::{KeyIndex, Need, Now, Parent};
use tierio_io::arena::{SharedArena, slice_runs};
use tierio_io::copy::Copier;
use tierio_local::wire::devices::Wanted;
use tierio_local::wire::kv::Batch;
use tierio_types::object::{BLOCK_BYTES, ObjectId};
use tierio_types::version::{KvVersion, Role, Tag};

use super::*;
use crate::{DeviceSettings, Getting, RecoveredKv};

const NAMESPACE: &str = "model";
const MEMORY_BYTES: usize = 32 << 20;

struct Machine {
    folder: tempfile::TempDir,
    device: Option<PathBuf>,
    memory_bytes: usize,
    /// The stash and the heaps, as the supervisor holds them.
    supervised: Mutex<(OwnedFd, HashMap<u64, File>)>,
}

fn supervisor() -> (OwnedFd, HashMap<u64, File>) {
    (Stash::new().unwrap().memfd().try_clone_to_owned().unwrap(), HashMap::new())
}

impl Machine {
    fn new(has_disk: bool) -> Self {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        std::fs::create_dir(folder.path().join("kv")).unwrap();
        let device = has_disk.then(|| folder.path().canonicalize().unwrap().join("device"));
        device.iter().for_each(|path| File::create(path).unwrap().set_len(256 << 20).unwrap());
        Self { folder, device, memory_bytes: MEMORY_BYTES, supervised: supervisor().into() }
    }

    fn kill_supervisor(&self) {
        *self.supervised.lock() = supervisor();
    }

    /// Runs a node that has yet to take over. Its end is a crash, unless it hands over.
    fn open<T>(
        &self,
        given: &[OwnedFd],
        work: impl AsyncFnOnce(&Arc<Kv>, KvInheritance) -> T,
    ) -> T {
        let wanted = self.device.iter().map(|path| Wanted { path: path.into(), class: None });
        let settings = DeviceSettings { wanted: wanted.collect(), ..DeviceSettings::default() };
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let outcome = {
            let _entered = runtime.enter();
            let given = given.iter().map(|one| one.try_clone().unwrap()).collect();
            let (stash, heaps) = &mut *self.supervised.lock();
            let mut inheritance =
                KvInheritance::new(Stash::open(stash.try_clone().unwrap()).unwrap());
            let old = heaps.iter().map(|(&id, heap)| (id, heap.try_clone().unwrap())).collect();
            let set_up = |arena| (Arc::new(Memory::new(arena)), ());
            let (memory, ()) =
                inheritance.open_memory(given, old, self.memory_bytes, set_up).unwrap();
            let arena = memory.values.arena();
            heaps.insert(arena.id(), arena.memfd().try_clone_to_owned().unwrap().into());
            let folder = self.folder.path().join("kv");
            let found = RecoveredKv::read(folder, &memory, false, Some(&settings), &Arc::default());
            let kv = found.unwrap().start(memory, None, &mut inheritance);
            let outcome = runtime.block_on(work(&kv, inheritance));
            // Unlike a kill, the runtime's end fails the I/O under way, which the stash must not see.
            let _index = kv.index();
            kv.heap().freeze();
            let bytes = std::fs::read(tierio_io::anchor::path_of(&*stash)).unwrap();
            *stash = rustix::fs::memfd_create("stash", MemfdFlags::CLOEXEC).unwrap();
            File::from(stash.try_clone().unwrap()).write_all(&bytes).unwrap();
            outcome
        };
        drop(runtime);
        self.device.iter().for_each(|path| File::open(path).unwrap().lock().unwrap());
        outcome
    }

    fn run<T>(&self, given: &[OwnedFd], work: impl AsyncFnOnce(&Arc<Kv>) -> T) -> T {
        self.open(given, async |kv, inheritance| {
            inheritance.take_over(kv).unwrap();
            work(kv).await
        })
    }

    fn run_and_hand_over(
        &self,
        given: &[OwnedFd],
        work: impl AsyncFnOnce(&Arc<Kv>),
    ) -> Vec<OwnedFd> {
        self.run(given, async |kv| {
            work(kv).await;
            hand_over(kv, Vec::new()).await.unwrap()
        })
    }
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn slot_of(index: &KeyIndex, key: &str) -> Option<u32> {
    index.find_named(NAMESPACE, key.as_bytes(), Now::read())
}

/// The writer is not woken. With `as_file`, the old record counts until the new one is safe.
async fn put_as(kv: &Arc<Kv>, key: &str, value: &[u8], after: &str, as_file: bool) {
    let mut draft = kv.allocate(value.len()).await.unwrap();
    draft.write_at(0, value);
    let mut index = kv.index();
    let parent = slot_of(&index, after).map_or(Parent::None, Parent::Key);
    let need = Need { spared: [slot_of(&index, key), parent.slot()], ..Need::plain(Now::read()) };
    let slot = index.admit(NAMESPACE, key.as_bytes(), value.len(), parent, need).unwrap();
    let formers = if as_file { index.take_formers(slot) } else { Vec::new() };
    index.set_value(slot, draft, None);
    index.keep_formers(slot, formers);
}

async fn put(kv: &Arc<Kv>, key: &str, value: &[u8]) {
    put_as(kv, key, value, "", false).await;
}

fn rename(kv: &Kv, from: &str, to: &str, must_last: bool) {
    let mut index = kv.index();
    let (slot, target) = (slot_of(&index, from).unwrap(), slot_of(&index, to));
    let formers = target.filter(|_| must_last).map(|target| index.take_formers(target));
    target.into_iter().for_each(|target| index.remove(target));
    index.rename(slot, to.as_bytes(), must_last);
    index.keep_formers(slot, formers.unwrap_or_default());
}

async fn get(kv: &Arc<Kv>, key: &str) -> Option<Vec<u8>> {
    let value = Getting::own_value_unnoticed(kv, NAMESPACE, key.as_bytes()).await?;
    Some(Vec::from_iter(value.chunks(0..value.bytes())).concat())
}

async fn assert_holds(kv: &Arc<Kv>, model: &BTreeMap<String, Vec<u8>>) {
    let listed = kv.list(NAMESPACE, b"", 0).0.into_iter();
    let mut keys = Vec::from_iter(listed.map(|one| String::from_utf8(one.key.to_vec()).unwrap()));
    keys.sort();
    assert_eq!(keys, Vec::from_iter(model.keys().cloned()));
    for (key, value) in model {
        assert!(get(kv, key).await.as_ref() == Some(value), "{key} has other bytes");
    }
}

async fn change_at_random(
    kv: &Arc<Kv>,
    model: &mut BTreeMap<String, Vec<u8>>,
    random: &mut fastrand::Rng,
) {
    for _ in 0..60 {
        let [key, other] = [(); 2].map(|()| format!("key {}", random.u8(..30)));
        match random.u8(..20) {
            0 => kv.flush().await.unwrap(),
            1 => kv.wake_writer(),
            2..=4 => {
                let mark = kv.change_mark();
                assert_eq!(
                    kv.delete(&Batch::new(NAMESPACE, &[&key])),
                    [model.remove(&key).is_some()]
                );
                kv.make_changes_last(mark).await.unwrap();
            }
            5..=10 if key != other && model.contains_key(&key) => {
                rename(kv, &key, &other, random.bool());
                let value = model.remove(&key).unwrap();
                model.insert(other, value);
            }
            _ => {
                let limit = [1, 100, 5000, 600_000][random.usize(..4)];
                let value = noise(random.u64(..), random.usize(..limit));
                put_as(kv, &key, &value, &other.replace(&key, ""), random.bool()).await;
                model.insert(key, value);
            }
        }
    }
}

#[test]
fn every_change_outlasts_handovers_and_failed_successors_and_reaches_the_disk() {
    for seed in 0..12 {
        let (machine, mut random) = (Machine::new(seed % 4 != 0), fastrand::Rng::with_seed(seed));
        let (mut model, mut given) = (BTreeMap::new(), Vec::new());
        for _ in 0..6 {
            if random.bool() {
                machine.open(&given, async |kv, _| kv.flush().await.unwrap());
            }
            // Values are read back into memory only in some rounds, so that others rename them on
            // the disk alone.
            given = machine.run_and_hand_over(&given, async |kv| {
                if random.bool() {
                    assert_holds(kv, &model).await;
                }
                change_at_random(kv, &mut model, &mut random).await;
            });
            if machine.device.is_some() && random.u8(..3) == 0 {
                machine.run(&std::mem::take(&mut given), async |kv| kv.flush().await.unwrap());
                machine.kill_supervisor();
            }
        }
        machine.run(&given, async |kv| {
            assert_holds(kv, &model).await;
            kv.clear(NAMESPACE).await.unwrap();
        });
        machine.run(&[], async |kv| assert_holds(kv, &BTreeMap::new()).await);
    }
}

#[test]
fn every_change_outlasts_crashes_and_reaches_the_disk_with_the_next_flush() {
    for seed in 0..12 {
        let (machine, mut random) = (Machine::new(true), fastrand::Rng::with_seed(seed));
        let mut model = BTreeMap::new();
        for _ in 0..6 {
            if random.bool() {
                machine.open(&[], async |kv, _| kv.flush().await.unwrap());
            }
            machine.run(&[], async |kv| {
                if random.bool() {
                    assert_holds(kv, &model).await;
                }
                change_at_random(kv, &mut model, &mut random).await;
                // A change is answered only after this.
                kv.make_all_changes_last().await.unwrap();
            });
        }
        machine.run(&[], async |kv| kv.flush().await.unwrap());
        machine.kill_supervisor();
        machine.run(&[], async |kv| assert_holds(kv, &model).await);
    }
}

#[test]
fn a_device_that_goes_with_a_crash_is_a_loss_once() {
    let machine = Machine::new(true);
    machine.run(&[], async |kv| {
        put(kv, "key", b"value").await;
        kv.flush().await.unwrap();
    });
    File::create(machine.device.as_ref().unwrap()).unwrap();
    let machine = Machine { device: None, ..machine };
    for is_first in [true, false] {
        machine.run(&[], async |kv| {
            // If the stash still had the value, the flush also fails for lack of a device.
            let is_told = kv.flush().await.is_err_and(|it| it.cause().contains("may be lost"));
            assert_eq!((kv.disk_tier.losses(), is_told), (1, is_first));
        });
    }
}

#[test]
fn puts_wait_for_the_disk_once_the_stash_is_full_and_a_crash_loses_none_of_them() {
    let (machine, key) = (Machine::new(true), |number: usize| format!("{number:4000}"));
    let count = machine.run(&[], async |kv| {
        kv.disk().unwrap().stop().await;
        let mut count = 0;
        while put(kv, &key(count), b"value").now_or_never().is_some() {
            count += 1;
        }
        count
    });
    assert!((8000..9000).contains(&count), "{count}");
    machine.run(&[], async |kv| {
        assert!((0..count).all(|number| slot_of(&kv.index(), &key(number)).is_some()));
        kv.flush().await.unwrap();
    });
}

#[test]
fn a_start_that_fails_after_taking_over_leaves_the_unwritten_values_to_the_next() {
    let machine = Machine::new(true);
    // Unlike the copy that stands for a crash, this sees the node's parts being dropped.
    let stash = machine.supervised.lock().0.try_clone().unwrap();
    let ended = machine.run(&[], async |kv| {
        kv.disk().unwrap().stop().await;
        put(kv, "key", b"unwritten").await;
        Arc::downgrade(kv)
    });
    assert!(ended.upgrade().is_none());
    machine.supervised.lock().0 = stash;
    machine.run(&[], async |kv| assert_eq!(get(kv, "key").await.unwrap(), b"unwritten"));
}

#[test]
fn a_flush_tells_once_of_values_that_a_crash_has_lost() {
    let failing = |machine: &Machine| {
        machine.run(&[], async |kv| kv.index().ahead_mut().note_ledger(true));
    };
    let unreadable = |machine: &Machine| machine.supervised.lock().1.clear();
    let fatal = |machine: &Machine| {
        (0..3).for_each(|_| machine.open(&[], async |_, _| ()));
    };
    let faults: [fn(&Machine); 3] = [failing, unreadable, fatal];
    for (fault, cause) in faults.into_iter().zip(["was failing", "taken over", "failed to start"]) {
        let machine = Machine::new(true);
        machine.run(&[], async |kv| {
            kv.disk().unwrap().stop().await;
            put(kv, "key", b"unwritten").await;
        });
        fault(&machine);
        machine.run(&[], async |kv| assert_eq!(kv.disk_tier.losses(), 1, "{cause}"));
        machine.run(&[], async |kv| {
            assert!(kv.flush().await.unwrap_err().cause().contains(cause));
            kv.flush().await.unwrap();
        });
    }
}

#[test]
fn a_file_that_was_flushed_survives_the_nodes_death_after_the_handover_of_its_replacement() {
    let machine = Machine::new(true);
    let given = machine.run_and_hand_over(&[], async |kv| {
        put(kv, "file", b"flushed").await;
        kv.flush().await.unwrap();
        kv.disk().unwrap().stop().await;
        put_as(kv, "file", b"unwritten", "", true).await;
    });
    machine.run(&given, async |kv| {
        assert_eq!(get(kv, "file").await.unwrap(), b"unwritten");
        kv.disk().unwrap().store.sync().await.unwrap();
    });
    machine.kill_supervisor();
    let after_crash = machine.run(&[], async |kv| get(kv, "file").await.unwrap());
    assert!(after_crash == b"flushed" || after_crash == b"unwritten");
}

#[test]
fn a_value_keeps_its_place_its_expiry_its_version_and_its_attributes() {
    let machine = Machine::new(false);
    let tag = Tag { version: KvVersion { time_us: u64::MAX / 2, writer: 7 }, role: Role::Owed };
    let describe = |kv: &Kv| {
        let index = kv.index();
        let slot = slot_of(&index, "file").unwrap();
        let value = index.versioned(slot).value;
        (
            index.lend(slot).unwrap().runs(),
            value.expires_at_ms,
            value.file,
            index.versions().tag(slot),
        )
    };
    let (before, given) = machine.run(&[], async |kv| {
        kv.index().mount(NAMESPACE, false);
        put(kv, "file", b"first").await;
        let value = kv.allocate(3 << 20).await.unwrap();
        {
            let mut index = kv.index();
            let slot = slot_of(&index, "file").unwrap();
            index.set_value(slot, value, Some(Now::read().epoch_ms + 3_600_000));
            index.set_attributes(slot, |attributes| attributes.access.mode = 0o751);
            index.versions_mut().set(slot, tag);
        }
        (describe(kv), hand_over(kv, Vec::new()).await.unwrap())
    });
    machine.run(&given, async |kv| {
        assert_eq!(describe(kv), before);
        assert_eq!(
            rustix::fs::fstat(kv.memfd()).unwrap().st_ino,
            rustix::fs::fstat(&given[1]).unwrap().st_ino
        );
        let mut index = kv.index();
        assert!(
            index.versions().due_count() == 1 && index.versions_mut().next_version() > tag.version
        );
    });
}

#[test]
fn keys_go_in_the_order_of_their_last_use_and_chains_from_their_ends() {
    let machine = Machine::new(false);
    let given = machine.run_and_hand_over(&[], async |kv| {
        for (key, after) in [("used", ""), ("head", ""), ("tail", "head"), ("new", "")] {
            put_as(kv, key, b"value", after, false).await;
        }
        put(kv, "used", b"again").await;
    });
    machine.run(&given, async |kv| {
        for key in ["tail", "head", "new", "used"] {
            let mut index = kv.index();
            assert!(
                slot_of(&index, key).is_some()
                    && index.evict_at_home(OWNER, Need::plain(Now::read()))
            );
            assert!(slot_of(&index, key).is_none(), "{key} should have gone");
        }
    });
}

#[test]
fn blocks_of_files_are_handed_over() {
    let (machine, lengths) = (Machine::new(false), [BLOCK_BYTES, 5000, 1]);
    let given = machine.run_and_hand_over(&[], async |kv| {
        for len in lengths {
            let mut buffer = kv.memory.allocate(len).await;
            buffer.copy_from_slice(&noise(1, len));
            kv.memory.insert((ObjectId([1; 16]), len), buffer.into(), OnDisk::Soon, true);
        }
    });
    machine.run(&given, async |kv| {
        for number in 0..100 {
            put(kv, &number.to_string(), &[0; 500_000]).await;
        }
        for len in lengths {
            assert!(kv.memory.get((ObjectId([1; 16]), len)).unwrap()[..] == noise(1, len));
        }
        kv.memory.remove_object(ObjectId([1; 16]));
        kv.clear(NAMESPACE).await.unwrap();
        assert_eq!(kv.memory.stats().used_bytes, 0);
    });
}

#[test]
fn room_that_a_client_has_borrowed_is_not_reused_until_it_hangs_up() {
    let (machine, (client, socket)) = (Machine::new(false), UnixStream::pair().unwrap());
    let value = noise(1, 300_000);
    let (read, written, given) = machine.run(&[], async |kv| {
        put(kv, "lent", &value).await;
        let lease = Getting::own_value(kv, NAMESPACE, b"lent").await.unwrap();
        let draft = kv.allocate(2 << 20).await.unwrap();
        let room = lease.runs().into_iter().chain(draft.runs()).map(Run::range).collect();
        let loan = Quarantine { room, until: vec![socket.into()], is_loan: true };
        let runs = (lease.runs(), draft.runs());
        // Only the loan is to protect the room, and not the wait for this process's reads.
        drop(draft);
        (runs.0, runs.1, hand_over(kv, vec![(kv.memory.values.clone(), loan)]).await.unwrap())
    });
    let mapped = SharedArena::map(&given[1]).unwrap();
    let given = machine.run_and_hand_over(&given, async |kv| kv.clear(NAMESPACE).await.unwrap());
    machine.run(&given, async |kv| {
        let heap = &kv.memory.values;
        assert_eq!(heap.limit_bytes() / 2 - heap.loanable_bytes(), value.len() + (2 << 20));
        for number in 0..200 {
            put(kv, &number.to_string(), &[1; 200_000]).await;
        }
        written
            .iter()
            .for_each(|&run| mapped.write(run, &vec![2; run.len], &mut Copier::for_value(0)));
        assert!(
            Vec::from_iter(slice_runs(&read, 0..value.len()).map(|run| mapped.read(run))).concat()
                == value
        );
        for number in 0..200 {
            assert!(get(kv, &number.to_string()).await.is_none_or(|value| value == [1; 200_000]));
        }
        kv.clear(NAMESPACE).await.unwrap();

        let (heap, arena) = (&kv.memory.values, kv.memory.values.arena());
        let count_free =
            || Vec::from_iter(std::iter::from_fn(|| arena.try_allocate(BLOCK_BYTES))).len();
        assert!(count_free() <= MEMORY_BYTES / BLOCK_BYTES - 3);
        let ended = heap.returned().notified();
        drop(client);
        ended.await;
        assert_eq!(count_free(), MEMORY_BYTES / BLOCK_BYTES);
    });
}

#[test]
fn the_target_of_a_read_is_not_reused_while_the_old_process_lives() {
    let machine = Machine::new(false);
    let (target, given) = machine.run(&[], async |kv| {
        let buffer = kv.memory.allocate(BLOCK_BYTES).await;
        (buffer.offset(), hand_over(kv, Vec::new()).await.unwrap())
    });
    machine.run(&given, async |kv| {
        let arena = kv.memory.values.arena();
        let all = Vec::from_iter(std::iter::from_fn(|| arena.try_allocate(BLOCK_BYTES)));
        assert_eq!(all.len(), MEMORY_BYTES / BLOCK_BYTES - 1);
        assert!(all.iter().all(|buffer| buffer.offset() != target));
    });
}

#[test]
fn nothing_is_allocated_between_the_snapshot_and_the_takeover_nor_confirmed_by_the_old_node() {
    let machine = Machine::new(false);
    let is_frozen = |kv: &Kv| {
        let heap = &kv.memory.values;
        heap.try_allocate(1).is_err() && heap.arena().try_allocate(1).is_none()
    };
    let given = machine.run(&[], async |kv| {
        put(kv, "key", b"value").await;
        kv.make_all_changes_last().await.unwrap();
        let given = hand_over(kv, Vec::new()).await.unwrap();
        assert!(kv.clear(NAMESPACE).now_or_never().is_none() && is_frozen(kv));
        assert!(kv.make_all_changes_last().now_or_never().is_none());
        assert!(kv.flush().now_or_never().is_none());
        given
    });
    machine.open(&given, async |kv, _| assert!(is_frozen(kv)));
    machine.run(&given, async |kv| assert!(get(kv, "key").await.is_some() && !is_frozen(kv)));
}

#[test]
fn what_does_not_fit_leaves_a_node_without_it() {
    let mut machine = Machine::new(false);
    let given = machine.run_and_hand_over(&[], async |kv| put(kv, "key", b"value").await);
    let has_key = |machine: &Machine, given: &[OwnedFd]| {
        machine.open(given, async |kv, _| get(kv, "key").await.is_some())
    };
    assert!((1..given.len()).all(|count| !has_key(&machine, &given[..count])));

    let snapshot = File::from(given[0].try_clone().unwrap());
    for version in [HANDOVER_VERSION + 1, HANDOVER_VERSION] {
        snapshot.write_all_at(&version.to_le_bytes(), 0).unwrap();
        assert_eq!(has_key(&machine, &given), version == HANDOVER_VERSION);
    }

    machine.memory_bytes = 2 * MEMORY_BYTES;
    machine.run(&given, async |kv| assert!(get(kv, "key").await.is_none()));
    // That node may have changed the key, so the snapshot is void.
    machine.memory_bytes = MEMORY_BYTES;
    assert!(!has_key(&machine, &given));
}
