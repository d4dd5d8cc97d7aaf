//! Small files, which lie end to end in *packs*.
//!
//! A mirror costs two inodes, two pages and a sync, and a start has to read each one's map. For a
//! dataset of a million files that is most of the work. A pack has the same two files as a mirror,
//! and takes the same place in the budget and in the order of eviction, but holds thousands of
//! objects. It goes whole, once none of them has been used for longest. A pinned file is therefore
//! given a mirror of its own.
//!
//! Packs are read and written through the page cache, which merges neighbours into larger requests.

use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{Advice, FallocateFlags};
use rustix::io::ReadWriteFlags;
use tierio_io::arena::Buffer;
use tierio_types::load::Load;
use tierio_types::object::{Block, Object, ObjectId};

use super::files::Mirror;
use super::pack_format::{self, PackEntry};
use super::{Mirrors, format};

/// How far a pack's map has been written, and how far synced.
pub struct PackProgress {
    listed_bytes: Mutex<u32>,
    synced_bytes: tokio::sync::Mutex<u32>,
}

impl PackProgress {
    pub fn at(listed_bytes: u32) -> Box<Self> {
        Box::new(Self { listed_bytes: listed_bytes.into(), synced_bytes: 0.into() })
    }
}

fn progress_of(pack: &Mirror) -> &PackProgress {
    pack.pack.as_ref().expect("it is a pack")
}

impl Mirrors {
    /// Fills `buffer` with a packed file if that takes no waiting, and returns whether it has.
    pub fn read_packed_at_once(&self, id: ObjectId, buffer: &mut [u8]) -> bool {
        let mut reading = || {
            let (pack, entry) = self.index.lock().packed(id)?;
            let (open, into) = (self.files.already_open(&pack)?, &mut [IoSliceMut::new(buffer)]);
            let flags = ReadWriteFlags::NOWAIT;
            let len = rustix::io::preadv2(&open.data, into, entry.offset.into(), flags).ok()?;
            (format::block_sum(id, 0, &buffer[..len]) == entry.sum)
                .then(|| self.read_bytes.add(len))
        };
        self.health.takes_reads() && reading().is_some()
    }

    /// Gives only bytes that match their checksum.
    pub(super) async fn read_packed(
        self: &Arc<Self>,
        id: ObjectId,
        mut buffer: Buffer,
    ) -> Option<Buffer> {
        let (pack, PackEntry { offset, sum, object, .. }) = self.index.lock().packed(id)?;
        let owned = pack.clone();
        let reading = self.blocking(move |this| {
            match this.files.open(&owned)?.data.read_exact_at(&mut buffer, offset.into()) {
                // A power cut may leave the pack short of its last files, and the others whole.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
                other => other?,
            }
            buffer.clear_padding();
            io::Result::Ok((format::block_sum(id, 0, &buffer) == sum).then_some(buffer))
        });
        match self.health.unless_hung(&self.health.overdue_reads, reading).await? {
            Ok(Some(buffer)) => return Some(buffer),
            Ok(None) if self.forget_packed(id).await.is_some() => {
                self.health.found_damage(&object.name);
            }
            // It was evicted during the read.
            Ok(None) => {}
            Err(error) => self.read_failed(&pack, &error),
        }
        None
    }

    pub(super) async fn write_packed(
        self: &Arc<Self>,
        pack: Arc<Mirror>,
        offset: u32,
        object: Object,
        data: Block,
    ) -> io::Result<()> {
        let (owned, id, len) = (pack.clone(), object.id, data.len());
        let appending = self.blocking(move |this| {
            let (open, sum) = (this.files.open(&owned)?, format::block_sum(id, 0, &data));
            open.data.write_all_at(&data, offset.into())?;
            // Entries are written in turn, so that a crash leaves no gap among them.
            let bytes = pack_format::entry(&object, sum, offset);
            let mut listed_bytes = progress_of(&owned).listed_bytes.lock();
            let listed_at = *listed_bytes;
            open.map.write_all_at(&bytes, listed_at.into())?;
            *listed_bytes += pack_format::narrow(bytes.len());
            io::Result::Ok(PackEntry { object, sum, offset, listed_at })
        });
        let written = appending.await;
        let leftover = self.index.lock().settle_packed(&pack, id, written.as_ref().ok().cloned());
        if let Some(is_last) = leftover {
            let (pack, entry) = (pack.clone(), written.as_ref().ok().cloned());
            self.blocking(move |this| this.erase_packed(&pack, entry.as_ref(), is_last)).await;
        }
        self.note_write(&pack, len, written.map(drop))
    }

    /// Takes the file out of its pack, and returns what it was.
    pub(super) async fn forget_packed(self: &Arc<Self>, id: ObjectId) -> Option<Object> {
        let (pack, entry, is_last) = self.index.lock().remove_packed(id)?;
        let object = entry.object.clone();
        let erasing = self.blocking(move |this| this.erase_packed(&pack, Some(&entry), is_last));
        self.health.unless_hung(&self.health.overdue_writes, erasing).await;
        Some(object)
    }

    /// Blocks. Should it fail, the file is back after a restart, which is harmless.
    pub(super) fn erase_packed(&self, pack: &Mirror, entry: Option<&PackEntry>, is_last: bool) {
        if is_last {
            return self.files.remove(pack);
        }
        if let (Some(entry), Ok(open)) = (entry, self.files.open(pack)) {
            let _ = open.map.write_all_at(&pack_format::EVICTED, entry.listed_at.into());
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&open.data, hole, entry.offset.into(), entry.object.size);
        }
    }

    pub(super) async fn packed_bytes(self: &Arc<Self>, id: ObjectId) -> Option<Block> {
        let len = self.index.lock().packed(id)?.1.object.block_len(0);
        self.read_packed(id, self.memory.allocate(len).await).await.map(Arc::new)
    }

    /// Gives a packed file a mirror of its own. This must not be dropped half way.
    pub(super) async fn unpack(self: &Arc<Self>, object: &Object) {
        if let Some(data) = self.packed_bytes(object.id).await {
            self.index.lock().get_or_add(object);
            self.write(object, 0, data, &Load::new(false)).await;
        }
        self.forget_packed(object.id).await;
    }

    /// Syncs a packed file and checks it. One sync serves all files that were written before it.
    pub(super) async fn sync_packed(self: &Arc<Self>, id: ObjectId) -> Option<()> {
        let (pack, entry) = self.index.lock().packed(id)?;
        let mut synced_bytes = progress_of(&pack).synced_bytes.lock().await;
        if *synced_bytes <= entry.listed_at {
            let owned = pack.clone();
            let syncing = self.blocking(move |this| {
                let listed_bytes = *progress_of(&owned).listed_bytes.lock();
                let open = this.files.open(&owned)?;
                open.data.sync_data().and_then(|()| open.map.sync_data())?;
                // The checks that follow are to read the disk.
                let _ = rustix::fs::fadvise(&open.data, 0, None, Advice::DontNeed);
                io::Result::Ok(listed_bytes)
            });
            *synced_bytes =
                syncing.await.inspect_err(|error| self.read_failed(&pack, error)).ok()?;
        }
        drop(synced_bytes);
        self.verified_bytes.add(self.packed_bytes(id).await?.len());
        Some(())
    }
}
