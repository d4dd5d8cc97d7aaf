//! `tenant add` and `tenant rm`, as the node carries them out.

use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tierio_index::MAX_TENANTS;
use tierio_io::to_usize;
use tierio_kv::TenantKv;
use tierio_local::wire::Response;
use tierio_local::wire::tenant::{MAX_TENANT_NAME_BYTES, TenantRequest, is_tenant_name};
use tierio_reports::text::size;
use tierio_store::memory::MIN_MEMORY_BYTES;

use super::listening::listen;
use super::registry::{self, AllSettings, SocketAccess, TenantSettings};
use super::{Tenant, TenantEntry};
use crate::node::ServingNode;
use crate::settings::machine::{WHOLE_MEBIBYTES, available_bytes};

/// A budget that is not given is one part in so many of the node's own.
const DEFAULT_SHARE: u64 = 4;

/// Fills in the budgets, and checks them against the node and its `others`.
fn resolve(
    node: &ServingNode,
    request: TenantRequest,
    old: Option<&TenantSettings>,
    others: &AllSettings,
) -> Result<TenantSettings> {
    let TenantRequest { name, socket, user, group, allow_other, memory_bytes, disk_bytes } =
        request;
    ensure!(
        is_tenant_name(&name),
        "{name:?} is no tenant's name: give up to {MAX_TENANT_NAME_BYTES} letters, digits, dots, dashes and underscores, with a letter or digit first"
    );
    ensure!(others.len() < MAX_TENANTS, "the node has {MAX_TENANTS} tenants, which is the limit");
    if let Some((other, _)) = others.iter().find(|(_, other)| other.access.socket == socket) {
        bail!("{socket} is the socket of the tenant {other}; choose another --socket");
    }
    let (files, kv) = (&node.cache.files, &node.cache.kv.local);
    let node_memory_bytes = files.memory.stats().capacity_bytes;
    let memory_bytes = memory_bytes.or(old.map(|old| old.memory_bytes));
    let memory_bytes = memory_bytes.unwrap_or(node_memory_bytes / DEFAULT_SHARE);
    let memory_bytes = memory_bytes.max(MIN_MEMORY_BYTES) & WHOLE_MEBIBYTES;
    let taken_bytes = node_memory_bytes + others.values().map(|it| it.memory_bytes).sum::<u64>();
    let left_bytes = available_bytes().saturating_sub(taken_bytes);
    ensure!(
        memory_bytes <= left_bytes,
        "--memory {} is more than the {} that the machine and its cgroup allow beside the node and its other tenants; give less",
        size(memory_bytes),
        size(left_bytes)
    );
    let node_disk_bytes = files.disk_stats().capacity_bytes + kv.disk_tier.device_bytes();
    if let Some(bytes) = disk_bytes.filter(|&bytes| bytes > node_disk_bytes) {
        let (asked, own) = (size(bytes), size(node_disk_bytes));
        bail!("--disk {asked} is more than the {own} that the node has; give less");
    }
    let disk_bytes = disk_bytes.or(old.map(|old| old.disk_bytes));
    let default_disk_bytes =
        (node_disk_bytes / DEFAULT_SHARE).max(memory_bytes).min(node_disk_bytes);
    let disk_bytes = disk_bytes.unwrap_or(default_disk_bytes & WHOLE_MEBIBYTES);
    Ok(TenantSettings {
        access: SocketAccess { socket, user, group, allow_other },
        memory_bytes,
        disk_bytes,
    })
}

