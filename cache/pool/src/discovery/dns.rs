//! Members as the A and AAAA records of one name, such as a headless service's.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use tierio_net::PeerAddress;
use tokio::time::sleep;

use super::Board;

pub async fn follow(name: String, port: u16, board: Board, lease: Duration) {
    loop {
        let lookup = tokio::net::lookup_host((name.as_str(), port));
        post_answer(&name, lookup, &board, lease / 4).await;
        sleep(lease / 3).await;
    }
}

async fn post_answer(
    name: &str,
    lookup: impl Future<Output = io::Result<impl Iterator<Item = SocketAddr>>>,
    board: &Board,
    timeout: Duration,
) {
    let fail = |cause: &str| board.cannot_read(format!("cannot resolve {name}: {cause}"));
    let mut lookup = pin!(lookup);
    let answer = match tokio::time::timeout(timeout, &mut lookup).await {
        Ok(answer) => answer,
        // The resolver cannot be cancelled, so asking again now would pile up threads.
        Err(_) => {
            fail("the resolver has not answered");
            lookup.await
        }
    };
    match answer.map(|found| found.map(|at| PeerAddress::of(None, at)).collect::<Vec<_>>()) {
        Ok(addresses) if addresses.is_empty() => fail("it has no addresses"),
        Ok(addresses) => board.post(addresses),
        Err(error) => fail(&error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Discovery, Watcher};
    use super::*;

    #[tokio::test]
    async fn the_system_resolves_the_name() {
        let directory = tempfile::tempdir().unwrap();
        let discovery = Discovery::Dns { name: "localhost".into(), port: 7300 };
        let watcher = Watcher::start(
            discovery,
            Default::default(),
            None,
            directory.path().join("members.json"),
        );
        let address_list = watcher
            .address_list()
            .wait_for(|address_list| !address_list.addresses.is_empty())
            .await
            .unwrap()
            .clone();
        assert!(
            address_list.addresses.contains(&"127.0.0.1:7300".parse().unwrap()),
            "{address_list:?}"
        );
    }

    #[tokio::test]
    async fn a_failed_empty_or_late_answer_keeps_the_list() {
        let (board, at) = (Board::default(), SocketAddr::from(([10, 0, 0, 1], 7300)));
        let mut address_list = board.subscribe();
        for (answer, is_good) in [
            (Ok(vec![at, at]), true),
            (Err(io::Error::other("no server")), false),
            (Ok(vec![at]), true),
            (Ok(vec![]), false),
            (Ok(vec![at]), true),
        ] {
            let lookup = async { answer.map(Vec::into_iter) };
            post_answer("pool", lookup, &board, Duration::ZERO).await;
            assert_eq!(board.addresses(), [PeerAddress::of(None, at)]);
            assert_eq!(address_list.borrow().error.is_none(), is_good);
        }
        let late = async {
            assert_eq!(
                address_list
                    .wait_for(|address_list| address_list.error.is_some())
                    .await
                    .unwrap()
                    .addresses
                    .len(),
                1
            );
            Ok([at].into_iter())
        };
        post_answer("pool", late, &board, Duration::ZERO).await;
        assert_eq!(address_list.borrow().error, None);
    }
}
