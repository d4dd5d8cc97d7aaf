//! Saving the values that a crashed process had not written.
//!
//! Its heaps cannot be taken over, since nobody knows which room its clients are still filling. So
//! the values that the stash names are copied to new ones.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tierio_index::{Budget, LossRecord, OWNER, SavedKeys, StashedKey};
use tierio_io::arena::{Heap, Stored, slice_runs};
use tierio_io::stash::{Stash, StashCell};
use tierio_io::to_usize;
use tierio_local::wire::tenant::split_stored_name;

use super::InheritedKeys;
use crate::TenantKv;

/// The copies take memory while the old heaps are still held. If that keeps ending the process, the
/// values are given up before the node is.
const MAX_RESTORATIONS: u32 = 3;

/// `arenas` are the last process's, by their ids. `heap` is the node's new one.
pub fn rescue(
    stash: &Stash,
    losses: &StashCell<LossRecord>,
    arenas: &HashMap<u64, File>,
    heap: &Arc<Heap>,
) -> InheritedKeys {
    let mut stashed = Vec::from_iter(stash.peek::<StashedKey>().into_iter().map(|(key, _)| key));
    losses.change(|losses| {
        losses.restorations += 1;
        if losses.restorations > MAX_RESTORATIONS && !stashed.is_empty() {
            stashed.clear();
            losses.note("the node has failed to start each time that it restored them");
        } else if losses.has_ledger_failed {
            losses.note("the node has crashed while its disk was failing");
        }
    });
    // A process that is killed as it takes over leaves its own entries beside its predecessor's.
    let mut seen = HashSet::new();
    stashed.retain(|one| seen.insert((one.namespace.clone(), one.saved.key.clone())));

    let (mut values, budgets) = (Vec::new(), budgets_for(&stashed, arenas));
    for key in stashed.iter_mut().filter(|key| !key.saved.room.is_empty()) {
        let budget = split_stored_name(&key.namespace).0.and_then(|tenant| budgets.get(tenant));
        let from = arenas.get(&key.arena).ok_or(io::ErrorKind::NotFound.into());
        match from.and_then(|from| copy(key, from, budget.map_or(heap, |it| &it.heap))) {
            Ok(value) => values.push(value),
            Err(_) => key.saved.room.clear(),
        }
    }
    InheritedKeys { keys: SavedKeys::from_stash(stashed), values, budgets }
}

/// Gives a new heap to each tenant that had one. They get their real budgets for the disk before
/// anything is put.
fn budgets_for(stashed: &[StashedKey], arenas: &HashMap<u64, File>) -> BTreeMap<String, Budget> {
    let of_tenants = stashed.iter().filter(|key| key.saved.home != OWNER);
    let old = of_tenants
        .filter_map(|key| split_stored_name(&key.namespace).0.zip(arenas.get(&key.arena)));
    let renew = |(tenant, old): (&str, &File)| {
        let heap = TenantKv::new_heap(to_usize(old.metadata().ok()?.len())).ok()?;
        Some((tenant.into(), Budget { heap, disk_bytes: usize::MAX }))
    };
    BTreeMap::from_iter(old).into_iter().filter_map(renew).collect()
}

fn copy(StashedKey { saved, .. }: &StashedKey, from: &File, to: &Arc<Heap>) -> io::Result<Stored> {
    let mut value = to.try_allocate(saved.len).map_err(|_| io::ErrorKind::OutOfMemory)?;
    value.runs().iter().for_each(|run| to.arena().back(run.range()));
    let mut start = 0;
    for run in slice_runs(&saved.room, 0..saved.len) {
        let mut offset = run.offset;
        for chunk in value.chunks_mut(start..start + run.len) {
            from.read_exact_at(chunk, offset as u64)?;
            offset += chunk.len();
        }
        start += run.len;
    }
    value.clear_padding();
    Ok(value.keep().0)
}
