//! The node's life, its settings, and the commands that manage it.

use std::fs::File;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn mounts_share_one_node_and_one_copy_and_the_last_ends_it() {
    let (mut world, bucket) = World::with_bucket();
    let bytes = bucket.put("d/f", 9 * MIB);
    world.mount("s3://b", &["--memory", "64M"]);
    world.set("AWS_ACCESS_KEY_ID", "second");
    world.refused(&["mount", "s3://b/d", "two", "--memory", "1G"], &["--memory 64M, not 1G"]);
    assert!(!world.root.join("two").exists());
    world.run(&["mount", "s3://b/d", "two", "--memory", "64 MiB"]);

    assert_holds(&world.mnt.join("d/f"), &bytes);
    assert_holds(&world.root.join("two/f"), &bytes);
    assert_eq!(bucket.server.sent_bytes(), bytes.len());
    assert!(bucket.server.requests().last().unwrap().header("authorization").contains("=second/"));

    world.unmount();
    assert_eq!(world.json("stats")["mounts"].as_array().unwrap().len(), 1);
    succeed(world.command("umount").arg("two"));
    eventually("the node ends", || !world.has_node());
    world.refused(&["stats"], &["no node is running"]);
}

#[test]
fn an_idle_mounts_buffers_take_memory_only_for_one_request_each() {
    let (world, _bucket) = World::with_bucket();
    world.mount("s3://b", &[]);
    let (with_one_kib, threads) = (world.node_status("RssAnon:"), world.node_status("Threads:"));
    for name in ["m0", "m1", "m2", "m3", "m4", "m5", "m6", "m7"] {
        world.run(&["mount", "s3://b", name]);
        world.run(&["unmount", name]);
        world.run(&["mount", "s3://b", name]);
    }
    // Each thread of a mount has a buffer of 16 MiB, of which 1 MiB is made resident.
    let resident_kib = (world.node_status("Threads:") - threads) * 1024;
    assert!(world.node_status("RssAnon:") < with_one_kib + resident_kib + 15 * 1024);
}

#[test]
fn mounts_made_at_the_same_time_find_one_node() {
    let (world, _bucket) = World::with_bucket();
    let names = ["m0", "m1", "m2", "m3", "m4", "m5"];
    for _ in 0..3 {
        for verb in [&["mount", "s3://b"][..], &["unmount"]] {
            let mut all = names.map(|name| Process::start(world.tierio(verb).arg(name)));
            let succeeded =
                all.iter_mut().map(|command| command.finish().success()).collect::<Vec<_>>();
            if verb[0] == "mount" {
                world.adopt_node();
                assert_eq!(world.json("stats")["mounts"].as_array().unwrap().len(), names.len());
            }
            assert_eq!(succeeded, [true; 6]);
        }
        assert!(!world.has_node());
    }
}

#[test]
fn a_foreground_mount_ends_on_a_signal_whoever_runs_its_node() {
    let (world, _bucket) = World::with_bucket();
    let foreground = || {
        let mount = Process::start(
            world.tierio(&["mount", "s3://b", "mnt", "--foreground"]).stderr(Stdio::null()),
        );
        eventually("it is mounted", || world.mounts().len() == 1 && world.mnt.read_dir().is_ok());
        eventually("it awaits a signal", || mount.handles_interrupts());
        mount
    };
    let mut alone = foreground();
    alone.signal(Signal::INT);
    assert!(alone.finish().success() && world.mounts().is_empty() && !world.has_node());

    let mut node = Process::start(world.tierio(&["serve"]).stderr(Stdio::null()));
    eventually("it serves", || world.tierio(&["stats"]).output().unwrap().status.success());
    world.refused(&["serve"], &["running", "already"]);
    let mut joined = foreground();
    joined.signal(Signal::TERM);
    assert!(joined.finish().success() && world.mounts().is_empty());
    let mut joined = foreground();
    world.unmount();
    assert!(joined.finish().success() && node.is_running());
    node.signal(Signal::TERM);
    assert!(node.finish().success());
}

