//! Writers go on through a crash or an upgrade of the node.

use std::fs::File;
use std::io::Write;

use super::{Kind, Mounted, close, on_each_kind, resume};
use crate::restarts::on_both;
use crate::support::*;

on_each_kind!(open_files_keep_their_unsynced_writes_and_locks, a_killed_writer_publishes_nothing);

const WRITER: &str = "
os.makedirs('d/empty')
old = open('d/old', 'wb+', buffering=0); old.write(b'old' * 500_000); os.fsync(old.fileno())
old.seek(1); old.write(b'NEW')
new = open('d/new', 'ab', buffering=0); new.write(b'one')
gone = open('gone', 'wb+', buffering=0); gone.write(b'scratch'); os.unlink('gone')
mapped = open('mapped', 'wb+'); mapped.truncate(10_000)
pages = mmap.mmap(mapped.fileno(), 0); pages[5000:5003] = b'map'
fcntl.flock(old, fcntl.LOCK_EX); fcntl.lockf(new, fcntl.LOCK_EX, 10, 5)
os.rename('d/new', 'd/renamed'); os.chdir('d')
numbers = lambda: [os.fstat(file.fileno()).st_ino for file in (old, new, gone)] + [os.stat('.').st_ino]
before = numbers()
pause()
assert numbers() == before and sorted(os.listdir()) == ['empty', 'old', 'renamed']
assert os.pread(old.fileno(), 6, 0) == b'oNEWld' and os.pread(gone.fileno(), 99, 0) == b'scratch'
assert os.fstat(gone.fileno()).st_nlink == 0
new.write(b'two'); pages[0:1] = b'!'
for file in old, new, gone, pages, mapped: file.close()
";

const RIVAL: &str = "
fails(errno.EAGAIN, fcntl.flock, open('d/old'), fcntl.LOCK_SH | fcntl.LOCK_NB)
other = open('d/renamed', 'rb+')
fails(errno.EAGAIN, fcntl.lockf, other, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 14)
fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB, 5, 0)
";

fn open_files_keep_their_unsynced_writes_and_locks(mounted: &Mounted) {
    let writer = mounted.until_pause(WRITER);
    on_both(&mounted.world, || drop(mounted.python(RIVAL)));
    resume(writer);
    let mut old = b"old".repeat(500_000);
    old[1..4].copy_from_slice(b"NEW");
    assert!(mounted.stored("d/old") == Some(old));
    assert_eq!(mounted.stored("d/renamed").unwrap(), b"onetwo");
    let mapped = mounted.stored("mapped").unwrap();
    assert_eq!((mapped.len(), mapped[0], &mapped[5000..5003]), (10_000, b'!', &b"map"[..]));
    assert_eq!([mounted.stored("d/new"), mounted.stored("gone")], [None, None]);
    mounted.world.unmount();
    assert_eq!(files_under(&mounted.world.cache.join("writes")), [] as [std::path::PathBuf; 0]);
}

fn a_killed_writer_publishes_nothing(mounted: &Mounted) {
    mounted.python("with open('f', 'wb') as file: file.write(b'whole'); os.fsync(file.fileno())");
    let writer =
        mounted.until_pause("file = open('f', 'wb', buffering=0); file.write(b'ha'); pause()");
    on_both(&mounted.world, || ());
    drop(writer);
    assert_eq!(mounted.stored("f").unwrap(), b"whole");
}

#[test]
fn without_a_disk_open_files_are_carried_over_in_memory() {
    for kind in [Kind::Kv, Kind::BucketThrough] {
        let mounted = Mounted::new(kind, &["--disk", "0", "--memory", "64M"]);
        let (bytes, mut file) =
            (random_bytes(1, 9 * MIB + 5), File::create(mounted.path("f")).unwrap());
        let mut parts = bytes.chunks(4 * MIB);
        file.write_all(parts.next().unwrap()).unwrap();
        on_both(&mounted.world, || file.write_all(parts.next().unwrap()).unwrap());
        close(file).unwrap();
        assert!(mounted.stored("f") == Some(bytes));
    }
}

