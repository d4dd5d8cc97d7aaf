//! What is fetched, how often, and within what memory.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::*;

const LATENCY: Fault = Fault::Delay(Duration::from_millis(30));
const OVERHEAD_KIB: usize = 100 << 10;

#[test]
fn eight_ranks_share_one_fetch_of_each_byte_over_many_connections() {
    let (world, bucket) = World::with_bucket();
    let shards = bucket.put_shards(3, 64 * MIB);
    shards.iter().for_each(|(name, bytes)| write(&world.root.join("truth").join(name), bytes));
    bucket.server.always(LATENCY);
    world.mount("s3://b", &[]);

    let stripes = "import mmap, os, random, sys\n\
        rank, tensor = int(sys.argv[1]), 4 << 20\n\
        for name in sorted(os.listdir('truth')):\n\
        \tfiles = [open(f'{folder}/{name}', 'rb') for folder in ('mnt', 'truth')]\n\
        \tgot, truth = [mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ) for f in files]\n\
        \tfor start in random.Random(1).sample(range(0, len(truth), tensor), 16):\n\
        \t\tstripe = slice(start + rank * tensor // 8, start + (rank + 1) * tensor // 8)\n\
        \t\tassert got[stripe] == truth[stripe]";
    let start =
        |rank: u8| Process::start(python(stripes).arg(rank.to_string()).current_dir(&world.root));
    for mut rank in (0..8).map(start).collect::<Vec<_>>() {
        assert!(rank.finish().success());
    }
    assert_eq!(bucket.server.sent_bytes(), 3 * 64 * MIB);
    assert!(bucket.server.most_reads_at_once() >= 12, "{}", bucket.server.most_reads_at_once());
}

#[test]
fn loading_one_shard_brings_the_others_and_nothing_else() {
    let (world, bucket) = World::with_bucket();
    let shards = bucket.put_shards(3, 32 * MIB);
    bucket.put("pytorch_model-00001-of-00003.bin", 32 * MIB);
    world.mount("s3://b", &[]);
    assert_holds(&world.mnt.join(&shards[1].0), &shards[1].1);
    eventually("all shards are cached", || world.complete().len() == 3);
    assert_eq!(bucket.server.sent_bytes(), 3 * 32 * MIB);
}

#[test]
fn opening_a_shard_looks_up_the_next_and_fetches_nothing() {
    let (world, bucket) = World::with_bucket();
    let shards = bucket.put_shards(3, MIB);
    world.mount("s3://b", &[]);
    File::open(world.mnt.join(&shards[0].0)).unwrap();
    let is_asked_for = |name: &str| bucket.server.requests().iter().any(|r| r.path.ends_with(name));
    eventually("the others are looked up", || shards.iter().all(|(name, _)| is_asked_for(name)));
    assert_eq!(bucket.server.sent_bytes(), 0);
}

#[test]
fn small_files_that_are_read_in_order_are_fetched_before_they_are_opened_and_only_once() {
    let (world, bucket) = World::with_bucket();
    let files = Vec::from_iter((0..200).map(|number| bucket.put(&format!("d/{number:03}"), 5000)));
    world.mount("s3://b", &[]);
    let names = names_in(&world.mnt.join("d"));
    let read =
        |number: usize| assert_holds(&world.mnt.join("d").join(&names[number]), &files[number]);
    (0..10).for_each(read);
    eventually("the next files are fetched", || bucket.server.sent_bytes() > 20 * 5000);
    (10..200).for_each(read);
    assert_eq!(bucket.server.sent_bytes(), 200 * 5000);
}

