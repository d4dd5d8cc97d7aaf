//! Mirrors whose pages in the page cache have all been checked, so that the kernel may serve them.
//!
//! The kernel checks nothing on passthrough, and a file cannot be taken back from it. So a sealed
//! mirror is first served by the node, which reads it through the page cache, locks each page there
//! and checks it. Once all are checked and [kept](super::kept_pages), it is fit for passthrough.
//! The lock lasts until the last descriptor and mapping are gone, so no page can be evicted and
//! come back from the disk unchecked.
//!
//! After that the kernel may reclaim the pages. The next open locks them again without a new check,
//! if none has left and nobody else has opened the file, which could have brought one back.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Once};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tierio_io::anchor::path_of;
use tierio_io::arena::{Buffer, HUGE_PAGE_BYTES};
use tierio_io::disk::PageLock;
use tierio_io::{descriptor_limit, to_usize};
use tierio_types::object::{BLOCK_BYTES, ObjectId};
use tokio::sync::{Mutex, OwnedSemaphorePermit, watch};

use super::files::Mirror;
use super::kept_pages::{KeptPages, PageKeeping, StashedPages};
use super::{Mirrors, Stamp, blocks_at_once, format};

/// Passthrough is faster than FUSE's own page cache by its large pages, which a smaller file lacks.
const MIN_RESIDENT_BYTES: u64 = HUGE_PAGE_BYTES as u64;
/// The kernel does not report the end of a mapping, so the node asks, less and less often.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// An inotify instance whose events are never read. A one-shot watch disappears when it fires, so
/// being able to remove it proves that nobody has opened the file.
static WATCHES: LazyLock<Option<OwnedFd>> =
    LazyLock::new(|| inotify::init(CreateFlags::CLOEXEC).ok());

#[derive(Default)]
pub enum PageCacheState {
    #[default]
    Unchecked,
    Locked(Arc<ResidentMirror>),
    /// All pages were checked, and are no longer locked. The watch ends at the file's next open.
    Released {
        watch: i32,
    },
}

pub struct ResidentMirror {
    mirror: Arc<Mirror>,
    stamp: Stamp,
    pages: PageLock,
    checked_blocks: Box<[AtomicBool]>,
    keeping: PageKeeping,
    kept: Mutex<Option<KeptPages>>,
    /// The files that an earlier process has opened have no [`Hold`].
    is_inherited: bool,
    /// Each [`Hold`] has a receiver.
    holds: watch::Sender<()>,
    /// An inherited lock stays even if it does not fit.
    _budget: Option<OwnedSemaphorePermit>,
}

/// Keeps a mirror's pages locked, for a reader.
pub struct Hold {
    resident: Arc<ResidentMirror>,
    _counted: watch::Receiver<()>,
}

impl ResidentMirror {
    fn new(
        mirror: Arc<Mirror>,
        stamp: Stamp,
        pages: PageLock,
        keeping: PageKeeping,
        budget: Option<OwnedSemaphorePermit>,
        inherited: Option<KeptPages>,
    ) -> Arc<Self> {
        let is_inherited = inherited.is_some();
        let checked_blocks =
            (0..mirror.object.block_count()).map(|_| is_inherited.into()).collect();
        let (kept, holds) = (inherited.into(), watch::Sender::new(()));
        Arc::new(Self {
            mirror,
            stamp,
            pages,
            checked_blocks,
            keeping,
            kept,
            is_inherited,
            holds,
            _budget: budget,
        })
    }

    /// Returns whether the keeper has all pages locked.
    async fn keep(&self) -> bool {
        let mut kept = self.kept.lock().await;
        if kept.is_none() {
            let (object, serial) = (self.mirror.object.clone(), self.mirror.serial);
            let pages = StashedPages { id: fastrand::u64(..), object, serial, stamp: self.stamp };
            let locking = self.keeping.lock(self.pages.file(), pages);
            *kept = locking.await.inspect_err(tell_once).unwrap_or(None);
        }
        kept.is_some()
    }

    fn hold(self: &Arc<Self>) -> Hold {
        Hold { resident: self.clone(), _counted: self.holds.subscribe() }
    }

    fn is_checked(&self, index: usize) -> bool {
        self.checked_blocks[index].load(Ordering::Acquire)
    }

    fn is_all_checked(&self) -> bool {
        (0..self.checked_blocks.len()).all(|index| self.is_checked(index))
    }