#[test]
fn a_kv_reader_keeps_its_value_and_others_see_the_new_one() {
    let mounted = Mounted::new(Kind::Kv, &[]);
    let (path, old) = (mounted.path("f"), random_bytes(1, 3 * MIB));
    write(&path, &old);
    let reader = File::open(&path).unwrap();
    mounted.python("with open('f', 'wb') as file: file.write(b'new'); os.fsync(file.fileno())");
    on_both(&mounted.world, || {
        assert!(read_at(&reader, 0, 4 * MIB).unwrap() == old);
        assert_holds(&path, b"new");
    });
}

#[test]
fn a_close_that_waits_for_the_origin_is_answered_by_the_successor() {
    let mounted = Mounted::new(Kind::BucketThrough, &[]);
    let mut writer =
        mounted.until_pause("file = open('f', 'wb'); file.write(b'once'); pause(); file.close()");
    mounted.bucket.hold_writes();
    drop(writer.0.stdin.take());
    eventually("the upload is under way", || mounted.bucket.held_writes() > 0);
    on_both(&mounted.world, || assert!(writer.is_running()));
    mounted.bucket.release_writes();
    assert!(writer.finish().success());
    assert_eq!(
        (mounted.stored("f").unwrap(), mounted.bucket.keys()),
        (b"once".into(), vec!["f".into()])
    );
}

#[test]
fn a_removal_or_rename_that_is_sent_again_spares_the_file_of_another_machine() {
    for call in ["os.unlink, 'f'", "os.rename, 'f', 'g'"] {
        for theirs in [None, Some(b"theirs")] {
            let mounted = Mounted::new(Kind::BucketThrough, &[]);
            let (bucket, outcome) = (&mounted.bucket, theirs.map_or("call", |_| "refused"));
            let caller = mounted.until_pause(&format!(
                "with open('f', 'w') as file: file.write('ours')
call = lambda function, *names: function(*names)
refused = lambda *arguments: fails(errno.EIO, *arguments)
pause(); {outcome}({call})"
            ));
            let mut is_first = true;
            bucket.server.misbehave(move |request| {
                let stalls = request.method == "DELETE" && std::mem::take(&mut is_first);
                stalls.then_some(Fault::Stall)
            });
            std::thread::scope(|scope| {
                scope.spawn(|| resume(caller));
                eventually("it deletes", || bucket.server.stalls() > 0);
                theirs.inspect(|bytes| bucket.put_bytes("f", bytes.to_vec()));
                mounted.world.crash();
            });
            assert_eq!(bucket.get("f"), theirs.map(|bytes| bytes.to_vec().into()), "{call}");
            assert_eq!(bucket.get("g"), call.contains("'g'").then(|| b"ours".to_vec().into()));
        }
    }
}

#[test]
fn an_open_file_that_a_half_made_rename_has_replaced_does_not_come_back_beside_it() {
    let mounted = Mounted::new(Kind::BucketThrough, &[]);
    let bucket = &mounted.bucket;
    let caller = mounted.until_pause(
        "with open('new', 'w') as file: file.write('new')
old = os.open('old', os.O_RDWR | os.O_CREAT); os.write(old, b'older'); os.fsync(old)
pause(); os.rename('new', 'old')
os.write(old, b' still'); os.fsync(old)
assert os.pread(old, 20, 0) == b'older still'; os.close(old)
assert os.listdir() == ['old'] and read('old') == b'new'",
    );
    let mut is_first = true;
    bucket.server.misbehave(move |request| {
        (request.method == "DELETE" && std::mem::take(&mut is_first)).then_some(Fault::Stall)
    });
    std::thread::scope(|scope| {
        scope.spawn(|| resume(caller));
        eventually("it deletes", || bucket.server.stalls() > 0);
        mounted.world.crash();
    });
    assert_eq!(bucket.keys(), ["old"]);
}

