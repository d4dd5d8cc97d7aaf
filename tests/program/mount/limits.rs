//! A node that may have few descriptors, or little address space.

use std::fs::{self, File};
use std::io::Write;

use crate::support::*;

/// From here on, the world's `tierio` runs under that limit of `prlimit`.
fn limit(world: &mut World, option: &str) {
    let (script, program) = (world.root.join("limited"), env!("CARGO_BIN_EXE_tierio"));
    write(&script, format!("#!/bin/sh\nexec prlimit {option} {program} \"$@\"\n").as_bytes());
    succeed(world.command("chmod").arg("+x").arg(&script));
    world.program = script;
}

fn read_all_at_once(world: &World, files: &[(String, std::sync::Arc<Vec<u8>>)]) {
    std::thread::scope(|scope| {
        for (part, mnt) in files.chunks(files.len().div_ceil(50)).map(|part| (part, &world.mnt)) {
            scope.spawn(move || {
                part.iter().for_each(|(name, bytes)| assert_holds(&mnt.join(name), bytes))
            });
        }
    });
}

#[test]
fn few_descriptors_give_errors_for_what_needs_more_and_never_a_hang() {
    let (mut world, bucket) = World::with_bucket();
    limit(&mut world, "--nofile=64:64");
    world.mount_refused("s3://b", &[], &["128 descriptors", "ulimit -n"]);
    limit(&mut world, "--nofile=128:128");
    world.mount("s3://b", &["--write", "back"]);
    let files: Vec<_> =
        (0..300).map(|n| (n.to_string(), bucket.put(&n.to_string(), 20_000))).collect();
    read_all_at_once(&world, &files);

    let written = |n| {
        let mut file = File::create(world.mnt.join(format!("new-{n}")))?;
        file.write_all(b"bytes").map(|()| file)
    };
    let open: Vec<_> = (0..200).map_while(|n| written(n).ok()).collect();
    assert!(open.len() > 20, "only {} files could be written", open.len());
    assert!(names_in(&world.mnt).len() >= files.len() + open.len());
    let kept = open.iter().map(|file| file.sync_all().is_ok()).collect::<Vec<_>>();
    drop(open);
    fs::write(world.mnt.join("last"), b"bytes").unwrap();
    read_all_at_once(&world, &files);
    // Owed files hold descriptors too, so an upload may have to be tried again.
    eventually("all is uploaded", || world.stat("/owed/files") == 0);
    world.unmount();
    for (n, _) in kept.iter().enumerate().filter(|(_, is_kept)| **is_kept) {
        assert_eq!(*bucket.get(&format!("new-{n}")).unwrap(), b"bytes");
    }
}

#[test]
fn little_address_space_gives_a_smaller_cache_or_a_refusal() {
    let (mut world, bucket) = World::with_bucket();
    let shards = bucket.put_shards(4, 30 * MIB);
    for resource in ["as", "data"] {
        limit(&mut world, &format!("--{resource}={}", 400 * MIB));
        let refusal = world.mount_refused("s3://b", &[], &["address space", "ulimit -v"]);
        let mut words = refusal.split_once("needs ").unwrap().1.split(' ');
        let (gibibytes, unit) = (words.next().unwrap().parse::<f64>().unwrap(), words.next());
        assert_eq!(unit, Some("GiB"));

        limit(
            &mut world,
            &format!("--{resource}={:.0}", (gibibytes + 0.1) * 1024.0 * 1024.0 * 1024.0),
        );
        world.mount_refused("s3://b", &["--memory", "1G"], &["address space", "give less"]);
        world.mount("s3://b", &[]);
        world.run(&["mount", "kv://space", "kv"]);
        assert!(world.stat("/memory/capacity_bytes") < 128 * MIB);
        read_all_at_once(&world, &shards);
        fs::write(world.root.join("kv/value"), &shards[0].1[..5 * MIB]).unwrap();
        world.run(&["unmount", "kv"]);
        world.unmount();
    }
}

#[test]
fn memory_is_spread_over_all_numa_nodes() {
    let world = World::new();
    world.serve(&[]);
    let maps = std::fs::read_to_string(format!("/proc/{}/numa_maps", world.stat("/node/pid")));
    let maps = maps.expect("this test needs a kernel with NUMA");
    assert!(maps.lines().any(|line| line.contains("tierio-arena") && line.contains("interleave:")));
}
