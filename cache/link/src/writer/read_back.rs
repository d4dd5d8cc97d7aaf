//! Reads a file back from the origin, to learn whether it holds one of our uploads.

use std::ops::Range;

use futures::TryStreamExt;
use tierio_io::checksum::{Running, digest};
use tierio_io::to_usize;
use tierio_origin::FileAt;
use tierio_types::error::{Error, Result};
use tierio_types::object::BLOCK_BYTES;
use tokio::time::Instant;

use super::OriginWriter;
use super::retry_state::RetryState;
use super::upload_body::BodyProgress;

const SPAN_BYTES: u64 = 16 * BLOCK_BYTES as u64;

impl OriginWriter {
    /// Computes the digest of the origin's file, in the same way as `UploadBody::digest`.
    pub(super) async fn digest_of(&self, file: FileAt<'_>) -> Result<u64> {
        let spans = self.each_part(file.size, SPAN_BYTES, |_, range| async move {
            let mut retry_state = RetryState::new(self);
            let progress = retry_state.progress.clone();
            retry_state
                .with_retries(self.stall_timeout(), || {
                    self.block_sums(file, range.clone(), &progress)
                })
                .await
        });
        Ok(digest(file.size, &spans.await?.concat()))
    }

    async fn block_sums(
        &self,
        file: FileAt<'_>,
        range: Range<u64>,
        progress: &BodyProgress,
    ) -> Result<Vec<u64>> {
        let mut left = to_usize(range.end - range.start);
        let mut body = self.link.origin.read(file, range).await?;
        let (mut sums, mut block, mut block_bytes) = (Vec::new(), Running::default(), 0);
        while left > 0 {
            let cut_short = || Error::unavailable("the origin's answer was cut short");
            let mut bytes = body.try_next().await?.ok_or_else(cut_short)?;
            *progress.last_move.lock() = Some(Instant::now());
            while !bytes.is_empty() && left > 0 {
                let len = bytes.len().min(BLOCK_BYTES - block_bytes).min(left);
                block.add(&bytes.split_to(len));
                (left, block_bytes) = (left - len, block_bytes + len);
                if block_bytes == BLOCK_BYTES || left == 0 {
                    sums.push(std::mem::take(&mut block).sum());
                    block_bytes = 0;
                }
            }
        }
        Ok(sums)
    }
}