#[test]
fn a_file_whose_bytes_are_gone_fails_its_writer_and_keeps_its_old_content() {
    let mounted = Mounted::new(Kind::DirectoryBack, &[]);
    write(&mounted.world.root.join("origin/f"), b"old");
    let mut file = File::create(mounted.path("f")).unwrap();
    file.write_all(b"new").unwrap();
    files_under(&mounted.world.cache.join("writes"))
        .iter()
        .for_each(|it| std::fs::remove_file(it).unwrap());
    mounted.world.crash();
    assert_eq!(
        [errno(file.write_all(b"er")), errno(close(file))],
        [Some(rustix::io::Errno::IO); 2]
    );
    mounted.world.await_logged("its descriptors fail");
    assert_holds(&mounted.path("f"), b"old");
    assert_eq!(mounted.stored("f").unwrap(), b"old");
}

/// `rm -r` removes the names that it has read before it asks for more.
fn a_listing_goes_on_without_skipping_a_name(mounted: &Mounted) {
    let lister = mounted.until_pause(
        "names = {f'{number:03}' + 'x' * 240 for number in range(300)}
for name in names: open(name, 'w').close()
os.fsync(os.open('.', os.O_RDONLY))
listing = os.scandir()
for _ in range(130): names.remove(name := next(listing).name); os.unlink(name)
pause()
for entry in listing: names.remove(entry.name)
assert not names",
    );
    mounted.world.crash();
    resume(lister);
}

on_each_kind!(a_listing_goes_on_without_skipping_a_name by on_tmpfs);

#[test]
fn a_cached_file_that_is_removed_while_open_stays_readable() {
    let mounted = Mounted::new(Kind::DirectoryThrough, &[]);
    write(&mounted.world.root.join("origin/f"), b"cached");
    mounted.world.run(&["warm", "mnt/f"]);
    let file = open_direct(&mounted.path("f")).unwrap();
    std::fs::remove_file(mounted.path("f")).unwrap();
    on_both(&mounted.world, || assert_eq!(read_at(&file, 0, 4096).unwrap(), b"cached"));
}

#[test]
fn a_link_to_the_origin_that_is_pointed_elsewhere_is_not_followed_again() {
    let world = World::new();
    ["v1/f", "v2/f"].iter().for_each(|name| write(&world.root.join(name), name.as_bytes()));
    succeed(world.command("ln").args(["-s", "v1", "current"]));
    world.mount("current", &["--write", "through"]);
    let mut file = File::create(world.mnt.join("new")).unwrap();
    file.write_all(b"new").unwrap();
    succeed(world.command("ln").args(["-sfn", "v2", "current"]));
    on_both(&world, || assert_holds(&world.mnt.join("f"), b"v1/f"));
    close(file).unwrap();
    assert_eq!(["v1", "v2"].map(|name| names_in(&world.root.join(name)).len()), [2, 1]);
}

#[test]
fn a_log_that_another_machine_has_replaced_goes_on_beside_it() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    let mut log = File::create(mounted.path("log")).unwrap();
    log.write_all(b"one").and_then(|()| log.sync_all()).unwrap();
    mounted.await_uploads();
    mounted.bucket.put_bytes("log", b"theirs".into());
    assert_holds(&mounted.path("log"), b"theirs");
    mounted.world.crash();
    log.write_all(b"two").and_then(|()| close(log)).unwrap();
    assert_eq!(mounted.stored("log").unwrap(), b"theirs");
    assert_eq!(mounted.stored(&mounted.bucket.keys()[1]).unwrap(), b"onetwo");
}

#[test]
fn a_writer_whose_file_is_uploaded_goes_on_without_the_origin() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    let mut log = File::create(mounted.path("log")).unwrap();
    log.write_all(b"one").and_then(|()| log.sync_all()).unwrap();
    mounted.await_uploads();
    mounted.bucket.server.always(Fault::Reset);
    on_both(&mounted.world, || log.write_all(b"two").and_then(|()| log.sync_all()).unwrap());
    mounted.bucket.server.behave();
    close(log).unwrap();
    mounted.world.unmount();
    assert_eq!(
        (mounted.bucket.get("log").unwrap().to_vec(), mounted.bucket.keys().len()),
        (b"onetwotwo".into(), 1)
    );
}
