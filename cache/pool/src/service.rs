//! The door through which other nodes reach this node's blocks and values.

use std::io;
use std::path::Path;
use std::sync::Arc;

use futures::future::BoxFuture;
use tierio_files::FileCache;
use tierio_net::{Call, NicSet, Reply, Service};

use crate::kv::Replica;
use crate::messages::{PeerRequest, decode};
use crate::orders::Orders;
use crate::{Pool, PoolSettings, ReplicatedKv};

/// Other nodes are answered for as long as this lives.
pub struct PoolService {
    pub pool: Arc<Pool>,
    files: Arc<FileCache>,
    replica: Arc<Replica>,
    orders: Arc<Orders>,
}

impl PoolService {
    /// Puts the pool behind `files`. Nobody is called or answered before [`Pool::start`].
    pub fn new(
        settings: PoolSettings,
        directory: &Path,
        capacity_bytes: u64,
        nics: Option<Arc<NicSet>>,
        files: &Arc<FileCache>,
        kv: &Arc<ReplicatedKv>,
    ) -> Arc<Self> {
        let service = Arc::new_cyclic(|this| Self {
            pool: Pool::new(settings, directory, capacity_bytes, nics, &files.memory, this.clone()),
            files: files.clone(),
            replica: Replica::new(kv.clone()),
            orders: Arc::default(),
        });
        if service.pool.has_members() {
            files.use_pool(service.pool.clone());
        }
        service
    }
}

impl Service for PoolService {
    fn answer(self: Arc<Self>, call: Call) -> BoxFuture<'static, io::Result<Reply>> {
        Box::pin(async move {
            let Self { pool, files, replica, orders } = &*self;
            match decode(&call.head)? {
                PeerRequest::Blocks(request) => pool.answer_for_blocks(files, request, &call).await,
                PeerRequest::Kv(request) => replica.answer(request, &call).await,
                PeerRequest::Order(request) => orders.answer(pool, files, request).await,
            }
        })
    }
}
