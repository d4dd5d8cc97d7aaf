//! Handing the memory tier, with its values and blocks, to the process that takes the node's place.
//!
//! No value is copied or written. The old process stops the log, freezes the arena and saves a
//! *snapshot* of what lies where in it. To the disk and to the pool this is a crash, which both
//! are made to survive, and whatever changes after the snapshot is never confirmed to anyone. The
//! new process maps the same arena, and lays the snapshot over what it finds on the disk. It changes
//! neither arena nor snapshot before [`KvInheritance::take_over`], so until then a third process can
//! have both instead.
//!
//! The descriptors are the snapshot, and then each arena with those of its [`Quarantine`]s: first
//! the node's, and then the tenants'. The snapshot is [`HANDOVER_VERSION`] in four little-endian
//! bytes, and a `MemorySnapshot` in postcard.
//!
//! A process that crashes leaves no snapshot, and only what the disk lacks is [rescued](crash).

mod crash;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join;
use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};
use tierio_index::{AccountId, Budget, LossRecord, OWNER, SavedKeys, StashedKey};
use tierio_io::arena::{Arena, Heap, Quarantine, RangeSet, Run, Stored, footprint};
use tierio_io::disk::end_of_operations;
use tierio_io::stash::{Stash, StashCell};
use tierio_io::to_usize;
use tierio_store::memory::{Memory, OnDisk};
use tierio_types::object::BlockKey;
use tokio::time::timeout;

use crate::Kv;
use crate::devices::save_devices;

/// This changes with the encoding or the meaning of anything that is handed over.
pub const HANDOVER_VERSION: u32 = 3;
/// The disk gets this long to end its commits, and as long again to write its ledger. One that is
/// slower is left as a crash would leave it.
const DISK_STOPS_WITHIN: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
struct SavedBlock {
    key: BlockKey,
    run: Run,
    is_on_disk: bool,
}

/// The room of each quarantine of a heap, how many descriptors it has, and whether it is a loan.
#[derive(Serialize, Deserialize)]
struct SavedQuarantines(Vec<(RangeSet, usize, bool)>);

#[derive(Serialize, Deserialize)]
struct SavedTenant {
    name: String,
    account: AccountId,
    memory_bytes: usize,
    disk_bytes: usize,
    quarantines: SavedQuarantines,
}

#[derive(Serialize, Deserialize)]
struct MemorySnapshot {
    reserved_bytes: usize,
    quarantines: SavedQuarantines,
    tenants: Vec<SavedTenant>,
    /// All room that had an owner, of which some may still be the target of a read.
    in_use: RangeSet,
    blocks: Vec<SavedBlock>,
    keys: SavedKeys,
}

impl SavedQuarantines {
    fn save<'a>(
        all: impl Iterator<Item = &'a Quarantine>,
        descriptors: &mut Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let mut saved = Vec::new();
        for Quarantine { room, until, is_loan } in all {
            saved.push((room.clone(), until.len(), *is_loan));
            for descriptor in until {
                descriptors.push(descriptor.try_clone()?);
            }
        }
        Ok(Self(saved))
    }

    fn restore(
        self,
        descriptors: &mut impl Iterator<Item = OwnedFd>,
    ) -> io::Result<Vec<Quarantine>> {
        let restore = |(room, count, is_loan)| {
            let until = Vec::from_iter(descriptors.take(count));
            (until.len() == count)
                .then_some(Quarantine { room, until, is_loan })
                .ok_or_else(missing_descriptor)
        };
        self.0.into_iter().map(restore).collect()
    }
}

