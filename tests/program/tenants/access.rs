//! Who may connect, and what a tenant can and cannot reach.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use tierio_local::socket::Client;
use tierio_local::wire::kv::{Batch, KvRequest, KvResponse};
use tierio_local::wire::tenant::stored_name;
use tierio_local::wire::{Request, Response};
use tierio_sdk::ErrorKind;

use super::*;

#[test]
fn the_owner_and_each_tenant_have_their_own_keys_under_the_same_names() {
    let world = served();
    let all = [crate::kv::open(&world), add(&world, "a", &[]), add(&world, "b", &[])];
    for (kv, number) in all.iter().zip(1..) {
        fill(kv, 0..number, number * KIB);
    }
    all[1].set_quota(Some(1 << 20)).unwrap();
    for (kv, number) in all.iter().zip(1..) {
        assert_eq!((hits(kv, 0..5, number * KIB), kv.list("").unwrap().len()), (number, number));
    }
    let node = connect(&world, "a").unwrap();
    fill(&node.kv(&"n".repeat(255)).unwrap(), 0..1, KIB);
    let names =
        |node: &Node| Vec::from_iter(node.namespaces().unwrap().into_iter().map(|it| it.name));
    assert_eq!(names(&node), ["model".into(), "n".repeat(255)]);
    assert_eq!(names(&crate::kv::connect(&world)), ["model"]);
    assert!(world.json("stats")["kv"]["namespaces"][0]["quota_bytes"].is_null());

    all[1].clear().unwrap();
    assert_eq!([1, 2, 3].map(|number| hits(&all[number - 1], 0..5, number * KIB)), [1, 0, 3]);
    let mut client = Stepper::connect_as_tenant(&socket_of(&world, "a"));
    for namespace in [&stored_name("b", "model"), "\0directories", ""] {
        let delete = KvRequest::Delete(Batch::new(namespace, &["key-0"]));
        assert!(matches!(client.ask(&delete), KvResponse::Failed(_)), "{namespace:?}");
    }
}

#[test]
fn only_the_user_and_group_of_the_socket_can_connect() {
    let world = served();
    add(&world, "a", &["--user", "61234", "--group", "61300"]);
    add(&world, "b", &[]);
    let (of_a, of_b) = (socket_of(&world, "a"), socket_of(&world, "b"));
    let found = of_a.metadata().unwrap();
    assert_eq!((found.uid(), found.gid(), found.mode() & 0o777), (USER, 61300, 0o660));
    for (user, group, is_let_in) in [(USER, 1, true), (2, 61300, true), (2, 1, false)] {
        let [a, b] = as_user(user, group, || [&of_a, &of_b].map(|it| connect_at(it.clone())));
        assert_eq!(a.is_ok(), is_let_in);
        assert!(b.err().unwrap().to_string().contains("Permission denied"));
    }
}

#[test]
fn the_commands_work_for_another_user_in_namespaces_of_its_own() {
    let mut world = served();
    let kv = add(&world, "a", &["--user", "61234"]);
    fill(&crate::kv::open(&world), 0..1, KIB);
    world.set("TIERIO_SOCKET", socket_of(&world, "a"));
    let program = world.root.join("tierio");
    std::fs::copy(&world.program, &program).unwrap();
    let run = |arguments: &str, input: &[u8]| {
        let mut command = world.command("unshare");
        command.args("--pid --fork --mount-proc --net --setuid 61234 --setgid 61234".split(' '));
        command.arg(&program).args(arguments.split(' '));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    assert_eq!(run("kv put model greeting", b"hello").0, 0);
    assert_eq!(kv.get("greeting").unwrap().unwrap(), b"hello");
    assert_eq!(run("kv get model greeting", b""), (0, "hello".into()));
    assert_eq!(run("kv get model key-0", b"").0, 1);
    assert!(run("stats", b"").1.contains("a: 5 B in 1 key"));
    let stats: serde_json::Value = serde_json::from_str(&run("stats --json", b"").1).unwrap();
    assert_eq!([&stats["hits"], &stats["misses"], &stats["puts"]], [2, 1, 1]);
    assert!(stats["mounts"].is_null() && stats["node"].is_null());
}

#[test]
fn a_tenant_cannot_manage_the_node() {
    let world = served();
    add(&world, "a", &[]);
    let (socket, pid) = (socket_of(&world, "a"), world.stat("/node/pid"));
    let mut client = Client::connect_as_tenant(&socket, Default::default()).unwrap().unwrap();
    for request in [
        Request::Settings,
        Request::ListFiles,
        Request::Retire,
        Request::DrainMember,
        Request::RemoveTenant { name: "a".into() },
        Request::Unmount { mountpoint: "/".into() },
    ] {
        client.send(&request).unwrap();
        let answer = client.receive().unwrap();
        assert!(matches!(answer, Response::Failed(cause) if cause.contains("may use only")));
    }
    let mut upgrade = UnixStream::connect(&socket).unwrap();
    upgrade.write_all(b"TIOU\0\0\0\0").unwrap();
    let mut answer = Vec::new();
    std::io::copy(&mut upgrade, &mut answer).unwrap();
    assert!(answer.starts_with(b"TIOL") && answer.len() == 8);
    assert_eq!(world.stat("/node/pid"), pid);
}

#[test]
fn a_tenant_sees_no_other_bytes_and_what_it_scribbles_damages_nothing() {
    let world = served();
    let (own, other) = (crate::kv::open(&world), add(&world, "other", &[]));
    let (kv, len) = (add(&world, "a", &[]), 100 * KIB);
    let (client, is_done) =
        (Stepper::connect_as_tenant(&socket_of(&world, "a")), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..=255).cycle().take_while(|_| !is_done.load(Ordering::Relaxed)).for_each(|byte| {
                client.scribble(&[client.whole], byte);
            });
        });
        for start in (0..600).step_by(50) {
            [&own, &other].into_iter().for_each(|kv| fill(kv, start..start + 50, len));
            fill(&kv, 1000 + start..1025 + start, len);
            fill(&kv, 1025 + start..1050 + start, 100);
        }
        kv.flush().unwrap();
        is_done.store(true, Ordering::Relaxed);
    });
    world.restart(Signal::KILL, &NODE);
    let client = Stepper::connect_as_tenant(&socket_of(&world, "a"));
    // Whatever its values had become, the disk has them with the right checksums.
    let lengths = kv.get_many_into(&keys(1000..1600), &mut vec![vec![0; len]; 600]).unwrap();
    assert!(lengths.iter().all(Option::is_some));
    assert_eq!([&own, &other].map(|kv| hits(kv, 0..600, len)), [600; 2]);
    assert_eq!(world.stat("/disk/damage_found"), 0);
    assert!(!can_see(&client, &[0, 300, 599].map(|number| value(number, len))));
    fill(&kv, 0..1, len);
    assert!(can_see(&client, &[value(0, len)]));
}

