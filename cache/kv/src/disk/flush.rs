//! Waiting until the disk has all that was put.

use tierio_local::wire::kv::Refusal;

use super::Disk;

pub fn only_in_memory(cause: &dyn std::fmt::Display) -> Refusal {
    Refusal::Disk(format!("some values are only in memory: {cause}"))
}

impl Disk {
    pub async fn flush(&self) -> Result<(), Refusal> {
        let mut outcome = self.write_and_sync().await;
        // A sync passes over a device that has gone. What memory has of it must be written again.
        while self.take_leaving_offline().await {
            outcome = outcome.and(self.write_and_sync().await);
        }
        outcome
    }

    /// As [`Self::flush`], but passes over a device that has just gone.
    pub async fn write_and_sync(&self) -> Result<(), Refusal> {
        if self.store.is_deleted() {
            return Err(only_in_memory(&"the store has been deleted; restart the node"));
        }
        let _counted = self.flushes.subscribe();
        let mut has_refused = self.write_backlog().await;
        // Space may have been freed since the file system was found full.
        if has_refused && self.store.health.forget_full() {
            self.measure();
            has_refused = self.write_backlog().await;
        }
        let synced =
            self.store.sync().await.inspect(|()| self.index().ahead_mut().note_ledger(false));
        if has_refused {
            return Err(only_in_memory(&*self.last_refusal.lock()));
        }
        synced.map_err(|error| Refusal::Disk(format!("cannot sync the disk: {error}")))
    }

    /// Waits until all that is queued now has been written or refused, and says whether any is refused.
    async fn write_backlog(&self) -> bool {
        let last_serial = {
            let mut index = self.index();
            index.queue_refused();
            index.backlog_mut().begin_flush();
            index.backlog().last_serial()
        };
        loop {
            let settled = self.settled.notified();
            {
                let index = self.index();
                // Someone else's retry may have moved one of our values to the end of the line.
                let last_serial = last_serial.max(index.backlog().last_retry_serial());
                if index.first_unsettled().is_none_or(|first| first > last_serial) {
                    break index.backlog().has_refused();
                }
            }
            self.queued.notify_one();
            self.hurry.notify_one();
            settled.await;
        }
    }
}
