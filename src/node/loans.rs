//! What clients have borrowed of the arena, so that a handover can keep it from being reused.
//!
//! A loan lasts from the answer that names it until the client's next request. So the next process
//! waits for the old socket to become readable, which a hang-up does too, or for the client's exit.

use std::os::fd::AsFd;

use parking_lot::Mutex;
use rustix::net::Shutdown;
use tierio_io::arena::{Quarantine, Run};
use tierio_local::socket::{ClientProcess, Connection};
use tierio_local::wire::direct::{DirectResponse, Place};
use tierio_local::wire::kv::KvResponse;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// The room that one session's last answer has named.
#[derive(Default)]
pub struct Lent(Vec<Run>);

impl Lent {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn note(&mut self, response: &KvResponse) {
        let mut note_place = |place: &Place| {
            if let Place::Memory(runs) = place {
                self.0.extend(runs);
            }
        };
        match response {
            KvResponse::Direct(DirectResponse::Blocks(places)) => {
                places.iter().for_each(note_place)
            }
            KvResponse::Direct(DirectResponse::Values(values)) => {
                values.iter().flatten().for_each(|(_, place)| note_place(place));
            }
            KvResponse::Values(room) | KvResponse::Room { room, .. } => {
                self.0.extend(room.iter().flatten().flatten());
            }
            _ => {}
        }
    }
}

#[derive(Default)]
pub struct Loans {
    handover: CancellationToken,
    borrowers: TaskTracker,
    open: Mutex<Vec<Quarantine>>,
}

impl Loans {
    pub fn borrower(&self) -> Borrower<'_> {
        // A token of its own, since each poll takes that token's lock.
        let handover = self.handover.child_token();
        Borrower { loans: self, handover, _counted: self.borrowers.token() }
    }

    /// Stops every session, and gives the loans that are still open.
    pub async fn end_sessions(&self) -> Vec<Quarantine> {
        self.handover.cancel();
        self.borrowers.close();
        self.borrowers.wait().await;
        std::mem::take(&mut self.open.lock())
    }
}

/// A session that a handover has to hear from.
pub struct Borrower<'a> {
    loans: &'a Loans,
    handover: CancellationToken,
    _counted: TaskTrackerToken,
}

impl Borrower<'_> {
    pub async fn until_handover(&self) {
        self.handover.cancelled().await;
    }

    /// Nothing may be read from the connection afterwards.
    pub fn hand_over(self, lent: &Lent, connection: &Connection, peer: &ClientProcess) {
        if lent.0.is_empty() {
            return;
        }
        // The socket outlives this process, and the client must still see the node go.
        let _ = rustix::net::shutdown(connection, Shutdown::Write);
        let signs = [Some(connection.as_fd()), peer.pidfd()].into_iter().flatten();
        self.loans.open.lock().push(Quarantine {
            room: lent.0.iter().map(|run| run.range()).collect(),
            until: signs.filter_map(|sign| sign.try_clone_to_owned().ok()).collect(),
        });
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
        loans.borrower().hand_over(&lent, &connection, &peer);
        lent.note(&KvResponse::Values(vec![None, Some([Run { offset: 16, len: 5 }].into())]));
        loans.borrower().hand_over(&lent, &connection, &peer);
        drop((connection, peer));
        let [loan] = &loans.end_sessions().await[..] else { panic!("one loan is open") };
        assert_eq!(loan.room.iter().next(), Some(16..21));

        assert!(is_absent(&client.receive::<KvResponse>().unwrap_err()) && !has_ended(loan));
        client.send(&KvRequest::Release).unwrap();
        assert!(has_ended(loan));
    }
}
