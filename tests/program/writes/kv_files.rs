//! A namespace as files.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;
use rustix::process::Signal;

use super::{Kind, Mounted, close, write_and_close};
use crate::kv::open;
use crate::support::*;

const SMALL: [&str; 4] = ["--memory", "32M", "--disk", "0"];

#[test]
fn a_path_is_a_key_and_every_key_has_a_path() {
    let mounted = Mounted::new(Kind::Kv, &[]);
    let kv = open(&mounted.world);
    let long = [0xff; 300];
    let keys: [&[u8]; 7] =
        [b"a/b/50%", "模型".as_bytes(), b"\0\xff", b"a//b", b"hex=00", &long, b"a"];
    assert!(!mounted.path("模型").exists());
    keys.iter().for_each(|key| _ = kv.put(key, *key).unwrap());

    let mut found: Vec<_> =
        files_under(&mounted.world.mnt).iter().map(|path| fs::read(path).unwrap()).collect();
    found.push(fs::read(mounted.path("hex=61")).unwrap());
    assert!(found.len() == keys.len() && keys.iter().all(|key| found.contains(&key.to_vec())));
    assert_holds(&mounted.path("hex=00ff"), b"\0\xff");

    write(&mounted.path("hex=0102"), b"binary");
    assert_eq!(kv.get([1, 2]).unwrap().unwrap(), b"binary");
    kv.put("模型", b"replaced").unwrap();
    assert_holds(&mounted.path("模型"), b"replaced");
    kv.delete("模型").unwrap();
    assert!(!mounted.path("模型").exists());

    let not_text = mounted.world.mnt.join(std::ffi::OsStr::from_bytes(b"\xff"));
    assert_eq!(errno(File::create(not_text)), Some(Errno::ILSEQ));
    assert_eq!(errno(std::os::unix::fs::symlink("x", mounted.path("link"))), Some(Errno::PERM));
    mounted.world.refused(&["warm", "mnt/a"], &["KV file"]);
}

#[test]
fn a_rename_copies_nothing_and_lasts_with_the_attributes() {
    let mounted = Mounted::new(Kind::Kv, &[]);
    let (world, value) = (&mounted.world, random_bytes(1, 20 * MIB));
    write(&mounted.path("d/tmp"), &value);
    write(&mounted.path("e/key"), b"old");
    world.run(&["kv", "flush"]);
    let before = world.stat("/kv/written_bytes");
    mounted.python(
        "os.chmod('d/tmp', 0o600); os.utime('d/tmp', (5, 6)); os.replace('d/tmp', 'e/key')",
    );
    assert!(world.stat("/kv/written_bytes") - before < MIB / 16);

    world.signal_node(Signal::KILL);
    mounted.mount(&[]);
    assert_eq!(names_in(&world.mnt), ["e"]);
    let metadata = mounted.path("e/key").metadata().unwrap();
    assert_eq!((metadata.mode(), metadata.mtime()), (0o100_600, 6));
    assert_holds(&mounted.path("e/key"), &value);
}

#[test]
fn renames_that_race_with_the_disk_end_under_their_last_names() {
    let options = ["--memory", "32M", "--disk", "200M"];
    let mounted = Mounted::new(Kind::Kv, &options);
    let (mut rng, mut truth) = (fastrand::Rng::with_seed(1), std::collections::BTreeMap::new());
    for step in 0..3000 {
        let (from, to) = (format!("{}", rng.u8(..40)), format!("{}", rng.u8(..40)));
        if rng.bool()
            && let Some(value) = truth.remove(&from)
        {
            fs::rename(mounted.path(&from), mounted.path(&to)).unwrap();
            truth.insert(to, value);
        } else {
            let len = rng.usize(..1 << (step % 21));
            write(&mounted.path(&to), &random_bytes(step, len));
            truth.insert(to, (step, len));
        }
    }
    mounted.world.run(&["kv", "flush"]);
    mounted.world.signal_node(Signal::KILL);
    mounted.mount(&options);
    assert!(names_in(&mounted.world.mnt).iter().eq(truth.keys()));
    truth.iter().for_each(|(name, &(seed, len))| {
        assert_holds(&mounted.path(name), &random_bytes(seed, len))
    });
}

#[test]
fn an_open_file_is_not_evicted() {
    let mounted = Mounted::new(Kind::Kv, &SMALL);
    ["open", "closed"].iter().for_each(|name| write(&mounted.path(name), &random_bytes(1, MIB)));
    let _open = File::open(mounted.path("open")).unwrap();
    (0..200).for_each(|n| write_and_close(&mounted.path(&n.to_string()), &vec![0; MIB]).unwrap());
    assert!(!mounted.path("closed").exists());
    assert_holds(&mounted.path("open"), &random_bytes(1, MIB));
}

