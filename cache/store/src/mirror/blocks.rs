//! Blocks on their way to and from the mirrors.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures::FutureExt;
use rustix::io::Errno;
use tierio_io::arena::Buffer;
use tierio_io::disk::reopen_read_only;
use tierio_types::load::Load;
use tierio_types::object::{BLOCK_BYTES, Block, BlockKey, Object};

use super::files::{Mirror, OpenMirror};
use super::index::{Reservation, map_cost};
use super::resident::ResidentMirror;
use super::{BudgetClaim, Mirrors, format};
use crate::health::{self, Health};
use crate::lending;
use crate::memory::OnDisk;

impl Mirrors {
    pub fn has(&self, key: BlockKey) -> bool {
        self.block_len(key).is_some()
    }

    /// The block's length if the disk has it. Another node may ask for an index out of range.
    pub fn block_len(&self, (id, index): BlockKey) -> Option<usize> {
        let records = self.health.takes_reads().then(|| self.index.lock())?;
        if let Some((_, entry)) = records.packs().get(id) {
            return (index == 0).then(|| entry.object.block_len(0));
        }
        let record =
            records.get(id).filter(|one| one.sums.get(index).is_some_and(|&sum| sum != 0))?;
        Some(record.mirror.object.block_len(index))
    }

    pub fn takes_writes(&self) -> bool {
        self.health.takes_writes()
    }

    /// Gives only bytes that match their checksum.
    pub async fn read(self: &Arc<Self>, (id, index): BlockKey, buffer: Buffer) -> Option<Buffer> {
        let buffer = match self.find((id, index)) {
            Some((mirror, sum)) => {
                self.read_checked(&mirror, mirror.resident(), index, sum, buffer).await?
            }
            None => self.read_packed(id, buffer).await?,
        };
        self.read_bytes.add(buffer.len());
        Some(buffer)
    }

    fn find(&self, (id, index): BlockKey) -> Option<(Arc<Mirror>, u64)> {
        let records = self.index.lock();
        let record =
            records.get(id).filter(|one| one.sums.get(index).is_some_and(|&sum| sum != 0))?;
        Some((record.mirror.clone(), record.sums[index]))
    }

    /// Says where the block is, so that a client can read and check it by itself. A packed file
    /// shares its pages with others, and is not lent.
    pub async fn lend_block(
        self: &Arc<Self>,
        (id, index): BlockKey,
    ) -> Option<lending::LentStretch> {
        let (mirror, sum) = self.find((id, index)).filter(|_| self.health.takes_reads())?;
        let open = self.files.already_open(&mirror);
        let file = match open.and_then(|open| open.read_only.get().cloned()) {
            Some(file) => file,
            None => {
                let owned = mirror.clone();
                let opening = self.blocking(move |this| {
                    let open = this.files.open(&owned)?;
                    let file = reopen_read_only(&open.data)?;
                    io::Result::Ok(open.read_only.get_or_init(|| file.into()).clone())
                });
                self.health.unless_hung(&self.health.overdue_reads, opening).await?.ok()?
            }
        };
        let (position, len) =
            (mirror.object.block_range(index).start, mirror.object.block_len(index));
        self.read_bytes.add(len);
        Some(lending::LentStretch {
            file,
            position,
            len,
            checksum: format::with_place(id, index, sum),
        })
    }

    /// Reads and checks a block, with direct I/O or through the page cache of a resident mirror.
    pub(super) async fn read_checked(
        self: &Arc<Self>,
        mirror: &Arc<Mirror>,
        resident: Option<Arc<ResidentMirror>>,
        index: usize,
        sum: u64,
        buffer: Buffer,
    ) -> Option<Buffer> {
        let (this, owned, pages) = (self.clone(), mirror.clone(), resident.clone());
        let reading = async move {
            if let Some(pages) = pages {
                return this.blocking(move |_| pages.read(index, buffer)).await;
            }
            let data = this.opened(&owned).await?.data.clone();
            this.io.read(data, owned.object.block_range(index).start, buffer).await
        };
        match self.health.unless_hung(&self.health.overdue_reads, reading).await? {
            Ok(data) if format::block_sum(mirror.object.id, index, &data) == sum => {
                resident.iter().for_each(|resident| resident.note_checked(index));
                return Some(data);
            }
            Ok(_) => self.discard_damaged(mirror, Some(index)),
            Err(error) => self.read_failed(mirror, &error),
        }
        None
    }

