//! Mountpoints as the kernel lists them, and the two ways to unmount one.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::io::Errno;
use rustix::mount::UnmountFlags;

const SUBTYPE: &str = "tierio";

/// fuser passes its own `Subtype` to fusermount only, so root's mounts would lack it.
pub(crate) fn subtype() -> fuser::MountOption {
    fuser::MountOption::CUSTOM(format!("subtype={SUBTYPE}"))
}

#[derive(Debug, PartialEq)]
pub struct Mounted {
    pub path: PathBuf,
    /// `MAJOR:MINOR`.
    pub device: String,
    pub kind: String,
    pub is_writable: bool,
}

impl Mounted {
    pub fn is_fuse(&self) -> bool {
        self.kind == "fuse" || self.kind.starts_with("fuse.")
    }

    pub fn is_tierio(&self) -> bool {
        self.kind.strip_prefix("fuse.") == Some(SUBTYPE)
    }

    /// Its server has gone. `stat` could be answered from the kernel's cache, but `statfs` cannot.
    pub fn is_dead(&self) -> bool {
        let answer = || rustix::fs::statvfs(&self.path).err();
        self.is_fuse() && matches!(answer(), Some(Errno::NOTCONN | Errno::CONNABORTED))
    }
}

pub fn all() -> Vec<Mounted> {
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    table.split(|&byte| byte == b'\n').filter_map(parse).collect()
}

/// The topmost mount at exactly `path`, which must be canonical.
pub fn find(path: &Path) -> Option<Mounted> {
    all().into_iter().rfind(|mounted| mounted.path == path)
}

fn parse(line: &[u8]) -> Option<Mounted> {
    let mut fields = line.split(|&byte| byte == b' ');
    let device = String::from_utf8_lossy(fields.nth(2)?).into();
    let path = unescape(fields.nth(1)?);
    let is_writable = fields.next()?.starts_with(b"rw");
    let kind = String::from_utf8_lossy(fields.skip_while(|field| *field != b"-").nth(1)?).into();
    Some(Mounted { path, device, kind, is_writable })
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

#[derive(Clone, Copy, PartialEq)]
pub enum IfBusy {
    Fail,
    /// The mount leaves the tree at once, and lasts for those who have files open.
    Detach,
}

pub fn unmount(path: &Path, if_busy: IfBusy) -> io::Result<()> {
    let detach = if_busy == IfBusy::Detach;
    let flags = if detach { UnmountFlags::DETACH } else { UnmountFlags::empty() };
    match rustix::mount::unmount(path, flags | UnmountFlags::NOFOLLOW) {
        Err(Errno::PERM) => {}
        other => return Ok(other?),
    }
    let run = |helper: &str| {
        let mut command = Command::new(helper);
        command.env("LC_ALL", "C").arg(if detach { "-uz" } else { "-u" }).arg("--").arg(path);
        command.stdin(Stdio::null()).output()
    };
    let output = run("fusermount3").or_else(|_| run("fusermount"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    match output.status.success() {
        true => Ok(()),
        false if complaint.contains("busy") => Err(Errno::BUSY.into()),
        false => Err(io::Error::other(complaint.trim().replace('\n', " "))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_are_read_exactly() {
        let line = b"9 1 0:52 / /a\\040b\\134\xff rw shared:1 - fuse.tierio s3://b ro";
        let path = OsString::from_vec(b"/a b\\\xff".into()).into();
        let (device, kind) = ("0:52".into(), "fuse.tierio".into());
        assert_eq!(parse(line), Some(Mounted { path, device, kind, is_writable: true }));
    }
}
