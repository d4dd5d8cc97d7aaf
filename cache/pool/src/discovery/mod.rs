//! Discovery: learning where the pool's members listen, from a fixed list, DNS or etcd.
//!
//! A [`Watcher`] follows the source and posts each [`AddressList`] on a [`Board`], which the module
//! `members` subscribes to. With DNS it looks one name up again and again. With etcd it watches a
//! prefix, and keeps this node's own key there under a *lease*, which etcd ends if the node dies.
//!
//! The list only says whom to dial: the connections say who is up. So when the source fails, the
//! last list stands, and it is saved on the disk for a node that starts during the outage. Start
//! with [`Watcher::start`].

mod board;
mod dns;
mod etcd;
mod saved;

use std::path::PathBuf;
use std::time::Duration;

use tierio_net::PeerAddress;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::Discovery;
use board::Board;
pub use etcd::EtcdAccess;
use saved::SavedMembers;

/// How long a dead member stays in etcd. The other times of discovery are shares of it.
const LEASE: Duration = Duration::from_secs(10);
const LEAVE_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressList {
    /// The members' addresses, sorted and unique.
    pub addresses: Vec<PeerAddress>,
    /// Why the list may be out of date.
    pub error: Option<String>,
    /// The first attempt has ended, well or not.
    pub is_settled: bool,
}

/// Keeps the address list current until it is dropped.
pub struct Watcher {
    board: Board,
    leaving: CancellationToken,
    registration: TaskTracker,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

impl Watcher {
    /// Needs a runtime. `own` is where this node listens, if it does.
    pub fn start(
        discovery: Discovery,
        access: EtcdAccess,
        own: Option<PeerAddress>,
        saved_at: PathBuf,
    ) -> Self {
        Self::with_lease(discovery, access, own, saved_at, LEASE)
    }

    fn with_lease(
        discovery: Discovery,
        access: EtcdAccess,
        own: Option<PeerAddress>,
        saved_at: PathBuf,
        lease: Duration,
    ) -> Self {
        let (board, leaving) = (Board::default(), CancellationToken::new());
        let registration = TaskTracker::new();
        let saved = SavedMembers::new(saved_at, discovery.clone());
        let mut tasks = Vec::new();
        match discovery {
            Discovery::List(addresses) => board.post(addresses),
            Discovery::Dns { name, port } => {
                let following = dns::follow(name, port, board.clone(), lease);
                tasks.push(tokio::spawn(saved.around(board.clone(), following)));
            }
            Discovery::Etcd { endpoints, pool, tls } => {
                let etcd = etcd::Etcd::new(endpoints, tls, access, &pool, lease, board.clone());
                let following = etcd.clone().follow(own.is_some());
                tasks.push(tokio::spawn(saved.around(board.clone(), following)));
                tasks
                    .extend(own.map(|own| registration.spawn(etcd.register(own, leaving.clone()))));
            }
        }
        registration.close();
        let _tasks = tasks.into_iter().map(AbortOnDropHandle::new).collect();
        Self { board, leaving, registration, _tasks }
    }

    pub fn address_list(&self) -> watch::Receiver<AddressList> {
        self.board.subscribe()
    }

    /// Takes this node out of etcd now, rather than when its lease ends.
    pub async fn leave(&self) {
        self.leaving.cancel();
        let _ = tokio::time::timeout(LEAVE_WITHIN, self.registration.wait()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_list_is_settled_at_once() {
        let [a, b] = ["tcp://a:1", "tcp://b:1"].map(|text| text.parse::<PeerAddress>().unwrap());
        let list = Discovery::List(vec![b.clone(), a.clone(), b.clone()]);
        let watcher = Watcher::start(list, EtcdAccess::default(), None, PathBuf::new());
        let expected = AddressList { addresses: vec![a, b], error: None, is_settled: true };
        assert_eq!(*watcher.address_list().borrow(), expected);
    }
}