    pub(super) fn read_failed(self: &Arc<Self>, mirror: &Arc<Mirror>, error: &io::Error) {
        match (error.kind(), Errno::from_io_error(error)) {
            (io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof, _) => {
                self.discard_damaged(mirror, None);
            }
            // The node is short of descriptors or memory, which says nothing about the mirror.
            (_, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => self.health.read_failed(error),
            _ => {
                self.health.read_failed(error);
                self.discard_damaged(mirror, None);
            }
        }
    }

    /// Drops one block if that can be written again, and otherwise the whole mirror.
    pub(super) fn discard_damaged(self: &Arc<Self>, mirror: &Arc<Mirror>, block: Option<usize>) {
        let mut index = self.index.lock();
        let Some(record) = index.current(mirror) else { return };
        let pinned = record.pinned;
        if let Some(block) = block.filter(|_| !record.was_sealed) {
            index.drop_block(mirror, block);
        } else {
            index.remove(mirror.object.id);
            let mirror = mirror.clone();
            drop(self.blocking(move |this| {
                this.files.remove(&mirror);
                if pinned {
                    this.pin_again(&mirror.object);
                }
            }));
        }
        drop(index);
        self.health.found_damage(&mirror.object.name);
    }

    /// Queues a block that is in memory. The queue does not hold it there, so a slow disk never
    /// keeps memory from a reader.
    pub fn write_behind(self: &Arc<Self>, object: Arc<Object>, index: usize, load: Arc<Load>) {
        let this = self.clone();
        self.background.spawn(async move {
            let _turn = this.writes.acquire().await;
            let key = (object.id, index);
            let Some(data) = this.memory.get(key) else { return };
            let written = this.write_in_turn(&object, index, data, &load).await;
            if !written {
                load.note_disk_refused();
            }
            this.memory.note_written(key, if written { OnDisk::Yes } else { OnDisk::No });
        });
    }

    /// Returns whether the disk has the block.
    pub async fn write(
        self: &Arc<Self>,
        object: &Object,
        index: usize,
        data: Block,
        load: &Load,
    ) -> bool {
        let _turn = self.writes.acquire().await;
        self.write_in_turn(object, index, data, load).await
    }

    async fn write_in_turn(
        self: &Arc<Self>,
        object: &Object,
        index: usize,
        data: Block,
        load: &Load,
    ) -> bool {
        match self.reserve_and_write(object, index, data.clone(), load).await {
            // The failure has lowered the mirrors' limit, so the second try evicts first.
            Err(error) if health::is_full(&error) => {
                self.reserve_and_write(object, index, data, load).await.unwrap_or(false)
            }
            outcome => outcome.unwrap_or(false),
        }
    }

    /// Gives `false` if the budget has no room for the block.
    async fn reserve_and_write(
        self: &Arc<Self>,
        object: &Object,
        index: usize,
        data: Block,
        load: &Load,
    ) -> io::Result<bool> {
        let (mut reservation, mut removals) = (Reservation::BeingWritten, Vec::new());
        while let Reservation::BeingWritten = reservation {
            self.call_in_loans(map_cost(object) + BLOCK_BYTES as u64, BudgetClaim::Caching).await;
            reservation = match self.health.takes_writes() {
                true => {
                    let (mut records, mut evicted) = (self.index.lock(), Vec::new());
                    let limit_bytes = self.limit_bytes(&records);
                    let reservation =
                        records.reserve(object, index, load.id, limit_bytes, &mut evicted);
                    if !evicted.is_empty() {
                        drop(self.blocking(move |this| this.remove_evicted(&evicted)));
                    }
                    removals = records.removals();
                    reservation
                }
                false => Reservation::NoRoom,
            };
            if let Reservation::BeingWritten = reservation {
                self.memory.changed().await;
            }
        }
        let this = self.clone();
        let writing = match reservation {
            Reservation::Granted(mirror) => {
                async move { this.write_reserved(mirror, index, data).await }.boxed()
            }
            Reservation::InPack(pack, offset) => {
                let object = object.clone();
                async move { this.write_packed(pack, offset, object, data).await }.boxed()
            }
            Reservation::Present => return Ok(true),
            Reservation::BeingWritten | Reservation::NoRoom => {
                let cause = "the disk is failing, or full of what may not be evicted for it";
                tracing::debug!(file = ?object.name, block = index, "not keeping a block: {cause}");
                return Ok(false);
            }
        };
        let in_free_room = async move {
            // The room may be that of a mirror which is evicted and still on the disk.
            for removal in removals {
                removal.cancelled().await;
            }
            writing.await
        };
        let outcome = self.health.unless_hung(&self.health.overdue_writes, in_free_room).await;
        outcome.ok_or_else(Health::hung_error)?.map(|()| true)
    }

    async fn write_reserved(
        self: &Arc<Self>,
        mirror: Arc<Mirror>,
        index: usize,
        data: Block,
    ) -> io::Result<()> {
        let object = &mirror.object;
        let sum = format::block_sum(object.id, index, &data);
        let outcome = async {
            let open = self.opened(&mirror).await?;
            self.io.write(open.data.clone(), object.block_range(index).start, data.into()).await?;
            let sum_at = format::sum_at(object, index);
            self.blocking(move |_| open.map.write_all_at(&sum.to_le_bytes(), sum_at)).await
        }
        .await;
        let is_whole = self.index.lock().settle(&mirror, index, outcome.is_ok().then_some(sum));
        let outcome = self.note_write(&mirror, object.block_len(index), outcome);
        if is_whole {
            self.seal_later(mirror);
        }
        outcome
    }

    pub(super) fn note_write(
        self: &Arc<Self>,
        mirror: &Arc<Mirror>,
        len: usize,
        outcome: io::Result<()>,
    ) -> io::Result<()> {
        match &outcome {
            Ok(()) => {
                self.written_bytes.add(len);
                self.health.write_succeeded();
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.discard_damaged(mirror, None)
            }
            Err(error) => self.write_failed(error),
        }
        outcome
    }

    pub(super) async fn opened(
        self: &Arc<Self>,
        mirror: &Arc<Mirror>,
    ) -> io::Result<Arc<OpenMirror>> {
        if let Some(open) = self.files.already_open(mirror) {
            return Ok(open);
        }
        let mirror = mirror.clone();
        self.blocking(move |this| this.files.open(&mirror)).await
    }
}
