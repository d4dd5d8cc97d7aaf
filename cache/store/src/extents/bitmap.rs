//! The validity bitmap in memory, and which of its sectors the ledger's files still lack.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::format::{DeviceId, RecordAt, SegmentId, device_of, first_segment};
use super::missed::Missed;
use super::sectors::{self, BITMAP_BYTES, RECORDS_PER_SECTOR, SECTOR_BYTES, Sector, SegmentHead};

pub type SectorId = (SegmentId, usize);

struct SegmentBits {
    head: SegmentHead,
    /// One bit for each record, padded to a whole number of sectors.
    bits: Vec<u8>,
}

fn sectors_for(head: &SegmentHead) -> usize {
    head.records.div_ceil(RECORDS_PER_SECTOR).max(1)
}

#[derive(Default)]
pub struct ValidityBitmap {
    accounts: BTreeMap<SegmentId, SegmentBits>,
    dirty: BTreeSet<SectorId>,
    pub missed: Missed,
    /// The sequence number of the last commit.
    sequence: u64,
    /// Rises with each change, so that a caller can wait for the file to catch up.
    pub epoch: u64,
    pub last_clear_epoch: u64,
    /// What has to be synced before a change is answered. Most clears are evictions, which need not.
    pub last_change_epoch: u64,
    pub synced_epoch: u64,
}

impl ValidityBitmap {
    pub fn new(missed: Missed) -> Self {
        Self { sequence: missed.last_sequence(), missed, ..Self::default() }
    }

    /// `on_damage` is called for each sector that is neither whole nor blank.
    pub fn read(
        &mut self,
        device: DeviceId,
        file: &File,
        mut on_damage: impl FnMut(),
    ) -> io::Result<()> {
        let mut read = |segment, number| {
            let (position, mut sector) = (sectors::position(segment, number), [0; SECTOR_BYTES]);
            file.read_at(&mut sector, position)?;
            if sector == [0; SECTOR_BYTES] {
                return io::Result::Ok(None);
            }
            let decoded = sectors::decode(position, &sector);
            if decoded.is_none() {
                on_damage();
            }
            Ok(decoded.map(|(head, bits)| (head, bits.to_vec())))
        };
        let first = first_segment(device);
        for segment in first..first + sectors::segments_in(file.metadata()?.len()) {
            let Some((head, mut bits)) = read(segment, 0)? else { continue };
            for number in 1..sectors_for(&head) {
                let more = read(segment, number)?.filter(|(h, _)| h.generation == head.generation);
                bits.extend(more.map_or_else(|| vec![0; BITMAP_BYTES], |(_, more)| more));
            }
            self.sequence = self.sequence.max(head.written);
            self.accounts.insert(segment, SegmentBits { head, bits });
        }
        Ok(())
    }

    pub fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }

    pub fn head(&self, segment: SegmentId) -> Option<SegmentHead> {
        self.accounts.get(&segment).map(|account| account.head)
    }

    pub fn heads(&self) -> impl Iterator<Item = (SegmentId, SegmentHead)> {
        self.accounts.iter().map(|(&segment, account)| (segment, account.head))
    }

    /// The indexes of the records that the segment had at `head` and that still count.
    pub fn live(&self, segment: SegmentId, head: &SegmentHead) -> Vec<u16> {
        let same = self.accounts.get(&segment).filter(|now| now.head.generation == head.generation);
        let Some(SegmentBits { bits, .. }) = same else { return Vec::new() };
        let is_set = |index: &u16| bits[usize::from(index / 8)] & (1 << (index % 8)) != 0;
        (0..=u16::MAX).take(head.records).filter(is_set).collect()
    }

    pub fn is_live(&self, RecordAt { segment, index }: RecordAt) -> bool {
        let byte = self.accounts.get(&segment).map(|account| account.bits[usize::from(index / 8)]);
        byte.is_some_and(|byte| byte & (1 << (index % 8)) != 0)
    }

    pub fn set_head(&mut self, segment: SegmentId, head: SegmentHead) {
        let account =
            self.accounts.entry(segment).or_insert(SegmentBits { head, bits: Vec::new() });
        account.head = head;
        account.bits.resize(sectors_for(&head) * BITMAP_BYTES, 0);
        self.touch((segment, 0));
    }

    pub fn set(&mut self, record: RecordAt, is_live: bool) {
        let is_change = !is_live && self.is_live(record);
        self.set_bit(record, is_live);
        if is_change {
            self.last_change_epoch = self.epoch;
        }
    }

    /// Clears a record whose value is still right, so that it does no harm if it counts again.
    pub fn give_up(&mut self, record: RecordAt) {
        self.set_bit(record, false);
    }

    /// Has the next answer to a change wait until all clears so far are synced.
    pub fn require_sync(&mut self) {
        self.epoch += 1;
        self.last_change_epoch = self.epoch;
    }

    fn set_bit(&mut self, record: RecordAt, is_live: bool) {
        let Some(account) = self.accounts.get_mut(&record.segment) else { return };
        let index = usize::from(record.index);
        let (byte, bit) = (&mut account.bits[index / 8], 1 << (index % 8));
        *byte = if is_live { *byte | bit } else { *byte & !bit };
        self.touch((record.segment, index / RECORDS_PER_SECTOR));
        if !is_live {
            self.last_clear_epoch = self.epoch;
        }
    }

    pub fn erase(&mut self, segment: SegmentId) {
        self.accounts.remove(&segment);
        self.touch((segment, 0));
        self.last_clear_epoch = self.epoch;
    }

    /// Drops the segments of a device whose ledger file has been removed.
    pub fn forget(&mut self, device: DeviceId) {
        self.accounts.retain(|&segment, _| device_of(segment) != device);
        self.dirty.retain(|&(segment, _)| device_of(segment) != device);
    }

    pub fn note_departure(&mut self, device: DeviceId) {
        self.missed.note_departure(device, self.sequence);
        self.epoch += 1;
    }

    /// Notes a change for the devices that are away. It must be as durable as a cleared bit.
    pub fn note_changed_key(&mut self, fingerprint: u64) {
        if self.missed.note_key(fingerprint) {
            self.require_sync();
            self.last_clear_epoch = self.epoch;
        }
    }

    pub fn end_missed(&mut self) {
        self.missed.start_afresh();
        self.epoch += 1;
    }

    fn touch(&mut self, sector: SectorId) {
        self.dirty.insert(sector);
        self.epoch += 1;
    }

    /// Takes the dirty sectors, encoded. They count as clean until [`Self::write_again`].
    pub fn take_dirty(&mut self) -> Vec<(SectorId, Sector)> {
        let encode = |(segment, number): SectorId| {
            let account = self.accounts.get(&segment)?;
            let bits = account.bits.chunks(BITMAP_BYTES).nth(number)?;
            Some(sectors::encode(sectors::position(segment, number), &account.head, bits))
        };
        let dirty = std::mem::take(&mut self.dirty).into_iter();
        dirty.map(|id| (id, encode(id).unwrap_or([0; SECTOR_BYTES]))).collect()
    }

    pub fn write_again(&mut self, sectors: impl IntoIterator<Item = SectorId>) {
        self.dirty.extend(sectors);
        self.epoch += 1;
    }
}
