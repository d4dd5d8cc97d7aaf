//! Serves one session of the SDK, for the node's owner or for a tenant.
//!
//! Values are lent in shared memory while clients hold less than half of it. Beyond that they go
//! through the socket (`streaming`), so clients that have stopped can slow the others but never
//! lock them out.

mod streaming;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use tierio_io::arena::Heap;
use tierio_local::socket::Connection;
use tierio_local::wire::Response;
use tierio_local::wire::direct::DirectResponse;
use tierio_local::wire::kv::{KvRequest, KvResponse, Refusal, check_namespace};
use tierio_pool::KvSession;

use super::direct::DirectSession;
use super::loans::Lent;
use super::tenants::Tenant;
use super::{NodeLifetime, ServingNode, direct};
use streaming::Batches;

const HEARTBEAT: Duration = Duration::from_millis(250);

struct Session<'a> {
    node: &'a ServingNode,
    tenant: Option<&'a Tenant>,
    /// The heap that the client has mapped.
    heap: Arc<Heap>,
    connection: Connection,
    batches: Batches,
    direct: DirectSession,
    lent: Lent,
}

pub async fn serve_owner(node: Arc<ServingNode>, mut connection: Connection) {
    match node.begin_session() {
        Ok(Some(_user)) => serve(&node, None, connection).await,
        Ok(None) => {
            let _ = connection.send(&Response::Ending).await;
            connection.closed().await;
        }
        Err(error) => drop(connection.send(&Response::Failed(error.to_string())).await),
    }
}

pub async fn serve(node: &ServingNode, tenant: Option<&Tenant>, mut connection: Connection) {
    // A tenant starts no node, and registers no buffer.
    let is_supervised = tenant.is_some() || node.lifetime == NodeLifetime::UntilStopped;
    let has_pool = tenant.is_none() && node.cache.kv.pool().is_some();
    let (instance, lineage, crashes) = (node.instance, node.lineage, node.supervision.crashes);
    let heap = tenant.map_or(node.cache.kv.local.heap(), |tenant| &tenant.heap).clone();
    let welcome = Response::KvSession { instance, lineage, crashes, is_supervised, has_pool };
    let Ok(()) = connection.send(&welcome).await else { return };
    let Ok(peer) = connection.send_arena(heap.arena().memfd()).await else { return };

    // The client may be copying at any time, so what it has borrowed stays its own until it has
    // hung up or exited, however the requests end.
    let kv = KvSession::new(node.cache.kv.clone(), tenant.map(|tenant| tenant.name.clone()));
    let (batches, direct) = (Batches::new(kv), DirectSession::new(node, tenant, &connection));
    let (borrower, lent) = (node.cache.loans.borrower(), Lent::default());
    let mut session = Session { node, tenant, heap, connection, batches, direct, lent };
    let requests = async {
        if let Err(error) = session.answer_requests().await
            && error.kind() == ErrorKind::InvalidData
        {
            let refusal = KvResponse::Failed(Refusal::Invalid(error.to_string()));
            let _ = session.connection.send(&refusal).await;
        }
        session.connection.closed().await;
    };
    tokio::select! {
        biased;
        () = borrower.until_handover() => {}
        () = requests => return,
        () = peer.exited() => return,
    }
    borrower.hand_over(&session.heap, &session.lent, &session.connection, &peer);
    // What the session has borrowed must stay as it is until the process exits.
    std::future::pending().await
}

impl Session<'_> {
    /// A node that is ending takes no more, and its clients go on with the next.
    async fn answer_requests(&mut self) -> io::Result<()> {
        loop {
            let request = match self.batches.receive(&mut self.connection).await {
                Err(error) if error.kind() == ErrorKind::QuotaExceeded => {
                    Err(Refusal::TooLarge(error.to_string()))
                }
                other => Ok(other?),
            };
            self.lent.clear();
            if self.node.ending.is_cancelled() {
                return Ok(());
            }
            let _owed = self.node.answers_owed.token();
            self.direct.lender.take_back_memory();
            if !matches!(request, Ok(KvRequest::Next)) {
                self.batches.end();
                self.connection.forget_earlier_requests();
            }
            let mut response = self.answer(request).await?;
            while let Some(answer) = response {
                response = self.deliver(answer).await?;
            }
            self.batches.kv.work_ahead();
        }
    }

    /// Gives `None` if nothing more is to be sent.
    async fn answer(
        &mut self,
        request: Result<KvRequest, Refusal>,
    ) -> io::Result<Option<KvResponse>> {
        let Self { node, tenant, connection, batches, direct, .. } = self;
        let request = match tenant {
            Some(tenant) => request.and_then(|request| tenant.confine(request)),
            None => request.and_then(|mut request| {
                request.namespace_mut().map_or(Ok(()), |name| check_namespace(name))?;
                Ok(request)
            }),
        };
        Ok(match request {
            Err(refusal) => Some(KvResponse::Failed(refusal)),
            Ok(KvRequest::Direct(request)) => {
                direct::answer(node, direct, request, connection).await?
            }
            Ok(request @ (KvRequest::Flush | KvRequest::Clear { .. })) => {
                connection.send(&KvResponse::Waiting).await?;
                with_heartbeat(connection, batches.kv.answer(request)).await?
            }
            Ok(request) => batches.answer(request).await,
        })
    }

    /// Sends an answer, or gives the one that has to take its place.
    async fn deliver(&mut self, response: KvResponse) -> io::Result<Option<KvResponse>> {
        self.tenant.inspect(|tenant| tenant.count(&response));
        if self.lent.try_lend(&self.heap, &response) {
            return self.connection.send(&response).await.map(|()| None);
        }
        match response {
            KvResponse::Values(values) => {
                self.batches.send_values(&mut self.connection, &values).await
            }
            KvResponse::Room { outcomes, room } => self
                .batches
                .ask_for_values(&mut self.connection, outcomes, &room)
                .await
                .map(|()| None),
            _ => {
                self.direct.lender.take_back_memory();
                Ok(Some(KvResponse::Direct(DirectResponse::UseKernel)))
            }
        }
    }
}

/// So that a client can tell long work from a node that hangs, and the work ends if it leaves.
pub async fn with_heartbeat<T>(
    connection: &mut Connection,
    work: impl Future<Output = T>,
) -> io::Result<T> {
    let mut work = std::pin::pin!(work);
    loop {
        if let Ok(outcome) = tokio::time::timeout(HEARTBEAT, &mut work).await {
            return Ok(outcome);
        }
        // The work may hold a lock that others need, so it goes on while the client does not read.
        let mut sending = std::pin::pin!(connection.send(&KvResponse::Waiting));
        tokio::select! {
            sent = &mut sending => sent?,
            outcome = &mut work => return sending.await.map(|()| outcome),
        }
    }
}
