//! The kernel's table of mounts, which of them this process serves, and bind mounts.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags};

pub const SUBTYPE: &str = "tierio";

/// A major and a minor number.
pub type DeviceNumber = (u32, u32);

static OWN_DEVICES: Mutex<Vec<DeviceNumber>> = Mutex::new(Vec::new());

/// Says that this process serves a mount, until it is dropped.
pub struct OwnMount(DeviceNumber);

impl OwnMount {
    pub fn register(device: DeviceNumber) -> Self {
        OWN_DEVICES.lock().push(device);
        Self(device)
    }
}

impl Drop for OwnMount {
    fn drop(&mut self) {
        // A newer mount may have the same number by now.
        OWN_DEVICES.lock().extract_if(.., |device| *device == self.0).next();
    }
}

pub fn is_own(device: DeviceNumber) -> bool {
    OWN_DEVICES.lock().contains(&device)
}

/// Whether the device is a tierio mount, or an overlay with a layer that is or may be in one.
pub fn may_lead_to_tierio(device: DeviceNumber) -> bool {
    let all = all();
    let ours = || all.iter().filter(|mounted| mounted.is_tierio());
    let may_be_ours =
        |layer: &PathBuf| layer.is_relative() || ours().any(|one| layer.starts_with(&one.path));
    // A container's root was there before any mount in it.
    let is_over_ours = |mounted: &Mounted| {
        mounted.path != Path::new("/") && mounted.layers.iter().any(may_be_ours)
    };
    all.iter()
        .any(|mounted| mounted.device == device && (mounted.is_tierio() || is_over_ours(mounted)))
}

#[derive(Debug, PartialEq)]
pub struct Mounted {
    pub path: PathBuf,
    pub device: DeviceNumber,
    pub kind: String,
    pub is_writable: bool,
    /// The lower layers of an overlay, spelled as they were given to `mount`.
    layers: Vec<PathBuf>,
}

impl Mounted {
    pub fn is_fuse(&self) -> bool {
        self.kind == "fuse" || self.kind.starts_with("fuse.")
    }

    pub fn is_tierio(&self) -> bool {
        self.kind.strip_prefix("fuse.") == Some(SUBTYPE)
    }

    /// Whether the mount's FUSE server has gone. This asks `statfs`, since `stat` could be answered
    /// from the kernel's cache.
    pub fn is_dead(&self) -> bool {
        let answer = || rustix::fs::statvfs(&self.path).err();
        self.is_fuse() && matches!(answer(), Some(Errno::NOTCONN | Errno::CONNABORTED))
    }
}

pub fn all() -> Vec<Mounted> {
    let table = std::fs::read("/proc/thread-self/mountinfo").unwrap_or_default();
    table.split(|&byte| byte == b'\n').filter_map(parse).collect()
}

/// The topmost mount at exactly `path`, which must be canonical.
pub fn find(path: &Path) -> Option<Mounted> {
    all().into_iter().rfind(|mounted| mounted.path == path)
}

/// Makes a bind mount, which needs Linux 5.12. It is read-only before it is attached, since a later
/// change would not reach its copies in other namespaces.
#[allow(unsafe_code)]
pub fn bind(source: &Path, target: &Path, is_writable: bool) -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = rustix::mount::open_tree(CWD, source, flags)?;
    let access = if is_writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
    let attr_set = access | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    // SAFETY: the descriptor is open, and the kernel only reads the path and the change.
    let outcome = unsafe {
        let (call, flags) = (libc::SYS_mount_setattr, libc::AT_EMPTY_PATH);
        libc::syscall(call, mount.as_raw_fd(), c"".as_ptr(), flags, &change, size_of_val(&change))
    };
    if outcome != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(rustix::mount::move_mount(&mount, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn parse(line: &[u8]) -> Option<Mounted> {
    let mut fields = line.split(|&byte| byte == b' ');
    let (major, minor) = str::from_utf8(fields.nth(2)?).ok()?.split_once(':')?;
    let device = (major.parse().ok()?, minor.parse().ok()?);
    let path = unescape(fields.nth(1)?);
    let is_writable = fields.next()?.starts_with(b"rw");
    let mut rest = fields.skip_while(|field| *field != b"-");
    let kind = String::from_utf8_lossy(rest.nth(1)?).into();
    let options = rest.nth(1)?.split(|&byte| byte == b',');
    let lower = options.filter_map(|option| {
        option.strip_prefix(b"lowerdir=").or(option.strip_prefix(b"lowerdir+="))
    });
    let layers =
        lower.flat_map(|list| list.split(|&byte| byte == b':')).filter(|one| !one.is_empty());
    Some(Mounted { path, device, kind, is_writable, layers: layers.map(unescape).collect() })
}

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        bytes.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_are_read_exactly() {
        let line = b"9 1 0:52 / /a\\040b\\134\xff rw shared:1 - fuse.tierio s3://b ro";
        let path = OsString::from_vec(b"/a b\\\xff".into()).into();
        let (device, kind) = ((0, 52), "fuse.tierio".into());
        assert_eq!(
            parse(line),
            Some(Mounted { path, device, kind, is_writable: true, layers: Vec::new() })
        );
    }
}
