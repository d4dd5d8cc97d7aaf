//! Telling clients which keys of a namespace this node has lost, for whatever reason.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tierio_local::wire::kv::{KvResponse, Refusal, check_stored_name};
use tokio::sync::Notify;

use crate::Kv;

/// A client that falls further behind is told that it has missed some.
const MAX_UNTOLD_BYTES: usize = 8 << 20;
/// Neither the client nor a node that is ending waits longer for an answer.
const LONGEST_WAIT: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Untold {
    keys: Vec<Vec<u8>>,
    bytes: usize,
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
        if untold.bytes <= MAX_UNTOLD_BYTES {
            untold.keys.push(key.into());
        }
        self.has_news.notify_one();
    }

    /// Answers a session's request for losses. A session has one watch, which its first request
    /// begins.
    pub async fn losses(
        kv: &Kv,
        own: &mut Option<Arc<LossWatch>>,
        namespace: String,
    ) -> Result<KvResponse, Refusal> {
        check_stored_name(&namespace)?;
        let Some(watch) = own.as_ref().filter(|watch| watch.namespace == namespace) else {
            let watch = LossWatch { namespace, untold: Mutex::default(), has_news: Notify::new() };
            let watch = Arc::downgrade(own.insert(Arc::new(watch)));
            let mut index = kv.index();
            let LossWatches(watches) = index.watches_mut();
            watches.retain(|other| other.strong_count() > 0);
            watches.push(watch);
            return Ok(KvResponse::Lost(None));
        };
        let _ = tokio::time::timeout(LONGEST_WAIT, watch.has_news.notified()).await;
        let Untold { keys, bytes } = std::mem::take(&mut *watch.untold.lock());
        Ok(KvResponse::Lost((bytes <= MAX_UNTOLD_BYTES).then_some(keys)))
    }
}

#[derive(Default)]
pub(crate) struct LossWatches(Vec<Weak<LossWatch>>);

impl LossWatches {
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
