//! A writable mount's changes to its origin.
//!
//! An [`Upload`] is sent in parts (`send`), and then made visible only if nobody else has written
//! meanwhile (`commit`). Removals and renames likewise spare what others have written. Each step is
//! safe to repeat after a crash.

mod changes;
mod commit;
mod move_tree;
mod read_back;
mod remove;
mod rename;
mod retry_state;
mod send;
#[cfg(test)]
pub(crate) mod tests;
mod upload_body;

use std::path::Path;
use std::sync::Arc;

use tierio_origin::FileAt;
use tierio_origin::sink::Observed;
use tierio_types::error::{Error, Result};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::{Link, ended};
pub use commit::{CONFLICT, Committed, Expected};
pub use move_tree::Copied;
pub use rename::{OwnCopy, Replace};
pub use send::{Sent, Upload};
pub use upload_body::UploadBody;

pub struct OriginWriter {
    link: Arc<Link>,
    /// Uploads have permits of their own, so that no read or lookup queues behind an upload.
    upload_requests: Semaphore,
}

impl OriginWriter {
    pub fn new(link: Arc<Link>) -> Arc<Self> {
        Arc::new(Self { upload_requests: Semaphore::new(link.slots.connections), link })
    }

    /// Makes a request that may be repeated.
    async fn ask<T, F>(&self, path: &Path, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.link.ask(path, self.link.timeout, request).await
    }

    /// Makes a request that must not be repeated.
    async fn once<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let link = &self.link;
        link.counters.requests.add(1);
        let answer = link.stop.run_until_cancelled(timeout(link.timeout, request)).await;
        answer.ok_or_else(ended)?.unwrap_or(Err(Error::Stalled(link.timeout)))
    }

    async fn look(&self, path: &Path) -> Result<Option<Observed>> {
        let sink = self.link.sink()?;
        self.ask(path, || sink.look(path)).await
    }

    async fn still_there(&self, file: FileAt<'_>) -> Result<Option<Observed>> {
        Ok(self.look(file.path).await?.filter(|found| found.tag() == Some(&file.version.tag)))
    }
}
