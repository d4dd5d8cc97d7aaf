//! What becomes of a file whose writer does not close it.

use rustix::io::Errno;
use rustix::process::Signal;

use super::{Kind, Mounted, on_each_kind, resume};
use crate::support::*;

on_each_kind!(
    a_writer_that_exits_without_closing_publishes,
    a_mount_that_is_cut_off_keeps_the_old_file
);
on_each_kind!(but_kv:
    a_killed_writers_log_is_kept by new,
    a_killed_writer_leaves_the_file_that_it_was_replacing by new,
    an_overwrite_that_overtakes_the_last_writers_release_is_protected_too by new,
    emptying_a_log_is_saved_and_loses_no_later_line_of_its_appender by new,
    a_node_that_is_stopped_keeps_what_was_written by new,
);

/// Each has written half of `f`, and has closed some descriptor of it but not its last.
pub const HALF_WRITERS: [&str; 7] = [
    "file = open('f', 'wb', 0); file.write(b'half'); pause()",
    "file = open('f', 'wb', 0); file.write(b'half'); subprocess.run('true', close_fds=False); pause()",
    "many = [os.dup(0) for _ in range(100)]
file = open('f', 'wb', 0); file.write(b'half'); os.close(os.dup(file.fileno())); pause()",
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

fn a_writer_that_exits_without_closing_publishes(mounted: &Mounted) {
    for script in HALF_WRITERS {
        write(&mounted.path("f"), b"old");
        resume(mounted.until_pause(&format!("{script}\nos._exit(0)")));
        eventually(script, || {
            matches!(&mounted.stored("f").unwrap()[..], [] | [b'h', b'a', b'l', b'f', ..])
        });
    }
    let script = "(echo a; /bin/echo b; echo c) > shell; : > empty; touch touched";
    succeed(mounted.world.command("sh").args(["-c", script]).current_dir(&mounted.world.mnt));
    assert_eq!(mounted.stored("shell").unwrap(), b"a\nb\nc\n");
    assert_eq!((mounted.stored("empty"), mounted.stored("touched")), (Some(vec![]), Some(vec![])));
}

fn a_mount_that_is_cut_off_keeps_the_old_file(mounted: &Mounted) {
    mounted.world.run(&["mount", "kv://other", "other"]);
    write(&mounted.path("f"), b"old");
    let _writer = mounted.until_pause(HALF_WRITERS[0]);
    let flags = rustix::mount::UnmountFlags::FORCE | rustix::mount::UnmountFlags::DETACH;
    rustix::mount::unmount(&mounted.world.mnt, flags).unwrap();
    eventually("the mount has ended", || mounted.world.json("stats")["mounts"][1].is_null());
    assert_eq!(mounted.stored("f").unwrap(), b"old");
}

fn a_killed_writers_log_is_kept(mounted: &Mounted) {
    for (signal, mode, expected) in [(Signal::KILL, "wb", "line"), (Signal::TERM, "ab", "lineline")]
    {
        let mut writer = mounted
            .until_pause(&format!("log = open('log', '{mode}', 0); log.write(b'line'); pause()"));
        writer.signal(signal);
        writer.finish();
        assert_eq!(mounted.stored("log").unwrap(), expected.as_bytes());
    }
}

fn emptying_a_log_is_saved_and_loses_no_later_line_of_its_appender(mounted: &Mounted) {
    for ending in ["", "; os.kill(os.getpid(), 9)"] {
        let appender = mounted.until_pause(
            "log = open('log', 'ab', 0); log.write(b'old'); os.close(os.dup(log.fileno()))
pause(); log.write(b'new'); log.close()",
        );
        let mut emptier = python(&format!("import os; log = open('log', 'wb'){ending}"));
        emptier.current_dir(&mounted.world.mnt).status().unwrap();
        eventually("the origin's log is empty", || mounted.stored("log").unwrap().is_empty());
        resume(appender);
        assert_eq!(mounted.stored("log").unwrap(), b"new", "{ending}");
    }
}

/// A mapping puts the release off, as a busy machine may.
fn an_overwrite_that_overtakes_the_last_writers_release_is_protected_too(mounted: &Mounted) {
    for overwrite in ["file = open('f', 'wb', 0)", "file = open('f', 'r+b', 0); file.truncate(0)"] {
        drop(mounted.until_pause(&format!(
            "with open('f', 'w+b', 0) as old:
    old.write(b'old'); release_late(old, 0.02)
{overwrite}; file.write(b'half'); time.sleep(0.1); pause()"
        )));
        assert_holds(&mounted.path("f"), b"old");
    }
}

fn a_killed_writer_leaves_the_file_that_it_was_replacing(mounted: &Mounted) {
    write(&mounted.path("f"), b"old");
    // The others close a duplicate after writing, which publishes that much.
    for script in [0, 1, 3, 4].map(|number| HALF_WRITERS[number]) {
        drop(mounted.until_pause(script));
        assert_holds(&mounted.path("f"), b"old");
        assert_eq!(mounted.stored("f").unwrap(), b"old", "{script}");
    }
    let names = names_in(&mounted.world.mnt);
    assert_eq!(names.len(), 4, "{names:?}");
    for name in &names[1..] {
        assert!(name.starts_with("f.unfinished-") && mounted.world.run(&["stats"]).contains(name));
        assert_eq!(mounted.stored(name).unwrap(), b"half");
    }
    drop(mounted.until_pause("file = open('f', 'wb', 0); file.write(b'synced'); os.fsync(file); file.write(b' and more'); pause()"));
    assert_eq!(mounted.stored("f").unwrap(), b"synced and more");
}

fn a_node_that_is_stopped_keeps_what_was_written(mounted: &Mounted) {
    let _writer = mounted.until_pause(
        "log = open('log', 'ab', 0); log.write(b'line')
table = open('table', 'w+b', 0); table.truncate(6); mapped = mmap.mmap(table.fileno(), 0); mapped[:] = b'mapped'; pause()",
    );
    mounted.world.signal_node(Signal::TERM);
    mounted.mount(&[]);
    assert_eq!(
        ["log", "table"].map(|name| mounted.stored(name).unwrap()),
        [&b"line"[..], b"mapped"]
    );
}

#[test]
fn an_open_log_reaches_the_origin() {
    let mounted = Mounted::new(Kind::BucketBack, &[]);
    let _writer = mounted.until_pause("log = open('log', 'ab', 0); log.write(b'line'); pause()");
    eventually("it is there", || mounted.bucket.get("log").is_some_and(|log| *log == b"line"));
}

#[test]
fn a_synced_append_costs_what_it_adds() {
    let mounted = Mounted::new(Kind::DirectoryBack, &[]);
    let writer = mounted.until_pause(
        "log = open('log', 'ab', 0); log.write(os.urandom(32 << 20)); os.fsync(log); pause()
for _ in range(100): log.write(b'line'); os.fsync(log); time.sleep(0.01)",
    );
    mounted.await_uploads();
    resume(writer);
    assert_eq!(mounted.stored("log").unwrap().len(), 32 * MIB + 400);
    assert!(mounted.world.stat("/mounts/0/uploads/sent_bytes") < 33 * MIB);
}

#[test]
fn a_mapped_file_beyond_the_budget_is_an_error_for_its_writer() {
    let mounted = Mounted::new(Kind::DirectoryBack, &["--disk", "16M"]);
    let script = "import mmap; file = open('f', 'w+b'); file.truncate(40 << 20); mmap.mmap(file.fileno(), 0)[:] = b'x' * (40 << 20)";
    let status = python(script).current_dir(&mounted.world.mnt).status().unwrap();
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status), Some(Signal::BUS.as_raw()));
    mounted.world.await_logged("raise --disk");

    write(&mounted.world.root.join("origin/large"), &random_bytes(1, 40 * MIB));
    let file = std::fs::File::options().read(true).write(true).open(mounted.path("large")).unwrap();
    assert!(read_at(&file, 0, 40 * MIB).unwrap() == random_bytes(1, 40 * MIB));
    assert_eq!(errno(std::os::unix::fs::FileExt::write_at(&file, b"x", 0)), Some(Errno::NOSPC));
}
