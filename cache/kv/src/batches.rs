//! What is done to each key of a batch, besides putting and getting it.
//!
//! A batch may have any size, so the index's lock is given up after every [`KEYS_PER_STEP`] keys.

use std::convert::Infallible;

use tierio_io::shared_lock::SharedGuard;
use tierio_local::wire::kv::Batch;

use crate::index::{KeyIndex, Now};
use crate::policy::Slot;
use crate::{KEYS_PER_STEP, Kv};

impl Kv {
    /// Shows `visit` each key's position and slot, until it fails. It must add no key.
    pub(crate) fn for_each_key<E>(
        &self,
        batch: &Batch,
        mut visit: impl FnMut(&mut KeyIndex, usize, Option<Slot>, Now) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut index = self.index();
        for start in (0..batch.count()).step_by(KEYS_PER_STEP) {
            if start > 0 {
                SharedGuard::bump(&mut index);
            }
            let (namespace, now) = (index.namespace(&batch.namespace), Now::read());
            let step = start..batch.count().min(start + KEYS_PER_STEP);
            let slots = match namespace {
                Some(id) => {
                    index.table().find_all(id, step.clone().map(|position| batch.key(position)))
                }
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
            match len {
                Some(_) => index.events_mut().lookup_hits += 1,
                None if until_miss => {
                    index.events_mut().lookup_misses += (batch.count() - lengths.len()) as u64;
                    return Err(());
                }
                None => index.events_mut().lookup_misses += 1,
            }
            lengths.push(len);
            Ok(())
        });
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