#[test]
fn reading_headers_fetches_little() {
    let (world, bucket) = World::with_bucket();
    let shards = bucket.put_shards(6, 48 * MIB);
    world.mount("s3://b", &[]);
    for (name, bytes) in &shards {
        let file = File::open(world.mnt.join(name)).unwrap();
        assert_eq!(read_at(&file, 0, 8).unwrap(), bytes[..8]);
        assert_eq!(read_at(&file, 8, 50_000).unwrap(), bytes[8..50_008]);
    }
    world.await_idle();
    assert_eq!(bucket.server.sent_bytes(), 6 * MIB);

    let map_headers = "import mmap, sys\n\
        for path in sys.argv[1:]:\n\
        \tfile = open(path, 'rb')\n\
        \tmmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:500_000]";
    succeed(python(map_headers).args(shards.iter().map(|(name, _)| world.mnt.join(name))));
    world.await_idle();
    assert!(bucket.server.sent_bytes() <= 6 * 9 * MIB, "{}", bucket.server.sent_bytes() / MIB);
}

#[test]
fn two_hundred_shards_and_a_thousand_idle_handles_stay_within_the_budget() {
    let (world, bucket) = World::with_bucket();
    let shards = bucket.put_shards(200, 3 * MIB);
    let big = bucket.put("big", 300 * MIB);
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();

    for disk in ["0", "2G"] {
        world.mount("s3://b", &["--memory", "128M", "--disk", disk]);
        let read = |name: &str, bytes: &[u8], offset: usize, len: usize| {
            let file = File::open(world.root.join("mnt").join(name)).unwrap();
            assert!(read_at(&file, offset, len).unwrap() == bytes[offset..offset + len]);
            file
        };
        let mut handles: Vec<_> =
            shards.iter().map(|(name, bytes)| read(name, bytes, 0, 3 * MIB)).collect();
        handles.extend((0..1000).map(|n| read("big", &big, n * 7 % 299 * MIB, MIB)));

        assert!(world.node_status("VmHWM:") <= (128 << 10) + OVERHEAD_KIB);
        let descriptors = names_in(format!("/proc/{}/fd", world.stat("/node/pid")).as_ref()).len();
        assert!(descriptors < 500, "{descriptors}");
        drop(handles);
        world.unmount();
    }
}

#[test]
fn a_model_larger_than_memory_and_disk_is_fetched_about_once() {
    let (world, bucket) = World::with_bucket();
    let shards = bucket.put_shards(6, 40 * MIB);
    for (disk, most_mib) in [("0", 244), ("100M", 244), ("100M", 164)] {
        let before = bucket.server.sent_bytes();
        world.mount("s3://b", &["--memory", "32M", "--disk", disk]);
        shards.iter().for_each(|(name, bytes)| assert_holds(&world.mnt.join(name), bytes));
        assert!(world.stat("/disk/used_bytes") <= 100 * MIB);
        world.unmount();
        let sent_mib = (bucket.server.sent_bytes() - before) / MIB;
        assert!(sent_mib <= most_mib, "{sent_mib} MiB with --disk {disk}");
    }
}

#[test]
fn the_benchmark_model_loads_from_a_flaky_distant_bucket() {
    let mut world = World::new();
    let (origin, tools) = (world.root.join("origin"), repository().join("tools"));
    let weights = |args: &[&str]| {
        succeed(
            Command::new("python3")
                .arg(tools.join("weights.py"))
                .args(args)
                .current_dir(&world.root),
        )
    };
    let digest = |folder, pattern| {
        serde_json::from_str::<serde_json::Value>(&weights(&["load", folder, pattern])).unwrap()["digest"].clone()
    };
    weights(&["make", "origin/b", "--layers", "1"]);
    let truth = digest("origin/b", "tp");

    let mut serve = Command::new("python3");
    serve.arg(tools.join("slow_s3.py")).arg(&origin).args(["--fault-every", "5"]);
    let mut server = Process::start(serve.stdout(Stdio::piped()));
    let url = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    world.env.insert("AWS_ENDPOINT_URL", url);
    world.mount("s3://b", &[]);
    assert_eq!(digest("mnt", "tp"), truth);
    assert!(world.stat("/mounts/0/origin/retries") > 0);
}

#[test]
fn an_idle_node_does_not_wake() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 20 * MIB);
    world.mount("s3://b", &[]);
    assert_holds(&world.mnt.join("f"), &bytes);
    eventually("no thread runs for five seconds", || {
        let before = world.schedules();
        std::thread::sleep(Duration::from_secs(5));
        world.schedules() == before
    });
}
