//! What clients have borrowed of the arena, so that a handover can keep it from being reused.
//!
//! A loan lasts from the answer that names it until the client's next request. So the next process
//! waits for the old socket to become readable, which a hang-up does too, or for the client's exit.

use std::os::fd::AsFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::net::Shutdown;
use tierio_io::arena::{Heap, Loan, Quarantine, Run};
use tierio_local::socket::{ClientProcess, Connection};
use tierio_local::wire::direct::{DirectResponse, Place};
use tierio_local::wire::kv::KvResponse;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// The room that one session's last answer has named.
#[derive(Default)]
pub struct Lent {
    runs: Vec<Run>,
    loan: Option<Loan>,
}

impl Lent {
    pub fn clear(&mut self) {
        self.runs.clear();
        self.loan = None;
    }

    /// Notes the room that an answer names. Returns whether clients may have that much more.
    pub fn try_lend(&mut self, heap: &Arc<Heap>, response: &KvResponse) -> bool {
        let note_place = |place: &Place| {
            if let Place::Memory(runs) = place {
                self.runs.extend(runs);
            }
        };
        match response {
            KvResponse::Direct(DirectResponse::Blocks(places)) => {
                places.iter().for_each(note_place)
            }
            KvResponse::Values(room) | KvResponse::Room { room, .. } => {
                self.runs.extend(room.iter().flatten().flatten());
            }
            _ => return true,
        }
        self.loan = heap.try_loan(self.runs.iter().map(|run| run.len).sum());
        if self.loan.is_none() {
            self.runs.clear();
        }
        self.loan.is_some()
    }
}

#[derive(Default)]
pub struct Loans {
    handover: CancellationToken,
    borrowers: TaskTracker,
    open: Mutex<Vec<(Arc<Heap>, Quarantine)>>,
}

impl Loans {
    pub fn borrower(&self) -> BorrowingSession<'_> {
        // A token of its own, since each poll takes that token's lock.
        let handover = self.handover.child_token();
        BorrowingSession { loans: self, handover, _counted: self.borrowers.token() }
    }

    /// Stops every session, and gives the loans that are still open.
    pub async fn end_sessions(&self) -> Vec<(Arc<Heap>, Quarantine)> {
        self.handover.cancel();
        self.borrowers.close();
        self.borrowers.wait().await;
        std::mem::take(&mut self.open.lock())
    }
}

/// A session that a handover has to hear from.
pub struct BorrowingSession<'a> {
    loans: &'a Loans,
    handover: CancellationToken,
    _counted: TaskTrackerToken,
}

impl BorrowingSession<'_> {
    pub async fn until_handover(&self) {
        self.handover.cancelled().await;
    }

    /// Nothing may be read from the connection afterwards.
    pub fn hand_over(
        self,
        heap: &Arc<Heap>,
        lent: &Lent,
        connection: &Connection,
        peer: &ClientProcess,
    ) {
        if lent.runs.is_empty() {
            return;
        }
        // The socket outlives this process, and the client must still see the node go.
        let _ = rustix::net::shutdown(connection, Shutdown::Write);
        let signs = [Some(connection.as_fd()), peer.pidfd()].into_iter().flatten();
        let room = lent.runs.iter().map(|run| run.range()).collect();
        let until = signs.filter_map(|sign| sign.try_clone_to_owned().ok()).collect();
        self.loans.open.lock().push((heap.clone(), Quarantine { room, until, is_loan: true }));
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec};
    use tierio_io::arena::Arena;
    use tierio_local::socket::{Client, Listener, Waiting, is_absent};
    use tierio_local::wire::kv::KvRequest;

    use super::*;

    fn has_ended(loan: &Quarantine) -> bool {
        let mut signs = Vec::from_iter(loan.until.iter().map(|it| PollFd::new(it, PollFlags::IN)));
        rustix::event::poll(&mut signs, Some(&Timespec::default())).unwrap() > 0
    }

    #[tokio::test]
    async fn a_client_sees_the_node_go_and_its_loan_lasts_until_its_next_word() {
        let (folder, arena) = (tempfile::tempdir().unwrap(), Arena::new(1 << 20).unwrap());
        let (listener, path) = (Listener::bind(folder.path()).unwrap(), folder.path().to_owned());
        let connecting = tokio::task::spawn_blocking(move || {
            let mut client = Client::connect(&path, Waiting::default()).unwrap().unwrap();
            client.receive_arena().map(|_| client).unwrap()
        });
        let mut connection = listener.accept().await.unwrap();
        connection.greet().await.unwrap();
        let peer = connection.send_arena(arena.memfd()).await.unwrap();
        let mut client = connecting.await.unwrap();

        let (loans, mut lent) = (Loans::default(), Lent::default());
        let (heap, values) =
            (Heap::new(arena, 1 << 20), vec![None, Some([Run { offset: 16, len: 5 }].into())]);
        loans.borrower().hand_over(&heap, &lent, &connection, &peer);
        assert!(lent.try_lend(&heap, &KvResponse::Values(values)));
        loans.borrower().hand_over(&heap, &lent, &connection, &peer);
        drop((connection, peer));
        let [(_, loan)] = &loans.end_sessions().await[..] else { panic!("one loan is open") };
        assert_eq!(loan.room.iter().next(), Some(16..21));

        assert!(is_absent(&client.receive::<KvResponse>().unwrap_err()) && !has_ended(loan));
        client.send(&KvRequest::Release).unwrap();
        assert!(has_ended(loan));
    }
}
