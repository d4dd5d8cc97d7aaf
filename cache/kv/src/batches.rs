//! What is done to each key of a batch, besides putting and getting it.
//!
//! A batch may have any size, so the index's lock is given up after every [`KEYS_PER_STEP`] keys.
//! Their fingerprints need nothing of the index, and are computed before the lock is taken.

use std::convert::Infallible;

use tierio_index::{KEYS_PER_STEP, KeyIndex, Now};
use tierio_local::wire::kv::Batch;
use tierio_policy::Slot;
use tierio_types::fingerprint::{fingerprint, seed_of};

use crate::Kv;

impl Kv {
    /// Shows `visit` each key's position and slot, until it fails. It must add no key.
    pub(crate) fn for_each_key<E>(
        &self,
        batch: &Batch,
        mut visit: impl FnMut(&mut KeyIndex, usize, Option<Slot>, Now) -> Result<(), E>,
    ) -> Result<(), E> {
        let seed = seed_of(&batch.namespace);
        for start in (0..batch.count()).step_by(KEYS_PER_STEP) {
            let step = start..batch.count().min(start + KEYS_PER_STEP);
            let keys = step.clone().map(|position| batch.key(position));
            let hashed = Vec::from_iter(keys.map(|key| (key, fingerprint(seed, key))));
            let (now, mut index) = (Now::read(), self.index());
            let slots = match index.namespace(&batch.namespace) {
                Some(id) => index.table().find_all(id, &hashed),
                None => vec![None; step.len()],
            };
            for (position, slot) in step.zip(slots) {
                // An earlier visit may have removed the same key.
                let slot =
                    slot.filter(|&slot| !index[slot].is_free() && !index[slot].has_expired(now));
                visit(&mut index, position, slot, now)?;
            }
        }
        Ok(())
    }

    /// Gives the values' lengths, and holds their keys for the get that will follow.
    /// `len_elsewhere` answers for a key that is not here, by its position in the batch.
    pub fn lookup(
        &self,
        batch: &Batch,
        until_miss: bool,
        len_elsewhere: impl Fn(usize) -> Option<usize>,
    ) -> Vec<Option<usize>> {
        let mut lengths = Vec::with_capacity(batch.count());
        let _stopped_at_a_miss = self.for_each_key(batch, |index, position, slot, now| {
            let len = slot.map(|slot| index[slot].len()).or_else(|| len_elsewhere(position));
            slot.into_iter().for_each(|slot| index.note_lookup(slot, now));
            if len.is_none() && until_miss {
                return Err(());
            }
            lengths.push(len);
            Ok(())
        });
        let hits = lengths.iter().flatten().count();
        self.events.lookup_hits.add(hits);
        self.events.lookup_misses.add(batch.count() - hits);
        lengths
    }

    /// Gives whether each key had a value. The caller [makes that last](Self::make_changes_last).
    pub fn delete(&self, batch: &Batch) -> Vec<bool> {
        let mut flags = Vec::with_capacity(batch.count());
        let Ok(()) = self.for_each_key::<Infallible>(batch, |index, position, slot, _| {
            // The key may be on a device that is away.
            index.note_change(&batch.namespace, batch.key(position));
            flags.push(slot.map(|slot| index.remove(slot)).is_some());
            Ok(())
        });
        flags
    }

    /// Gives what `act` returns for each key. A key that is not there gets `false`.
    pub fn flag_each(
        &self,
        batch: &Batch,
        mut act: impl FnMut(&mut KeyIndex, Slot) -> bool,
    ) -> Vec<bool> {
        let mut flags = Vec::with_capacity(batch.count());
        let Ok(()) = self.for_each_key::<Infallible>(batch, |index, _, slot, _| {
            flags.push(slot.is_some_and(|slot| act(index, slot)));
            Ok(())
        });
        flags
    }
}
