//! Prefetch in the model's order, and in the order of the last load.

use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::process::Signal;

use crate::support::weights::{LAYER_BLOCKS, Weights};
use crate::support::*;

/// Without the kernel's read-ahead.
fn touch(path: &Path, bytes: &[u8], blocks: impl IntoIterator<Item = usize>) {
    let file = open_direct(path).unwrap();
    for block in blocks {
        assert_eq!(read_at(&file, block * MIB, 4096).unwrap(), bytes[block * MIB..][..4096]);
    }
}

/// The blocks that the bucket has been asked for, in order.
fn asked_blocks(bucket: &Bucket) -> Vec<usize> {
    let blocks = |request: &server::Request| {
        let (first, last) = request.header("range").strip_prefix("bytes=")?.split_once('-')?;
        Some(first.parse::<usize>().ok()? / MIB..=last.parse::<usize>().ok()? / MIB)
    };
    bucket.server.requests().iter().filter_map(blocks).flatten().collect()
}

/// Waits for `blocks` of prefetch, and checks that `block` was among them.
#[track_caller]
fn assert_prefetched(world: &World, blocks: usize, path: &Path, bytes: &[u8], block: usize) {
    let origin = || world.json("stats")["mounts"][0]["origin"].clone();
    let number = |origin: &serde_json::Value, name| origin[name].as_u64().unwrap();
    eventually("prefetch is done", || {
        number(&origin(), "prefetched_bytes") >= (blocks * MIB) as u64
    });
    let before = origin();
    touch(path, bytes, [block]);
    let demanded = |origin| number(origin, "fetched_bytes") - number(origin, "prefetched_bytes");
    assert_eq!(demanded(&origin()), demanded(&before));
}

/// One touch of layer 9 earns the rest of it and as much again, which is layer 10.
pub fn assert_layer_10_follows_layer_9(world: &World, [nine, ten]: [(&Path, &Weights); 2]) {
    touch(nine.0, &nine.1.bytes, [0, nine.1.blocks_of(9).start + 2]);
    assert_prefetched(world, 2 * LAYER_BLOCKS, ten.0, &ten.1.bytes, ten.1.blocks_of(10).start + 4);
}

#[test]
fn touching_a_tensor_fetches_all_of_it_and_then_the_next_in_the_models_order() {
    let (world, bucket) = World::with_bucket();
    world.mount("s3://b", &[]);
    for (name, model, header_blocks) in [
        ("model.safetensors", Weights::safetensors(7..12), 1),
        ("sha256-of-a-gguf", Weights::gguf(7..12), 4),
    ] {
        bucket.put_bytes(name, model.bytes.clone());
        let before = asked_blocks(&bucket).len();
        touch(&world.mnt.join(name), &model.bytes, [0, model.blocks_of(9).start + 2]);
        let asked = || asked_blocks(&bucket).split_off(before);
        let mut wanted = model.blocks_of(9).chain(model.blocks_of(10)).chain(0..header_blocks);
        eventually("both are fetched", || wanted.clone().all(|block| asked().contains(&block)));
        wanted = model.blocks_of(7).chain(model.blocks_of(8)).chain(0..0);
        assert!(!wanted.any(|block| asked().contains(&block)), "{:?}", asked());
        assert_holds(&world.mnt.join(name), &model.bytes);
        assert_eq!(asked().len(), model.bytes.len() / MIB);
    }
}

#[test]
fn an_index_makes_one_model_of_shards_of_any_names_behind_links() {
    let world = World::new();
    let (early, late) = (Weights::safetensors(7..10), Weights::safetensors(10..12));
    let index = Weights::index(&[("early.safetensors", &early), ("a-late.safetensors", &late)]);
    let files = [
        ("model.safetensors.index.json", index.as_bytes()),
        ("early.safetensors", &early.bytes),
        ("a-late.safetensors", &late.bytes),
    ];
    let (origin, snapshot) = (world.root.join("origin"), Path::new("snapshots/c1"));
    std::fs::create_dir_all(origin.join(snapshot)).unwrap();
    for (n, (name, bytes)) in files.iter().enumerate() {
        write(&origin.join(format!("blobs/{n}")), bytes);
        symlink(format!("../../blobs/{n}"), origin.join(snapshot).join(name)).unwrap();
    }
    world.mount("origin", &[]);
    let paths = files.map(|(name, _)| world.mnt.join(snapshot).join(name));
    assert_holds(&paths[0], index.as_bytes());
    assert_layer_10_follows_layer_9(&world, [(&paths[1], &early), (&paths[2], &late)]);
}

