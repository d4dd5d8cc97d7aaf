//! A file's version at a directory origin: its numbers and times, and the ways in which they mislead.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use chrono::{DateTime, Utc};
use tierio_transports::disk::mount_name;

use super::tree::classify;
use crate::error::{Error, Result};

/// Longer than a tick of the clock that stamps files, and than the even seconds of FAT.
const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);
/// Far longer than the kernel leaves a page dirty.
const MAY_BE_DIRTY_FOR: Duration = Duration::from_secs(3600);
/// NFS, Lustre, CIFS, SMB2, CephFS, GPFS and BeeGFS, whose files are the same for all their clients.
const SHARED_SYSTEMS: [u32; 7] =
    [0x6969, 0x0bd0_0bd0, 0xff53_4d42, 0xfe53_4d42, 0x00c3_6400, 0x4750_4653, 0x1983_0326];
const AFTER_IMAGE: char = '|';

pub fn version_tag(file: &Metadata) -> String {
    let (mtime, ctime) = ((file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec()));
    format!("{} {} {}.{} {}.{}", file.ino(), file.size(), mtime.0, mtime.1, ctime.0, ctime.1)
}

/// A new name, link, mode or owner changes only the ctime, which comes last in a tag.
pub fn same_content(old_tag: &str, new_tag: &str) -> bool {
    let [old, new] = [old_tag, new_tag].map(|tag| tag.rsplit_once(' ').map_or(tag, |cut| cut.0));
    old == new
}

pub fn tag_in(image: Option<&str>, file: &Metadata) -> String {
    let tag = version_tag(file);
    image.map_or(tag.clone(), |image| format!("{image}{AFTER_IMAGE}{tag}"))
}

pub fn image_in(tag: &str) -> Option<&str> {
    tag.split_once(AFTER_IMAGE).map(|(image, _)| image)
}

pub fn is_coarse(file: &Metadata) -> bool {
    file.ctime_nsec() == 0
}

/// Names the mounted image that a file is in. A build that fixes its times gives two images the same
/// numbers, and even the same UUID, so only the mounting tells them apart.
pub fn image_of(file: &File, nonce: u64) -> Option<String> {
    file.metadata().ok().filter(is_coarse)?;
    let kind = rustix::fs::fstatfs(file).ok().and_then(|system| system.f_type.try_into().ok());
    let is_shared = kind.is_some_and(|kind: u32| SHARED_SYSTEMS.contains(&kind));
    (!is_shared).then(|| mount_name(file).unwrap_or_else(|| format!("{nonce:x}")))
}

pub fn require_unchanged(file: &File, tag: &str) -> Result<Metadata> {
    let metadata = file.metadata().map_err(classify)?;
    let own = tag.rsplit(AFTER_IMAGE).next();
    if own == Some(&version_tag(&metadata)) { Ok(metadata) } else { Err(Error::Changed) }
}

/// Returns once any further write to the file is sure to give it another version.
pub fn settle(file: &File, tag: &str) -> Result<()> {
    let metadata = require_unchanged(file, tag)?;
    let nanoseconds = metadata.ctime_nsec().try_into().unwrap_or_default();
    let changed = DateTime::from_timestamp(metadata.ctime(), nanoseconds).unwrap_or_default();
    let age = (Utc::now() - changed).to_std().ok();
    if let Some(age) = age {
        // A change within the tick of the last one would get the same time.
        let tick = if is_coarse(&metadata) { COARSE_TICK } else { FINE_TICK };
        std::thread::sleep(tick.saturating_sub(age));
    }
    // A write through a mapping is dated only if its page was clean.
    if age.is_none_or(|age| age < MAY_BE_DIRTY_FOR) {
        let _ = file.sync_data();
    }
    Ok(())
}
