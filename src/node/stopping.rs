//! A clean stop.

use std::time::Duration;

use futures::future::join_all;
use tierio_cache::OriginFiles;
use tierio_fs::Files;

use super::Node;
use crate::text::{count, size};

const LAST_ANSWERS_WITHIN: Duration = Duration::from_secs(2);
/// A stop waits for an origin for as long as that takes something in this time.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(20);

impl Node {
    pub(super) async fn stop(&self) {
        self.answers_owed.close();
        self.detach_all().await;
        let mounts = self.mounts();
        let uploads = mounts.iter().filter_map(|mount| match &*mount.files {
            Files::Origin(files) => Some(upload_owed(files)),
            _ => None,
        });
        // Meanwhile, since KV would be lost to a supervisor that gave up on the uploads.
        tokio::join!(join_all(uploads), self.cache.kv.settle());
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
    if let Some((origin, debt)) = describe() {
        tracing::info!(?origin, "uploading {debt} before ending; a second signal skips that");
    }
    let progress = || (files.stats().sent_bytes, files.stats().files);
    let mut draining = std::pin::pin!(files.drain());
    loop {
        let before = progress();
        if tokio::time::timeout(UPLOAD_PATIENCE, &mut draining).await.is_ok()
            || progress() == before
        {
            break;
        }
    }
    if let Some((origin, debt)) = describe() {
        tracing::warn!(?origin, "still owed {debt}, which its next mount with --write uploads");
    }
}