#[test]
fn a_bad_or_huge_header_or_index_means_ordinary_prefetch() {
    let (world, bucket) = World::with_bucket();
    world.mount("s3://b", &[]);
    let (good, gguf) = (Weights::safetensors(0..5).bytes, Weights::gguf(0..5).bytes);
    let with = |bytes: &[u8], at: usize, new: &[u8]| {
        [&bytes[..at], new, &bytes[at + new.len()..]].concat()
    };
    for (name, bytes) in [
        ("huge.safetensors", with(&good, 0, &(40 * MIB).to_le_bytes())),
        ("broken.safetensors", with(&good, 20, b"\"\"\"")),
        ("cut.safetensors", good[..30 * MIB].into()),
        ("endless.gguf", with(&gguf, 16, &[0xff; 8])),
    ] {
        bucket.put_bytes(name, bytes.clone());
        let before = bucket.server.sent_bytes();
        touch(&world.mnt.join(name), &bytes, 10..28);
        eventually("it is prefetched", || world.complete().contains(&name.into()));
        assert_holds(&world.mnt.join(name), &bytes);
        assert_eq!(bucket.server.sent_bytes() - before, bytes.len());
    }
    let index = bucket.put("model.safetensors.index.json", 5000);
    assert_holds(&world.mnt.join("model.safetensors.index.json"), &index);
}

#[test]
fn an_order_outlives_its_data_and_the_node_and_is_replayed_by_loads_and_warm() {
    let (world, bucket) = World::with_bucket();
    let (bytes, path) = (bucket.put("model.pt", 64 * MIB), world.mnt.join("model.pt"));
    let order: Vec<_> = [40, 12, 52, 26].into_iter().flat_map(|start| start..start + 5).collect();
    let mount = || world.mount("s3://b", &["--connections", "1"]);
    let asked_for = |work: &dyn Fn()| {
        let before = asked_blocks(&bucket).len();
        work();
        eventually("enough is asked for", || asked_blocks(&bucket).len() >= before + order.len());
        let asked = asked_blocks(&bucket)[before..][..order.len()].to_vec();
        eventually("it is whole", || world.complete() == ["model.pt"]);
        world.run(&["evict", "mnt"]);
        asked
    };
    let warm = || drop(world.run(&["warm", "mnt"]));
    mount();
    asked_for(&|| touch(&path, &bytes, order.clone()));
    assert_eq!(asked_for(&warm), order);

    world.signal_node(Signal::KILL);
    mount();
    let mut asked = asked_for(&|| touch(&path, &bytes, [order[0]]));
    // The reader's own request has another connection, and may be overtaken.
    asked.retain(|&block| block != order[0]);
    assert!(asked.starts_with(&order[1..]), "{asked:?}");
    world.unmount();

    let notes = files_under(&world.cache.join("orders"));
    let mut note = std::fs::read(&notes[0]).unwrap();
    *note.last_mut().unwrap() ^= 1;
    write(&notes[0], &note);
    mount();
    assert_eq!(asked_for(&warm), (0..order.len()).collect::<Vec<_>>());
}

#[test]
fn an_order_is_saved_by_an_unmount_and_while_its_file_stays_open() {
    let (world, bucket) = World::with_bucket();
    let notes = || files_under(&world.cache.join("orders")).len();
    let files = ["a", "b"].map(|name| (world.mnt.join(name), bucket.put(name, 32 * MIB)));
    world.mount("s3://b", &[]);
    touch(&files[0].0, &files[0].1, 15..30);
    world.unmount();
    assert_eq!(notes(), 1);

    world.mount("s3://b", &[]);
    let _held = open_direct(&files[1].0).unwrap();
    touch(&files[1].0, &files[1].1, 15..30);
    eventually("it is saved", || notes() == 2);
}