    pub(super) fn note_checked(&self, index: usize) {
        self.checked_blocks[index].store(true, Ordering::Release);
    }

    /// Blocks while it reads a block through the page cache.
    pub(super) fn read(&self, index: usize, mut buffer: Buffer) -> io::Result<Buffer> {
        self.pages.read_exact_at(&mut buffer, index * BLOCK_BYTES)?;
        buffer.clear_padding();
        Ok(buffer)
    }
}

impl Mirror {
    pub(super) async fn is_resident(&self) -> bool {
        matches!(*self.residence.lock().await, PageCacheState::Locked(_))
    }

    /// The mirror's locked pages, if any. It does not wait for the mutex, whose holder may be
    /// waiting for a hung disk.
    pub(super) fn resident(&self) -> Option<Arc<ResidentMirror>> {
        match &*self.residence.try_lock().ok()? {
            PageCacheState::Locked(resident) => Some(resident.clone()),
            _ => None,
        }
    }
}

impl Mirrors {
    /// Call this once, before any file is opened. `files` are those that the keeper has from earlier
    /// processes, by their ids. Keep the result until those processes' open files have readers again.
    pub async fn keep_pages(
        self: &Arc<Self>,
        keeping: PageKeeping,
        files: HashMap<u64, File>,
    ) -> Vec<Hold> {
        let (keeping, mut holds) = (self.page_keeping.get_or_init(|| keeping), Vec::new());
        for (kept, file, StashedPages { object, serial, stamp, .. }) in keeping.inherit(files) {
            let pages = match PageLock::new(file, to_usize(object.size)) {
                Ok(pages) => pages,
                Err(error) => {
                    tracing::warn!(file = ?object.name, "it stays locked in memory: {error}");
                    std::mem::forget(kept);
                    continue;
                }
            };
            let current = self.index.lock().get(object.id).map(|record| record.mirror.clone());
            // The kernel also goes on serving a mirror that has been evicted.
            let mirror = current.filter(|mirror| mirror.serial == serial);
            let mirror = mirror.unwrap_or_else(|| Mirror::planned(object));
            let (keeping, budget) = (keeping.clone(), self.budget_to_lock(&mirror));
            let resident = ResidentMirror::new(mirror, stamp, pages, keeping, budget, Some(kept));
            holds.push(resident.hold());
            *resident.mirror.residence.lock().await = PageCacheState::Locked(resident.clone());
            tokio::spawn(self.clone().release_when_unused(resident));
        }
        holds
    }

    fn budget_to_lock(&self, mirror: &Mirror) -> Option<OwnedSemaphorePermit> {
        // A resident mirror holds a descriptor, and together they get an eighth of the limit.
        let least = self.memory.capacity_blocks().div_ceil(descriptor_limit() / 8);
        let charge = mirror.object.block_count().max(least).try_into().ok()?;
        self.lockable_blocks.clone().try_acquire_many_owned(charge).ok()
    }

    /// While this is held, blocks of the object are read through the page cache and stay there.
    pub async fn hold(self: &Arc<Self>, id: ObjectId) -> Option<Hold> {
        let (mirror, _) = self.sealed(id).filter(|(m, _)| m.object.size >= MIN_RESIDENT_BYTES)?;
        let this = self.clone();
        let holding = async move { this.hold_mirror(mirror).await };
        self.health.unless_hung(&self.health.overdue_reads, holding).await?
    }

    /// The mirror, once the kernel may read it.
    pub async fn checked_file(&self, Hold { resident, .. }: &Hold) -> Option<(File, Stamp)> {
        let resident = Some(resident).filter(|resident| resident.is_all_checked())?;
        if !resident.kept.try_lock().is_ok_and(|kept| kept.is_some()) {
            let owned = resident.clone();
            let keeping = async move { owned.keep().await.then_some(()) };
            self.health.unless_hung(&self.health.overdue_reads, keeping).await??;
        }
        Some((resident.pages.file().try_clone().ok()?, resident.stamp))
    }

