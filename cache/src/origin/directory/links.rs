//! Following a link without entering a mount of tierio's.
//!
//! A lookup there may be the very one that the node is answering. The kernel would then make the node
//! wait for itself, and not even `kill -9` ends that.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};

/// As the kernel's.
const MAX_LINKS: usize = 40;
const WITHOUT_OPENING: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Where an absolute `path` leads and what is there, unless that is nowhere or through such a mount.
pub fn follow(path: &Path) -> Option<(PathBuf, Metadata)> {
    let root = || rustix::fs::open("/", WITHOUT_OPENING, Mode::empty()).ok().map(File::from);
    let (mut level, mut reached, mut rest) = (root()?, PathBuf::from("/"), path.to_owned());
    let mut links = 0;
    while let Some(component) = rest.components().next() {
        let mut after: PathBuf = rest.components().skip(1).collect();
        if component == Component::RootDir {
            (level, reached) = (root()?, "/".into());
        } else {
            let name = component.as_os_str();
            let next =
                File::from(rustix::fs::openat(&level, name, WITHOUT_OPENING, Mode::empty()).ok()?);
            let device = device_of(&next)?;
            if Some(device) != device_of(&level) && is_tierio(device) {
                return None;
            }
            if next.metadata().ok()?.is_symlink() {
                links += 1;
                let target = rustix::fs::readlinkat(&next, "", Vec::new()).ok();
                let target = target.filter(|_| links <= MAX_LINKS)?;
                after = Path::new(OsStr::from_bytes(target.as_bytes())).join(after);
            } else {
                level = next;
                match component {
                    Component::Normal(name) => reached.push(name),
                    Component::ParentDir => drop(reached.pop()),
                    _ => {}
                }
            }
        }
        rest = after;
    }
    Some((reached, level.metadata().ok()?))
}

/// From what the kernel remembers, so the file system is not asked.
fn device_of(file: &File) -> Option<(u32, u32)> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = rustix::fs::statx(file, "", flags, StatxFlags::empty()).ok()?;
    Some((status.stx_dev_major, status.stx_dev_minor))
}

fn is_tierio((major, minor): (u32, u32)) -> bool {
    let device = format!("{major}:{minor}");
    let table = std::fs::read("/proc/thread-self/mountinfo").unwrap_or_default();
    String::from_utf8_lossy(&table)
        .lines()
        .any(|line| line.split(' ').nth(2) == Some(&device) && line.contains(" - fuse.tierio "))
}