/// A mapping puts the release off, as a busy machine may.
#[test]
fn a_writer_waits_for_the_memory_of_a_file_that_it_has_just_closed() {
    for grow in
        ["second.write(bytes(14 << 20))", "os.posix_fallocate(second.fileno(), 0, 14 << 20)"]
    {
        let mounted = Mounted::new(Kind::Kv, &SMALL);
        mounted.python(&format!(
            "with open('first', 'w+b', 0) as first:
    first.write(bytes(14 << 20)); release_late(first, 0.1)
with open('second', 'wb') as second:
    {grow}"
        ));
        assert_holds(&mounted.path("second"), &vec![0; 14 * MIB]);
    }
}

#[test]
fn more_files_can_be_open_than_memory_holds() {
    let mounted = Mounted::new(Kind::Kv, &["--memory", "32M", "--disk", "1G"]);
    let path = |number: u64| mounted.path(&number.to_string());
    let mut files: Vec<_> = (0..40).map(|number| File::create(path(number)).unwrap()).collect();
    (0..).zip(&mut files).for_each(|(n, file)| file.write_all(&random_bytes(n, 2 * MIB)).unwrap());
    files.into_iter().for_each(|file| close(file).unwrap());
    let files: Vec<_> = (0..40).map(|number| File::open(path(number)).unwrap()).collect();
    (0..).zip(&files).for_each(|(n, file)| {
        assert!(read_at(file, 0, 2 * MIB).unwrap() == random_bytes(n, 2 * MIB))
    });

    write(&path(0), b"old");
    assert_eq!(errno(write_and_close(&path(0), &vec![1; 40 * MIB])), Some(Errno::FBIG));
    mounted.world.await_logged("is discarded: the file has 41943040 bytes, and a value at most");
    assert_holds(&path(0), b"old");
}

#[test]
fn no_evict_answers_enospc_when_statvfs_says_so() {
    for budgets in [SMALL, ["--memory", "32M", "--disk", "120M"]] {
        let mounted = Mounted::new(Kind::Kv, &[&budgets[..], &["--no-evict"]].concat());
        let path = |number: u64| mounted.path(&number.to_string());
        let free_files = || rustix::fs::statvfs(&mounted.world.mnt).unwrap().f_bavail / 256;
        let room = free_files();
        (0..room).for_each(|n| write_and_close(&path(n), &random_bytes(n, MIB)).unwrap());
        assert!(room >= 20 && free_files() == 0);
        assert_eq!(errno(write_and_close(&path(room), &vec![0; MIB])), Some(Errno::NOSPC));
        assert!(!path(room).exists());

        let other = crate::kv::connect(&mounted.world).kv("other").unwrap();
        (0..100).for_each(|n| _ = other.put(n.to_string(), vec![0; MIB]).unwrap());
        (0..room).for_each(|number| assert_holds(&path(number), &random_bytes(number, MIB)));
        fs::remove_file(path(0)).unwrap();
        eventually("its room is free", || write_and_close(&path(room), &vec![0; MIB]).is_ok());
    }
}

#[test]
fn a_large_directory_lists_each_name_once_while_it_changes() {
    let mounted = Mounted::new(Kind::Kv, &[]);
    let names: Vec<_> =
        (0..30_000).map(|n| if n % 10 == 0 { format!("{n}/x") } else { n.to_string() }).collect();
    open(&mounted.world).put_many(&names, &vec![b"v"; names.len()], &Default::default()).unwrap();
    let mut seen = std::collections::BTreeSet::new();
    for entry in mounted.world.mnt.read_dir().unwrap().map(Result::unwrap) {
        assert!(seen.insert(entry.file_name()));
        if seen.len() % 7 == 0 && entry.file_type().unwrap().is_file() {
            fs::remove_file(entry.path()).unwrap();
        }
    }
    assert_eq!(seen.len(), names.len());
}

#[test]
fn two_mounts_of_a_namespace_share_directories_and_locks() {
    let mounted = Mounted::new(Kind::Kv, &[]);
    mounted.world.run(&["mount", "kv://model", "second"]);
    mounted.python(
        "os.mkdir('d'); open('d/lock', 'w').close(); held = open('d/lock'); fcntl.flock(held, fcntl.LOCK_EX)
fails(errno.EAGAIN, fcntl.flock, open('../second/d/lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)",
    );
}
