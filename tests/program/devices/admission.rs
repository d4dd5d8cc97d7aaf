//! Which devices a node takes, and how it knows them again.

use std::process::Command;

use super::*;

const SIZES: [usize; 5] = [1, 2 * KIB, 300 * KIB + 1, MIB, 5 * MIB + 77];

fn fill_all_sizes(kv: &Kv) {
    (0..).zip(SIZES).for_each(|(n, len)| fill(kv, n * 100..n * 100 + 12, len));
}

fn hits_of_all_sizes(kv: &Kv) -> usize {
    (0..).zip(SIZES).map(|(n, len)| hits(kv, n * 100..n * 100 + 12, len)).sum()
}

#[test]
fn disks_partitions_and_files_are_known_by_their_labels_whatever_their_names() {
    let world = World::new();
    let [small, large] =
        [512, 4096].map(|n| Loop::with_sectors(world.root.join(n.to_string()), 80 * MIB, n));
    let parted = Loop::new(&world, "parted", 90 * MIB);
    let partition = parted.partition(80 * MIB);
    blank_file(&world.root.join("file"), 80 * MIB);
    let named = [&small.path, &large.path, &partition, "file"].map(|path| format!("{path}:fast"));
    world.serve(&only(&named.each_ref().map(String::as_str)));
    let kv = open(&world);
    fill_all_sizes(&kv);
    kv.flush().unwrap();
    let before = listed(&world);
    let sectors: Vec<_> = before.iter().map(|device| device["sector_bytes"].as_u64()).collect();
    assert_eq!(sectors, [Some(512), Some(4096), Some(512), None]);
    assert!(of_each(&world, "used_bytes").iter().all(|&bytes| bytes > 4 * MIB), "{before:?}");
    let table = world.run(&["device", "ls"]);
    assert!(table.lines().count() == 5 && table.contains(&partition), "{table}");
    assert!(world.run(&["stats"]).contains("write amplification 1.0"));

    world.signal_node(Signal::KILL);
    std::fs::rename(world.root.join("file"), world.root.join("renamed")).unwrap();
    small.unplug();
    let small = small.plug_in_elsewhere();
    world.serve(&only(&["renamed", &large.path]));
    let after = listed(&world);
    assert!(before.iter().zip(&after).all(|(old, new)| old["id"] == new["id"]) && after.len() == 4);
    assert_eq!((&after[0]["path"], hits_of_all_sizes(&kv)), (&small.path.as_str().into(), 60));

    // A label that is damaged has a copy, and the node remembers where its devices are.
    world.signal_node(Signal::TERM);
    large.write_at(b"damage", 20);
    world.serve(&ONLY_DEVICES);
    assert_eq!((states(&world), hits_of_all_sizes(&kv)), (vec!["up".into(); 4], 60));
    assert_eq!(parted.bytes()[510..512], *b"\x55\xaa");
}