#[test]
fn a_later_tenant_of_the_same_name_finds_nothing() {
    let world = served();
    let kv = add(&world, "a", &[]);
    fill(&kv, 0..10, MIB);
    kv.set_quota(Some(20 << 20)).unwrap();
    kv.flush().unwrap();
    let mut former = Stepper::connect_as_tenant(&socket_of(&world, "a"));
    world.run(&["tenant", "rm", "a"]);
    assert!(former.client.receive::<KvResponse>().is_err() && !socket_of(&world, "a").exists());
    world.restart(Signal::KILL, &NODE);
    assert_eq!(world.stat("/kv/keys"), 0);

    let kv = add(&world, "a", &[]);
    assert!(world.json("stats")["tenants"][0]["namespaces"].as_array().unwrap().is_empty());
    fill(&kv, 20..21, MIB);
    assert!(hits(&kv, 0..10, MIB) == 0 && !can_see(&former, &[value(20, MIB)]));
}

#[test]
fn a_user_who_is_no_longer_let_in_loses_its_connections_and_the_memory() {
    let world = served();
    let kv = add(&world, "a", &["--user", "61234"]);
    fill(&kv, 0..10, MIB);
    let mut former = Stepper::connect_as_tenant(&socket_of(&world, "a"));
    add(&world, "a", &["--user", "61234", "--disk", "200M"]);
    assert!(matches!(former.ask(&KvRequest::Namespaces), KvResponse::Namespaces(_)));

    add(&world, "a", &["--user", "61235"]);
    assert!(former.client.receive::<KvResponse>().is_err());
    fill(&kv, 20..21, MIB);
    assert!(hits(&kv, 0..10, MIB) == 10 && !can_see(&former, &[value(20, MIB)]));
    assert_eq!(world.stat("/tenants/0/disk_capacity_bytes"), 200 * MIB);
}

#[test]
fn mistakes_are_refused_with_their_cause_and_change_nothing() {
    let world = served();
    add(&world, "a", &[]);
    write(&world.root.join("notes"), b"mine");
    let _listener = UnixListener::bind(world.root.join("taken")).unwrap();
    let of_a = socket_of(&world, "a");
    for (name, socket, options, cause) in [
        ("a/b", "s", &[][..], "is no tenant's name"),
        ("b", "notes", &[], "not a socket"),
        ("b", "taken", &[], "another program listens"),
        ("b", "cache/node.sock", &[], "another program listens"),
        ("b", "s/", &[], "is a directory"),
        ("b", "notes/s", &[], "cannot make the socket"),
        ("b", of_a.to_str().unwrap(), &[], "of the tenant a"),
        ("b", "s", &["--user", "bob"], "numeric id"),
        ("b", "s", &["--memory", "1M"], "at least 32M"),
        ("b", "s", &["--memory", "900T"], "machine"),
        ("a", "s", &["--disk", "9G"], "that the node has"),
    ] {
        world.refused(&[&["tenant", "add", name, "--socket", socket], options].concat(), &[cause]);
    }
    world.refused(&["tenant", "rm", "b"], &["no tenant \"b\""]);
    assert_holds(&world.root.join("notes"), b"mine");
    assert_eq!(world.run(&["tenant", "ls"]).lines().count(), 2);
    assert!(connect(&world, "a").is_ok() && !world.root.join("s").exists());
    std::fs::remove_file(&of_a).unwrap();
    assert!(world.run(&["tenant", "ls"]).contains("its socket has been removed"));
    let error = connect(&world, "b").err().unwrap();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("no node listens")
    );
}
