//! What an origin gets, and when.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::io::Errno;

use super::{Kind, Mounted, close, write_and_close};
use crate::support::*;

const KINDS: [Kind; 4] =
    [Kind::DirectoryThrough, Kind::DirectoryBack, Kind::BucketThrough, Kind::BucketBack];

fn change_at_origin(mounted: &Mounted, name: &str) -> Vec<u8> {
    let bytes = mounted.bucket.put(name, 99).to_vec();
    write(&mounted.world.root.join("origin").join(name), &bytes);
    bytes
}

#[test]
fn writing_is_refused_where_it_cannot_work() {
    let (world, _bucket) = World::with_bucket();
    world.mount_refused(
        "s3://b",
        &["--write", "back", "--disk", "0"],
        &["--write back", "--disk 0"],
    );
    world.mount_refused("s3://b", &["--write", "around"], &["--write", "through, back"]);
    world.mount_refused("http://127.0.0.1:1/f", &["--write", "back"], &["can be written"]);
    world.mount_refused("s3://b", &["--no-evict"], &["kv://"]);
    world.mount_refused("kv://model", &["--write", "off"], &["always takes writes"]);
    world.mount_refused("kv://", &[], &["empty"]);
    world.mount("s3://b/new prefix", &["--write", "back"]);
    world.refused(&["mount", "s3://b/new prefix", "second", "--write", "back"], &["another mount"]);
}

#[test]
fn what_was_written_is_cached_through_renames_and_restarts() {
    for (kind, bytes) in KINDS.map(|kind| (kind, random_bytes(1, 40 * MIB + 1))) {
        let mounted = Mounted::new(kind, &[]);
        write(&mounted.path("d/tmp"), &bytes);
        assert_holds(&mounted.path("d/tmp"), &bytes);
        mounted.await_uploads();
        let open = File::open(mounted.path("d/tmp")).unwrap();
        mounted.python(
            "os.chmod('d/tmp', 0o600); os.utime('d/tmp', (1, 2)); os.rename('d/tmp', 'd/f')",
        );
        fs::rename(mounted.path("d"), mounted.path("e")).unwrap();
        let name = "e/f";
        assert!(
            mounted.stored(name).unwrap() == bytes && read_at(&open, 0, 41 * MIB).unwrap() == bytes
        );
        assert_eq!(mounted.world.stat("/mounts/0/origin/fetched_bytes"), 0, "{kind:?}");
        drop(open);
        mounted.world.unmount();

        mounted.mount(&[]);
        assert_holds(&mounted.path(name), &bytes);
        assert_eq!(mounted.world.stat("/mounts/0/origin/fetched_bytes"), 0, "{kind:?}");
        write(&mounted.path(name), b"new");
        mounted.await_uploads();
        eventually("the new version is cached", || mounted.world.stat("/disk/files") > 0);
        assert_eq!(mounted.world.stat("/disk/files"), 1);
    }
}

