//! A node that starts by itself runs as the last one did, and where it did.

use rustix::process::Signal;

use super::{fill, hits, open};
use crate::support::*;

fn look_up(world: &World) {
    world.run(&["kv", "ls", "any"]);
    world.adopt_node();
}

#[test]
fn budgets_and_pool_are_those_of_the_last_run_unless_they_are_given() {
    let mut world = World::new();
    world.serve(&["--memory", "64M", "--disk", "300M", "--listen", "127.0.0.1:0"]);
    fill(&open(&world), 0..200, MIB);
    world.signal_node(Signal::TERM);

    look_up(&world);
    assert_eq!(world.stat("/memory/capacity_bytes"), 64 * MIB);
    assert_eq!(world.stat("/disk/capacity_bytes"), 300 * MIB);
    assert!(world.json("stats")["pool"].is_object());
    assert_eq!(hits(&open(&world), 0..200, MIB), 200);
    world.signal_node(Signal::TERM);

    world.set("TIERIO_DISK", "100M");
    look_up(&world);
    let lost = 200 - hits(&open(&world), 0..200, MIB);
    assert!(lost >= 100);
    world.await_logged(&format!("dropped {lost} KV values"));
    world.signal_node(Signal::TERM);

    world.serve(&[]);
    assert!(world.json("stats")["pool"].is_null());
}

#[test]
fn a_client_in_another_namespace_does_not_replace_a_node_that_is_kept_running() {
    let world = World::new();
    let from_afar = |kind: &str| {
        let mut command = world.command("unshare");
        command.arg(kind).arg(&world.program).args(["kv", "ls", "any"]).output().unwrap()
    };
    // The node of a mount that has ended is nobody's.
    write(&world.root.join("origin/file"), b"");
    world.mount("origin", &[]);
    world.unmount();
    assert!(from_afar("--net").status.success());
    world.adopt_node();
    world.signal_node(Signal::TERM);

    world.serve(&[]);
    for signal in [Signal::KILL, Signal::TERM] {
        world.signal_node(signal);
        for kind in ["--net", "--mount"] {
            let said = String::from_utf8(from_afar(kind).stderr).unwrap();
            assert!(said.contains("another container") && !world.has_node(), "{said}");
        }
        look_up(&world);
    }
}