#[test]
fn a_device_that_holds_anything_is_refused_untouched_unless_it_is_to_be_wiped() {
    let (world, other) = (World::new(), World::another());
    let [blank, ext4, swap, parted, data, foreign] =
        ["blank", "ext4", "swap", "parted", "data", "foreign"]
            .map(|name| Loop::new(&world, name, 64 * MIB));
    succeed(Command::new("mkfs.ext4").args(["-q", &ext4.path]));
    succeed(Command::new("mkswap").arg(&swap.path));
    let partition = parted.partition(32 * MIB);
    data.write_at(b"precious", data.bytes().len() - 100);
    other.serve(&only(&[&foreign.path]));
    world.refused(&["serve", "--device-wipe", "--device", &foreign.path], &["in use"]);
    other.signal_node(Signal::TERM);

    let cases = [
        (&ext4, "an ext file system"),
        (&swap, "swap space"),
        (&parted, "a partition table"),
        (&data, "holds data"),
        (&foreign, "another tierio node"),
    ];
    let before = cases.map(|(device, _)| device.bytes());
    for (Loop { path, .. }, content) in cases {
        let both = format!("{},{path}", blank.path);
        world.refused(&["serve", "--device", &both], &[path, content, "--device-wipe"]);
    }
    assert_eq!(blank.allocated_bytes(), 0);
    world.serve(&ONLY_DEVICES);
    for ((device, content), before) in cases.into_iter().zip(before) {
        world.refused(&["device", "add", &device.path], &[content, "give --wipe"]);
        assert!(device.bytes() == before, "{content}");
    }

    std::fs::create_dir(&world.mnt).unwrap();
    succeed(Command::new("mount").arg(&ext4.path).arg(&world.mnt));
    world.refused(&["device", "add", "--wipe", &ext4.path], &["mounted"]);
    world.refused(&["device", "add", "--wipe", "ext4"], &["mounted"]);
    succeed(Command::new("umount").arg(&world.mnt));
    for (device, content) in cases {
        assert!(world.run(&["device", "add", "--wipe", &device.path]).starts_with("added"));
        assert!(world.await_logged(&format!("wiping {},", device.path)).contains(content));
        let seen = Command::new("blkid").args(["-p", &device.path]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&seen.stdout), "");
    }
    assert!(!std::path::Path::new(&partition).exists());
    let made = Command::new("mkfs.ext4").args(["-q", &swap.path]).output().unwrap();
    assert!(!made.status.success(), "the node must hold its devices exclusively");

    // Wiping spares what is the node's own.
    let kv = open(&world);
    fill(&kv, 0..20, MIB);
    kv.flush().unwrap();
    world.restart(
        Signal::KILL,
        &[&only(&[&swap.path, &data.path])[..], &["--device-wipe"]].concat(),
    );
    assert_eq!((listed(&world).len(), hits(&kv, 0..20, MIB)), (5, 20));
}

#[test]
fn a_wipe_is_logged_even_if_the_node_then_fails_to_start() {
    let world = World::new();
    blank_file(&world.root.join("file"), 80 * MIB);
    succeed(Command::new("mkswap").arg(world.root.join("file")));
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", taken.local_addr().unwrap());
    let serve = ["serve", "--device-wipe", "--device", "file", "--listen", &url];
    let said = String::from_utf8(world.tierio(&serve).output().unwrap().stderr).unwrap();
    let lines: Vec<_> = said.lines().collect();
    let [wipe, failure] = lines[..] else { panic!("{said}") };
    assert!(wipe.contains("holds swap space") && failure.contains("cannot listen"), "{said}");
}

#[test]
fn a_standing_wish_to_wipe_spares_a_disk_that_has_taken_a_devices_name() {
    let (world, [device], _kv) = served([100]);
    world.signal_node(Signal::TERM);
    device.write_at(&vec![0; MIB], 0);
    succeed(Command::new("mkfs.ext4").args(["-qF", &device.path]));
    let before = device.bytes();
    world.refused(&["serve", "--device", &device.path, "--device-wipe"], &["device add"]);
    write(&world.root.join("wipe.toml"), b"device_wipe = true");
    world.refused(&["serve", "--config", "wipe.toml"], &["device_wipe", "every start"]);
    assert!(device.bytes() == before);
}

#[test]
fn a_device_that_has_been_partitioned_since_is_no_longer_the_nodes() {
    let (world, [device], _kv) = served([100]);
    world.signal_node(Signal::TERM);
    device.partition(32 * MIB);
    let before = device.bytes();
    world.refused(&["serve", "--device", &device.path], &["a partition table"]);
    world.serve(&ONLY_DEVICES);
    assert!(states(&world) == ["away"] && device.bytes() == before);
}

#[test]
fn a_copy_of_a_device_is_refused_and_a_deleted_file_is_set_aside() {
    let world = World::new();
    blank_file(&world.root.join("own"), 64 * MIB);
    world.serve(&only(&["own"]));
    succeed(world.command("cp").args(["own", "copy"]));
    world.refused(&["device", "add", "copy"], &["a copy of", "own"]);
    std::fs::remove_file(world.root.join("own")).unwrap();
    await_states(&world, &["away"]);
}

