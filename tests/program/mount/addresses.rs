//! `warm`, `pin`, `unpin` and `evict` by an origin's address, and with patterns.

use crate::support::*;

#[test]
fn an_address_is_warmed_without_a_mount_or_a_node_and_a_later_mount_finds_it() {
    let (world, bucket) = World::with_bucket();
    let weights = bucket.put("m/model.safetensors", 5 * MIB);
    for key in ["m/config.json", "m/model.bin", "m/onnx/model.onnx", "m2/other"] {
        bucket.put(key, 10);
    }
    let said = world.run(&["pin", "s3://b/m", "--exclude", "*.bin", "--exclude", "onnx/"]);
    world.adopt_node();
    assert_eq!(said, "pinned 2 files, 5.0 MiB\n");
    assert_eq!(world.complete(), ["config.json", "model.safetensors"]);
    assert_eq!(world.run(&["warm", "s3://b/m/model.bin"]), "warmed 1 file, 10 B\n");
    assert_eq!(world.run(&["warm", "s3://b", "--include", "*.onnx"]), "warmed 1 file, 10 B\n");
    assert_eq!(world.run(&["unpin", "s3://b/m", "--include", "*.json"]), "unpinned 1 file, 10 B\n");
    assert_eq!(
        world.run(&["evict", "s3://b/m", "--exclude", "*.safetensors"]),
        "evicted 3 files, 30 B\n"
    );

    for (arguments, cause) in [
        (&["warm", "s3://b/m3"][..], "s3://b/m3"),
        (&["warm", "s3:/b"], "two slashes"),
        (&["warm", "s3://b/m", "--include", "*.gguf"], "leave no file"),
        (&["warm", "s3://b/m", "--include", "["], "is no pattern"),
        (&["warm", "hf://"], "name a repository"),
        (&["pin", "kv://m"], "tierio kv"),
        (&["warm", "s3://b/m", "--all-members"], "--pool"),
    ] {
        world.refused(arguments, &[cause]);
    }
    assert!(
        !world
            .refused(&["warm", "http://u:SECRET@127.0.0.1:1/f?SECRET"], &["cannot reach"])
            .contains("SECRET")
    );

    bucket.server.always(Fault::Status(503));
    world.mount("s3://b/m", &[]);
    assert_holds(&world.mnt.join("model.safetensors"), &weights);
}

#[test]
fn patterns_see_the_names_of_links_and_a_directory_is_an_address_too() {
    let world = World::new();
    let origin = world.root.join("origin");
    for (blob, name) in [("1", "model.safetensors"), ("2", "model.bin")] {
        write(&origin.join("blobs").join(blob), &random_bytes(1, 2 * MIB));
        std::fs::create_dir_all(origin.join("snapshot")).unwrap();
        std::os::unix::fs::symlink(format!("../blobs/{blob}"), origin.join("snapshot").join(name))
            .unwrap();
    }
    world.mount("origin", &[]);
    assert_eq!(
        world.run(&["warm", "mnt/snapshot", "--exclude", "*.bin"]),
        "warmed 1 file, 2.0 MiB\n"
    );
    assert_eq!(world.run(&["warm", "origin/blobs/2"]), "warmed 1 file, 2.0 MiB\n");
    assert_holds(&world.mnt.join("snapshot/model.bin"), &random_bytes(1, 2 * MIB));
    assert_eq!(world.stat("/mounts/0/origin/fetched_bytes"), 2 * MIB);
}
