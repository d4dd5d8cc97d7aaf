//! The NVMe namespace of `tools/rxe-vm`, and one that its kernel exports to itself over Soft-RoCE.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::*;

const TARGET: &str = "/sys/kernel/config/nvmet";
const NAME: &str = "nqn.2026-01.test.tierio:pool";

#[test]
fn the_guest_test_passes_on_nvme_and_nvme_over_soft_roce() {
    let mut guest = Command::new(repository().join("tools/rxe-vm"));
    guest.envs([("RXE_VM_NVME_MB", "200"), ("RXE_VM_TIMEOUT", "600")]);
    guest.arg(std::env::current_exe().unwrap());
    let run = guest.args(["--ignored", "devices::nvme::"]).output().unwrap();
    let log = String::from_utf8_lossy(&run.stdout) + String::from_utf8_lossy(&run.stderr);
    assert!(run.status.success() && log.contains("test result: ok. 1 passed"), "{log}");
}

fn export(image: &Path) {
    let (subsystem, port) = (format!("{TARGET}/subsystems/{NAME}"), format!("{TARGET}/ports/1"));
    for (folder, name, setting) in [
        (&subsystem, "attr_allow_any_host", "1"),
        (&subsystem, "namespaces/1/device_path", image.to_str().unwrap()),
        (&subsystem, "namespaces/1/buffered_io", "1"),
        (&subsystem, "namespaces/1/enable", "1"),
        (&port, "addr_adrfam", "ipv4"),
        (&port, "addr_trtype", "rdma"),
        (&port, "addr_traddr", "192.0.2.1"),
        (&port, "addr_trsvcid", "4420"),
    ] {
        write(&Path::new(folder).join(name), setting.as_bytes());
    }
    std::os::unix::fs::symlink(subsystem, format!("{port}/subsystems/{NAME}")).unwrap();
}

/// Gives the namespace's path.
fn attach() -> String {
    let place = "transport=rdma,traddr=192.0.2.1,trsvcid=4420,host_traddr=192.0.2.2";
    let request = format!("{place},nqn={NAME},nr_io_queues=1,queue_size=32,reconnect_delay=1");
    std::fs::write("/dev/nvme-fabrics", request).unwrap();
    let find = || {
        let mut names = names_in("/dev".as_ref()).into_iter();
        names.find(|name| name.starts_with("nvme") && name.ends_with("n1") && name != "nvme0n1")
    };
    eventually("the namespace is there", || find().is_some());
    format!("/dev/{}", find().unwrap())
}

fn disconnect() {
    let controllers = names_in("/sys/class/nvme".as_ref());
    let remote = controllers.iter().find(|name| *name != "nvme0").unwrap();
    std::fs::write(format!("/sys/class/nvme/{remote}/delete_controller"), "1").unwrap();
}

fn set_cable(state: &str) {
    succeed(Command::new("ip").args(["link", "set", "sw0", state]));
}

/// Puts and gets go on, with right bytes, while `fault` strikes and until the device is away.
fn under_load(world: &World, kv: &Kv, fault: impl FnOnce()) {
    let (is_over, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                fill(kv, 100..104, 256 * KIB);
                kv.flush().ok();
                hits(kv, 0..40, 256 * KIB);
                rounds.fetch_add(1, Ordering::Relaxed);
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            eventually("the load runs", || rounds.load(Ordering::Relaxed) > 0);
            fault();
            await_states(world, &["up", "away"]);
        }));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    fill(kv, 100..104, 256 * KIB);
    kv.flush().ok();
    kv.flush().unwrap();
}

#[test]
#[ignore = "the_guest_test_passes_on_nvme_and_nvme_over_soft_roce runs it"]
fn a_remote_namespace_survives_a_disconnect_and_a_pulled_cable_under_load() {
    let local = std::env::var("RXE_VM_NVME").expect("this test runs only in tools/rxe-vm");
    let world = World::new();
    let image = Path::new("/dev/shm/remote");
    blank_file(image, 200 * MIB);
    export(image);
    let remote = attach();
    world.serve(&only(&[&local, &remote]));
    let found = listed(&world);
    assert_eq!([&found[0]["class"], &found[1]["class"]], ["fast", "capacity"]);
    assert_eq!(found[0]["sector_bytes"], 4096);

    world.run(&["device", "add", &format!("{remote}:fast")]);
    let kv = open(&world);
    fill(&kv, 0..40, 256 * KIB);
    fill_striped(&kv, 50..51, 4 * MIB);
    flush_and_crash(&world, &kv);
    assert!(of_each(&world, "used_bytes").iter().all(|&bytes| bytes > MIB));

    under_load(&world, &kv, disconnect);
    assert_eq!(hits(&kv, 50..51, 4 * MIB), 0);
    kv.delete_many(&keys(0..10)).unwrap();
    attach();
    await_states(&world, &["up", "up"]);
    assert_eq!((hits(&kv, 0..40, 256 * KIB), hits(&kv, 50..51, 4 * MIB)), (30, 1));

    flush_and_crash(&world, &kv);
    under_load(&world, &kv, || set_cable("down"));
    kv.delete_many(&keys(10..20)).unwrap();
    set_cable("up");
    await_states(&world, &["up", "up"]);
    assert_eq!((hits(&kv, 0..40, 256 * KIB), hits(&kv, 50..51, 4 * MIB)), (20, 1));

    world.run(&["device", "drain", listed(&world)[1]["path"].as_str().unwrap()]);
    flush_and_crash(&world, &kv);
    assert_eq!((hits(&kv, 0..40, 256 * KIB), hits(&kv, 50..51, 4 * MIB)), (20, 1));
}
