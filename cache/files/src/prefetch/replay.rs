//! The remembered orders of the files that are being warmed.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use futures::StreamExt;

use super::subject::{LoadSubject, Subjects};
use crate::cache::FileCache;
use crate::fetch::BlockSource;

/// A file that is smaller has no order worth looking for.
const MIN_FILE_BLOCKS: usize = 3;
const INDEXES_AT_ONCE: usize = 64;

/// What earlier loads read of `sources`, in the order in which they did. `subjects` has
/// those of each source's mount.
pub async fn remembered_runs(
    cache: &Arc<FileCache>,
    sources: &[Arc<BlockSource>],
    subjects: &[Arc<Subjects>],
) -> Vec<(Arc<BlockSource>, Range<usize>)> {
    let read_if_index = |n: usize| async move {
        if let Some(name) = subjects[n].unread_index(&sources[n]) {
            subjects[n].read_index(cache, &sources[n], name).await;
        }
    };
    futures::stream::iter(0..sources.len())
        .for_each_concurrent(INDEXES_AT_ONCE, read_if_index)
        .await;
    let mut loads = BTreeMap::<_, HashMap<_, _>>::new();
    for (source, subjects) in sources.iter().zip(subjects) {
        let (subject, place) = subjects.of(&source.path);
        if !matches!(subject, LoadSubject::File(_))
            || source.object.block_count() >= MIN_FILE_BLOCKS
        {
            let name = source.link.origin.name_of(&subject.title());
            loads.entry(name).or_default().insert(place, source);
        }
    }
    let mut runs = Vec::new();
    for (name, files) in loads {
        let size_of = |place| files.get(&place).map(|source| source.object.block_count());
        let order = cache.loads.history.recall(name).await.filter(|order| order.fits(size_of));
        let legs = order.into_iter().flat_map(|order| order.legs);
        runs.extend(legs.filter_map(|leg| Some((Arc::clone(files.get(&leg.place)?), leg.blocks))));
    }
    runs
}
