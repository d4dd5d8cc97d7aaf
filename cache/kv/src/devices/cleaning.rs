//! Devices that are large enough to have cleaners, written over several times.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use tierio_index::{Need, Now, Parent};
use tierio_io::arena::Arena;
use tierio_io::stash::Stash;
use tierio_local::wire::devices::Wanted;
use tierio_store::memory::Memory;

use super::DeviceSettings;
use crate::handover::KvInheritance;
use crate::{Getting, Kv, RecoveredKv};

const DEVICES: [&str; 2] = ["a", "b"];
const DEVICE_BYTES: u64 = 520 << 20;
const NAMESPACE: &str = "model";
const KEYS: u32 = 3000;
const PUTS: usize = 7000;

fn on_node<T>(root: &Path, work: impl AsyncFnOnce(&Arc<Kv>) -> T) -> T {
    let wanted = DEVICES.map(|name| Wanted { path: root.join(name).into(), class: None });
    let settings = DeviceSettings { wanted: wanted.into(), ..DeviceSettings::default() };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let outcome = {
        let (_entered, memory) =
            (runtime.enter(), Arc::new(Memory::new(Arena::new(64 << 20).unwrap())));
        let found =
            RecoveredKv::read(root.join("kv"), &memory, false, Some(&settings), &Arc::default());
        let kv = found.unwrap().start(memory, None, &mut KvInheritance::new(Stash::new().unwrap()));
        runtime.block_on(work(&kv))
    };
    drop(runtime);
    DEVICES.iter().for_each(|name| File::open(root.join(name)).unwrap().lock().unwrap());
    outcome
}

async fn put(kv: &Arc<Kv>, key: &[u8], value: &[u8]) {
    let mut draft = kv.allocate(value.len()).await.unwrap();
    draft.write_at(0, value);
    {
        let (mut index, now) = (kv.index(), Now::read());
        let need =
            Need { spared: [index.find_to_replace(NAMESPACE, key, now), None], ..Need::plain(now) };
        let slot = index.admit(NAMESPACE, key, value.len(), Parent::None, need).unwrap();
        index.set_value(slot, draft, None);
    }
    kv.wake_writer();
}

#[test]
fn cleaners_keep_segments_free_and_lose_no_value_that_fits() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let root = &folder.path().canonicalize().unwrap();
    std::fs::create_dir(root.join("kv")).unwrap();
    for name in DEVICES {
        File::create(root.join(name)).unwrap().set_len(DEVICE_BYTES).unwrap();
    }
    let (mut random, mut noise, mut latest) =
        (fastrand::Rng::with_seed(1), vec![0; 1 << 20], BTreeMap::new());
    random.fill(&mut noise);

    on_node(root, async |kv| {
        for _ in 0..PUTS {
            let (key, start) = (random.u32(..KEYS).to_le_bytes(), random.usize(..500_000));
            let value = &noise[start..start + random.usize(100..450_000)];
            put(kv, &key, value).await;
            latest.insert(key, value);
        }
        kv.flush().await.unwrap();
        let disk = kv.disk().unwrap();
        disk.until_cleaned().await;
        // The allocator by itself keeps only three for each device.
        let group = disk.classes().all();
        assert!(disk.allocator().await.log().free_segments(&group) > 3 * DEVICES.len());
        assert!(kv.stats().rewritten_bytes > 100 << 20);
    });
    on_node(root, async |kv| {
        for (key, value) in latest {
            let got = Getting::own_value(kv, NAMESPACE, &key).await.unwrap();
            assert!(Vec::from_iter(got.chunks(0..got.bytes())).concat() == value);
        }
    });
}
