//! Who has been told that a device has left with values on it. The node's disk says so to one flush
//! only, and that may be another node's.

use parking_lot::Mutex;
use tierio_kv::Kv;
use tierio_local::wire::kv::Refusal;

#[derive(Default)]
struct Told {
    /// The node's count of losses when the pool was last told, and at its clients' last flush.
    pool: u64,
    clients: u64,
    /// What another node's flush has been told since then.
    report: Option<String>,
}

#[derive(Default)]
pub struct DeviceLosses(Mutex<Told>);

impl DeviceLosses {
    pub fn with_report(report: Option<String>) -> Self {
        Self(Mutex::new(Told { report, ..Told::default() }))
    }

    /// The report that the node's own clients have yet to get.
    pub fn report(&self) -> Option<String> {
        self.0.lock().report.clone()
    }

    /// Has `tell_pool` run if there is a new loss. No caller returns before it has.
    pub fn announce(&self, kv: &Kv, tell_pool: impl FnOnce()) {
        let (mut told, count) = (self.0.lock(), kv.disk_tier.device_losses());
        if count > std::mem::replace(&mut told.pool, count) {
            tell_pool();
        }
    }

    pub fn keep_report(&self, kv: &Kv, refusal: &Refusal) {
        let mut told = self.0.lock();
        if kv.disk_tier.device_losses() > told.clients {
            told.report.get_or_insert_with(|| refusal.cause().into());
        }
    }

    /// Flushes for the node's own clients.
    pub async fn flush(&self, kv: &Kv) -> Result<(), Refusal> {
        let (count, flushed) = (kv.disk_tier.device_losses(), kv.flush().await);
        let mut told = self.0.lock();
        told.clients = count.max(told.clients);
        told.report.take().map_or(flushed, |cause| Err(Refusal::Disk(cause)))
    }
}
