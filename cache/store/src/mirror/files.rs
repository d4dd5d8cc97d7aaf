//! The two files of a mirror or a pack. Every call here blocks.

use std::fs::{File, OpenOptions};
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use lru::LruCache;
use parking_lot::Mutex;
use tierio_io::anchor::Anchor;
use tierio_io::descriptor_limit;
use tierio_io::disk::open_direct;
use tierio_types::clock::now_ms;
use tierio_types::object::{Object, ObjectId};
use tokio_util::sync::CancellationToken;

use super::format::{self, Map, Stamp};
use super::pack_format::{self, PackMap};
use super::packs::PackProgress;
use super::resident::PageCacheState;

const MAX_OPEN_MIRRORS: usize = 128;
const DATA: &str = "data";
const MAP: &str = "map";

/// One attempt at caching an object. A later attempt has another serial and so other files, which
/// is why removing these can never race with making those.
pub struct Mirror {
    pub object: Object,
    /// This is set for a pack, whose object is only an id and holds no bytes.
    pub pack: Option<Box<PackProgress>>,
    pub serial: u64,
    life: Mutex<Life>,
    removal: OnceLock<CancellationToken>,
    pub verifying: tokio::sync::Mutex<()>,
    pub residence: tokio::sync::Mutex<PageCacheState>,
}

#[derive(PartialEq)]
enum Life {
    Planned,
    Created,
    Removed,
}

impl Mirror {
    pub fn planned(object: Object) -> Arc<Self> {
        Self::new(object, fastrand::u64(..), Life::Planned).into()
    }

    pub fn planned_pack() -> Arc<Self> {
        let id = ObjectId(fastrand::u128(..).to_le_bytes());
        Self::of_pack(id, fastrand::u64(..), Life::Planned, pack_format::HEADER_BYTES).into()
    }

    fn of_pack(id: ObjectId, serial: u64, life: Life, listed_bytes: u32) -> Self {
        let object = Object { id, size: 0, name: "a pack of small files".into() };
        Self { pack: Some(PackProgress::at(listed_bytes)), ..Self::new(object, serial, life) }
    }

    /// Fires once the mirror's files are gone from the disk.
    pub fn removal(&self) -> &CancellationToken {
        self.removal.get_or_init(CancellationToken::new)
    }

    fn new(object: Object, serial: u64, life: Life) -> Self {
        let (pack, removal, verifying, residence) = Default::default();
        Self { object, pack, serial, life: Mutex::new(life), removal, verifying, residence }
    }
}

pub struct OpenMirror {
    pub data: Arc<File>,
    pub map: File,
    /// A read-only descriptor of the data file, which clients are given.
    pub read_only: OnceLock<Arc<File>>,
}

/// What a start finds on the disk.
pub enum ScannedMirrors {
    Mirror {
        mirror: Arc<Mirror>,
        map: Box<Map>,
        data: io::Result<std::fs::Metadata>,
    },
    /// `is_whole` says that no entry has been lost from the map's end.
    Pack {
        pack: Arc<Mirror>,
        map: PackMap,
        is_whole: bool,
    },
    Unreadable,
}

pub struct MirrorFiles {
    root: Anchor,
    open: Mutex<LruCache<u64, Arc<OpenMirror>>>,
}

impl MirrorFiles {
    pub fn new(root: Anchor) -> Self {
        // An open mirror takes up to three descriptors. Together they get a quarter of the limit.
        let count = NonZeroUsize::new((descriptor_limit() / 12).min(MAX_OPEN_MIRRORS));
        Self { root, open: Mutex::new(LruCache::new(count.unwrap_or(NonZeroUsize::MIN))) }
    }

    fn path(&self, mirror: &Mirror, extension: &str) -> PathBuf {
        let id = mirror.object.id.to_string();
        self.root.path().join(&id[..2]).join(format!("{id}-{:016x}.{extension}", mirror.serial))
    }

    /// The mirror's files if they are open. Unlike the other calls, this does not block.
    pub fn already_open(&self, mirror: &Mirror) -> Option<Arc<OpenMirror>> {
        self.open.lock().get(&mirror.serial).cloned()
    }

