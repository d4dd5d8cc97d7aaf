//! Several processes do the same to a mount and to a local disk, and must see the same.
//! `TIERIO_TEST_SEED` picks what they do.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::{Mounted, on_each_kind};
use crate::restarts::disturb;
use crate::support::*;

on_each_kind!(but_kv: processes_see_what_they_would_on_a_disk by on_tmpfs);

on_each_kind!(but_kv: they_see_nothing_of_crashes_and_upgrades by on_tmpfs);

fn start_model(mounted: &Mounted, steps: &str, options: &[&str]) -> Process {
    let (world, seed) = (&mounted.world, std::env::var("TIERIO_TEST_SEED").unwrap_or("1".into()));
    std::fs::create_dir(world.root.join("disk")).unwrap();
    let mut model = Command::new("python3");
    model
        .arg(repository().join("tests/program/writes/like_a_disk.py"))
        .args(["mnt", "disk", &seed, steps]);
    model.args(options).args(mounted.is_directory().then_some("--links")).current_dir(&world.root);
    Process::start(model.stdin(Stdio::piped()).stdout(Stdio::piped()))
}

fn they_see_nothing_of_crashes_and_upgrades(mounted: &Mounted) {
    let mut model = start_model(mounted, "3000", &["--steady"]);
    let rounds = disturb(&mounted.world, |_| model.is_running());
    assert!(model.finish().success() && rounds > 0);
    assert_origin_is_as_the_disk(mounted);
}

fn processes_see_what_they_would_on_a_disk(mounted: &Mounted) {
    let (world, mut model) = (&mounted.world, start_model(mounted, "6000", &[]));
    let mut answers = model.0.stdin.take().unwrap();
    for order in BufReader::new(model.0.stdout.take().unwrap()).lines() {
        match order.unwrap().as_str() {
            "stop" => world.signal_node(Signal::TERM),
            "kill" => world.signal_node(Signal::KILL),
            "mount" => mounted.mount(&[]),
            other => panic!("the model says {other}"),
        }
        writeln!(answers).unwrap();
    }
    assert!(model.finish().success(), "{}", world.log_so_far());
    assert_origin_is_as_the_disk(mounted);
}

fn assert_origin_is_as_the_disk(mounted: &Mounted) {
    let (world, disk) = (&mounted.world, mounted.world.root.join("disk"));
    for path in files_under(&disk) {
        let name = path.strip_prefix(&disk).unwrap().to_str().unwrap();
        assert!(mounted.stored(name) == std::fs::read(&path).ok(), "the origin has another {name}");
    }
    world.unmount();
    let at_origin = match mounted.is_directory() {
        true => files_under(&world.root.join("origin")).len(),
        false => mounted.bucket.keys().iter().filter(|key| !key.ends_with('/')).count(),
    };
    assert_eq!(at_origin, files_under(&disk).len());
}
