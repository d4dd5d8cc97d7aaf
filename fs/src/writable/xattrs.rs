//! The rules for extended attributes that the kernel leaves to the file system.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::XattrFlags;
use rustix::io::Errno;
use tierio_types::error::Result;
use tierio_types::xattrs::{ACCESS_ACL, DEFAULT_ACL};
use tierio_writes::{Attempt, InodeId, Store};

/// Lists the names, each ending in a zero byte. Only root is shown those under `trusted.`.
pub async fn names(store: &dyn Store, inode: InodeId, is_root: bool) -> Result<Vec<u8>> {
    let xattrs = store.xattrs(inode).await?;
    let shown = xattrs
        .iter()
        .map(|(name, _)| name.as_bytes())
        .filter(|name| is_root || !name.starts_with(b"trusted."));
    Ok(shown.flat_map(|name| name.iter().copied().chain([0])).collect())
}

/// Sets an extended attribute, or removes it if `value` is `None`.
pub async fn set(
    store: &dyn Store,
    inode: InodeId,
    name: &OsStr,
    value: Option<&[u8]>,
    flags: XattrFlags,
    attempt: &Attempt,
) -> Result<()> {
    let is_there = store.xattrs(inode).await?.get(name).is_some();
    let is_acl = name == ACCESS_ACL || name == DEFAULT_ACL;
    match (is_there, value) {
        (true, _) if flags.contains(XattrFlags::CREATE) && !attempt.is_repeated => {
            Err(Errno::EXIST.into())
        }
        (false, None) if is_acl || attempt.is_repeated => Ok(()),
        (false, _) if value.is_none() || flags.contains(XattrFlags::REPLACE) => {
            Err(Errno::NODATA.into())
        }
        _ => store.set_xattr(inode, name, value).await,
    }
}
