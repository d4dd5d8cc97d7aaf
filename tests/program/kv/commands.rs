//! `tierio kv`, and the node that it starts.

use std::fs::File;

use super::*;

/// The exit status and the output.
fn kv(world: &World, args: &[&str], input: &[u8]) -> (i32, Vec<u8>) {
    write(&world.root.join("input"), input);
    let mut command = world.tierio(&[&["kv"], args].concat());
    let output = command.stdin(File::open(world.root.join("input")).unwrap()).output().unwrap();
    world.adopt_node();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    (output.status.code().unwrap(), output.stdout)
}

#[test]
fn values_go_through_standard_input_and_output_and_a_miss_exits_1() {
    let world = World::new();
    let bytes = value(1, 3 * MIB + 1);
    assert_eq!(kv(&world, &["get", "m", "k"], b""), (1, vec![]));
    assert_eq!(kv(&world, &["put", "m", "k"], &bytes), (0, vec![]));
    assert_eq!(kv(&world, &["put", "m", "k", "--if-absent"], b"other").0, 1);
    assert_eq!(kv(&world, &["put", "m", "empty", "--ttl", "1h"], b"").0, 0);
    assert_eq!(kv(&world, &["flush"], b"").0, 0);
    world.signal_node(Signal::KILL);

    assert!(kv(&world, &["get", "m", "k"], b"") == (0, bytes));
    assert_eq!(kv(&world, &["get", "m", "empty"], b""), (0, vec![]));
    let statuses =
        ["exists", "rm", "exists", "rm"].map(|verb| kv(&world, &[verb, "m", "k"], b"").0);
    assert_eq!(statuses, [0, 0, 1, 1]);
    assert_eq!(kv(&world, &["quota", "m", "1.5 MiB"], b"").0, 0);
    assert!(world.run(&["stats"]).contains("m: 0 B of 1.5 MiB in 1 key"));
}

#[test]
fn namespaces_are_listed_and_cleared() {
    let world = World::new();
    assert_eq!(kv(&world, &["ls"], b""), (0, vec![]));
    for (namespace, key) in [("b", "1"), ("模型", "1"), ("b", "2"), ("a", "1")] {
        assert_eq!(kv(&world, &["put", namespace, key], b"v").0, 0);
    }
    assert_eq!(world.run(&["kv", "ls"]), "a\nb\n模型\n");
    world.run(&["kv", "flush"]);
    assert_eq!(["b", "never used"].map(|name| kv(&world, &["clear", name], b"").0), [0, 0]);
    world.refused(&["kv", "clear", ""], &["empty"]);
    world.signal_node(Signal::KILL);
    assert_eq!(kv(&world, &["ls"], b""), (0, "a\n模型\n".into()));
}

#[test]
fn keys_are_listed_as_text_whatever_their_bytes() {
    let world = World::new();
    for key in [&["模型 50%"][..], &["a\\b\n\x1b[2J"], &["--hex", "00FF41"]] {
        assert_eq!(kv(&world, &[&["put", "m"], key].concat(), b"v").0, 0);
    }
    assert_eq!(world.run(&["kv", "ls", "m"]), "\\x00\\xffA\na\\\\b\\x0a\\x1b[2J\n模型 50%\n");
    assert!(world.run(&["kv", "ls", "m", "--hex"]).starts_with("00ff41\n"));
    let listed: serde_json::Value =
        serde_json::from_str(&world.run(&["kv", "ls", "m", "--json"])).unwrap();
    assert_eq!(listed[0], serde_json::json!({"key": null, "key_hex": "00ff41", "size_bytes": 1}));
    assert_eq!(listed[2]["key"], "模型 50%");
    assert_eq!(world.run(&["kv", "ls", "other"]), "");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let mut world = World::new();
    world.set("TIERIO_MEMORY", "lots");
    world.refused(&["kv", "get", "m", "k"], &["TIERIO_MEMORY", "not a size"]);
    world.env.remove("TIERIO_MEMORY");
    world.serve(&[]);
    world.refused(&["kv", "get", "m", ""], &["the key is empty"]);
    world.refused(&["kv", "get", "m", &"k".repeat(5000)], &["5000", "4096"]);
    world.refused(&["kv", "get", "m", "--hex", "xyz"], &["not hexadecimal"]);
    world.refused(&["kv", "put", "m", "k", "--ttl", "-1"], &["--ttl"]);
    world.refused(&["kv", "quota", "m", "much"], &["quota", "not a size"]);
    world.refused(&["kv", "ls", "a\tb"], &["control character"]);
}

#[test]
fn a_node_started_on_demand_takes_the_settings_and_makes_way_once_unused() {
    let (world, _bucket) = World::with_bucket();
    write(&world.root.join("tierio.toml"), b"memory = \"48M\"");
    kv(&world, &["put", "model", "k", "--config", "tierio.toml"], b"v");
    assert_eq!(world.stat("/memory/capacity_bytes"), 48 * MIB);

    let client = open(&world);
    world.refused(&["serve"], &["already"]);
    world.refused(&["mount", "s3://b", "mnt", "--memory", "64M"], &["--memory 48M"]);
    drop(client);
    eventually("the client has gone", || world.stat("/kv/connections") == 0);
    world.mount("s3://b", &["--memory", "64M"]);
    world.unmount();

    assert_eq!(kv(&world, &["get", "model", "k"], b""), (0, b"v".into()));
    eventually("the client has gone", || world.stat("/kv/connections") == 0);
    world.serve(&["--memory", "40M"]);
    assert_eq!(world.stat("/memory/capacity_bytes"), 40 * MIB);
}

#[test]
fn a_node_started_on_demand_writes_its_values_and_ends_by_itself() {
    let world = World::new();
    kv(&world, &["put", "m", "k"], b"v");
    eventually("the node has ended", || !world.has_node());
    assert_eq!(kv(&world, &["get", "m", "k"], b""), (0, b"v".into()));
}

#[test]
fn a_client_in_a_container_reaches_a_node_that_it_cannot_see() {
    let world = World::new();
    world.serve(&[]);
    super::open(&world).put("key", b"value").unwrap();
    let mut contained = world.command("unshare");
    contained.args(["--pid", "--fork"]).arg(&world.program).args(["kv", "get", "model", "key"]);
    assert_eq!(succeed(&mut contained), "value");

    // And the other way round, as under a DaemonSet.
    world.signal_node(rustix::process::Signal::TERM);
    let mut contained = world.command("unshare");
    let _node =
        Process::start(contained.args(["--pid", "--kill-child"]).arg(&world.program).arg("serve"));
    eventually("it answers", || world.tierio(&["stats"]).output().unwrap().status.success());
    assert_eq!(world.run(&["kv", "get", "model", "key"]), "value");
}
