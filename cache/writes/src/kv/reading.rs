//! Finding, listing and opening KV files.

use std::ffi::OsString;
use std::ops::Bound;
use std::sync::Arc;

use chrono::Utc;
use rustix::io::Errno;
use tierio_folders::folders::split;
use tierio_folders::spelling::{key_of, path_of};
use tierio_index::{KEYS_PER_STEP, KeyIndex, Now, OwnPins};
use tierio_kv::Getting;
use tierio_types::error::{Error, Result};
use tierio_types::usage::Tier;

use super::value::{OpenValue, Pin};
use super::{NamespaceFiles, stat_of_key};
use crate::store::{Shape, Stat};

pub type Listed = Vec<(OsString, Shape)>;

/// Where a listing goes on.
#[derive(Clone)]
pub enum ListingPosition {
    AfterDirectory(Box<str>),
    AtSlot(u32),
}

impl NamespaceFiles {
    pub(super) async fn list(
        &self,
        directory: &str,
        from: Option<ListingPosition>,
    ) -> (Listed, Option<ListingPosition>) {
        match self.replicated.pool() {
            Some(_) => (self.list_pool(directory).await, None),
            None => self.list_page(directory, from),
        }
    }

    /// There can be both a key `x` and a key `x/y`. The directory wins, since it hides less.
    pub(super) fn stat_in(&self, index: &KeyIndex, path: &str) -> Option<Stat> {
        match index.mounted(self.namespace).folders.get(path) {
            Some(folder) => Some(Stat::new(Shape::Directory, 0, folder.attributes, 0)),
            None => self.find(index, path).map(|slot| stat_of_key(index, slot)),
        }
    }

    /// A key keeps its slot, so one that is there throughout a listing is in it once.
    pub(super) fn list_page(
        &self,
        directory: &str,
        from: Option<ListingPosition>,
    ) -> (Listed, Option<ListingPosition>) {
        let (index, now) = (self.kv.index(), Now::read());
        let Some(folder) = index.mounted(self.namespace).folders.get(directory) else {
            return Default::default();
        };
        let after = match &from {
            None => Bound::Unbounded,
            Some(ListingPosition::AfterDirectory(name)) => Bound::Excluded(&**name),
            Some(ListingPosition::AtSlot(first)) => {
                let mut slots = folder.files.range(first..).copied();
                let live = slots.by_ref().take(KEYS_PER_STEP);
                let live = live.filter(|&slot| !index[slot].has_expired(now));
                let names = live.filter_map(|slot| {
                    let path = path_of(index.table().key(slot));
                    let name = split(&path).1;
                    (!folder.subfolders.contains(name)).then(|| (name.into(), Shape::File))
                });
                return (names.collect(), slots.next().map(ListingPosition::AtSlot));
            }
        };
        let subfolders = folder.subfolders.range::<str, _>((after, Bound::Unbounded));
        let subfolders: Vec<_> = subfolders.take(KEYS_PER_STEP).collect();
        let last = subfolders.get(KEYS_PER_STEP - 1);
        let next = last.map_or(ListingPosition::AtSlot(0), |&name| {
            ListingPosition::AfterDirectory(name.clone())
        });
        (subfolders.iter().map(|&name| ((**name).into(), Shape::Directory)).collect(), Some(next))
    }

    pub(super) async fn open_value(&self, path: &str) -> Result<Option<(Stat, Arc<OpenValue>)>> {
        if let Some((stat, value)) = self.fetch(path).await? {
            return Ok(Some((stat, OpenValue::hold(&self.staging, value, None).await)));
        }
        loop {
            let (stat, pins, in_memory) = {
                let (mut index, mut pins) = (self.kv.index(), OwnPins::default());
                let Some(slot) = self.find(&index, path) else { return Ok(None) };
                index.pin(slot, &mut pins);
                index.set_attributes(slot, |attributes| attributes.accessed = Utc::now());
                let in_memory = index.lend(slot);
                if let Some(value) = &in_memory {
                    self.kv.usage.note_bytes(Tier::Memory, value.bytes());
                    index.note_get(slot, Now::read());
                    self.kv.events.memory_hits.add(1);
                }
                (stat_of_key(&index, slot), pins, in_memory)
            };
            let pin = Pin(self.kv.clone(), pins);
            let value = match in_memory {
                Some(value) => value.into(),
                None => {
                    let loaded = Getting::own_value(&self.kv, &self.name, &key_of(path)).await;
                    let now = self.stat_in(&self.kv.index(), path);
                    if now.is_none_or(|now| now.version != stat.version) {
                        continue;
                    }
                    let cause =
                        "the value cannot be loaded, since the disk hangs or memory is full";
                    loaded.ok_or_else(|| Error::refused(Errno::IO, cause))?
                }
            };
            let content = OpenValue::hold(&self.staging, value, Some(pin)).await;
            return Ok(Some((stat, content)));
        }
    }
}
