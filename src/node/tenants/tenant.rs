//! One tenant as its sessions see it: what they may ask, and how many of them there may be.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tierio_io::arena::Heap;
use tierio_local::report::{DirectTraffic, TenantEvents};
use tierio_local::wire::kv::{KvRequest, KvResponse, PutOutcome, Refusal, check_namespace};
use tierio_local::wire::tenant::stored_name;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// It lasts for as long as the same programs may map the same memory.
pub struct Tenant {
    pub name: String,
    pub heap: Arc<Heap>,
    pub traffic: Arc<Mutex<DirectTraffic>>,
    pub events: Mutex<TenantEvents>,
    connections_by_pid: Mutex<HashMap<i32, usize>>,
    connections: TaskTracker,
    ended: CancellationToken,
}

/// Counts one connection of a tenant's.
pub struct Admission {
    tenant: Arc<Tenant>,
    pid: i32,
}

impl Tenant {
    pub fn new(name: &str, heap: Arc<Heap>) -> Arc<Self> {
        let (traffic, events, connections_by_pid, connections, ended) = Default::default();
        let name = name.into();
        Arc::new(Self { name, heap, traffic, events, connections_by_pid, connections, ended })
    }

    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// One process gets half of the tenant's `limit`, if the node can see which it is.
    pub fn admit(self: &Arc<Self>, pid: i32, limit: usize) -> Result<Admission, String> {
        let mut by_pid = self.connections_by_pid.lock();
        if self.connection_count() >= limit {
            return Err(format!("the tenant has {limit} connections, its limit"));
        }
        let count = by_pid.entry(pid).or_default();
        if pid != 0 && *count >= limit.div_ceil(2) {
            return Err(format!("this process has {count} connections, its limit"));
        }
        *count += 1;
        Ok(Admission { tenant: self.clone(), pid })
    }

    /// Returns once its connections are closed. Their clients may still be copying, so the heap
    /// is never allocated from again.
    pub async fn end(&self) {
        self.heap.freeze();
        self.ended.cancel();
        self.connections.close();
        self.connections.wait().await;
    }

    /// Makes the request one for the tenant's own namespace.
    pub fn confine(&self, mut request: KvRequest) -> Result<KvRequest, Refusal> {
        if let Some(namespace) = request.namespace_mut() {
            check_namespace(namespace)?;
            *namespace = stored_name(&self.name, namespace);
        }
        Ok(request)
    }

    pub fn count(&self, response: &KvResponse) {
        match response {
            KvResponse::Values(values) => {
                let (mut events, hits) = (self.events.lock(), values.iter().flatten().count());
                events.hits += hits as u64;
                events.misses += (values.len() - hits) as u64;
            }
            KvResponse::Room { outcomes, .. } => {
                let count = |wanted| outcomes.iter().filter(|&&one| one == wanted).count() as u64;
                let mut events = self.events.lock();
                events.puts += count(PutOutcome::Stored);
                events.refused_puts += count(PutOutcome::NoRoom);
            }
            _ => {}
        }
    }
}

impl Admission {
    /// Serves the connection until that is done, or the tenant ends.
    pub fn spawn(self, serving: impl Future<Output = ()> + Send + 'static) {
        self.tenant.clone().connections.spawn(async move {
            self.tenant.ended.child_token().run_until_cancelled(serving).await;
            drop(self);
        });
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut by_pid = self.tenant.connections_by_pid.lock();
        if let Some(count @ 2..) = by_pid.remove(&self.pid) {
            by_pid.insert(self.pid, count - 1);
        }
    }
}
