pub mod bucket;
pub mod certificates;
pub mod device;
pub mod disk;
pub mod server;
mod watched;
pub mod weights;
pub mod world;

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

pub use bucket::Bucket;
pub use server::{Fault, Server};
pub use watched::Watched;
pub use world::World;

pub const MIB: usize = 1 << 20;
/// Tells a hang from a slow machine. No test measures speed.
const HANG: Duration = Duration::from_secs(90);

pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn repository() -> &'static Path {
    env!("CARGO_MANIFEST_DIR").as_ref()
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < HANG, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

#[track_caller]
pub fn assert_holds(path: &Path, expected: &[u8]) {
    let actual = std::fs::read(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    assert_eq!(actual.len(), expected.len(), "the size of {path:?}");
    assert!(actual == expected, "{path:?} has wrong bytes");
}

pub fn errno<T>(result: io::Result<T>) -> Option<Errno> {
    Errno::from_io_error(&result.err()?)
}

pub fn read_at(file: &File, offset: usize, len: usize) -> io::Result<Vec<u8>> {
    // Aligned, so that it also serves a file opened with `O_DIRECT`.
    let mut room = vec![0; len + 4096];
    let start = room.as_ptr().align_offset(4096);
    let count = file.read_at(&mut room[start..start + len], offset as u64)?;
    Ok(room[start..start + count].into())
}

pub fn open_direct(path: &Path) -> io::Result<File> {
    let direct = rustix::fs::OFlags::DIRECT.bits().cast_signed();
    File::options().read(true).custom_flags(direct).open(path)
}

fn drop_pages(path: &Path) {
    for path in if path.is_dir() { files_under(path) } else { vec![path.into()] } {
        rustix::fs::fadvise(File::open(path).unwrap(), 0, None, rustix::fs::Advice::DontNeed)
            .unwrap();
    }
}

pub fn names_in(directory: &Path) -> Vec<String> {
    let entries = directory.read_dir().unwrap_or_else(|error| panic!("{directory:?}: {error}"));
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let paths = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

pub fn write(path: &Path, bytes: &[u8]) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, bytes).unwrap();
}

/// A KV file is then a value. After a mere close, its writer may still open the draft.
pub fn write_and_sync(path: &Path, bytes: &[u8]) {
    let file = File::create(path).unwrap();
    file.write_all_at(bytes, 0).and_then(|()| file.sync_all()).unwrap();
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let program = command.get_program().to_owned();
    let output = command.output().unwrap_or_else(|e| panic!("{program:?}: {e}; use `make test`"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    let arguments: Vec<_> = command.get_args().collect();
    assert!(output.status.success(), "{program:?} {arguments:?}: {}\n{stderr}", output.status);
    String::from_utf8_lossy(&output.stdout).into()
}

/// For the rest of this test's thread, and all that it starts.
pub fn forbid_io_uring() {
    let denied = [(nix::libc::SYS_io_uring_setup, vec![])].into();
    let refusal = SeccompAction::Errno(nix::libc::EPERM.cast_unsigned());
    let machine = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(denied, SeccompAction::Allow, refusal, machine).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

/// Gives the rest of this test's thread, and all that it starts, a network with only loopback.
/// Every port there is the test's own.
pub fn isolate_network() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    succeed(Command::new("ip").args(["link", "set", "lo", "up"]));
}

pub fn python(script: &str) -> Command {
    let mut command = Command::new("python3");
    command.args(["-c", script]);
    command
}

/// Through a mapping in another process, since a failed fault is a `SIGBUS`.
pub fn read_mapped(path: &Path) -> Vec<u8> {
    let script = "import mmap, sys\n\
                  file = open(sys.argv[1], 'rb')\n\
                  sys.stdout.buffer.write(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:])";
    let output = python(script).arg(path).output().unwrap();
    assert!(output.status.success(), "mapping {path:?}: {}", output.status);
    output.stdout
}

/// A child that does not outlive its test.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let program = command.get_program().to_owned();
        Self(command.spawn().unwrap_or_else(|e| panic!("{program:?}: {e}; use `make test`")))
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    /// The text of one of its files in `/proc`.
    pub fn describe(&self, file: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{file}", self.0.id())).unwrap()
    }

    /// Whether `SIGINT` would no longer simply end it.
    pub fn handles_interrupts(&self) -> bool {
        let status = self.describe("status");
        let masks = status.lines().filter_map(|line| line.split_once(":\t"));
        let mut masks = masks.filter(|(name, _)| ["SigBlk", "SigCgt"].contains(name));
        masks.any(|(_, mask)| u64::from_str_radix(mask, 16).unwrap() & 2 != 0)
    }

    #[track_caller]
    pub fn finish(&mut self) -> ExitStatus {
        eventually("the process ends", || !self.is_running());
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
