//! Answers a session's requests for direct storage.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use tierio_files::{BlockLender, Lendable, TenantBorrower};
use tierio_fs::Mount;
use tierio_io::disk::reopen_read_only;
use tierio_io::on_thread;
use tierio_local::report::{DirectStats, DirectTraffic};
use tierio_local::socket::Connection;
use tierio_local::wire::direct::{DirectRequest, DirectResponse, MountedFile, Place, Target};
use tierio_local::wire::kv::{KvResponse, Refusal};
use tierio_local::wire::tenant::stored_name;
use tierio_pool::{ClientBuffers, RegisteredBuffer};
use tierio_types::error::Error;

use super::ServingNode;
use super::sessions::with_heartbeat;
use super::tenants::Tenant;

type Answer = Result<DirectResponse, Refusal>;

/// What all sessions share.
#[derive(Default)]
pub struct DirectStorage {
    buffers: Arc<ClientBuffers>,
    traffic: Arc<Mutex<DirectTraffic>>,
}

/// What one client has borrowed or registered, which goes back when this is dropped.
pub struct DirectSession {
    pub lender: BlockLender,
    registrations: Vec<RegisteredBuffer>,
    is_tenants: bool,
    /// What a tenant reports is not trusted, and so is counted apart.
    traffic: Arc<Mutex<DirectTraffic>>,
}

impl DirectSession {
    pub fn new(node: &ServingNode, tenant: Option<&Tenant>, connection: &Connection) -> Self {
        let owners = [0, rustix::process::geteuid().as_raw()];
        let borrower = tenant.map(|tenant| TenantBorrower {
            kv: node.cache.kv.local.clone(),
            prefix: stored_name(&tenant.name, ""),
            gets_descriptors: connection.peer().is_ok_and(|peer| !owners.contains(&peer.user)),
        });
        Self {
            lender: BlockLender::new(node.cache.files.clone(), borrower),
            registrations: Vec::new(),
            is_tenants: tenant.is_some(),
            traffic: tenant.map_or(&node.direct.traffic, |tenant| &tenant.traffic).clone(),
        }
    }

    async fn register(&mut self, node: &ServingNode, memory: Option<OwnedFd>) -> Answer {
        let refusal = |cause: &str| Refusal::Invalid(cause.into());
        let pool = node.cache.kv.pool().ok_or_else(|| refusal("the node has no pool"))?;
        let memory = memory.ok_or_else(|| refusal("the buffer's descriptor did not arrive"))?;
        let registration = node.direct.buffers.register(pool, memory).await?;
        let number = registration.number;
        self.registrations.push(registration);
        Ok(DirectResponse::Registered(number))
    }
}

pub fn stats(node: &ServingNode) -> DirectStats {
    let (buffers, buffer_bytes) = node.direct.buffers.totals();
    let relayed_bytes = node.cache.pool().map_or(0, |pool| pool.endpoint().relayed_bytes());
    DirectStats { traffic: *node.direct.traffic.lock(), relayed_bytes, buffers, buffer_bytes }
}

/// Gives `None` if nothing more is to be sent.
pub async fn answer(
    node: &ServingNode,
    session: &mut DirectSession,
    request: DirectRequest,
    connection: &mut Connection,
) -> io::Result<Option<KvResponse>> {
    let answer = match request {
        DirectRequest::Report(traffic) => {
            // A report ends the call that the descriptors were lent for.
            session.lender.descriptors = Default::default();
            *session.traffic.lock() += traffic;
            return Ok(None);
        }
        DirectRequest::Descriptor(number) => {
            let mut file = session.lender.descriptors.get(number);
            // Flags and locks are shared by all who have the same open file.
            if let Some(shared) = file.take_if(|_| session.is_tenants) {
                file = on_thread(move || reopen_read_only(&shared)).await.ok().map(Arc::new);
            }
            connection.send_descriptor(file.as_ref().map(AsFd::as_fd)).await?;
            return Ok(None);
        }
        DirectRequest::Register | DirectRequest::Land { .. } if session.is_tenants => {
            Err(Refusal::Invalid("a tenant cannot have the pool write to its buffers".into()))
        }
        // The log has everybody's values, so a tenant gets its own through the node.
        DirectRequest::Values { batch, .. } if session.is_tenants => batch.check().map(|()| {
            DirectResponse::Values((0..batch.count()).map(|_| Some((0, Place::WithNode))).collect())
        }),
        DirectRequest::Register => {
            connection.send(&KvResponse::Direct(DirectResponse::Ready)).await?;
            let memory = connection.receive_descriptor().await?;
            with_heartbeat(connection, session.register(node, memory)).await?
        }
        DirectRequest::Values { batch, wants, are_whole } => {
            let (buffers, descriptors) = (&node.direct.buffers, &mut session.lender.descriptors);
            let locator = tierio_pool::kv::ValueLocator { kv: &node.cache.kv, buffers };
            let locating = locator.locate(&batch, &wants, are_whole, descriptors);
            with_heartbeat(connection, locating).await?.map(DirectResponse::Values)
        }
        DirectRequest::Locate { file, size, blocks, may_lend_disk } => {
            let locating = on_file(node, file, size, |file| {
                session.lender.locate(file, &blocks, may_lend_disk)
            });
            with_heartbeat(connection, locating).await?
        }
        DirectRequest::Land { file, size, blocks } => {
            let read = |file| read_from_pool(node, file, blocks);
            with_heartbeat(connection, on_file(node, file, size, read)).await?
        }
        DirectRequest::Unchecked { file, size } => {
            let lending = on_file(node, file, size, |file| async {
                Ok(session.lender.unchecked(file).await)
            });
            with_heartbeat(connection, lending).await?
        }
    };
    Ok(Some(answer.map_or_else(KvResponse::Failed, KvResponse::Direct)))
}

/// Returns once nothing more can arrive in the targets.
async fn read_from_pool(
    node: &ServingNode,
    file: Lendable,
    blocks: Vec<(usize, Target)>,
) -> tierio_types::error::Result<DirectResponse> {
    file.check(blocks.iter().map(|(index, _)| *index))?;
    let mut arrived = vec![false; blocks.len()];
    if let Lendable::Object(reader) = &file {
        reader.check_access().await?;
        if let Some(pool) = node.cache.kv.pool() {
            let rooms = blocks.iter().map(|(index, to)| (*index, node.direct.buffers.find(to)));
            arrived = pool.read_into_client(&node.cache.files, reader, rooms.collect()).await;
        }
    }
    Ok(DirectResponse::Landed(arrived))
}

async fn on_file<F>(
    node: &ServingNode,
    file: MountedFile,
    size: u64,
    work: impl FnOnce(Lendable) -> F,
) -> Answer
where
    F: Future<Output = tierio_types::error::Result<DirectResponse>>,
{
    let Some((mount, content)) = find(node, file).await.filter(|(_, found)| found.size() == size)
    else {
        return Ok(DirectResponse::UseKernel);
    };
    match work(content).await {
        // The mount knows whether the file has only been renamed, and what else follows from it.
        Err(Error::Changed) => Ok(DirectResponse::UseKernel),
        Err(error) => Err(Refusal::File(mount.note_failed_read(&error), error.to_string())),
        Ok(response) => Ok(response),
    }
}

async fn find(node: &ServingNode, file: MountedFile) -> Option<(Arc<Mount>, Lendable)> {
    let mount = node.mounts().into_iter().find(|mount| mount.id() == file.mount)?;
    let content = mount.lendable(file)?;
    Some((mount, content))
}
