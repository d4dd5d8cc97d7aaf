//! Serves one session of the SDK.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use tierio_local::socket::Connection;
use tierio_local::wire::Response;
use tierio_local::wire::kv::{KvRequest, KvResponse, Refusal};
use tierio_pool::KvSession;

use super::direct::DirectSession;
use super::loans::Lent;
use super::{Node, NodeLifetime, direct};

const HEARTBEAT: Duration = Duration::from_millis(250);

pub async fn serve(node: Arc<Node>, mut connection: Connection) {
    let _user = match node.begin_session() {
        Ok(Some(user)) => user,
        Ok(None) => {
            let _ = connection.send(&Response::Ending).await;
            return connection.closed().await;
        }
        Err(error) => return drop(connection.send(&Response::Failed(error.to_string())).await),
    };
    let is_supervised = node.lifetime == NodeLifetime::UntilStopped;
    let has_pool = node.cache.kv.pool().is_some();
    let (instance, lineage) = (node.instance, node.lineage.word(0));
    let welcome = Response::KvSession { instance, lineage, is_supervised, has_pool };
    let Ok(()) = connection.send(&welcome).await else { return };
    let Ok(peer) = connection.send_arena(node.cache.kv.local.memfd()).await else { return };

    // The client may be copying at any time, so what it has borrowed stays its own until it has
    // hung up or exited, however the requests end.
    let mut session = KvSession::new(node.cache.kv.clone());
    let mut direct = DirectSession::new(&node);
    let (borrower, mut lent) = (node.cache.loans.borrower(), Lent::default());
    let requests = async {
        if let Err(error) =
            answer_requests(&node, &mut session, &mut direct, &mut lent, &mut connection).await
            && error.kind() == ErrorKind::InvalidData
        {
            let refusal = KvResponse::Failed(Refusal::Invalid(error.to_string()));
            let _ = connection.send(&refusal).await;
        }
        connection.closed().await;
    };
    tokio::select! {
        biased;
        () = borrower.until_handover() => {}
        () = requests => return,
        () = peer.exited() => return,
    }
    borrower.hand_over(&lent, &connection, &peer);
    // What the session has borrowed must stay as it is until the process exits.
    std::future::pending().await
}

/// A node that is ending takes no more, and its clients go on with the next.
async fn answer_requests(
    node: &Node,
    session: &mut KvSession,
    direct: &mut DirectSession,
    lent: &mut Lent,
    connection: &mut Connection,
) -> io::Result<()> {
    loop {
        let request = connection.receive().await?;
        lent.clear();
        if node.ending.is_cancelled() {
            return Ok(());
        }
        let _owed = node.answers_owed.token();
        direct.lender.take_back_memory();
        let response = match request {
            KvRequest::Direct(request) => direct::answer(node, direct, request, connection).await?,
            KvRequest::Flush | KvRequest::Clear { .. } => {
                connection.send(&KvResponse::Waiting).await?;
                with_heartbeat(connection, session.answer(request)).await?
            }
            request => session.answer(request).await,
        };
        if let Some(response) = response {
            lent.note(&response);
            connection.send(&response).await?;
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
        match tokio::time::timeout(HEARTBEAT, &mut work).await {
            Ok(outcome) => return Ok(outcome),
            Err(_) => connection.send(&KvResponse::Waiting).await?,
        }
    }
}
