//! Telling clients which keys of a namespace this node has lost, for whatever reason.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tierio_local::wire::kv::{KvResponse, Refusal, check_stored_name};
use tierio_local::wire::tenant::split_stored_name;
use tokio::sync::Notify;

use crate::SharedIndex;

/// A client that falls further behind is told that it has missed some.
const MAX_UNTOLD_BYTES: usize = 8 << 20;
/// The watches of one tenant get equal shares of this.
const MAX_TENANT_UNTOLD_BYTES: usize = 64 << 20;
/// Neither the client nor a node that is ending waits longer for an answer.
const LONGEST_WAIT: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Untold {
    keys: Vec<Vec<u8>>,
    bytes: usize,
    limit_bytes: usize,
    has_missed_some: bool,
}

impl Untold {
    fn keep_within_limit(&mut self) {
        if self.bytes > self.limit_bytes {
            (self.keys, self.has_missed_some) = (Vec::new(), true);
        }
    }
}

pub struct LossWatch {
    namespace: String,
    untold: Mutex<Untold>,
    has_news: Notify,
}

impl LossWatch {
    fn note(&self, key: &[u8]) {
        let mut untold = self.untold.lock();
        untold.bytes = untold.bytes.saturating_add(size_of::<Vec<u8>>() + key.len());
        untold.keep_within_limit();
        if !untold.has_missed_some {
            untold.keys.push(key.into());
        }
        self.has_news.notify_one();
    }

    /// Answers a session's request for losses. A session has one watch, which its first request
    /// begins.
    pub async fn losses(
        index: &SharedIndex,
        own: &mut Option<Arc<LossWatch>>,
        namespace: String,
    ) -> Result<KvResponse, Refusal> {
        check_stored_name(&namespace)?;
        let Some(watch) = own.as_ref().filter(|watch| watch.namespace == namespace) else {
            let untold = Untold { limit_bytes: MAX_UNTOLD_BYTES, ..Untold::default() }.into();
            let watch = LossWatch { namespace, untold, has_news: Notify::new() };
            index.lock().watches.add(own.insert(Arc::new(watch)));
            return Ok(KvResponse::Lost(None));
        };
        let _ = tokio::time::timeout(LONGEST_WAIT, watch.has_news.notified()).await;
        let mut untold = watch.untold.lock();
        let empty = Untold { limit_bytes: untold.limit_bytes, ..Untold::default() };
        let Untold { keys, has_missed_some, .. } = std::mem::replace(&mut *untold, empty);
        Ok(KvResponse::Lost((!has_missed_some).then_some(keys)))
    }
}

#[derive(Default)]
pub(crate) struct LossWatches(Vec<Weak<LossWatch>>);

impl LossWatches {
    fn add(&mut self, watch: &Arc<LossWatch>) {
        self.0.retain(|other| other.strong_count() > 0);
        self.0.push(Arc::downgrade(watch));
        let tenant @ Some(_) = split_stored_name(&watch.namespace).0 else { return };
        let all = self.0.iter().filter_map(Weak::upgrade);
        let own = Vec::from_iter(all.filter(|one| split_stored_name(&one.namespace).0 == tenant));
        for watch in &own {
            let mut untold = watch.untold.lock();
            untold.limit_bytes = MAX_UNTOLD_BYTES.min(MAX_TENANT_UNTOLD_BYTES / own.len());
            untold.keep_within_limit();
        }
    }

    pub fn tell(&mut self, namespace: &str, key: &[u8]) {
        self.0.retain(|watch| {
            let Some(watch) = Weak::upgrade(watch) else { return false };
            if watch.namespace == namespace {
                watch.note(key);
            }
            true
        });
    }
}
