//! Telling one mounted file system from another where their files' numbers and times agree.

use std::os::fd::AsFd;

use rustix::fs::{AtFlags, StatxFlags};

/// The kernel's `STATX_MNT_ID_UNIQUE`.
const UNIQUE_MOUNT_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);

/// A name for the mount that `file` is in. Unlike a device's number, it is never given to another.
/// `None` before Linux 6.8.
pub fn mount_name(file: impl AsFd) -> Option<String> {
    let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, UNIQUE_MOUNT_ID).ok()?;
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let is_unique = status.stx_mask & UNIQUE_MOUNT_ID.bits() != 0;
    is_unique.then(|| format!("{}/{}", boot.trim(), status.stx_mnt_id))
}
