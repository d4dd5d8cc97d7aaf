//! What an origin allows and how it tells versions apart. Nothing here makes a request.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use tierio_origin::sink::{OriginSink, is_temporary};
use tierio_types::entry::MAX_NAME_BYTES;
use tierio_types::error::{Error, Result};

use super::Link;

impl Link {
    pub(super) fn sink(&self) -> Result<&dyn OriginSink> {
        self.origin.sink().ok_or_else(|| Errno::ROFS.into())
    }

    pub fn is_writable(&self) -> bool {
        self.origin.sink().is_some()
    }

    /// Whether the origin keeps attributes, real directories and links.
    pub fn is_file_system(&self) -> bool {
        self.origin.sink().is_some_and(|sink| sink.object_store().is_none())
    }

    /// Whether the origin can hold something at `path`.
    pub fn check_name(&self, path: &Path) -> Result<()> {
        match path.file_name().unwrap_or_default() {
            name if name.len() > MAX_NAME_BYTES => Err(Errno::NAMETOOLONG.into()),
            name if is_temporary(name) => {
                Err(Error::refused(Errno::INVAL, "the name is reserved for unfinished uploads"))
            }
            _ => self.sink()?.check_name(path),
        }
    }

    pub fn max_file_bytes(&self) -> u64 {
        self.origin.sink().map_or(0, OriginSink::max_file_bytes)
    }

    /// Whether two versions of a file differ in no more than names and attributes.
    pub fn same_content(&self, old_tag: &str, new_tag: &str) -> bool {
        self.origin.sink().map_or(old_tag == new_tag, |sink| sink.same_content(old_tag, new_tag))
    }

    /// Whether two tags are of one version, even if its cached bytes do not hold for both.
    pub fn same_version(&self, old_tag: &str, new_tag: &str) -> bool {
        self.origin.sink().map_or(old_tag == new_tag, |sink| sink.same_version(old_tag, new_tag))
    }

    /// Returns `NAME.REASON-ID` beside `path`, or further up if the key would be too long there.
    pub fn aside_path(&self, path: &Path, reason: &str, id: u64) -> PathBuf {
        let ending = format!(".{reason}-{id:016x}");
        let name_room = |directory| self.sink().map_or(0, |sink| sink.name_room(directory));
        let directory = path.ancestors().skip(1).find(|one| name_room(one) > ending.len());
        let directory = directory.unwrap_or(Path::new(""));
        let name = path.file_name().unwrap_or_default();
        let room = name_room(directory).saturating_sub(ending.len()).min(name.len());
        let cut = name.to_str().map_or(room, |name| name.floor_char_boundary(room));
        directory.join(OsStr::from_bytes(&[&name.as_bytes()[..cut], ending.as_bytes()].concat()))
    }
}
