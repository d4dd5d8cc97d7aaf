//! `libubsio_kvc.so`, from a C program that opens it as UBS-IO's callers do.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::*;

fn world_with_caller() -> World {
    let mut world = World::new();
    let programs = world.program.parent().unwrap().to_owned();
    install_library(&world, "libubsio_kvc.so");
    succeed(
        Command::new("cc")
            .args(["-std=c11", "-Wall", "-Wextra", "-Werror", "-Wno-unused-value"])
            .arg(repository().join("tests/program/kv/ubs_io.c"))
            .args(["-ldl", "-pthread", "-o"])
            .arg(world.root.join("caller")),
    );
    world.set("LD_LIBRARY_PATH", world.root.join("lib"));
    world.set("PATH", programs);
    world
}

/// The program in its script mode, after its `Init`.
struct Caller {
    process: Process,
    output: PathBuf,
    /// Of `Init` too.
    calls: usize,
}

impl Caller {
    fn start(world: &World, change: impl FnOnce(&mut Command)) -> Self {
        let output = world.root.join(format!("output-{}", fastrand::u64(..)));
        let (file, mut command) = (File::create(&output).unwrap(), world.command("./caller"));
        command.args(["libubsio_kvc.so.1", "script"]).stdin(Stdio::piped());
        change(command.stderr(file.try_clone().unwrap()).stdout(file));
        let caller = Self { process: Process::start(&mut command), output, calls: 1 };
        caller.last_result();
        caller
    }

    fn lines(&self, start: &str) -> Vec<String> {
        let output = std::fs::read_to_string(&self.output).unwrap();
        let whole = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        whole.filter_map(|line| Some(line.strip_prefix(start)?.into())).collect()
    }

    fn last_result(&self) -> u8 {
        eventually("the call returns", || self.lines("= ").len() == self.calls);
        self.lines("= ").last().unwrap().parse().unwrap()
    }

    fn call(&mut self, verb: &str, key: &str) -> u8 {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{verb} {key}").unwrap();
        self.calls += 1;
        self.last_result()
    }

    /// Each exactly once.
    #[track_caller]
    fn await_gone(&self, expected: impl IntoIterator<Item = String>) {
        let expected: Vec<_> = expected.into_iter().collect::<BTreeSet<_>>().into_iter().collect();
        eventually("it is told", || self.lines("gone ").len() >= expected.len());
        let mut gone = self.lines("gone ");
        gone.sort();
        assert_eq!(gone, expected);
    }

    fn said(&self) -> String {
        self.lines("tierio (libubsio_kvc): ").join("\n")
    }
}

#[test]
fn a_c_program_uses_every_function_under_both_names() {
    let world = world_with_caller();
    world.serve(&["--memory", "64M", "--disk", "0"]);
    for library in ["libubsio_kvc.so", "libubsio_kvc.so.1"] {
        succeed(world.command("./caller").args([library, "calls"]));
    }
    assert_eq!(connect(&world).kv("ubsio").unwrap().get("key-2").unwrap().unwrap(), [14, 0, 0, 0]);
}

#[test]
fn a_caller_hears_of_each_key_that_it_loses_but_not_of_its_own_deletes() {
    let world = world_with_caller();
    world.serve(&["--memory", "32M", "--disk", "0"]);
    let (kv, mut caller) = (connect(&world).kv("ubsio").unwrap(), Caller::start(&world, |_| {}));
    assert_eq!([caller.call("put", "own"), caller.call("del", "own")], [0, 0]);
    fill(&kv, 100..101, KIB);
    kv.delete("key-100").unwrap();
    let all = keys(0..60);
    all.iter().for_each(|key| assert_eq!(caller.call("put", key), 0));
    kv.delete("key-59").unwrap();

    let left: Vec<_> = kv.list("").unwrap().into_iter().map(|one| one.key).collect();
    assert!((1..32).contains(&left.len()));
    caller.await_gone(all.iter().filter(|key| !left.contains(&key.as_bytes().into())).cloned());

    // It has no disk, so a crash loses the rest.
    world.signal_node(Signal::KILL);
    assert_eq!([caller.call("get", "key-58"), caller.call("put", "key-58")], [7, 1]);
    assert_eq!(caller.said().lines().count(), 1, "{}", caller.said());
    world.serve(&["--memory", "32M", "--disk", "0"]);
    caller.await_gone(all);
    assert_eq!([caller.call("put", "new"), caller.call("get", "new")], [0, 0]);
    drop(caller.process.0.stdin.take());
    assert!(caller.process.finish().success());
}

#[test]
fn keys_on_the_disk_are_recovered_and_leaving_memory_is_no_loss() {
    let world = world_with_caller();
    world.serve(&["--memory", "32M"]);
    let (kv, mut first) = (connect(&world).kv("ubsio").unwrap(), Caller::start(&world, |_| {}));
    let mut all = keys(0..50);
    all.iter().for_each(|key| assert_eq!(first.call("put", key), 0));
    kv.put(b"not\0for C", b"x").unwrap();
    kv.flush().unwrap();
    world.restart(Signal::KILL, &["--memory", "32M"]);

    let mut second = Caller::start(&world, |_| {});
    all.sort();
    assert_eq!(second.lines("recovered "), all);
    assert_eq!([second.call("get", "key-0"), second.call("del", "key-7")], [0, 0]);
    first.await_gone(["key-7".into()]);
    assert_eq!([first.lines("recovered "), second.lines("gone ")], [[""; 0]; 2]);
}