#[test]
fn a_terminal_ends_its_own_mount_and_leaves_the_others() {
    let (world, _bucket) = World::with_bucket();
    let mut first = Process::start(
        world.tierio(&["mount", "s3://b", "first", "--foreground"]).stderr(Stdio::null()),
    );
    eventually("it is mounted", || world.mounts().len() == 1);
    world.mount("s3://b", &[]);
    first.signal(Signal::HUP);
    eventually("only that one goes", || world.mounts() == [world.mnt.clone()]);
    assert!(names_in(&world.mnt).is_empty() && first.is_running());
    world.unmount();
    assert!(first.finish().success());
}

#[test]
fn the_cache_can_be_listed_and_emptied_with_no_node_running() {
    let (world, bucket) = World::with_bucket();
    bucket.put("d/f", MIB);
    bucket.put("g", MIB);
    world.refused(&["ls"], &["no node is running"]);
    world.mount("s3://b", &[]);
    world.run(&["pin", "mnt"]);
    world.unmount();
    assert_eq!(world.complete(), ["f", "g"]);
    world.run(&["unpin", "s3://b/d"]);
    assert_eq!(world.run(&["evict", "s3://b/d/"]), "evicted 1 file, 1.0 MiB\n");
    assert!(!world.has_node());
    world.mount("s3://b", &[]);
    assert_eq!((world.complete(), world.mirror_files("data").len()), (vec!["g".into()], 1));
}

#[test]
fn a_deleted_cache_directory_harms_neither_its_node_nor_the_next() {
    let (world, bucket) = World::with_bucket();
    let (old, new) = (bucket.put("old", 3 * MIB), bucket.put("new", 3 * MIB));
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt/old"]);
    world.await_idle();
    std::fs::remove_dir_all(&world.cache).unwrap();
    assert_holds(&world.mnt.join("old"), &old);
    assert!(!world.cache.exists());

    world.run(&["mount", "s3://b", "two"]);
    world.adopt_node();
    assert_holds(&world.mnt.join("new"), &new);
    world.unmount();
    assert!(world.mirror_files("data").is_empty());
}

#[test]
fn unmount_refuses_a_busy_mount_and_clears_a_dead_one() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 10);
    world.mount("s3://b", &[]);
    let file = File::open(world.mnt.join("f")).unwrap();
    world.refused(&["unmount", "mnt"], &["in use", "fuser"]);
    assert_eq!(read_at(&file, 0, 10).unwrap(), *bytes);
    world.signal_node(Signal::KILL);
    world.run(&["unmount", "./mnt/"]);
    assert!(world.mounts().is_empty());
    world.refused(&["unmount", "mnt"], &["not a tierio mountpoint"]);
}

#[test]
fn pins_outlast_pressure_and_restarts() {
    let (world, bucket) = World::with_bucket();
    let [kept, ..] = ["keep/f", "a", "b", "c"].map(|name| bucket.put(name, 10 * MIB));
    world.mount("s3://b", &["--disk", "25M"]);
    assert_eq!(world.run(&["pin", "mnt/keep"]), "pinned 1 file, 10.0 MiB\n");
    world.refused(&["pin", "mnt/a", "mnt/b"], &["needs 20.0 MiB", "room for 15.0 MiB", "--disk"]);
    world.refused(&["evict", "mnt"], &["keep/f", "unpin"]);
    world.unmount();

    world.mount("s3://b", &["--disk", "25M"]);
    for name in ["mnt/a", "mnt/b", "mnt/c"] {
        world.run(&["warm", name]);
    }
    assert_eq!(world.complete(), ["c", "f"]);
    assert!(world.run(&["ls"]).ends_with("10.0 MiB    100%  yes     s3://b/keep/f\n"));
    assert_holds(&world.mnt.join("keep/f"), &kept);

    bucket.delete("keep/f");
    assert_eq!(world.run(&["unpin", "s3://b/keep"]), "unpinned 1 file, 10.0 MiB\n");
    assert_eq!(world.run(&["evict", "mnt"]), "evicted 2 files, 20.0 MiB\n");
    assert_eq!((world.stat("/disk/used_bytes"), world.mirror_files("data").len()), (0, 0));
}

