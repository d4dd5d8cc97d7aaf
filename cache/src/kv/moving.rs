//! Moving what is still of use out of a segment.

use std::io;

use tierio_transports::arena::MAX_SMALL_BYTES;

use super::entry::Placement;
use super::policy::Slot;
use super::writer::{Label, Placed};
use super::{Disk, Kv};
use crate::extents::{Commit, Extents, Log, ReadError, RecordAt, SegmentId};
use crate::health::Health;

struct Survivor {
    slot: Slot,
    label: Label,
    is_small: bool,
    record: RecordAt,
    extents: Extents,
    /// The bytes of each extent that is in the segment, by its index among `extents`.
    moving: Vec<(usize, Vec<u8>)>,
    is_damaged: bool,
}

impl Survivor {
    /// Its extents in other segments stay where they are.
    fn add_to(&self, commit: &mut Commit<'_>) -> Placed {
        let mut extents = Extents::new();
        for (index, &extent) in self.extents.iter().enumerate() {
            match self.moving.iter().find(|(moving, _)| *moving == index) {
                Some((_, bytes)) => extents.extend(commit.add_copy(bytes, self.is_small)?),
                None => extents.push(extent),
            }
        }
        Ok((commit.add_record(self.label.record(&extents))?, extents))
    }
}

impl Kv {
    /// Leaves the segment empty, unless it fails.
    pub(super) async fn move_out(
        &self,
        disk: &Disk,
        log: &mut Log,
        segment: SegmentId,
    ) -> io::Result<()> {
        let mut survivors = self.survivors(segment);
        if survivors.is_empty() {
            return Ok(());
        }
        read_survivors(disk, segment, &mut survivors).await?;
        let (damaged, survivors): (Vec<_>, _) = survivors.into_iter().partition(|s| s.is_damaged);
        let add_all =
            |commit: &mut Commit<'_>| survivors.iter().map(|s| s.add_to(commit)).collect();
        let placed = self.commit(disk, log, add_all).await?;
        // A value that was flushed must be safe in its new place before that counts, and that must
        // count for good before its old place is given up.
        disk.store.sync_data().await?;
        {
            let mut state = self.state.lock();
            let placed = placed.into_iter().map(Result::ok);
            let outcomes =
                survivors.iter().zip(placed).chain(damaged.iter().map(|one| (one, None)));
            for (Survivor { slot, record: old, moving, .. }, placed) in outcomes {
                match placed {
                    _ if state.table[*slot].placement.record() != Some(*old) => {}
                    Some((record, extents)) => {
                        state.replace_placement(*slot, Placement::on_disk(record, &extents));
                        // That of a value which has just been renamed may count no more.
                        state.set_live(record, state.is_live(*old));
                        state.superseded.insert(*slot, *old);
                        disk.rewritten_bytes.add(moving.iter().map(|(_, bytes)| bytes.len()).sum());
                    }
                    None if state.table[*slot].memory.is_some() => state.queue(*slot),
                    None => state.evict(*slot),
                }
            }
        }
        self.queued.notify_one();
        let synced = disk.store.sync().await;
        let mut state = self.state.lock();
        for (_, record) in std::mem::take(&mut state.superseded) {
            state.set_live(record, false);
        }
        synced
    }

    /// Small values first, so that they share pages.
    fn survivors(&self, segment: SegmentId) -> Vec<Survivor> {
        let state = self.state.lock();
        let survivor = |(slot, _)| {
            let entry = &state.table[slot];
            Survivor {
                slot,
                label: state.label(slot),
                is_small: entry.len() <= MAX_SMALL_BYTES,
                record: entry.placement.record().expect("a member is on disk"),
                extents: entry.extents(),
                moving: Vec::new(),
                is_damaged: false,
            }
        };
        let mut survivors: Vec<_> = state.members(segment).into_iter().map(survivor).collect();
        survivors.sort_by_key(|one| (!one.is_small, one.label.namespace.clone(), one.record.index));
        survivors
    }
}

async fn read_survivors(
    disk: &Disk,
    segment: SegmentId,
    survivors: &mut [Survivor],
) -> io::Result<()> {
    let mut wanted = Vec::new();
    for (owner, survivor) in survivors.iter().enumerate() {
        let here = survivor.extents.iter().enumerate().filter(|(_, e)| e.segment == segment);
        wanted.extend(here.map(|(index, &extent)| (owner, index, extent)));
    }
    wanted.sort_by_key(|(.., extent)| extent.offset);
    let extents: Vec<_> = wanted.iter().map(|&(.., extent)| extent).collect();
    for ((owner, index, _), read) in wanted.into_iter().zip(disk.store.read_extents(&extents).await)
    {
        match read {
            Ok(bytes) => survivors[owner].moving.push((index, bytes)),
            Err(ReadError::Hung) => return Err(Health::hung_error()),
            Err(error) => {
                if error == ReadError::Mismatch {
                    disk.store.health.found_damage("a KV value");
                }
                survivors[owner].is_damaged = true;
            }
        }
    }
    Ok(())
}
