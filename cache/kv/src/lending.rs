//! Where a batch's values are, for a client that fetches them itself.

use std::ops::Range;

use smallvec::SmallVec;
use tierio_io::arena::MAX_SMALL_BYTES;
use tierio_local::wire::direct::{Place, Want};
use tierio_local::wire::kv::{Batch, Refusal};
use tierio_store::extents::Extents;
use tierio_store::lending::Descriptors;
use tierio_types::usage::Tier;

use crate::Kv;

/// Keeps an answer within the size of a message. Values beyond it are left to ordinary gets.
const MAX_LENT_EXTENTS: usize = 1 << 19;

/// A value's length and place, or `None` for a miss.
pub type Located = Option<(usize, Place)>;

pub fn wanted_range(want: &Want, len: usize) -> Range<usize> {
    want.offset.min(len)..want.offset.saturating_add(want.capacity).min(len)
}

impl Kv {
    /// The batch has been checked, and has a want for each key. `elsewhere` is told the position of
    /// each key and whether it is here, and gives the length of a value that only others have.
    pub fn locate(
        &self,
        batch: &Batch,
        wants: &[Want],
        are_whole: bool,
        descriptors: &mut Descriptors,
        mut elsewhere: impl FnMut(usize, bool) -> Option<usize>,
    ) -> Result<Vec<Located>, Refusal> {
        let (mut places, mut lent_extents) = (Vec::with_capacity(wants.len()), 0);
        self.for_each_key(batch, |index, position, slot, now| {
            let (want, remote_len) = (&wants[position], elsewhere(position, slot.is_some()));
            let Some(len) = slot.map(|slot| index[slot].len()).or(remote_len) else {
                self.events.misses.add(1);
                places.push(None);
                return Ok(());
            };
            if are_whole && len > want.capacity {
                return Err(Refusal::buffer_too_small(position, len, want.capacity));
            }
            let mut place = Place::WithNode;
            if let Some(slot) = slot {
                // Small values share pages, and so reads, which the node is better at.
                if !index[slot].is_in_memory()
                    && len > MAX_SMALL_BYTES
                    && lent_extents < MAX_LENT_EXTENTS
                    && let extents = index.placements()[slot].extents()
                    && let Some(lent) = self.lend(&extents, wanted_range(want, len), descriptors)
                {
                    (place, lent_extents) = (lent, lent_extents + extents.len());
                    self.disk().iter().for_each(|disk| disk.note_read(index, slot));
                    index.note_get(slot, now);
                    self.events.disk_hits.add(1);
                }
            }
            places.push(Some((len, place)));
            Ok(())
        })?;
        Ok(places)
    }

    fn lend(&self, extents: &Extents, wanted: Range<usize>, to: &mut Descriptors) -> Option<Place> {
        let store = &self.disk().filter(|_| !extents.is_empty())?.store;
        let (mut start, mut end, mut stretches) = (0, 0, SmallVec::new());
        for extent in extents {
            let range = end..end + extent.len as usize;
            end = range.end;
            if range.end <= wanted.start {
                start = end;
            } else if range.start < wanted.end {
                stretches.push(to.lend(store.lend(extent)?));
                store.read_bytes.add(range.len());
                self.usage.note_bytes(Tier::Disk, range.len());
            }
        }
        Some(Place::Disk { start, stretches })
    }
}
