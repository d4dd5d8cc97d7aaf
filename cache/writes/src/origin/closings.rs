//! The writers of a file that have closed it, and that the kernel may be about to release.
//!
//! The kernel tells of a last close only after `close` has returned, so the program's next call can
//! overtake the news. A file is protected from an interrupted overwrite only while it has one
//! writer. An overwrite therefore waits to learn whether those before it have gone.

use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::store::RELEASED_WITHIN;

#[derive(Default)]
pub struct Closings {
    /// The id of each such handle, and when it was last closed.
    handles: Mutex<Vec<(u64, Instant)>>,
    released: Notify,
}

impl Closings {
    pub fn note_closed(&self, handle: u64) {
        let mut handles = self.handles.lock();
        handles.retain(|(other, _)| *other != handle);
        handles.push((handle, Instant::now()));
    }

    pub fn note_released(&self, handle: u64) {
        self.handles.lock().retain(|(other, _)| *other != handle);
        self.released.notify_waiters();
    }

    /// Waits until the handles other than `own` are released, or so late that they are still open.
    pub async fn wait(&self, own: Option<u64>) {
        let began = Instant::now();
        loop {
            let released = self.released.notified();
            let last = self.handles.lock().iter().rfind(|(id, _)| Some(*id) != own).copied();
            let Some((_, closed_at)) = last else { return };
            let until = closed_at.min(began) + RELEASED_WITHIN;
            if tokio::time::timeout_at(until.into(), released).await.is_err() {
                return;
            }
        }
    }
}