    async fn hold_mirror(self: Arc<Self>, mirror: Arc<Mirror>) -> Option<Hold> {
        let mut residence = mirror.residence.lock().await;
        if let PageCacheState::Locked(resident) = &*residence {
            let (_, stamp) = self.open_sealed(mirror.object.id).await?;
            return (stamp == resident.stamp).then(|| resident.hold());
        }
        let (keeping, budget) = (self.page_keeping.get()?.clone(), self.budget_to_lock(&mirror)?);
        let is_untouched = match (std::mem::take(&mut *residence), &*WATCHES) {
            (PageCacheState::Released { watch }, Some(all)) => {
                inotify::remove_watch(all, watch).is_ok()
            }
            _ => false,
        };
        let (file, stamp) = self.open_sealed(mirror.object.id).await?;
        let size = to_usize(mirror.object.size);
        let mapping = self.blocking(move |_| PageLock::new(file, size));
        let pages = mapping.await.inspect_err(tell_once).ok()?;
        let resident =
            ResidentMirror::new(mirror.clone(), stamp, pages, keeping, Some(budget), None);
        if is_untouched && resident.keep().await {
            (0..resident.checked_blocks.len()).for_each(|index| resident.note_checked(index));
        }
        let hold = resident.hold();
        *residence = PageCacheState::Locked(resident.clone());
        tokio::spawn(self.release_when_unused(resident));
        Some(hold)
    }

    /// Checks the blocks that no reader has needed, as fast as the disk gives them. Returns whether
    /// the kernel may now have the file.
    pub async fn check_rest(self: &Arc<Self>, Hold { resident, .. }: &Hold) -> bool {
        let unchecked = (0..resident.checked_blocks.len()).filter(|&one| !resident.is_checked(one));
        let check = |index| async move { self.check_pages(resident, index).await.ok_or(()) };
        let checks = futures::stream::iter(unchecked).map(Ok);
        checks.try_for_each_concurrent(blocks_at_once(), check).await.is_ok()
    }

    async fn check_pages(
        self: &Arc<Self>,
        resident: &Arc<ResidentMirror>,
        index: usize,
    ) -> Option<()> {
        let _turn = self.page_checks.acquire().await;
        let (mirror, owned) = (&resident.mirror, resident.clone());
        let sum =
            self.index.lock().current(mirror).filter(|_| self.health.takes_reads())?.sums[index];
        let (start, len) = (index * BLOCK_BYTES, mirror.object.block_len(index));
        let summing = self.blocking(move |_| owned.pages.checksum(start..start + len));
        match self.health.unless_hung(&self.health.overdue_reads, summing).await? {
            Ok(found) if format::placed_sum(mirror.object.id, index, found) == sum => {
                resident.note_checked(index);
                self.verified_bytes.add(len);
                return Some(());
            }
            Ok(_) => self.discard_damaged(mirror, Some(index)),
            Err(error) => self.read_failed(mirror, &error),
        }
        None
    }

    async fn release_when_unused(self: Arc<Self>, resident: Arc<ResidentMirror>) {
        let mut pause = FIRST_PAUSE;
        loop {
            resident.holds.closed().await;
            let mut residence = resident.mirror.residence.lock().await;
            if resident.holds.is_closed() {
                let owned = resident.clone();
                if let Some(next) = self.blocking(move |this| this.after_use(&owned)).await {
                    // Before the next hold, or a successor could inherit two locks of the mirror,
                    // and each would take the other for a reader.
                    drop(resident.kept.lock().await.take());
                    *residence = next;
                    drop(residence);
                    // Unmapping a large file takes too long for this thread.
                    return self.blocking(|_| drop(resident)).await;
                }
            }
            drop(residence);
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Gives `None` while the kernel may still be serving the file.
    fn after_use(&self, resident: &ResidentMirror) -> Option<PageCacheState> {
        if !resident.is_all_checked() {
            return Some(PageCacheState::Unchecked);
        }
        // The kernel may not have opened the mirror yet, if it has only just been answered.
        if resident.is_inherited && self.index.lock().open.contains(resident.mirror.object.id) {
            return None;
        }
        self.files.close(&resident.mirror);
        // The watch is set before asking who has the file open, so that no open slips in between.
        let (file, events) =
            (path_of(resident.pages.file()), WatchFlags::OPEN | WatchFlags::ONESHOT);
        let watch = WATCHES.as_ref().and_then(|all| inotify::add_watch(all, file, events).ok());
        let is_unused = matches!(resident.pages.is_open_elsewhere(), Ok(false));
        is_unused.then(|| {
            watch.map_or(PageCacheState::Unchecked, |watch| PageCacheState::Released { watch })
        })
    }
}

fn tell_once(error: &io::Error) {
    static TOLD: Once = Once::new();
    TOLD.call_once(|| {
        tracing::info!("going on without passthrough, since pages cannot be locked: {error}");
    });
}