#[test]
fn a_new_name_or_mode_does_not_hide_a_rewrite_that_kept_size_and_time() {
    let mounted = Mounted::new(Kind::DirectoryThrough, &[]);
    mounted.world.unmount();
    let put = |name: &str, text: &str| {
        let mut file = File::create(mounted.world.root.join("origin").join(name)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
        file.set_modified(UNIX_EPOCH).unwrap();
    };
    ["a", "b", "c", "d"].iter().for_each(|name| put(name, "old"));
    mounted.mount(&["--ttl", "1h"]);
    let read = |name: &str| fs::read_to_string(mounted.path(name)).unwrap();
    let rewritten = |name: &str| {
        assert_eq!(read(name), "old");
        put(name, "new");
        mounted.path(name)
    };
    fs::rename(rewritten("a"), mounted.path("renamed")).unwrap();
    fs::set_permissions(rewritten("b"), Permissions::from_mode(0o600)).unwrap();
    File::open(rewritten("c")).unwrap().set_modified(SystemTime::now()).unwrap();
    fs::hard_link(rewritten("d"), mounted.path("linked")).unwrap();
    // A mount may show the old version for `--ttl`, but must not store it as the new one.
    mounted.world.unmount();
    mounted.mount(&[]);
    assert_eq!(["renamed", "b", "c", "d", "linked"].map(read), ["new"; 5]);
}

#[test]
fn the_rename_of_a_killed_process_does_not_undo_a_later_write() {
    let mounted = Mounted::new(Kind::BucketThrough, &[]);
    let bucket = &mounted.bucket;
    write(&mounted.path("f"), b"first");
    write(&mounted.path("tmp"), b"second");
    bucket.hold_writes();
    let mut renaming = python("import os; os.rename('tmp', 'f')");
    let renamer = Process::start(renaming.current_dir(&mounted.world.mnt));
    eventually("its copy has begun", || bucket.held_writes() > 0);
    drop(renamer);
    let mut writing = python(
        "import os; f = os.open('f', os.O_WRONLY | os.O_CREAT | os.O_TRUNC)\nos.write(f, b'third'); os.close(f)",
    );
    let mut writer = Process::start(writing.current_dir(&mounted.world.mnt));
    eventually("it waits for the node", || writer.describe("wchan") == "request_wait_answer");
    mounted.world.await_idle();
    bucket.release_writes();
    assert!(writer.finish().success());
    assert_eq!(mounted.stored("f").unwrap(), b"third");
    assert_eq!(bucket.keys(), ["f"]);
}

#[test]
fn a_large_file_goes_up_in_parallel_parts_and_appears_whole() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    let (bucket, bytes) = (&mounted.bucket, random_bytes(1, 50 * MIB));
    write(&mounted.path("f"), &bytes);
    assert!(mounted.stored("f").unwrap() == bytes);
    assert!(bucket.most_parts_at_once() > 1 && bucket.unfinished_uploads() == 0);

    let mounted = Mounted::new(Kind::DirectoryBack, &[]);
    write(&mounted.path("f"), &bytes);
    let origin = mounted.world.root.join("origin");
    while origin.read_dir().unwrap().count() == 0 {}
    assert_eq!(
        (names_in(&origin), origin.join("f").metadata().unwrap().len()),
        (vec!["f".into()], 50 << 20)
    );
}

#[test]
fn through_returns_the_origins_error_and_works_without_a_disk() {
    let mounted =
        Mounted::new(Kind::BucketThrough, &["--disk", "0", "--memory", "64M", "--timeout", "1s"]);
    let (bucket, path) = (&mounted.bucket, mounted.path("f"));
    for (status, expected) in [(403, Errno::ACCESS), (503, Errno::IO)] {
        bucket.refuse_writes(status);
        assert_eq!(errno(write_and_close(&path, b"refused")), Some(expected));
        assert_holds(&path, b"refused");
        assert_eq!(mounted.world.stat("/owed/files"), 1);
    }
    let (mut file, bytes) = (File::create(&path).unwrap(), random_bytes(1, 20 * MIB));
    file.write_all(&bytes).unwrap();
    assert_eq!(errno(file.sync_all()), Some(Errno::IO));
    bucket.accept_writes();
    close(file).unwrap();
    assert!(*bucket.get("f").unwrap() == bytes);
    assert_holds(&path, &bytes);
    assert_eq!(bucket.server.sent_bytes(), 0);

    let mut file = File::create(&path).unwrap();
    assert_eq!(errno(file.write_all(&vec![1; 80 * MIB])), Some(Errno::NOSPC));
    assert_eq!(errno(close(file)), Some(Errno::NOSPC));
    assert!(*bucket.get("f").unwrap() == bytes);
    assert_holds(&path, &bytes);
}

#[test]
fn an_upload_whose_answer_is_lost_is_recognised() {
    for kind in [Kind::BucketThrough, Kind::BucketBack] {
        let mounted = Mounted::new(kind, &[]);
        for bytes in [random_bytes(1, 5), random_bytes(2, 20 * MIB)] {
            mounted.bucket.lose_next_answer();
            write_and_close(&mounted.path("f"), &bytes).unwrap();
            assert!(mounted.stored("f").unwrap() == bytes && mounted.bucket.keys() == ["f"]);
        }
    }
}