/// Stops KV and the memory tier for good. `loans` is the room that clients may still be copying.
pub async fn hand_over(kv: &Kv, loans: Vec<(Arc<Heap>, Quarantine)>) -> io::Result<Vec<OwnedFd>> {
    let heap = &kv.memory.values;
    let mut file = File::from(rustix::fs::memfd_create("tierio-handover", MemfdFlags::CLOEXEC)?);
    let mut descriptors = vec![file.try_clone()?.into(), kv.memfd().try_clone_to_owned()?];
    if let Some(disk) = kv.disk().cloned() {
        // A task of its own, since the log has to stop even if that takes too long to wait for.
        let _ = timeout(DISK_STOPS_WITHIN, tokio::spawn(async move { disk.stop().await })).await;
    }

    // The blocks are held until the arena is frozen, so that their room cannot be reused.
    let mut blocks = kv.memory.blocks();
    let (keys, (in_use, earlier), served) = {
        let mut index = kv.index();
        kv.is_handed_over.store(true, Ordering::SeqCst);
        let served = index.table().namespaces.accounts.served();
        let freeze = |(name, id, budget): (&str, _, &Budget)| {
            (name.to_owned(), id, budget.clone(), budget.heap.freeze().1)
        };
        let served = Vec::from_iter(served.map(freeze));
        (SavedKeys::of(&mut index), heap.freeze(), served)
    };
    let mut offsets = HashSet::new();
    blocks.retain(|(_, block, _)| offsets.insert(block.offset()));
    let blocks = Vec::from_iter(blocks.into_iter().map(|(key, block, on_disk)| SavedBlock {
        key,
        run: heap.arena().run_of(&block),
        is_on_disk: on_disk == OnDisk::Yes,
    }));

    let reads = Quarantine {
        room: RangeSet::default(),
        until: Vec::from_iter(end_of_operations()),
        is_loan: false,
    };
    let loans_in = |heap: &Arc<Heap>| {
        let own = loans.iter().filter(|(other, _)| Arc::ptr_eq(other, heap));
        Vec::from_iter(own.map(|(_, loan)| loan))
    };
    let all = [&reads].into_iter().chain(loans_in(heap)).chain(earlier.iter().map(Arc::as_ref));
    let (quarantines, mut tenants) = (SavedQuarantines::save(all, &mut descriptors)?, Vec::new());
    for (name, account, Budget { heap, disk_bytes }, earlier) in served {
        descriptors.push(heap.arena().memfd().try_clone_to_owned()?);
        let all = loans_in(&heap).into_iter().chain(earlier.iter().map(Arc::as_ref));
        let quarantines = SavedQuarantines::save(all, &mut descriptors)?;
        let memory_bytes = heap.arena().capacity_bytes();
        tenants.push(SavedTenant { name, account, memory_bytes, disk_bytes, quarantines });
    }
    let reserved_bytes = heap.reserved_bytes();
    let snapshot = MemorySnapshot { reserved_bytes, quarantines, tenants, in_use, blocks, keys };
    let version = HANDOVER_VERSION.to_le_bytes().to_vec();
    file.write_all(&postcard::to_extend(&snapshot, version).map_err(io::Error::other)?)?;

    if let Some(disk) = kv.disk() {
        let _ =
            timeout(DISK_STOPS_WITHIN, join(disk.store.ledger.write(), save_devices(disk))).await;
    }
    Ok(descriptors)
}

/// The last process's keys, with the values that they have in memory.
pub(crate) struct InheritedKeys {
    pub keys: SavedKeys,
    pub values: Vec<Stored>,
    pub budgets: BTreeMap<String, Budget>,
}

/// What the last process has left of KV. The first process of a node has an empty one.
pub struct KvInheritance {
    snapshot: Option<File>,
    /// The whole memory tier has been taken over.
    has_memory: bool,
    pub(crate) keys: Option<InheritedKeys>,
    pub(crate) losses: Arc<StashCell<LossRecord>>,
    stash: Stash,
}

impl KvInheritance {
    pub fn new(stash: Stash) -> Self {
        let losses = StashCell::open(&stash).into();
        Self { snapshot: None, has_memory: false, keys: None, losses, stash }
    }

    /// Has `set_up` make a memory tier of an arena. That is the one among the `handed_over`
    /// descriptors if it fits. Otherwise it is new, and gets the unwritten values from `old_arenas`,
    /// which go by their ids. Needs a tokio runtime.
    pub fn open_memory<T>(
        &mut self,
        handed_over: Vec<OwnedFd>,
        old_arenas: HashMap<u64, File>,
        memory_bytes: usize,
        set_up: impl Fn(Arc<Arena>) -> (Arc<Memory>, T),
    ) -> io::Result<(Arc<Memory>, T)> {
        let mut descriptors = handed_over.into_iter();
        self.snapshot = descriptors.next().map(File::from);
        let adopt = |file| {
            let snapshot = MemorySnapshot::read(file)?;
            let memfd = descriptors.next().ok_or_else(missing_descriptor)?;
            let tier = set_up(Arena::inherit(memfd, memory_bytes)?);
            snapshot.restore(&tier.0, descriptors).map(|keys| (tier, keys))
        };
        match self.snapshot.as_ref().map(adopt) {
            Some(Ok((tier, keys))) => {
                (self.has_memory, self.keys) = (true, Some(keys));
                return Ok(tier);
            }
            Some(Err(error)) => {
                tracing::warn!("starting without the memory of the last process: {error}");
            }
            None => {}
        }
        let tier = set_up(Arena::new(memory_bytes).map_err(|error| {
            io::Error::new(error.kind(), format!("its memory cannot be had: {error}"))
        })?);
        self.keys = Some(crash::rescue(&self.stash, &self.losses, &old_arenas, &tier.0.values));
        Ok(tier)
    }