    /// Makes the files the first time.
    pub fn open(&self, mirror: &Mirror) -> io::Result<Arc<OpenMirror>> {
        let mut life = mirror.life.lock();
        if let Some(open) = self.already_open(mirror) {
            return Ok(open);
        }
        let map = self.create_and_open_map(mirror, &mut life)?;
        let (mut options, path) = (File::options(), self.path(mirror, DATA));
        let options = options.read(true).write(true);
        let data =
            if mirror.pack.is_some() { options.open(path) } else { open_direct(options, &path) }?;
        let open = Arc::new(OpenMirror { data: Arc::new(data), map, read_only: OnceLock::new() });
        let _closed_outside_the_lock = self.open.lock().push(mirror.serial, open.clone());
        Ok(open)
    }

    /// Opens only the map, since opening the data file would void the checks of its cached pages.
    pub fn open_map(&self, mirror: &Mirror) -> io::Result<File> {
        self.create_and_open_map(mirror, &mut mirror.life.lock())
    }

    fn create_and_open_map(&self, mirror: &Mirror, life: &mut Life) -> io::Result<File> {
        match life {
            Life::Removed => return Err(io::ErrorKind::NotFound.into()),
            Life::Planned => self.create(mirror).inspect_err(|_| self.unlink(mirror))?,
            Life::Created => {}
        }
        *life = Life::Created;
        File::options().write(true).open(self.path(mirror, MAP))
    }

    /// The data comes first, so that a map without it is damage and not an interrupted start.
    fn create(&self, mirror: &Mirror) -> io::Result<()> {
        let data = self.path(mirror, DATA);
        data.parent().map(std::fs::create_dir_all).transpose()?;
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(0o600);
        options.open(data)?.set_len(mirror.object.size)?;
        let header = match mirror.pack {
            Some(_) => pack_format::header(mirror.object.id, now_ms()),
            None => format::header(&mirror.object, now_ms()),
        };
        options.open(self.path(mirror, MAP))?.write_all_at(&header, 0)
    }

    /// Moves the file at `data` here, as a new mirror with these checksums.
    pub fn adopt(&self, object: Object, data: &Path, sums: &[u64]) -> io::Result<Arc<Mirror>> {
        let mirror = Arc::new(Mirror::new(object, fastrand::u64(..), Life::Created));
        let place = self.path(&mirror, DATA);
        place.parent().map(std::fs::create_dir_all).transpose()?;
        std::fs::rename(data, place)?;
        let map = format::whole_map(&mirror.object, now_ms(), sums);
        std::fs::write(self.path(&mirror, MAP), map).inspect_err(|_| self.unlink(&mirror))?;
        Ok(mirror)
    }

    /// As [`Self::adopt`], but takes the data file of `old`, which is removed.
    pub fn hand_over(&self, old: &Mirror, object: Object, sums: &[u64]) -> io::Result<Arc<Mirror>> {
        *old.life.lock() = Life::Removed;
        let _ = std::fs::remove_file(self.path(old, MAP));
        let adopted = self.adopt(object, &self.path(old, DATA), sums);
        self.remove(old);
        adopted
    }

    /// The data file as the kernel should have it, if it is as it was when stamped.
    pub fn open_unchanged(&self, mirror: &Mirror, stamp: Stamp) -> io::Result<Option<File>> {
        let file = File::open(self.path(mirror, DATA))?;
        let metadata = file.metadata()?;
        Ok((metadata.len() == mirror.object.size && Stamp::of(&metadata) == stamp).then_some(file))
    }

    /// Closes the files, so that the next use reopens them and notices if they have changed.
    pub fn close(&self, mirror: &Mirror) {
        let _closed_outside_the_lock = self.open.lock().pop(&mirror.serial);
    }

    pub fn remove(&self, mirror: &Mirror) {
        let mut life = mirror.life.lock();
        *life = Life::Removed;
        self.close(mirror);
        self.unlink(mirror);
        mirror.removal().cancel();
    }

    fn unlink(&self, mirror: &Mirror) {
        unlink_both(&self.path(mirror, MAP));
    }

