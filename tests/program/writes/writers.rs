//! Which close publishes a file, and which does not.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;
use rustix::process::Signal;

use super::{Kind, Mounted, on_each_kind, resume, write_and_close};
use crate::support::*;

on_each_kind!(
    a_killed_writer_publishes_nothing,
    a_writer_that_exits_without_closing_publishes,
    two_writers_of_one_name_leave_one_whole_file,
    a_mount_that_is_cut_off_publishes_nothing,
);

/// Each has written half of `f`, and has closed some descriptor of it but not its last.
const HALF_WRITERS: [&str; 7] = [
    "file = open('f', 'wb', 0); file.write(b'half'); pause()",
    "file = open('f', 'wb', 0); file.write(b'half'); subprocess.run('true', close_fds=False); pause()",
    "file = open('f', 'wb', 0); file.write(b'half'); os.close(os.dup(file.fileno())); pause()",
    "file = open('f', 'wb', 0); os.dup2(file.fileno(), 9); file.close(); pause()",
    "files = []; opener = threading.Thread(target=lambda: files.append(open('f', 'wb', 0)))
opener.start(); opener.join(); files[0].write(b'half')
threading.Thread(target=time.sleep, args=[100]).start(); pause()",
    "file = open('f', 'w+b', 0); file.truncate(8192); mapped = mmap.mmap(file.fileno(), 0); file.close()
mapped[:4] = b'half'; pause()",
    "file = open('f', 'w+b', 0); os.pwrite(file.fileno(), b'.', 8191)
map = ctypes.CDLL(None).mmap; map.restype = ctypes.c_void_p
address = map(None, 8192, 3, 1, file.fileno(), 0); file.close(); ctypes.memmove(address, b'half', 4)
sys.stdout.write('paused\\n'); sys.stdout.flush(); sys.stdin.read()",
];

fn a_killed_writer_publishes_nothing(mounted: &Mounted) {
    let (path, signals) = (mounted.path("f"), [Signal::KILL, Signal::TERM]);
    for old in [None, Some(b"old".to_vec())] {
        old.iter().for_each(|old| write(&path, old));
        for (script, signal) in HALF_WRITERS.into_iter().zip(signals.into_iter().cycle()) {
            let mut writer = mounted.until_pause(script);
            assert_eq!(mounted.stored("f"), old, "{script}");
            writer.signal(signal);
            writer.finish();
            assert_eq!(
                (fs::read(&path).ok(), mounted.stored("f")),
                (old.clone(), old.clone()),
                "{script}"
            );
            assert_eq!(names_in(&mounted.world.mnt).len(), old.iter().len());
        }
    }
    assert_eq!(mounted.world.stat("/mounts/0/discarded_files"), 2 * HALF_WRITERS.len());

    drop(mounted.until_pause("file = open('f', 'wb', 0); file.write(b'synced'); os.fsync(file); file.write(b' not'); pause()"));
    assert_eq!(mounted.stored("f").unwrap(), b"synced");
}

fn a_writer_that_exits_without_closing_publishes(mounted: &Mounted) {
    for script in HALF_WRITERS {
        write(&mounted.path("f"), b"old");
        resume(mounted.until_pause(&format!("{script}\nos._exit(0)")));
        eventually(script, || mounted.stored("f").unwrap() != b"old");
        assert!(
            matches!(&mounted.stored("f").unwrap()[..], [] | [b'h', b'a', b'l', b'f', ..]),
            "{script}"
        );
    }
    let script = "(echo a; /bin/echo b; echo c) > shell; : > empty; touch touched";
    succeed(mounted.world.command("sh").args(["-c", script]).current_dir(&mounted.world.mnt));
    assert_eq!(mounted.stored("shell").unwrap(), b"a\nb\nc\n");
    assert_eq!((mounted.stored("empty"), mounted.stored("touched")), (Some(vec![]), Some(vec![])));
}

fn two_writers_of_one_name_leave_one_whole_file(mounted: &Mounted) {
    let writer = |letter| {
        mounted.until_pause(&format!(
        "file = open('tmp', 'wb', 0); file.write(b'{letter}' * 28); pause(); file.write(b'{letter}' * 99); file.close()"
    ))
    };
    let (first, second) = (writer('a'), writer('b'));
    resume(first);
    assert_eq!(mounted.stored("tmp").unwrap(), [b'a'; 127]);
    fs::rename(mounted.path("tmp"), mounted.path("key")).unwrap();
    resume(second);
    assert_eq!((mounted.stored("key").unwrap(), mounted.stored("tmp")), ([b'b'; 127].into(), None));
}

fn a_mount_that_is_cut_off_publishes_nothing(mounted: &Mounted) {
    mounted.world.run(&["mount", "kv://other", "other"]);
    write(&mounted.path("f"), b"old");
    let _writer = mounted.until_pause(HALF_WRITERS[0]);
    let flags = rustix::mount::UnmountFlags::FORCE | rustix::mount::UnmountFlags::DETACH;
    rustix::mount::unmount(&mounted.world.mnt, flags).unwrap();
    eventually("the mount has ended", || mounted.world.json("stats")["mounts"][1].is_null());
    assert_eq!(mounted.stored("f").unwrap(), b"old");
}

#[test]
fn others_see_a_kv_file_whole_or_not_at_all() {
    let mounted = Mounted::new(Kind::Kv, &[]);
    let writer = mounted.until_pause(HALF_WRITERS[0]);
    assert_eq!(errno(fs::read(mounted.path("f"))), Some(Errno::NOENT));
    resume(writer);

    let (path, is_over) = (mounted.path("f"), AtomicBool::new(false));
    let value = |byte: u8| vec![byte; MIB + usize::from(byte) * 5000];
    write(&path, &value(0));
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    let bytes = fs::read(&path).unwrap();
                    assert!(bytes == value(bytes[0]), "a mixed or partial file");
                }
            });
        }
        let in_place =
            scope.spawn(|| (1..=250).for_each(|n| write_and_close(&path, &value(n)).unwrap()));
        let renamed = scope.spawn(|| {
            for number in 1..=250 {
                write_and_close(&path.with_extension("tmp"), &value(number)).unwrap();
                fs::rename(path.with_extension("tmp"), &path).unwrap();
            }
        });
        let outcomes = [in_place.join(), renamed.join()];
        is_over.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
}

#[test]
fn a_killed_writer_does_not_break_another_on_an_origin() {
    let mounted = Mounted::new(Kind::DirectoryBack, &[]);
    let logger = mounted.until_pause("file = open('log', 'ab', 0); file.write(b'a'); os.fsync(file); pause(); file.write(b'c'); file.close()");
    drop(mounted.until_pause("file = open('log', 'ab', 0); file.write(b'b'); pause()"));
    resume(logger);
    assert_eq!(mounted.stored("log").unwrap(), b"abc");
}