#[test]
fn an_evicted_file_is_fetched_again_and_its_readers_go_on() {
    let (world, bucket) = World::with_bucket();
    let (bytes, path) = (bucket.put("f", 3 * MIB), world.mnt.join("f"));
    for disk in ["1G", "0"] {
        let before = bucket.server.sent_bytes();
        world.mount("s3://b", &["--disk", disk]);
        assert_eq!(world.run(&["warm", "mnt/f"]), "warmed 1 file, 3.0 MiB\n");
        let held = File::open(&path).unwrap();
        assert_holds(&path, &bytes);
        assert_eq!(bucket.server.sent_bytes() - before, bytes.len());
        world.evict("mnt/f");
        assert_holds(&path, &bytes);
        assert_eq!(bucket.server.sent_bytes() - before, 2 * bytes.len());
        assert!(read_at(&held, 0, 3 * MIB).unwrap() == *bytes);
        drop(held);
        world.unmount();
    }
}

#[test]
fn warm_draws_a_bar_on_a_terminal_and_stops_with_its_command() {
    let (world, bucket) = World::with_bucket();
    bucket.put("f", 20 * MIB);
    bucket.put("g", 20 * MIB);
    bucket.server.always(Fault::Delay(std::time::Duration::from_millis(200)));
    world.mount("s3://b", &["--connections", "1"]);
    let mut terminal = python("import pty, sys; pty.spawn(sys.argv[1:])");
    terminal
        .arg(&world.program)
        .arg("warm")
        .arg(world.mnt.join("f"))
        .arg("--cache-dir")
        .arg(&world.cache);
    let screen = succeed(terminal.env("TERM", "xterm").stdin(Stdio::null()));
    assert!(screen.contains("of 20.00 MiB") && screen.contains("warmed 1 file"), "{screen}");

    bucket.server.misbehave(|request| request.is_read().then_some(Fault::Stall));
    let warming = Process::start(&mut world.tierio(&["pin", "mnt/g"]));
    eventually("it fetches", || world.stat("/memory/used_bytes") > 0);
    drop(warming);
    eventually("its buffers are back", || world.stat("/memory/used_bytes") == 0);
    assert_eq!(world.stat("/disk/pinned_bytes"), 0);
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let (mut world, _bucket) = World::with_bucket();
    let settings =
        "\u{feff}# ours\r\ncache_dir = \"../cache\"\r\nmemory = \"40 MiB\"\r\ndisk = 0\r\n";
    write(&world.root.join("etc/tierio.toml"), settings.as_bytes());
    world.set("TIERIO_CACHE_DIR", "");
    world.set("TIERIO_CONFIG", "etc/tierio.toml");
    for (variable, flags, mib) in
        [("", &[][..], 40), ("50m", &[], 50), ("50m", &["--memory", "60M"], 60)]
    {
        world.set("TIERIO_MEMORY", variable);
        world.mount("s3://b", flags);
        assert!(world.has_node());
        assert_eq!(
            (world.stat("/memory/capacity_bytes"), world.stat("/disk/capacity_bytes")),
            (mib * MIB, 0)
        );
        world.unmount();
    }
}

#[test]
fn output_is_safe_for_terminals_and_quiet_on_a_closed_pipe() {
    let (world, bucket) = World::with_bucket();
    bucket.put("evil\x1b[2J\nname", 1);
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt"]);
    assert!(world.run(&["ls"]).ends_with("s3://b/evil\\u{1b}[2J\\nname\n"));
    assert_eq!(world.json("ls")[0]["name"], "s3://b/evil\x1b[2J\nname");
    assert!(world.run(&["stats"]).contains("/mnt from s3://b\n"));

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = world.tierio(&["ls"]).stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}
