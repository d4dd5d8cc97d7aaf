//! What `/proc` says of a process that closes a file. The kernel's request says nothing.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, Mode, OFlags, StatxFlags};

/// From the kernel's `include/linux/sched.h`.
const PF_EXITING: u64 = 0x4;
const PF_SIGNALED: u64 = 0x400;
const SIGNAL_BITS: u64 = 0x7f;
/// A thread that has sent its request goes to sleep within these.
const LOOKS_AT_A_RUNNING_THREAD: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// Also for one that cannot be seen.
    Running,
    Exiting,
    Killed,
}

/// One read into a fixed buffer, since this is on the path of every file.
fn with_text<T>(path: String, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let mut buffer = [0; 1024];
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let len = rustix::io::read(file, &mut buffer).ok()?;
    parse(&String::from_utf8_lossy(&buffer[..len]))
}

pub fn process_of(thread: u32) -> u32 {
    let parse = |status: &str| status.split_once("\nTgid:")?.1.lines().next()?.trim().parse().ok();
    with_text(format!("/proc/{thread}/status"), parse).unwrap_or(thread)
}

pub fn fate(thread: u32) -> Fate {
    for _ in 0..LOOKS_AT_A_RUNNING_THREAD {
        match with_text(format!("/proc/{thread}/task/{thread}/stat"), |stat| Some(fate_in(stat))) {
            Some(None) => std::thread::yield_now(),
            known => return known.flatten().unwrap_or(Fate::Running),
        }
    }
    Fate::Killed
}

/// Gives `None` if it is too early to tell.
fn fate_in(stat: &str) -> Option<Fate> {
    // The fields are numbered as in proc_pid_stat(5). The second, the name, may hold anything.
    let fields: Vec<_> = stat.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
    let field =
        |number: usize| fields.get(number - 3).and_then(|text| text.parse().ok()).unwrap_or(0);
    let (flags, is_seen_asleep, exit_code): (u64, _, _) = (field(9), field(35) != 0, field(52));
    match () {
        () if flags & PF_EXITING == 0 => Some(Fate::Running),
        () if exit_code & SIGNAL_BITS != 0 => Some(Fate::Killed),
        // An ordinary exit also ends the process's other threads with a signal.
        () if flags & PF_SIGNALED == 0 || exit_code != 0 || is_seen_asleep => Some(Fate::Exiting),
        () if fields.first() == Some(&"R") => None,
        // The node may not see the exit code, and half a file would be worse than none.
        () => Some(Fate::Killed),
    }
}

/// A file as other processes see it.
#[derive(Clone, Copy, PartialEq)]
pub struct FileId {
    pub device: (u32, u32),
    pub inode: u64,
}

/// Whether the thread still has the file open for writing. One with more than `limit` descriptors
/// is taken not to.
pub fn has_descriptor(thread: u32, file: FileId, limit: usize) -> bool {
    let search = || {
        let path = format!("/proc/{thread}/fd");
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = rustix::fs::open(&path, flags, Mode::empty()).ok()?;
        // Linux 6.2 and later give their number as the size.
        usize::try_from(rustix::fs::fstat(&folder).ok()?.st_size).ok().filter(|&n| n <= limit)?;
        let mut names = Dir::read_from(&folder).ok()?.flatten().take(limit.saturating_add(2));
        names.find(|name| {
            // That asks no file system, not even this one.
            let target = rustix::fs::statx(
                &folder,
                name.file_name(),
                AtFlags::STATX_DONT_SYNC,
                StatxFlags::INO,
            );
            let id = |t: rustix::fs::Statx| FileId {
                device: (t.stx_dev_major, t.stx_dev_minor),
                inode: t.stx_ino,
            };
            let link =
                || Path::new(&path).join(&*name.file_name().to_string_lossy()).symlink_metadata();
            target.map(id) == Ok(file)
                && link().is_ok_and(|link| link.mode() & Mode::WUSR.bits() != 0)
        })
    };
    search().is_some()
}

/// Whether the thread can still write to the file through a mapping.
pub fn has_mapping(thread: u32, FileId { device: (major, minor), inode }: FileId) -> bool {
    let maps = std::fs::read(format!("/proc/{thread}/maps")).unwrap_or_default();
    let file = format!(" {major:02x}:{minor:02x} {inode} ");
    let is_shared_and_writable =
        |line: &str| matches!(line.split(' ').nth(1), Some("rw-s" | "-w-s" | "rwxs"));
    String::from_utf8_lossy(&maps)
        .lines()
        .any(|line| line.contains(&file) && is_shared_and_writable(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fate_with(state: &str, flags: u64, is_seen_asleep: bool, exit_code: u64) -> Option<Fate> {
        let zeros = |count| " 0".repeat(count);
        let asleep = u8::from(is_seen_asleep);
        fate_in(&format!(
            "7 (a) R b) {state}{} {flags}{} {asleep}{} {exit_code}\n",
            zeros(5),
            zeros(25),
            zeros(16)
        ))
    }

    #[test]
    fn a_kill_is_told_from_an_exit_and_assumed_where_that_is_hidden() {
        let by_signal = PF_EXITING | PF_SIGNALED;
        assert_eq!(fate_with("S", 0, true, 0), Some(Fate::Running));
        assert_eq!(fate_with("D", by_signal, true, 9), Some(Fate::Killed));
        assert_eq!(fate_with("D", by_signal, true, 0), Some(Fate::Exiting));
        assert_eq!(fate_with("D", PF_EXITING, false, 1 << 8), Some(Fate::Exiting));
        assert_eq!(fate_with("R", by_signal, false, 0), None);
        assert_eq!(fate_with("D", by_signal, false, 0), Some(Fate::Killed));
    }
}
