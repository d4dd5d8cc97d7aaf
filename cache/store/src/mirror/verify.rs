//! Sealing and scrubbing. A mirror counts as complete once it is whole and synced. It is read back
//! from time to time, so that damage is mended before a load meets it.
//!
//! A load does not pay for reading back what it has just fetched, since every later read is checked
//! anyway. Only `warm`, and a node that lets others read unchecked, wait for that.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use tierio_types::clock::now_ms;
use tierio_types::object::ObjectId;

use super::files::Mirror;
use super::format::{self, NEVER_VERIFIED, Seal, Stamp};
use super::{Mirrors, VERIFICATIONS_AT_ONCE, blocks_at_once};

/// Holds a scrub to about 100 MB/s.
const SCRUB_PAUSE_PER_BLOCK: Duration = Duration::from_millis(10);
/// Mirrors that fall due within this share of the interval are scrubbed in one round.
const ROUNDS_PER_INTERVAL: u32 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Seal,
    /// Seals the mirror, and reads it back unless that has been done before.
    Prove,
    Scrub,
}

impl Purpose {
    fn is_met_by(self, seal: Seal) -> bool {
        self == Self::Seal || (self == Self::Prove && seal.verified_at_ms != NEVER_VERIFIED)
    }
}

/// The mirrors that wait to be sealed. Files may be read faster than they are synced, and a task
/// for each would take kilobytes.
#[derive(Default)]
pub(super) struct Unsealed {
    waiting: VecDeque<Arc<Mirror>>,
    sealers: usize,
}

impl Mirrors {
    /// From now on a mirror counts as sealed only once it has been read back.
    pub fn expect_unchecked_readers(&self) {
        self.has_unchecked_readers.store(true, Ordering::Relaxed);
    }

    fn sealing(&self) -> Purpose {
        if self.has_unchecked_readers.load(Ordering::Relaxed) {
            Purpose::Prove
        } else {
            Purpose::Seal
        }
    }

    pub(super) fn sealed(&self, id: ObjectId) -> Option<(Arc<Mirror>, Stamp)> {
        let index = self.index.lock();
        let record = index.get(id).filter(|_| self.health.takes_reads())?;
        let seal = record.seal.filter(|seal| self.sealing().is_met_by(*seal))?;
        Some((record.mirror.clone(), seal.stamp))
    }

    pub fn is_sealed(&self, id: ObjectId) -> bool {
        self.sealed(id).is_some()
    }

    /// The object's mirror, if it is sealed and has not been touched since.
    pub async fn open_sealed(self: &Arc<Self>, id: ObjectId) -> Option<(File, Stamp)> {
        let (mirror, stamp) = self.sealed(id)?;
        let owned = mirror.clone();
        let opening = self.blocking(move |this| this.files.open_unchanged(&owned, stamp));
        match self.health.unless_hung(&self.health.overdue_reads, opening).await? {
            Ok(Some(file)) => return Some((file, stamp)),
            Ok(None) => {
                self.index.lock().current(&mirror)?.seal = None;
                self.seal_later(mirror);
            }
            Err(error) => self.read_failed(&mirror, &error),
        }
        None
    }

    pub(super) fn seal_later(self: &Arc<Self>, mirror: Arc<Mirror>) {
        let mut unsealed = self.unsealed.lock();
        unsealed.waiting.push_back(mirror);
        if unsealed.sealers < VERIFICATIONS_AT_ONCE {
            unsealed.sealers += 1;
            let this = self.clone();
            self.background.spawn(async move {
                while let Some(mirror) = this.next_unsealed() {
                    this.verify(&mirror, this.sealing()).await;
                }
            });
        }
    }

    /// The next mirror to seal. On `None` the calling task is counted out, and must end.
    fn next_unsealed(&self) -> Option<Arc<Mirror>> {
        let mut unsealed = self.unsealed.lock();
        let next = unsealed.waiting.pop_front();
        unsealed.sealers -= usize::from(next.is_none());
        next
    }

    /// Returns whether the object is whole on the disk now, synced and read back.
    pub async fn prove(self: &Arc<Self>, id: ObjectId) -> bool {
        let this = self.clone();
        // A task of its own, so that a caller who leaves cannot stop it half-way.
        let proving = self.background.spawn(async move {
            let found =
                this.index.lock().get(id).map(|record| (record.mirror.clone(), record.seal));
            match found {
                None => return this.sync_packed(id).await,
                // This does not wait for a scrub that may be under way.
                Some((_, Some(seal))) if Purpose::Prove.is_met_by(seal) => {}
                Some((mirror, _)) => this.verify(&mirror, Purpose::Prove).await?,
            }
            // Opening it finds a mirror that was changed behind our back.
            this.open_sealed(id).await.map(drop)
        });
        matches!(proving.await, Ok(Some(())))
    }

