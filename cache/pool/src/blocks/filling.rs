//! Reading the origin for the pool: keeping the lease alive, and sharing each block as it arrives.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use tierio_files::{BlockSharing, BlockSource};
use tierio_net::Lane;
use tierio_types::object::{Block, ObjectId};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::leases::Filler;
use super::{BlockCall, item_of};
use crate::Pool;
use crate::messages::ask;

const RENEWALS_PER_TIMEOUT: u32 = 2;
/// A filler whose origin or replicas have stalled for this long lets others try. A longer
/// `--pool-timeout` says that the replicas may take that long.
const STALLED_AFTER: Duration = Duration::from_secs(5);

struct FillProgress {
    unshared: BTreeSet<usize>,
    last: Instant,
}

/// A lease on blocks of one span. It is renewed until this and the shares under way have gone, and
/// then given up.
pub struct Fill {
    pool: Arc<Pool>,
    lane: Lane,
    progress: Arc<Mutex<FillProgress>>,
    _renewing: DropGuard,
}

impl Fill {
    pub(super) fn begin(
        pool: &Arc<Pool>,
        object: ObjectId,
        blocks: &[usize],
        lane: Lane,
    ) -> Arc<Self> {
        let unshared = blocks.iter().copied().collect();
        let progress = Arc::new(Mutex::new(FillProgress { unshared, last: Instant::now() }));
        let ended = CancellationToken::new();
        tokio::spawn(pool.clone().keep_renewing(
            object,
            blocks.into(),
            progress.clone(),
            ended.clone(),
        ));
        let _renewing = ended.drop_guard();
        Arc::new(Self { pool: pool.clone(), lane, progress, _renewing })
    }
}

impl BlockSharing for Fill {
    fn note_progress(&self) {
        self.progress.lock().last = Instant::now();
    }

    fn share(self: Arc<Self>, source: &BlockSource, index: usize, block: &Block) {
        let (blocks, key) = (&self.pool.blocks, (source.object.id, index));
        let Ok(place) = blocks.shares.clone().try_acquire_owned() else { return };
        let held = blocks.holding.clone().try_acquire_owned().ok().map(|permit| {
            blocks.offered.lock().insert(key, Arc::downgrade(block));
            (permit, block.clone())
        });
        let (this, object, load) = (self.clone(), source.object.clone(), source.load.id.0);
        tokio::spawn(async move {
            // The offer is made once more if a replica fails, since another then takes its place.
            for _ in 0..2 {
                let ring = this.pool.ring().await;
                let replica_set = ring.first(item_of(key), ring.replicas);
                let others =
                    replica_set.iter().filter_map(|&place| ring.members[place].connection_pool());
                let offers = others.map(|replica| {
                    let share = BlockCall::Share { object: object.clone(), index, load };
                    ask::<()>(replica, this.lane, share)
                });
                if join_all(offers.collect::<Vec<_>>()).await.iter().all(Result::is_ok) {
                    break;
                }
            }
            this.progress.lock().unshared.remove(&index);
            this.note_progress();
            this.pool.blocks.offered.lock().remove(&key);
            drop((place, held));
        });
    }
}

impl Pool {
    async fn keep_renewing(
        self: Arc<Self>,
        object: ObjectId,
        leased: Vec<usize>,
        progress: Arc<Mutex<FillProgress>>,
        ended: CancellationToken,
    ) {
        let mut has_ended = false;
        while !has_ended {
            let pause = tokio::time::sleep(self.timeout() / RENEWALS_PER_TIMEOUT);
            has_ended = ended.run_until_cancelled(pause).await.is_none();
            let (blocks, is_over): (Vec<_>, _) = {
                let FillProgress { unshared, last } = &*progress.lock();
                let is_stalled = last.elapsed() > STALLED_AFTER.max(self.timeout());
                // A shared block may be evicted at once, and its next fetch must not wait for us.
                match has_ended {
                    true => (leased.clone(), true),
                    false => (unshared.iter().copied().collect(), is_stalled),
                }
            };
            let Some(&index) = blocks.first() else { continue };
            let (ring, filler) = (self.ring().await, self.instance());
            let Some(&owner) = ring.first(item_of((object, index)), 1).first() else { continue };
            match ring.members[owner].connection_pool() {
                Some(owner) => {
                    let renew = BlockCall::Renew { object, blocks, filler, is_over };
                    let _ = ask::<()>(owner, Lane::Demand, renew).await;
                }
                None => self.renew_here(object, &blocks, &Filler::here(filler), is_over),
            }
        }
    }
}