/// Adds a tenant, or changes one. Whatever can be refused is done before anything changes. If the
/// disk then fails, the tenant keeps its values and waits to be added again.
pub async fn add(node: &Arc<ServingNode>, request: TenantRequest) -> Result<Response> {
    let (tenants, kv, name) = (&node.tenants, &node.cache.kv.local, request.name.clone());
    let _turn = tenants.changes.lock().await;
    ensure!(node.takes_users(), "the node is ending, or runs only inside another command");
    let mut all = tenants.settings();
    let old = all.remove(&name);
    let settings = resolve(node, request, old.as_ref(), &all)?;
    let socket = &settings.access.socket;

    // Whoever may no longer connect must not keep the memory either.
    let is_same = |old: &TenantSettings| {
        (&old.access, old.memory_bytes) == (&settings.access, settings.memory_bytes)
    };
    let kept = tenants.find(&name).filter(|_| old.as_ref().is_some_and(is_same));
    let new =
        || TenantKv::new_heap(to_usize(settings.memory_bytes)).map(|it| Tenant::new(&name, it));
    let tenant = kept.map_or_else(new, Ok).context("the tenant's memory cannot be had")?;
    let is_own = old.as_ref().is_some_and(|old| old.access.socket == *socket);
    let binding = settings.access.bind(is_own);
    let cannot_listen = || format!("cannot make the socket {socket}");
    let (new_socket, listener) = binding.await.with_context(cannot_listen)?;

    // The old memory goes before the new settings are saved, or a successor could pair the two.
    if let Some(previous) = tenants.find(&name).filter(|it| !Arc::ptr_eq(it, &tenant)) {
        tenants.stop(&name, "its change has not finished; add it again");
        previous.end().await;
    }
    let (part, disk_bytes) = (TenantKv { kv, name: &name }, to_usize(settings.disk_bytes));
    node.supervision.hold_heap(&tenant.heap);
    // A new tenant gets its budget only once it is saved, so that a failure leaves none behind.
    if old.is_some() {
        part.move_to(tenant.heap.clone(), disk_bytes).await;
    }
    all.insert(name.clone(), settings.clone());
    registry::save(kv.folder(), all).await?;
    part.move_to(tenant.heap.clone(), disk_bytes).await;
    node.supervision.release_heaps_except(&kv.heaps());
    if let Some(old) = old.filter(|old| old.access != settings.access) {
        close_socket(node, &old.access, !is_own);
    }
    node.supervision.hold(settings.access.held_as(), &listener);
    let published = new_socket.publish().with_context(cannot_listen);
    let listening = published.as_ref().map(|()| listen(node, tenant.clone(), listener));
    let listening = listening.map_err(|error| format!("{error:#}"));
    tracing::info!(tenant = name, socket, "serving a tenant");
    tenants.all.lock().insert(name, TenantEntry { settings, tenant: Some(tenant), listening });
    published.map(|()| Response::Done)
}

/// Its values go first, so that a later tenant of its name cannot find them after a crash.
pub async fn remove(node: &ServingNode, name: &str) -> Result<Response> {
    let (tenants, kv) = (&node.tenants, &node.cache.kv.local);
    let _turn = tenants.changes.lock().await;
    let mut all = tenants.settings();
    let unknown = || format!("the node has no tenant {name:?}; `tierio tenant ls` lists them");
    let settings = all.remove(name).with_context(unknown)?;
    if let Some(tenant) = tenants.stop(name, "its removal has not finished") {
        tenant.end().await;
    }
    close_socket(node, &settings.access, true);
    let removed = TenantKv { kv, name }.remove().await;
    removed.map_err(|refusal| anyhow!("cannot delete the tenant's values: {}", refusal.cause()))?;
    registry::save(kv.folder(), all).await?;
    tenants.all.lock().remove(name);
    node.supervision.release_heaps_except(&kv.heaps());
    node.cache.kv.flushes.forget_tenant(name);
    tracing::info!(tenant = name, "removed a tenant");
    node.note_user_left();
    Ok(Response::Done)
}

fn close_socket(node: &ServingNode, access: &SocketAccess, unlinks: bool) {
    node.supervision.release(access.held_as());
    let found = std::fs::symlink_metadata(&access.socket);
    if unlinks && found.is_ok_and(|found| found.file_type().is_socket()) {
        let _ = std::fs::remove_file(&access.socket);
    }
}
