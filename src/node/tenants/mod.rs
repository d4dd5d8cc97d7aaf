//! Tenants: other users' programs, which reach the node by a socket of their own.
//!
//! Three things keep a tenant apart. Its requests are [confined](Tenant::confine) to namespaces that
//! are stored under its name. It maps a heap that holds only its own values, and that the node only
//! copies to and from (see `tierio-kv`). And it reads a file directly only with the proof that the
//! mount gives for an open handle.
//!
//! `registry` keeps the tenants across restarts, and the supervisor holds their sockets. Start with
//! [`add`], and follow a client through `listening`.

mod changes;
mod listening;
mod registry;
mod tenant;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tierio_io::to_usize;
use tierio_kv::{Kv, TenantKv};
use tierio_local::report::TenantStats;
use tierio_local::socket::TenantListener;
use tokio_util::sync::DropGuard;

use super::ServingNode;
use crate::supervisor::channel::Held;
pub use changes::{add, remove};
use registry::{AllSettings, SocketAccess, TenantSettings};
pub use tenant::Tenant;

struct TenantEntry {
    settings: TenantSettings,
    /// This is `None` if it has no memory that its clients could use.
    tenant: Option<Arc<Tenant>>,
    /// The error says why its socket does not listen.
    listening: Result<DropGuard, String>,
}

#[derive(Default)]
pub struct Tenants {
    all: Mutex<BTreeMap<String, TenantEntry>>,
    changes: tokio::sync::Mutex<()>,
}

impl Tenants {
    /// Gives the saved tenants their budgets. Their sockets wait for [`listen_again`].
    pub fn recover(kv: &Kv) -> Result<Self> {
        let recover = |(name, settings): (String, TenantSettings)| {
            let part = TenantKv { kv, name: &name };
            let new_heap = || TenantKv::new_heap(to_usize(settings.memory_bytes));
            let (tenant, cause) = match part.heap().map_or_else(new_heap, Ok) {
                Ok(heap) => {
                    part.set_budget(heap.clone(), to_usize(settings.disk_bytes));
                    (Some(Tenant::new(&name, heap)), "the node is starting".into())
                }
                Err(error) => {
                    tracing::error!(tenant = name, "its memory cannot be had: {error}");
                    (None, format!("its memory cannot be had: {error}"))
                }
            };
            (name, TenantEntry { settings, tenant, listening: Err(cause) })
        };
        let all = BTreeMap::from_iter(registry::read(kv.folder())?.into_iter().map(recover));
        Ok(Self { all: all.into(), changes: Default::default() })
    }

    pub fn count(&self) -> usize {
        self.all.lock().len()
    }

    fn settings(&self) -> AllSettings {
        self.all.lock().iter().map(|(name, entry)| (name.clone(), entry.settings.clone())).collect()
    }

    fn find(&self, name: &str) -> Option<Arc<Tenant>> {
        self.all.lock().get(name)?.tenant.clone()
    }

    /// Accepts no more of a tenant's clients, and gives it for the caller to end.
    fn stop(&self, name: &str, cause: &str) -> Option<Arc<Tenant>> {
        let mut all = self.all.lock();
        let entry = all.get_mut(name)?;
        entry.listening = Err(cause.into());
        entry.tenant.take()
    }

    /// Waits for the change that is under way, and lets no other begin in this process.
    pub async fn stop_changes(&self) {
        std::mem::forget(self.changes.lock().await);
    }

    /// Describes all tenants, or only one.
    pub fn stats(&self, kv: &Kv, only: Option<&str>) -> Vec<TenantStats> {
        let describe =
            |(name, TenantEntry { settings, tenant, listening }): (&String, &TenantEntry)| {
                let SocketAccess { socket, user, group, allow_other } = settings.access.clone();
                let is_gone = matches!(std::fs::exists(&socket), Ok(false));
                let removal = is_gone.then(|| "its socket has been removed; add it again".into());
                TenantStats {
                    name: name.clone(),
                    socket,
                    user,
                    group,
                    allow_other,
                    error: listening.as_ref().err().cloned().or(removal),
                    memory_capacity_bytes: settings.memory_bytes,
                    disk_capacity_bytes: settings.disk_bytes,
                    connections: tenant.as_ref().map_or(0, |it| it.connection_count() as u64),
                    events: tenant.as_ref().map(|it| *it.events.lock()).unwrap_or_default(),
                    direct: tenant.as_ref().map(|it| *it.traffic.lock()).unwrap_or_default(),
                    ..TenantKv { kv, name }.stats()
                }
            };
        let all = self.all.lock();
        all.iter().filter(|(name, _)| only.is_none_or(|only| only == *name)).map(describe).collect()
    }
}

/// Listens on the sockets of the tenants that the node has recovered.
pub async fn listen_again(node: &Arc<ServingNode>) {
    let of_tenant = |name| matches!(name, Held::TenantSocket(_)).then_some(name);
    let mut inherited = BTreeMap::from_iter(node.supervision.take_all(of_tenant));
    for (name, TenantSettings { access, .. }) in node.tenants.settings() {
        let Some(tenant) = node.tenants.find(&name) else { continue };
        let listener = reopen(&access, inherited.remove(&access.held_as())).await;
        let listening = listener.map_err(|error| format!("cannot make its socket: {error}"));
        let listening = listening.map(|listener| {
            node.supervision.hold(access.held_as(), &listener);
            listening::listen(node, tenant, listener)
        });
        if let Err(cause) = &listening {
            tracing::error!(tenant = name, socket = access.socket, "{cause}");
        }
        node.tenants.all.lock().entry(name).and_modify(|entry| entry.listening = listening);
    }
    inherited.into_keys().for_each(|name| node.supervision.release(name));
}

async fn reopen(access: &SocketAccess, inherited: Option<OwnedFd>) -> io::Result<TenantListener> {
    if let Some(socket) = inherited {
        return TenantListener::inherit(socket);
    }
    // The last node's supervisor may listen there for a moment longer.
    let (socket, listener) = access.bind(true).await?;
    socket.publish().map(|()| listener)
}
