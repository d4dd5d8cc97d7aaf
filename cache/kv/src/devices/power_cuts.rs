//! A thousand power cuts in a row on two devices, each at some write or sync.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::power;
use fastrand::Rng;
use tierio_index::{Need, Now, Parent};
use tierio_io::arena::Arena;
use tierio_io::stash::Stash;
use tierio_local::wire::devices::{Class, Wanted};
use tierio_store::extents::MIN_STRIPED_BYTES;
use tierio_store::memory::Memory;
use tokio_util::sync::CancellationToken;

use super::DeviceSettings;
use crate::handover::KvInheritance;
use crate::{Getting, Kv, RecoveredKv};

const ROUNDS: usize = 1000;
const KEYS: u8 = 40;
const NAMESPACE: &str = "model";
const DEVICES: [&str; 2] = ["a", "b"];

/// A value is so many bytes of the noise, from there on.
type Value = Option<(usize, usize)>;

struct Key {
    /// What it may be after a cut.
    allowed: BTreeSet<Value>,
    /// `None` while it may be on a device that is away.
    current: Option<Value>,
}

struct Model {
    keys: Vec<Key>,
    noise: Vec<u8>,
    random: Rng,
    flushed_hits: usize,
}

impl Model {
    async fn check(&mut self, kv: &Arc<Kv>, cut: &CancellationToken, is_whole: bool, round: usize) {
        for (name, key) in (0..).zip(&mut self.keys) {
            let got = Getting::own_value(kv, NAMESPACE, &[name]).await;
            let got = got.map(|value| Vec::from_iter(value.chunks(0..value.bytes())).concat());
            if cut.is_cancelled() {
                return;
            }
            if got.is_none() && !is_whole {
                // Room that is needed meanwhile may cost the rest of a value that is partly away.
                key.allowed.insert(None);
                key.current = None;
                continue;
            }
            let is_it =
                |value: &&Value| value.map(|(at, len)| &self.noise[at..at + len]) == got.as_deref();
            let found = key.allowed.iter().find(is_it).copied();
            let len = got.map(|bytes| bytes.len());
            assert!(
                found.is_some(),
                "round {round}: key {name} has {len:?} bytes, not {:?}",
                key.allowed
            );
            self.flushed_hits += usize::from(key.allowed.len() == 1 && len.is_some());
            key.current = found.filter(|_| is_whole || key.allowed.len() == 1);
        }
    }

    async fn change(&mut self, kv: &Arc<Kv>, cut: &CancellationToken) {
        let (name, random) = (self.random.u8(..KEYS), &mut self.random);
        let len = match random.usize(..10) {
            0 => None,
            _ if name == 0 => Some(MIN_STRIPED_BYTES + random.usize(..9000)),
            1..5 => Some(random.usize(8..3000)),
            _ => Some(random.usize(3000..200_000)),
        };
        let value = len.map(|len| (random.usize(..self.noise.len() - len), len));
        let (key, is_evicted_first) = (&mut self.keys[usize::from(name)], random.usize(..4) == 0);
        key.allowed.extend([value, None]);
        key.current = Some(value);
        let mut draft = None;
        if let Some((at, len)) = value {
            draft.insert(kv.allocate(len).await.unwrap()).write_at(0, &self.noise[at..at + len]);
        }
        {
            let (mut index, now) = (kv.index(), Now::read());
            let evicted = index.find_named(NAMESPACE, &[name], now).filter(|_| is_evicted_first);
            evicted.into_iter().for_each(|slot| index.evict(slot));
            let existing = index.find_to_replace(NAMESPACE, &[name], now);
            index.note_change(NAMESPACE, &[name]);
            if let Some(draft) = draft {
                let need = Need { spared: [existing, None], ..Need::plain(now) };
                let slot =
                    index.admit(NAMESPACE, &[name], draft.bytes(), Parent::None, need).unwrap();
                index.set_value(slot, draft, None);
            } else if let Some(slot) = existing {
                index.remove(slot);
            }
        }
        kv.wake_writer();
        let outcome = kv.make_all_changes_last().await;
        if !cut.is_cancelled() {
            outcome.unwrap();
            key.allowed = [value, None].into();
        }
    }

    async fn work(&mut self, kv: &Arc<Kv>, cut: &CancellationToken) {
        loop {
            for _ in 0..self.random.usize(1..8) {
                self.change(kv, cut).await;
            }
            let flushed = kv.flush().await;
            if cut.is_cancelled() {
                return;
            }
            flushed.unwrap();
            for key in &mut self.keys {
                key.current.iter().for_each(|&value| key.allowed = [value].into());
            }
        }
    }
}

fn start(root: &Path, second: Class) -> Arc<Kv> {
    let wanted = DEVICES.into_iter().zip([Class::Fast, second]);
    let wanted =
        wanted.map(|(name, class)| Wanted { path: root.join(name).into(), class: Some(class) });
    let settings = DeviceSettings { wanted: wanted.collect(), ..DeviceSettings::default() };
    let memory = Arc::new(Memory::new(Arena::new(32 << 20).unwrap()));
    let found =
        RecoveredKv::read(root.join("kv"), &memory, false, Some(&settings), &Arc::default());
    found.unwrap().start(memory, None, &mut KvInheritance::new(Stash::new().unwrap()))
}

#[test]
fn after_each_power_cut_every_value_is_the_latest_or_absent_and_every_flushed_one_present() {
    let seed = std::env::var("TIERIO_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let root = &folder.path().canonicalize().unwrap();
    std::fs::create_dir(root.join("kv")).unwrap();
    DEVICES
        .iter()
        .for_each(|name| File::create(root.join(name)).unwrap().set_len(66 << 20).unwrap());
    let keys = (0..KEYS).map(|_| Key { allowed: [None].into(), current: None }).collect();
    let mut model =
        Model { keys, noise: vec![0; 8 << 20], random: Rng::with_seed(seed), flushed_hits: 0 };
    model.random.fill(&mut model.noise);
    let (mut harmed, mut rewritten_bytes) = ([0; 2], 0);

    for round in 0..ROUNDS {
        let away = (round % 10 == 9).then(|| root.join(DEVICES[model.random.usize(..2)]));
        away.iter().for_each(|path| std::fs::rename(path, root.join("away")).unwrap());
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()
            .unwrap();
        let cut = power::switch_on(root, model.random.usize(..40));
        let entered = runtime.enter();
        let kv = start(root, if round % 200 < 100 { Class::Fast } else { Class::Capacity });
        runtime.block_on(async {
            cut.run_until_cancelled(model.check(&kv, &cut, away.is_none(), round)).await;
            cut.run_until_cancelled(model.work(&kv, &cut)).await;
        });
        rewritten_bytes += kv.stats().rewritten_bytes;
        drop((kv, entered));
        drop(runtime);
        away.iter().for_each(|path| std::fs::rename(root.join("away"), path).unwrap());
        // The lock goes with the last write that the kernel has.
        DEVICES.iter().for_each(|name| File::open(root.join(name)).unwrap().lock().unwrap());
        let [dropped, torn] = power::undo_unsynced(&mut model.random);
        harmed = [harmed[0] + dropped, harmed[1] + torn];
    }
    let hits = model.flushed_hits;
    println!(
        "{harmed:?} writes dropped and torn, {hits} flushed values found, {rewritten_bytes} bytes moved"
    );
    assert!(harmed.iter().all(|&count| count > ROUNDS / 2) && hits > 10 * ROUNDS);
    assert!(rewritten_bytes > 10 << 20, "the cuts must strike moves too");
}
