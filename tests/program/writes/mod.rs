//! Writable mounts: KV files, and writes through or back to an origin.

mod backlog;
mod calls;
mod conformance;
mod copies;
mod crashes;
mod journal;
mod kv_directories;
mod kv_files;
mod kv_writers;
mod like_a_disk;
mod metadata;
mod order;
mod origins;
mod outages;
mod overtaken;
mod programs;
mod restarts;
mod steady;
mod writers;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::IntoRawFd;
use std::path::Path;
use std::process::Stdio;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Kv,
    DirectoryThrough,
    DirectoryBack,
    BucketThrough,
    BucketBack,
}

/// A test for each kind of mount, from a function that takes a [`Mounted`].
macro_rules! on_each_kind {
    ($($test:ident),+ $(,)?) => {
        $(crate::writes::on_each_kind!($test by new);)+
    };
    ($test:ident by $make:ident) => {
        crate::writes::on_each_kind!(@ $test, $make, kv: Kv, directory_through: DirectoryThrough,
            directory_back: DirectoryBack, bucket_through: BucketThrough, bucket_back: BucketBack);
    };
    (but_kv: $($test:ident by $make:ident),+ $(,)?) => {
        $(crate::writes::on_each_kind!(@ $test, $make, directory_through: DirectoryThrough,
            directory_back: DirectoryBack, bucket_through: BucketThrough, bucket_back: BucketBack);)+
    };
    (@ $test:ident, $make:ident, $($name:ident: $kind:ident),+) => {
        mod $test {
            $(#[test]
            fn $name() {
                super::$test(&crate::writes::Mounted::$make(crate::writes::Kind::$kind, &[]));
            })+
        }
    };
}
use on_each_kind;

struct Mounted {
    world: World,
    bucket: Bucket,
    kind: Kind,
}

impl Mounted {
    #[track_caller]
    fn new(kind: Kind, options: &[&str]) -> Self {
        let (world, bucket) = World::with_bucket();
        std::fs::create_dir(world.root.join("origin")).unwrap();
        let mounted = Self { world, bucket, kind };
        mounted.mount(options);
        mounted
    }

    /// For tests that sync tens of thousands of times, and cut no power.
    #[track_caller]
    fn on_tmpfs(kind: Kind, options: &[&str]) -> Self {
        let (mut world, bucket) = World::with_bucket();
        world.cache = "/dev/shm/cache".into();
        std::fs::create_dir("/dev/shm/origin").unwrap();
        std::os::unix::fs::symlink("/dev/shm/origin", world.root.join("origin")).unwrap();
        let mounted = Self { world, bucket, kind };
        mounted.mount(options);
        mounted
    }

    /// For a long run of one call at a time. Waking another core costs a virtual machine more than
    /// the call does.
    #[track_caller]
    fn on_one_core(kind: Kind, options: &[&str]) -> Self {
        let this_thread = nix::unistd::Pid::from_raw(0);
        let allowed = sched_getaffinity(this_thread).unwrap();
        let cores: Vec<_> =
            (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap()).collect();
        let mut one = CpuSet::new();
        one.set(cores[kind as usize % cores.len()]).unwrap();
        sched_setaffinity(this_thread, &one).unwrap();
        Self::on_tmpfs(kind, options)
    }

    #[track_caller]
    fn mount(&self, options: &[&str]) {
        let (origin, mode) = match self.kind {
            Kind::Kv => return self.world.mount("kv://model", options),
            Kind::DirectoryThrough => ("origin", "through"),
            Kind::DirectoryBack => ("origin", "back"),
            Kind::BucketThrough => ("s3://b", "through"),
            Kind::BucketBack => ("s3://b", "back"),
        };
        self.world.mount(origin, &[&["--write", mode], options].concat());
    }

    fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::DirectoryThrough | Kind::DirectoryBack)
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.world.mnt.join(name)
    }

    fn await_uploads(&self) {
        eventually("nothing is owed", || self.world.stat("/owed/files") == 0);
    }

    /// What the namespace or the origin has there, once nothing is owed.
    fn stored(&self, name: &str) -> Option<Vec<u8>> {
        self.await_uploads();
        match self.kind {
            Kind::Kv => {
                let output = self.world.tierio(&["kv", "get", "model", name]).output().unwrap();
                output.status.success().then_some(output.stdout)
            }
            _ if self.is_directory() => {
                std::fs::read(self.world.root.join("origin").join(name)).ok()
            }
            _ => self.bucket.get(name).map(|bytes| bytes.to_vec()),
        }
    }

    /// Runs Python in the mount's directory, to its end.
    #[track_caller]
    fn python(&self, script: &str) -> String {
        succeed(python(&format!("{PRELUDE}{script}")).current_dir(&self.world.mnt))
    }

    /// Returns once the script has called `pause()`, which returns when its input is closed.
    #[track_caller]
    fn until_pause(&self, script: &str) -> Process {
        let mut command = python(&format!("{PRELUDE}{script}"));
        command.current_dir(&self.world.mnt).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut process, mut line) = (Process::start(&mut command), String::new());
        BufReader::new(process.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "paused\n", "the script has failed");
        process
    }
}

const PRELUDE: &str =
    "import ctypes, errno, fcntl, mmap, os, signal, subprocess, sys, threading, time
def pause():
    print('paused', flush=True)
    sys.stdin.read()
def fails(number, call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        assert error.errno == number, error
    else:
        raise AssertionError(f'{call.__name__}{arguments} did not fail')
def release_late(file, seconds):
    # The kernel releases a file with its last mapping. Python's own would keep a descriptor.
    libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p
    address = libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)
    threading.Timer(seconds, libc.munmap, [ctypes.c_void_p(address), 1]).start()
def read(path):
    with open(path, 'rb') as file:
        return file.read()
";

#[track_caller]
fn resume(mut paused: Process) {
    drop(paused.0.stdin.take());
    assert!(paused.finish().success());
}

/// Dropping a file hides what its close says.
fn close(file: File) -> io::Result<()> {
    Ok(nix::unistd::close(file.into_raw_fd())?)
}

fn write_and_close(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    io::Write::write_all(&mut file, bytes)?;
    close(file)
}