#[test]
fn a_file_that_changed_meanwhile_stays_and_ours_is_reported() {
    for (kind, existed) in KINDS.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let mounted = Mounted::new(kind, &[]);
        if existed {
            change_at_origin(&mounted, "f");
        }
        let mut file = File::create(mounted.path("f")).unwrap();
        file.write_all(b"ours").unwrap();
        let theirs = change_at_origin(&mounted, "f");
        let is_through = matches!(kind, Kind::DirectoryThrough | Kind::BucketThrough);
        assert_eq!(errno(close(file)), is_through.then_some(Errno::STALE));
        assert_eq!(mounted.stored("f").unwrap(), theirs);
        assert_holds(&mounted.path("f"), &theirs);

        let stats = mounted.world.json("stats");
        let kept = stats["mounts"][0]["uploads"]["conflicts"][0]["kept_as"].as_str().unwrap();
        let name = kept.rsplit('/').next().unwrap();
        assert_eq!(mounted.stored(name).unwrap(), b"ours");
        assert!(mounted.world.run(&["stats"]).contains(kept));
        mounted.world.await_logged(kept);
        let unmount = mounted.world.tierio(&["unmount", "mnt"]).output().unwrap();
        assert!(
            unmount.status.success() && String::from_utf8_lossy(&unmount.stderr).contains(kept)
        );
    }
}

#[test]
fn a_bucket_refuses_what_it_cannot_do_and_keeps_empty_directories() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    mounted.bucket.put("theirs/last", 1);
    mounted.python(
        "os.makedirs('d/empty'); open('d/f', 'w').close()
fails(errno.EPERM, os.symlink, 'f', 'd/s'); fails(errno.EPERM, os.link, 'd/f', 'd/h'); fails(errno.EPERM, os.mkfifo, 'd/p')
fails(errno.EILSEQ, open, b'\\xff', 'w'); fails(errno.EOPNOTSUPP, os.setxattr, 'd/f', 'user.x', b'')
deep = '/'.join(['n' * 250] * 4); os.makedirs(deep); fails(errno.ENAMETOOLONG, open, deep + '/' + 'n' * 99, 'w'); os.removedirs(deep)
fails(errno.ENOTEMPTY, os.rmdir, 'theirs'); os.unlink('theirs/last'); os.rmdir('theirs')",
    );
    mounted.world.unmount();
    assert_eq!(mounted.bucket.keys(), ["d/empty/", "d/f"]);
}

#[test]
fn a_file_replaces_a_link_and_follows_its_renamed_directory() {
    for kind in [Kind::DirectoryThrough, Kind::DirectoryBack] {
        let mounted = Mounted::new(kind, &[]);
        mounted.python(
            "os.mkdir('tmp'); os.symlink('nowhere', 'tmp/a'); os.symlink('nowhere', 'tmp/b')
open('tmp/t', 'w').write('a'); os.replace('tmp/t', 'tmp/a')
with open('tmp/t', 'w') as file:
    os.replace('tmp/t', 'tmp/b'); os.rename('tmp', 'done'); file.write('b')",
        );
        assert_eq!(
            (mounted.stored("done/a").unwrap(), mounted.stored("done/b").unwrap()),
            (b"a".into(), b"b".into())
        );
        let origin = mounted.world.root.join("origin");
        assert_eq!((names_in(&origin), files_under(&origin).len()), (vec!["done".into()], 2));
    }
}

#[test]
fn an_ordinary_user_writes_back_and_keeps_kv_files() {
    let mut world = World::new();
    crate::mount::restricted::become_user(&mut world);
    succeed(
        world
            .command("sh")
            .args(["-c", "mkdir -p origin tree/shut; echo x > tree/shut/f; chmod 500 tree/shut"]),
    );
    world.mount("origin", &["--write", "back"]);
    world.run(&["mount", "kv://model", "kv"]);
    let script = "cp -a tree mnt/; cp -a tree kv/; sh -c 'exec > kv/half; echo half; kill -9 $$'; test ! -e kv/half";
    succeed(world.command("sh").args(["-c", script]));
    world.unmount();
    succeed(world.command("sh").args(["-c", "diff -r tree origin/tree && diff -r tree kv/tree"]));
}

#[test]
fn a_link_has_the_number_that_its_file_had_and_a_new_file_has_not() {
    Mounted::new(Kind::DirectoryBack, &[]).python(
        "open('a', 'w').close(); before = os.stat('a').st_ino; os.link('a', 'b')
assert os.stat('a').st_ino == os.stat('b').st_ino == before
os.link('b', 'c'); os.unlink('a'); open('a', 'w').close()
assert os.stat('a').st_ino != os.stat('b').st_ino == before",
    );
}