    /// Whether the node has the last process's values, but for the losses that it has counted. Call
    /// it once tenants have their budgets.
    pub fn is_whole(&self, kv: &Kv) -> bool {
        let index = kv.index();
        let mut tenants = index.table().namespaces.accounts.served();
        self.has_memory || (kv.has_disk() && tenants.all(|(.., budget)| budget.disk_bytes > 0))
    }

    /// Lets the node change what it has adopted. The snapshot and the last process's entries go
    /// first, even if they were of no use, since they will be out of date. The supervisor must hold
    /// the node's heaps by now.
    pub fn take_over(&self, kv: &Kv) -> io::Result<()> {
        kv.index().ahead_mut().start_stashing(self.stash.clone(), self.losses.clone());
        drop(self.stash.take::<StashedKey>());
        self.losses.change(|losses| losses.restorations = 0);
        self.snapshot.iter().try_for_each(|file| file.set_len(0))?;
        kv.heaps().iter().for_each(|heap| heap.thaw());
        Ok(())
    }
}

fn missing_descriptor() -> io::Error {
    io::Error::other("some of its descriptors are missing")
}

impl MemorySnapshot {
    fn read(file: &File) -> io::Result<Self> {
        let mut bytes = vec![0; to_usize(file.metadata()?.len())];
        file.read_exact_at(&mut bytes, 0)?;
        match bytes.split_first_chunk().map(|(version, rest)| (u32::from_le_bytes(*version), rest))
        {
            Some((HANDOVER_VERSION, rest)) => postcard::from_bytes(rest)
                .map_err(|error| io::Error::other(format!("its snapshot is unreadable: {error}"))),
            Some((other, _)) => Err(io::Error::other(format!(
                "its snapshot has version {other}, and this program needs {HANDOVER_VERSION}"
            ))),
            None => Err(io::Error::other("another process has used it since")),
        }
    }

    fn restore(
        self,
        memory: &Memory,
        mut descriptors: impl Iterator<Item = OwnedFd>,
    ) -> io::Result<InheritedKeys> {
        let Self { reserved_bytes, quarantines, tenants, in_use, blocks, keys } = self;
        if memory.values.reserved_bytes() > reserved_bytes {
            return Err(io::Error::other("the pool's NICs now need a part of it"));
        }
        let mut quarantines = quarantines.restore(&mut descriptors)?;
        let (values, runs) =
            (keys.values(OWNER), Vec::from_iter(blocks.iter().map(|block| block.run)));
        // The first quarantine waits for the last process's reads, which go to no finished value.
        let of_values = values.iter().flat_map(|(_, room)| room.iter().map(|run| run.range()));
        let of_blocks = runs.iter().map(|run| run.offset..run.offset + footprint(run.len));
        let reads = quarantines.first_mut().ok_or_else(missing_descriptor)?;
        reads.room = in_use.without(&of_values.chain(of_blocks).collect());

        let (values, buffers) = memory.values.restore(&values, &runs, quarantines)?;
        let (mut values, mut budgets) =
            (BTreeMap::from([(OWNER, values.into_iter())]), BTreeMap::new());
        for SavedTenant { name, account, memory_bytes, disk_bytes, quarantines } in tenants {
            let memfd = descriptors.next().ok_or_else(missing_descriptor)?;
            let heap = Heap::untrusted(Arena::inherit(memfd, memory_bytes)?);
            let quarantines = quarantines.restore(&mut descriptors)?;
            let (own, _) = heap.restore(&keys.values(account), &[], quarantines)?;
            values.insert(account, own.into_iter());
            budgets.insert(name, Budget { heap, disk_bytes });
        }
        let values = keys.in_order(values);
        tracing::info!(kv_values = values.len(), blocks = runs.len(), "took over the memory tier");
        for (SavedBlock { key, is_on_disk, .. }, buffer) in blocks.into_iter().zip(buffers) {
            let on_disk = if is_on_disk { OnDisk::Yes } else { OnDisk::No };
            memory.insert(key, Arc::new(buffer), on_disk, false);
        }
        Ok(InheritedKeys { keys, values, budgets })
    }
}
