//! Conversions from the kernel's flags and numbers to the store's types.

use chrono::{DateTime, Utc};
use fuser::{Errno, LockOwner, Owner, TimeOrNow};
use rustix::fs::OFlags;
use tierio_types::entry::Access;
use tierio_writes::{Creation, Intent};

use super::locks::{FileLock, LockMode};
use crate::callers::Caller;

pub const MODE_BITS: u32 = 0o7777;
/// `F_RDLCK`, `F_WRLCK` and `F_UNLCK`, by their numbers.
const LOCK_MODES: [LockMode; 3] = [LockMode::Shared, LockMode::Exclusive, LockMode::Unlocked];

pub fn creation(mode: u32, umask: u32, Owner { uid, gid }: Owner) -> Creation {
    Creation {
        access: Access { mode: (mode & MODE_BITS) as u16, uid, gid },
        umask: (umask & 0o777) as u16,
    }
}

pub fn open_flags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags.cast_unsigned())
}

pub fn intent(flags: OFlags, caller: Caller) -> Intent {
    Intent {
        reads: !flags.contains(OFlags::WRONLY),
        writes: flags.intersects(OFlags::WRONLY | OFlags::RDWR),
        truncates: flags.contains(OFlags::TRUNC),
        thread: caller.thread,
    }
}

/// Converts a time, clamping it to the 260,000 years or so that `DateTime` covers.
pub fn time(time: TimeOrNow) -> DateTime<Utc> {
    let TimeOrNow::SpecificTime(time) = time else { return Utc::now() };
    time.clamp(DateTime::<Utc>::MIN_UTC.into(), DateTime::<Utc>::MAX_UTC.into()).into()
}

pub fn lock(
    owner: LockOwner,
    (first, last): (u64, u64),
    kind: i32,
    pid: u32,
) -> Result<FileLock, Errno> {
    let mode = usize::try_from(kind).ok().and_then(|kind| LOCK_MODES.get(kind).copied());
    Ok(FileLock {
        owner: owner.0,
        is_flock: false,
        mode: mode.ok_or(Errno::EINVAL)?,
        first,
        last,
        pid,
    })
}

pub fn lock_kind(mode: LockMode) -> i32 {
    (0..).zip(LOCK_MODES).find(|(_, one)| *one == mode).map_or(0, |(kind, _)| kind)
}