#[test]
fn bad_devices_and_settings_are_refused_by_name() {
    let world = World::new();
    [("small", MIB), ("good", 64 * MIB)]
        .iter()
        .for_each(|(name, n)| blank_file(&world.root.join(name), *n));
    let read_only = Loop::new(&world, "read-only", 64 * MIB);
    let set = |how: &str| succeed(Command::new("blockdev").args([how, &read_only.path]));
    set("--setro");
    let output = world.tierio(&["serve", "--device", &read_only.path]).output().unwrap();
    set("--setrw");
    assert!(String::from_utf8_lossy(&output.stderr).contains("read-only"));
    for (device, cause) in [
        ("absent", "No such file"),
        ("small", "a device needs 64.0 MiB"),
        (".", "neither a block device nor a file"),
        ("good,./good", "given twice"),
        ("good:quick", "write fast or capacity"),
        (":fast", "names no device"),
    ] {
        world.refused(&["serve", "--device", device], &[cause]);
    }
    world.refused(&["serve", "--device-daily-writes", "1K"], &["at least 8M, or none"]);
    world.refused(&["device", "add", "good"], &["no node is running"]);
    world.serve(&only(&["good"]));
    world.refused(&["device", "drain", "small"], &["not a device of this node"]);

    world.signal_node(Signal::TERM);
    let roster = world.cache.join("kv/devices.json");
    let text = std::fs::read_to_string(&roster).unwrap();
    write(&roster, text.replace("\"version\": 1", "\"version\": 2").as_bytes());
    world.refused(&["serve"], &["format 2 and this tierio knows 1"]);
}

#[test]
fn devices_are_a_variable_and_a_key_too_and_a_second_mount_may_name_some() {
    let mut world = World::new();
    std::fs::create_dir_all(world.root.join("etc/origin")).unwrap();
    ["etc/a", "etc/b", "c", "d"]
        .iter()
        .for_each(|name| blank_file(&world.root.join(name), 64 * MIB));
    let settings = b"device = ['a:fast', 'b:capacity']\ndevice-daily-writes = '1T'";
    write(&world.root.join("etc/tierio.toml"), settings);
    world.serve(&["--config", "etc/tierio.toml"]);
    assert_eq!(of_each(&world, "daily_write_bytes"), [1 << 40; 2]);
    world.set("TIERIO_DEVICE", "c:capacity,etc/a:capacity");
    world.restart(Signal::TERM, &[]);
    assert!(listed(&world).iter().filter(|device| device["class"] == "capacity").count() == 3);

    world.refused(
        &["mount", "etc/origin", "mnt", "--device", "d"],
        &["without --device", "device add"],
    );
    world.mount("etc/origin", &["--device", "etc/b"]);
    assert!(world.run(&["device", "add", "c:fast"]).ends_with("fast\n"));
    assert_eq!(listed(&world).len(), 3);
}

#[test]
fn without_io_uring_devices_run_on_threads() {
    let world = World::new();
    let device = Loop::with_sectors(world.root.join("a"), 160 * MIB, 4096);
    forbid_io_uring();
    world.serve(&only(&[&device.path]));
    let kv = open(&world);
    fill_all_sizes(&kv);
    flush_and_crash(&world, &kv);
    assert_eq!(hits_of_all_sizes(&kv), 60);
}

#[test]
fn a_file_becomes_private_once_it_is_taken_and_not_before() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

    let world = World::new();
    let path = world.root.join("device");
    let open_up = || {
        chown(&path, Some(1234), None).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o664)).unwrap();
    };
    let access = || path.metadata().map(|file| (file.uid(), file.mode() & 0o777)).unwrap();
    write(&path, &random_bytes(0, 64 * MIB));
    open_up();
    world.serve(&[]);
    world.refused(&["device", "add", "device"], &["--wipe"]);
    assert_eq!(access(), (1234, 0o664));
    world.run(&["device", "add", "device", "--wipe"]);
    assert_eq!(access(), (0, 0o600));

    open_up();
    world.restart(rustix::process::Signal::TERM, &[]);
    eventually("it is private again", || access() == (0, 0o600));
}