    /// Reports every mirror and pack, and removes files of ours that belong to none.
    pub fn scan(&self, mut report: impl FnMut(ScannedMirrors)) -> io::Result<()> {
        for folder in self.root.path().read_dir()? {
            let Ok(files) = folder?.path().read_dir() else { continue };
            for path in files.flatten().map(|file| file.path()) {
                let Some(serial) = serial_in(&path) else { continue };
                let is_orphan = || matches!(path.with_extension(MAP).try_exists(), Ok(false));
                let is_empty = || path.metadata().is_ok_and(|found| found.len() == 0);
                match path.extension().and_then(|extension| extension.to_str()) {
                    // Left by a crash between making the map and writing its header.
                    Some(MAP) if is_empty() => unlink_both(&path),
                    Some(MAP) => report(self.recover(&path, serial).unwrap_or_else(|| {
                        unlink_both(&path);
                        ScannedMirrors::Unreadable
                    })),
                    Some(DATA) if is_orphan() => drop(std::fs::remove_file(&path)),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn recover(&self, path: &Path, serial: u64) -> Option<ScannedMirrors> {
        let (bytes, data) = (std::fs::read(path).ok()?, path.with_extension(DATA).metadata());
        let in_place = |one: Mirror| (self.path(&one, MAP) == path).then(|| Arc::new(one));
        let Some(map) = pack_format::parse(&bytes) else {
            let map = format::parse(&bytes)?;
            let mirror = in_place(Mirror::new(map.object.clone(), serial, Life::Created))?;
            return Some(ScannedMirrors::Mirror { mirror, map: map.into(), data });
        };
        let pack =
            data.ok().and(in_place(Mirror::of_pack(map.id, serial, Life::Created, map.end)))?;
        let is_whole = map.end as usize == bytes.len();
        if !is_whole {
            // Otherwise the same damage would be found at every start.
            let _ = self.open_map(&pack).and_then(|file| file.set_len(map.end.into()));
        }
        Some(ScannedMirrors::Pack { pack, map, is_whole })
    }
}

/// The map goes first: data without one is only swept away, and not counted as damage.
fn unlink_both(map: &Path) {
    let _ = (std::fs::remove_file(map), std::fs::remove_file(map.with_extension(DATA)));
}

fn serial_in(path: &Path) -> Option<u64> {
    let (id, serial) = path.file_stem()?.to_str()?.split_once('-')?;
    (id.len() == 32 && serial.len() == 16).then(|| u64::from_str_radix(serial, 16).ok())?
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tierio_io::arena::Arena;
    use tierio_io::disk::DiskIo;
    use tierio_types::load::Load;
    use tierio_types::object::BLOCK_BYTES;

    use super::*;
    use crate::memory::Memory;
    use crate::mirror::{Mirrors, cost};

    #[tokio::test(flavor = "multi_thread")]
    async fn no_block_takes_the_room_of_a_mirror_that_is_still_being_removed() {
        let [old, new] = [1, 2].map(|id| Object {
            id: ObjectId([id; 16]),
            size: 2 * BLOCK_BYTES as u64,
            name: id.to_string(),
        });
        let (folder, io) = (tempfile::tempdir().unwrap(), DiskIo::on_ring_or_threads());
        let memory = Arc::new(Memory::new(Arena::new(32 << 20).unwrap()));
        let root = Anchor::open(folder.path()).unwrap();
        let mirrors = Mirrors::recover(root, |_| cost(&old), 0, io, memory.clone(), Arc::default());
        let (mirrors, block) = (mirrors.unwrap(), Arc::new(memory.allocate(BLOCK_BYTES).await));
        assert!(mirrors.write(&old, 0, block.clone(), &Load::new(true)).await);

        let mirror = mirrors.index.lock().remove(old.id).unwrap().mirror;
        let load = Load::new(true);
        let mut write = std::pin::pin!(mirrors.write(&new, 0, block, &load));
        assert!(tokio::time::timeout(Duration::from_millis(200), &mut write).await.is_err());
        mirrors.files.remove(&mirror);
        assert!(write.await);
    }
}