#[test]
fn what_another_node_of_the_pool_evicts_is_told_in_the_end() {
    let (world, server) = (world_with_caller(), World::another());
    isolate_network();
    let small = ["--memory", "32M", "--disk", "0", "--pool-timeout", "20s"];
    server.serve(&[&small[..], &["--listen", "127.0.0.1:7300"]].concat());
    world.serve(&["--memory", "256M", "--pool", "127.0.0.1:7300", "--pool-timeout", "20s"]);
    // So that the caller's node gives up its own copies while the server still has them.
    world.run(&["kv", "quota", "ubsio", "4M"]);
    let mut caller = Caller::start(&world, |_| {});
    keys(0..150).iter().for_each(|key| assert_eq!(caller.call("put", key), 0));
    eventually("it is told", || caller.lines("gone ").len() > 64);
    for key in caller.lines("gone ").iter().step_by(10) {
        assert_eq!(caller.call("get", key), 7);
    }
}

fn configured(world: &World, text: &[u8]) -> Caller {
    write(&world.root.join("ubsio.conf"), text);
    Caller::start(world, |command| {
        command.env_remove("TIERIO_CACHE_DIR").env("UBSIO_CONFIG_PATH", "ubsio.conf");
    })
}

#[test]
fn the_configuration_gives_capacity_and_path_and_the_rest_is_named() {
    let mut world = world_with_caller();
    ["ssd#0/file", "ssd1/file"].iter().for_each(|path| write(&world.root.join(path), b""));
    let text = b"\xef\xbb\xbfubsio.mem.size_in_gb=1 # \xc4\xda\xb4\xe6\r\n\
        ock.mmc.local_service.storage.enabled = true\r\n\
        # ubsio.mem.size_in_gb = 50\r\n\
        \tubsio.disk.path = ssd1/file:ssd#0:ssd1\r\n\
        ubsio.standalone.device_count = 2\r\n\
        ubsio.wcache.evict_water_level = 0\r\n";
    let mut caller = configured(&world, text);
    world.cache = world.root.join("ssd#0/tierio");
    world.adopt_node();
    assert_eq!([caller.last_result(), caller.call("put", "key")], [0, 0]);
    assert_eq!([world.stat("/memory/capacity_bytes"), world.stat("/kv/keys")], [2 << 30, 1]);
    assert_eq!(
        caller.said(),
        "ignoring in ubsio.conf: \"ssd1/file\" in ubsio.disk.path (it is not a directory or a block device), \
         \"ssd1\" in ubsio.disk.path (one directory is used), ubsio.wcache.evict_water_level"
    );
}

#[test]
fn block_devices_in_the_path_become_the_nodes_devices() {
    let mut world = world_with_caller();
    let devices = ["a", "b"].map(|name| device::Loop::new(&world, name, 64 * MIB));
    let text = format!("ubsio.disk.path = {}:{}", devices[0].path, devices[1].path);
    let mut caller = configured(&world, text.as_bytes());
    world.cache = world.root.join("home/.cache/tierio");
    world.adopt_node();
    assert_eq!([caller.last_result(), caller.call("put", "key")], [0, 0]);
    world.run(&["kv", "flush"]);
    assert!(world.stat("/devices/0/used_bytes") + world.stat("/devices/1/used_bytes") > 0);
    assert_eq!((world.stat("/kv/disk_bytes"), caller.said()), (0, String::new()));
}

#[test]
fn an_empty_path_means_no_disk_and_tierios_variables_are_stronger() {
    let mut world = world_with_caller();
    world.set("TIERIO_MEMORY", "64M");
    let caller = configured(&world, b"ubsio.disk.path =\nubsio.mem.size_in_gb = 600");
    world.cache = world.root.join("home/.cache/tierio");
    world.adopt_node();
    assert_eq!(world.stat("/memory/capacity_bytes"), 64 * MIB);
    assert_eq!(world.json("stats")["disk"]["engine"], "none");
    assert!(caller.said().ends_with("ubsio.mem.size_in_gb (TIERIO_MEMORY is set)"));
}

#[test]
fn a_configuration_that_cannot_be_honoured_fails_init_with_the_cause() {
    let world = world_with_caller();
    for (text, cause) in [
        ("ubsio.mem.size_in_gb = 8G", "ubsio.mem.size_in_gb is \"8G\", and not a whole number"),
        ("\nubsio.disk.path /ssd", "line 2 is not like ubsio.NAME = VALUE"),
        ("ubsio.disk.path = absent", "ubsio.disk.path has \"absent\": No such file"),
        ("ubsio.mem.size_in_gb = 4000000", "that the machine and its cgroup allow"),
    ] {
        let caller = configured(&world, text.as_bytes());
        assert!(caller.last_result() == 1 && caller.said().contains(cause), "{}", caller.said());
    }
}
