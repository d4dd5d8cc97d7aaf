//! What programs write to a mount of the whole Hub. `tests/frameworks` has the real libraries.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::time::{Duration, SystemTime};

use rustix::io::Errno;

use super::hub_server::{Hub, TOKEN, blob};
use crate::support::*;

#[test]
fn written_files_lie_over_the_hubs_and_outlast_the_mount() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    world.mount("hf://", &[]);
    let (open, private) = (world.mnt.join("models--o--open"), world.mnt.join("models--o--private"));
    let (weights, lock) = (open.join("snapshots/c1/weights"), world.mnt.join(".locks/a.lock"));
    write(&lock, b"");
    let held = File::open(&lock).unwrap();
    held.lock().unwrap();

    // A forced download replaces the Hub's file with a link to a blob.
    let downloaded = random_bytes(7, 3 * MIB);
    write(&open.join("blobs/x.incomplete"), &downloaded[..MIB]);
    let mut file = File::options().append(true).open(open.join("blobs/x.incomplete")).unwrap();
    fs::rename(open.join("blobs/x.incomplete"), open.join("blobs/x")).unwrap();
    fs::remove_file(&weights).unwrap();
    world.crash();
    file.write_all(&downloaded[MIB..]).unwrap();
    assert!(File::open(&lock).unwrap().try_lock().is_err());
    assert_eq!(names_in(&open.join("snapshots/c1")), ["README.md", "sub"]);
    symlink("../../blobs/x", &weights).unwrap();
    fs::set_permissions(open.join("blobs/x"), PermissionsExt::from_mode(0o4640)).unwrap();
    write(&private.join("snapshots/c9/config.json"), b"{}");
    let mut readme =
        File::options().append(true).open(open.join("snapshots/c1/README.md")).unwrap();
    readme.write_all(b"more").unwrap();
    drop((file, held, readme));
    world.unmount();

    world.mount("hf://", &[]);
    assert!(read_mapped(&weights) == downloaded);
    assert_eq!(fs::metadata(&weights).unwrap().permissions().mode() & 0o7777, 0o640);
    assert_holds(&open.join("snapshots/c1/README.md"), &[&blob(2)[..], b"more"].concat());
    assert_holds(&open.join("snapshots/c2/weights"), &blob(1));
    assert_eq!(
        errno(File::options().write(true).open(open.join("snapshots/c2/weights"))),
        Some(Errno::ROFS)
    );
    assert_eq!(errno(fs::remove_dir(open.join("snapshots/c2"))), Some(Errno::NOTEMPTY));
    let removed = File::open(private.join("snapshots/c9/config.json")).unwrap();
    fs::remove_dir_all(&private).unwrap();
    assert!(!private.exists() && read_at(&removed, 0, 9).unwrap() == b"{}");
    assert!(hub.api.requests().iter().all(|request| !request.is_write()));
    drop(removed);
    world.unmount();

    world.mount("hf://", &["--write", "off"]);
    assert_eq!(errno(fs::create_dir(world.mnt.join("new"))), Some(Errno::ROFS));
    world.unmount();
    world.set("HF_TOKEN", TOKEN);
    world.mount("hf://", &[]);
    assert!(!open.join("blobs").exists(), "another token has a layer of its own");
}

#[test]
fn an_open_file_outlives_its_name_through_a_crash_and_goes_with_its_last_close() {
    let mut world = World::new();
    let _hub = Hub::start(&mut world);
    world.mount("hf://", &[]);
    world.run(&["mount", "hf://", "second"]);
    let names = ["removed", "replaced", "removed elsewhere"];
    let open = |name| {
        write(&world.mnt.join(name), b"old");
        File::options().read(true).append(true).open(world.mnt.join(name)).unwrap()
    };
    let (files, kept) = (names.map(open), world.cache.join("hub/removed"));
    drop((open("closed"), open("new")));
    fs::remove_file(world.mnt.join("closed")).unwrap();
    fs::remove_file(world.mnt.join(names[0])).unwrap();
    fs::rename(world.mnt.join("new"), world.mnt.join(names[1])).unwrap();
    fs::remove_file(world.root.join("second").join(names[2])).unwrap();
    let mut expected = b"old".to_vec();
    crate::restarts::on_both(&world, || {
        expected.extend(b", more");
        for mut file in &files {
            file.write_all(b", more").unwrap();
            assert_eq!(read_at(file, 0, 99).unwrap(), expected);
            assert_eq!(file.metadata().unwrap().nlink(), 0);
        }
        assert_holds(&world.mnt.join(names[1]), b"old");
    });
    let [first, others @ ..] = files;
    drop(others);
    eventually("the closed ones go", || names_in(&kept).len() == 1);

    world.restart(rustix::process::Signal::KILL, &[]);
    assert!(!kept.exists() && first.sync_all().is_err());
}

#[test]
fn a_written_ref_gives_way_to_its_branch_after_a_while() {
    let mut world = World::new();
    let _hub = Hub::start(&mut world);
    world.mount("hf://", &["--ttl", "0"]);
    let refs =
        ["open", "private"].map(|name| world.mnt.join(format!("models--o--{name}/refs/main")));
    for path in &refs {
        write(path, b"c2");
        assert_holds(path, b"c2");
        File::open(path)
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_secs(61))
            .unwrap();
    }
    assert_holds(&refs[0], b"c1");
    assert_holds(&refs[1], b"c2");
}

#[test]
fn a_link_in_the_upper_layer_never_leads_the_node_out_of_it() {
    let mut world = World::new();
    let _hub = Hub::start(&mut world);
    world.mount("hf://", &[]);
    world.run(&["mount", "hf://", "second"]);
    fs::create_dir(world.root.join("outside")).unwrap();
    fs::create_dir(world.mnt.join("d")).unwrap();
    let inside = File::open(world.mnt.join("d")).unwrap();
    fs::remove_dir(world.root.join("second/d")).unwrap();
    symlink(world.root.join("outside"), world.root.join("second/d")).unwrap();
    assert!(rustix::fs::mkdirat(&inside, "x", rustix::fs::Mode::RWXU).is_err());
    assert_eq!(names_in(&world.root.join("outside")), [""; 0]);
}

#[test]
fn a_programs_own_download_of_a_gated_model_is_there_while_the_hub_is_down() {
    let mut world = World::new();
    let hub = Hub::start(&mut world);
    world.mount("hf://", &[]);
    let snapshot = world.mnt.join("models--o--gated/snapshots/c1");
    write(&snapshot.join("config.json"), b"{}");
    world.unmount();
    drop(hub);
    world.mount("hf://", &["--timeout", "20s"]);
    assert_eq!(names_in(&snapshot), ["config.json"]);
}

#[test]
fn a_file_that_another_mount_has_just_made_can_be_created_again() {
    let mut world = World::new();
    let _hub = Hub::start(&mut world);
    world.mount("hf://", &[]);
    world.run(&["mount", "hf://", "second"]);
    assert!(!world.mnt.join("lock").exists());
    write(&world.root.join("second/lock"), b"first");
    let mut file = File::options().create(true).append(true).open(world.mnt.join("lock")).unwrap();
    file.write_all(b" second").unwrap();
    assert_holds(&world.mnt.join("lock"), b"first second");
}