#[test]
fn a_conflict_makes_one_copy_however_often_its_writer_syncs() {
    for kind in KINDS {
        let mounted = Mounted::new(kind, &[]);
        let mut log = File::create(mounted.path("log")).unwrap();
        log.write_all(b"a").and_then(|()| log.sync_all()).unwrap();
        mounted.await_uploads();
        let theirs = change_at_origin(&mounted, "log");
        for _ in 0..5 {
            log.write_all(b"b").unwrap();
            let _through_reports_it_once = log.sync_all();
            mounted.await_uploads();
        }
        close(log).unwrap();
        let names = names_in(&mounted.world.mnt);
        assert_eq!(names.len(), 2, "{kind:?} {names:?}");
        assert_eq!(
            [&names[0], &names[1]].map(|name| mounted.stored(name).unwrap()),
            [theirs, b"abbbbb".into()]
        );
    }
}

#[test]
fn a_rewrite_in_place_that_keeps_size_and_time_is_a_conflict() {
    let mounted = Mounted::new(Kind::DirectoryBack, &[]);
    write(&mounted.path("f"), b"first");
    mounted.await_uploads();
    mounted.python(
        "ours, before = open('f', 'w'), os.stat('../origin/f')
open('../origin/f', 'r+').write('other'); os.utime('../origin/f', ns=(before.st_atime_ns, before.st_mtime_ns))
ours.write('ours!'); ours.close()",
    );
    assert_eq!(mounted.stored("f").unwrap(), b"other");
    assert_eq!(mounted.stored(&names_in(&mounted.world.mnt)[1]).unwrap(), b"ours!");
}

#[test]
fn nothing_lands_in_the_mountpoint_of_a_share_that_has_dropped_out() {
    let world = World::new();
    let shell = |line: &str| succeed(world.command("sh").args(["-ec", line]));
    shell(
        "mkdir export share; mount -t tmpfs none export; mkdir export/run; mount --bind export share",
    );
    world.mount("share", &["--write", "back", "--timeout", "1s"]);
    let mut file = File::create(world.mnt.join("run/checkpoint")).unwrap();
    file.write_all(b"weights").unwrap();
    shell("umount -l share");
    close(file).unwrap();
    eventually("the upload has failed", || {
        world.json("stats")["owed"]["origins"][0]["error"].is_string()
    });
    assert_eq!(shell("ls -A share; mount --bind export share"), "");
    world.unmount();
    assert_eq!(shell("cat export/run/checkpoint; umount share export"), "weights");
}

#[test]
fn another_node_finds_what_was_closed_even_if_it_has_looked_before() {
    for kind in [Kind::DirectoryThrough, Kind::BucketThrough] {
        let (mounted, mut other) = (Mounted::new(kind, &["--ttl", "1h"]), World::another());
        other.use_s3(&mounted.bucket.server.url(), "dummy", "dummy");
        let origin = mounted.world.root.join("origin").display().to_string();
        other.mount(
            if mounted.is_directory() { &origin } else { "s3://b" },
            &["--write", "through", "--ttl", "1h"],
        );
        assert!(!other.mnt.join("d/f").exists() && names_in(&other.mnt).is_empty());
        for bytes in [&b"first"[..], b"other", b"and longer"] {
            write(&mounted.path("d/f"), bytes);
            assert_holds(&other.mnt.join("d/f"), bytes);
        }
    }
}

#[test]
fn a_rename_or_removal_after_anothers_change_is_no_conflict() {
    for kind in [Kind::DirectoryBack, Kind::BucketBack] {
        let mounted = Mounted::new(kind, &["--ttl", "1h"]);
        ["latest", "old"].iter().for_each(|name| write(&mounted.path(name), b"first"));
        mounted.await_uploads();
        ["latest", "old"].iter().for_each(|name| _ = change_at_origin(&mounted, name));
        mounted.python(
            "open('tmp', 'w').write('last'); os.replace('tmp', 'latest'); os.unlink('old')",
        );
        assert_eq!((mounted.stored("latest"), mounted.stored("old")), (Some(b"last".into()), None));
    }
}