    /// Sleeps between rounds, so that an idle node does nothing.
    pub async fn keep_scrubbing(self: Arc<Self>, interval: Duration) {
        let age =
            |seal: Seal| Duration::from_millis(now_ms().saturating_sub(seal.known_good_at_ms()));
        loop {
            let mut pause = interval;
            let mut due = Vec::new();
            for record in self.index.lock().records().filter(|record| record.is_whole()) {
                let seal = record.seal.filter(|seal| self.sealing().is_met_by(*seal));
                match seal.map(|seal| interval.saturating_sub(age(seal))) {
                    None => due.push((record.mirror.clone(), Purpose::Prove)),
                    Some(Duration::ZERO) => due.push((record.mirror.clone(), Purpose::Scrub)),
                    Some(left) => pause = pause.min(left),
                }
            }
            due.sort_by_key(|(_, purpose)| *purpose == Purpose::Scrub);
            for (mirror, purpose) in due {
                self.verify(&mirror, purpose).await;
            }
            tokio::time::sleep(pause.max(interval / ROUNDS_PER_INTERVAL)).await;
        }
    }

    async fn verify(self: &Arc<Self>, mirror: &Arc<Mirror>, purpose: Purpose) -> Option<()> {
        let _alone = mirror.verifying.lock().await;
        let (sums, was_sealed) = {
            let mut index = self.index.lock();
            let record = index.current(mirror).filter(|record| record.is_whole())?;
            if record.seal.is_some_and(|seal| purpose.is_met_by(seal)) {
                return Some(());
            }
            (record.sums.clone(), record.was_sealed)
        };
        let _turn = self.verifications.acquire().await;
        let owned = mirror.clone();
        let stamp = match self.blocking(move |this| this.sync(&owned, was_sealed)).await {
            Ok(Some(stamp)) => stamp,
            Ok(None) => {
                self.discard_damaged(mirror, None);
                return None;
            }
            Err(error) => {
                self.read_failed(mirror, &error);
                return None;
            }
        };
        // A sealed file without a seal has been changed behind our back.
        let reads_back = purpose != Purpose::Seal || was_sealed;
        if reads_back {
            self.read_back(mirror, &sums, purpose).await?;
        }

        {
            let mut index = self.index.lock();
            let record = index.current(mirror).filter(|record| record.is_whole())?;
            record.was_sealed = true;
        }
        // A change made during the reading has moved the ctime, which voids this seal.
        let seal =
            Seal { stamp, verified_at_ms: if reads_back { now_ms() } else { NEVER_VERIFIED } };
        let (owned, bytes) = (mirror.clone(), format::seal(seal, &sums));
        let writing = self.blocking(move |this| {
            this.files.open(&owned)?.map.write_all_at(&bytes, format::SEAL_AT)
        });
        let written = writing.await;
        let mut index = self.index.lock();
        index.current(mirror)?.seal = written.is_ok().then_some(seal);
        drop(index);
        written.inspect_err(|error| self.write_failed(error)).ok()
    }

    /// Gives `None` for a sealed file whose size is wrong.
    fn sync(&self, mirror: &Mirror, was_sealed: bool) -> io::Result<Option<Stamp>> {
        self.files.close(mirror);
        let data = &self.files.open(mirror)?.data;
        if !was_sealed {
            // The last block was written with its padding.
            data.set_len(mirror.object.size)?;
            data.sync_all()?;
        }
        let metadata = data.metadata()?;
        Ok((metadata.len() == mirror.object.size).then(|| Stamp::of(&metadata)))
    }

    /// Goes on past a bad block, so that one pass finds them all.
    async fn read_back(
        self: &Arc<Self>,
        mirror: &Arc<Mirror>,
        sums: &[u64],
        purpose: Purpose,
    ) -> Option<()> {
        let check = |index: usize| async move {
            if purpose == Purpose::Scrub {
                tokio::time::sleep(SCRUB_PAUSE_PER_BLOCK).await;
            }
            self.index.lock().current(mirror).filter(|_| self.health.takes_reads())?;
            let buffer = self.memory.allocate(mirror.object.block_len(index)).await;
            let checked = self.read_checked(mirror, None, index, sums[index], buffer).await?;
            Some(self.verified_bytes.add(checked.len()))
        };
        let at_once =
            if purpose == Purpose::Scrub { 1 } else { blocks_at_once() / VERIFICATIONS_AT_ONCE };
        let checks = futures::stream::iter(0..sums.len()).map(check).buffer_unordered(at_once);
        checks.fold(Some(()), |all, one| async move { one.and(all) }).await
    }
}
