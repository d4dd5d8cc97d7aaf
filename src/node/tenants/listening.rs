//! Answers the clients of a tenant's socket.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tierio_local::socket::{Connection, TenantListener};
use tierio_local::wire::{Request, Response};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::DropGuard;

use super::Tenant;
use crate::node::{PAUSE_AFTER_FAILED_ACCEPT, ServingNode, sessions};

const MAX_CONNECTIONS: usize = 1024;
/// Beyond this many refusals under way, a connection is closed without a word.
const MAX_REFUSALS: usize = 4;
const REFUSED_WITHIN: Duration = Duration::from_secs(1);

/// Listens until the guard is dropped, or the node ends or hands over.
pub fn listen(node: &Arc<ServingNode>, tenant: Arc<Tenant>, listener: TenantListener) -> DropGuard {
    let (node, stopped) = (node.clone(), node.ending.child_token());
    let guard = stopped.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = stopped.cancelled() => {}
            () = node.supervision.handover.cancelled() => {}
            () = accept(&node, &tenant, &listener) => {}
        }
    });
    guard
}

/// A connection takes two descriptors, and all tenants together get a quarter of the node's.
fn max_connections(node: &ServingNode) -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, tierio_io::to_usize);
    (descriptors / 8 / node.tenants.count().max(1)).clamp(2, MAX_CONNECTIONS)
}

async fn accept(node: &Arc<ServingNode>, tenant: &Arc<Tenant>, listener: &TenantListener) {
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
    loop {
        let Ok(mut connection) = listener.accept().await else {
            sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            continue;
        };
        let Ok(peer) = connection.peer() else { continue };
        match tenant.admit(peer.pid, max_connections(node)) {
            Ok(admission) => {
                let (node, tenant) = (node.clone(), tenant.clone());
                admission.spawn(async move {
                    if let Err(error) = serve(&node, &tenant, connection).await {
                        tracing::debug!(tenant = tenant.name, "a connection has ended: {error}");
                    }
                });
            }
            Err(cause) => {
                let Ok(permit) = refusals.clone().try_acquire_owned() else { continue };
                tokio::spawn(async move {
                    let _ = timeout(REFUSED_WITHIN, refuse(&mut connection, cause)).await;
                    drop(permit);
                });
            }
        }
    }
}

async fn refuse(connection: &mut Connection, cause: String) -> io::Result<()> {
    connection.greet().await?;
    connection.receive::<Request>().await?;
    connection.send(&Response::Failed(cause)).await
}

async fn serve(node: &ServingNode, tenant: &Tenant, mut connection: Connection) -> io::Result<()> {
    connection.greet().await?;
    loop {
        let response = match connection.receive().await? {
            Request::KvSession => break,
            Request::Stats => {
                let own = node.tenants.stats(&node.cache.kv.local, Some(&tenant.name)).pop();
                Response::Stats(serde_json::to_string(&own.unwrap_or_default())?)
            }
            _ => {
                Response::Failed("a tenant may use only KV, direct reads and its own stats".into())
            }
        };
        connection.forget_requests();
        connection.send(&response).await?;
    }
    sessions::serve(node, Some(tenant), connection).await;
    Ok(())
}
