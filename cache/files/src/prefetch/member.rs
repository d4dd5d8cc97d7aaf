//! One open file of a load, through which its reader tells prefetch what it does.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tierio_types::entry::Entry;
use tierio_types::error::Result;

use super::model::is_named_as_model;
use super::prefetcher::{Prefetcher, PrefetcherState};
use super::subject::look_up_early;
use crate::fetch::BlockSource;
use crate::view::View;

/// How long the reader of an index may be held up while the node reads it too.
const INDEX_TIMEOUT: Duration = Duration::from_secs(1);

pub struct LoadMember {
    pub source: Arc<BlockSource>,
    prefetcher: Arc<Prefetcher>,
    place: usize,
    is_named_as_model: bool,
    /// The node's own read of the file, if it is a shard index. It begins when first awaited.
    reading_index: Option<Shared<BoxFuture<'static, ()>>>,
}

impl LoadMember {
    /// Adds the file at `path` to its load.
    pub fn join(view: &View, path: &Path, entry: &Entry) -> Result<Self> {
        let (subject, place) = view.subjects.of(path);
        let prefetcher = view.cache.loads.prefetcher(view, subject);
        prefetcher.look_up_shards_after(place);
        let source = prefetcher.add(place, path, entry)?;
        let reading_index = view.subjects.unread_index(&source).map(|name| {
            let (subjects, cache, source) =
                (view.subjects.clone(), view.cache.clone(), source.clone());
            let reading = async move {
                let shards = subjects.read_index(&cache, &source, name).await;
                look_up_early(&cache, &source.catalog, shards);
            };
            // A task of its own, since it may outlast the reader's timeout or the reader.
            async { drop(tokio::time::timeout(INDEX_TIMEOUT, tokio::spawn(reading)).await) }
                .boxed()
                .shared()
        });
        let is_named_as_model = is_named_as_model(&view.subjects.known_as(path));
        Ok(Self { source, prefetcher, place, is_named_as_model, reading_index })
    }

    /// If the file is a shard index, returns once its shards are known to be one load. That comes
    /// before the reader has the bytes, since it will open a shard next.
    pub async fn read_if_index(&self) {
        if let Some(reading) = &self.reading_index {
            reading.clone().await;
        }
    }

    fn state(&self) -> Option<parking_lot::MutexGuard<'_, PrefetcherState>> {
        let state = self.prefetcher.state.lock();
        let current = state.sources[self.place].as_ref()?;
        (current.object.id == self.source.object.id).then_some(state)
    }

    /// A reader wants `block`.
    pub fn touch(&self, block: usize) {
        let prefetcher = &self.prefetcher;
        let Some(mut state) = self.state() else { return };
        if !state.plan.touch(self.place, block) {
            return;
        }
        if block >= prefetcher.slack_blocks {
            // Ollama's blobs, for one, have no telling name. Looking costs nothing once the start
            // is here.
            let may_be_model = self.is_named_as_model || state.plan.is_touched(self.place, 0);
            state.study.enter(self.place, may_be_model);
        }
        prefetcher.wake(&mut state);
        prefetcher.read_disk_ahead(&mut state);
    }

    /// The file has been opened where passthrough may serve it. Returns once a check of it that is
    /// under way has ended.
    pub async fn until_checked(&self) {
        let check = self.state().and_then(|mut state| {
            let check = state.shard_checks.note_open(self.place);
            self.prefetcher.wake(&mut state);
            check
        });
        if let Some(check) = check {
            check.await;
        }
    }

    /// A reader has to wait for `block`, so those after it are not to be counted on either.
    pub fn missed(&self, block: usize, is_on_disk: bool) {
        let Some(mut state) = self.state() else { return };
        if is_on_disk {
            state.plan.doubt_near(self.place, block, self.prefetcher.disk_window_blocks());
            self.prefetcher.read_disk_ahead(&mut state);
        } else {
            state.plan.doubt(self.place, block, self.prefetcher.window_blocks());
            self.prefetcher.wake(&mut state);
        }
    }
}
