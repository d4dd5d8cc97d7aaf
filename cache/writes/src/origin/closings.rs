//! The writers of a file that have closed it, and that the kernel may be about to release.
//!
//! The kernel tells of a last close only after `close` has returned, so the program's next call can
//! overtake the news. A file is protected from an interrupted overwrite only while it has one
//! writer. An interrupted one therefore waits to learn whether those before it have gone.

use std::time::Duration;

use parking_lot::Mutex;
use tierio_types::clock::now_ms;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::store::RELEASED_WITHIN;

#[derive(Default)]
pub struct Closings {
    /// The id of each such handle, and the calendar's time of its last close in milliseconds.
    handles: Mutex<Vec<(u64, u64)>>,
    released: Notify,
}

impl Closings {
    pub fn note_closed(&self, handle: u64, at_ms: u64) {
        let mut handles = self.handles.lock();
        handles.retain(|(other, _)| *other != handle);
        handles.push((handle, at_ms));
    }

    pub fn note_released(&self, handle: u64) {
        self.handles.lock().retain(|(other, _)| *other != handle);
        self.released.notify_waiters();
    }

    /// Waits until the handles other than `own` are released, or so late that they are still open.
    pub async fn wait(&self, own: u64) {
        let began_ms = now_ms();
        loop {
            let released = self.released.notified();
            let Some(closed_ms) = self.last_close_ms(own) else { return };
            let age = Duration::from_millis(now_ms().saturating_sub(closed_ms.min(began_ms)));
            if timeout(RELEASED_WITHIN.saturating_sub(age), released).await.is_err() {
                return;
            }
        }
    }

    fn last_close_ms(&self, own: u64) -> Option<u64> {
        let handles = self.handles.lock();
        handles.iter().filter(|(id, _)| *id != own).map(|(_, at_ms)| *at_ms).max()
    }
}
