//! A clean stop.

use std::time::Duration;

use futures::future::{join, join_all};
use tierio_fs::MountSource;
use tierio_reports::text::{count, size};
use tierio_writes::OriginFiles;

use super::ServingNode;

const LAST_ANSWERS_WITHIN: Duration = Duration::from_secs(2);
/// A stop waits for an origin for as long as that takes something in this time.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(20);

impl ServingNode {
    /// `answering` takes new clients, so that a long upload can be watched.
    pub(super) async fn stop(&self, answering: impl Future<Output = ()>) {
        self.answers_owed.close();
        self.detach_all().await;
        let mounts = self.mounts();
        join_all(mounts.iter().map(|mount| mount.stop_writers())).await;
        let writable = Vec::from_iter(mounts.iter().filter_map(|mount| match &*mount.files {
            MountSource::Origin(files) => Some(files),
            _ => None,
        }));
        let has_pending_uploads = writable.iter().any(|files| files.owed().files > 0);
        let uploads = join_all(writable.iter().map(|files| upload_owed(files)));
        tokio::select! {
            // KV goes meanwhile, or it would be lost to a supervisor that gave up on the uploads.
            _ = join(uploads, self.cache.kv.local.settle()) => {}
            () = answering, if has_pending_uploads => {}
        }
        self.close_all().await;
        let _ = tokio::time::timeout(LAST_ANSWERS_WITHIN, self.answers_owed.wait()).await;
        // A mount that was being made may have been finished meanwhile.
        self.detach_all().await;
        self.close_all().await;
        self.cache.settle().await;
    }

    async fn close_all(&self) {
        for mount in self.mounts() {
            mount.files.close().await;
        }
    }
}

async fn upload_owed(files: &OriginFiles) {
    let describe = || {
        let owed = Some(files.owed()).filter(|owed| owed.files > 0)?;
        Some((owed.name, format!("{} ({})", count(owed.files, "file"), size(owed.bytes))))
    };
    if let Some((origin, owed_files)) = describe() {
        tracing::info!(?origin, "uploading {owed_files} before ending; a second signal skips that");
    }
    let progress = || (files.stats().sent_bytes, files.stats().files, files.owed().files);
    let mut draining = std::pin::pin!(files.drain());
    loop {
        let before = progress();
        if tokio::time::timeout(UPLOAD_TIMEOUT, &mut draining).await.is_ok() || progress() == before
        {
            break;
        }
    }
    if let Some((origin, owed_files)) = describe() {
        tracing::warn!(
            ?origin,
            "still owed {owed_files}, which its next mount with --write uploads"
        );
    }
}
