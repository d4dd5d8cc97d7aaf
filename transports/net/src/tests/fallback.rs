//! When a fabric cannot be used, TCP is, and the cause is shown.

use std::io;
use std::sync::{Arc, OnceLock};

use super::mock::Switch;
use super::node::{Link, Node, NodeBuilder};
use super::soft_urma::SoftUb;
use super::{KIB, Side, Tcp, assert_mentions, until};
use crate::urma::Mode;
use crate::{Fabric, Lane, NicSet, PeerAddress};

async fn cause_of_fallback(link: &Link) -> String {
    link.read(Lane::Demand, 0, 64 * KIB).await.unwrap();
    link.store(Lane::Demand, 1, 64 * KIB).await.unwrap();
    assert_eq!(link.dialer.channel_bytes().iter().sum::<u64>(), 0);
    link.until_fallen_back().await
}

fn without_devices(side: Side) -> Node {
    let mut builder = NodeBuilder::new(&Tcp, side, 0);
    builder.settings.listen.iter_mut().for_each(|address| address.fabric = Some(Fabric::Rdma));
    let open = |_, _| Err(io::Error::other("no driver"));
    builder.nic_set = Some(NicSet::with_opener(Some(Fabric::Rdma), &builder.arena, Box::new(open)));
    builder.start()
}

#[tokio::test]
async fn the_end_that_lacks_the_fabric_is_named() {
    let switch = Switch::default();
    let with = |side| NodeBuilder::new(&switch, side, 1).start();
    let on_tcp = |side| NodeBuilder::new(&Tcp, side, 0).start();
    for (dialer, listener, cause) in [
        (without_devices(Side::Dialer), with(Side::Listener), "no driver"),
        (
            with(Side::Dialer),
            without_devices(Side::Listener),
            "the member has no devices: no driver",
        ),
        (on_tcp(Side::Dialer), with(Side::Listener), "this node is not set up for rdma"),
        (
            with(Side::Dialer),
            on_tcp(Side::Listener),
            "the member has no devices: it listens on tcp://",
        ),
    ] {
        let peer = dialer.dial(PeerAddress { fabric: Some(Fabric::Rdma), ..listener.address() }, 1);
        assert_eq!(cause_of_fallback(&Link { dialer, listener, peer }).await, cause);
    }
}

#[tokio::test]
async fn a_node_keeps_the_first_fabric_that_it_is_offered() {
    let (switch, ub) = (Switch::default(), SoftUb::new(Mode::Rc));
    let mut builder = NodeBuilder::new(&Tcp, Side::Dialer, 0);
    let (nics, arena) = (switch.clone(), builder.arena.clone());
    let open = move |fabric, bounce_region| {
        assert_eq!(fabric, Fabric::Rdma);
        Ok(nics.nics(Side::Dialer, 1, &arena, bounce_region))
    };
    builder.nic_set = Some(NicSet::with_opener(None, &builder.arena, Box::new(open)));
    let (dialer, listener) =
        (builder.start(), NodeBuilder::new(&switch, Side::Listener, 1).start());
    let peer = dialer.dial(PeerAddress { fabric: None, ..listener.address() }, 1);
    let mut link = Link { dialer, listener, peer };
    link.until_on(Fabric::Rdma).await;

    let other = NodeBuilder::new(&ub, Side::Listener, 1).start();
    for (fabric, cause) in [
        (None, "this node is not set up for ub"),
        (Some(Fabric::Rdma), "the member has no devices: it listens on ub://"),
    ] {
        link.peer = link.dialer.dial(PeerAddress { fabric, ..other.address() }, 1);
        assert_eq!(cause_of_fallback(&link).await, cause);
    }
}

#[tokio::test]
async fn with_tls_no_payload_takes_a_channel() {
    let link = Link::with(&Switch::default(), 1, |_, settings| settings.tls = true);
    assert_eq!(cause_of_fallback(&link).await, "--pool-tls covers only TCP");
}

#[tokio::test]
async fn an_address_without_a_scheme_takes_what_is_offered_and_tcp_is_no_fallback() {
    let switch = Switch::default();
    let [dialer, listener] =
        [Side::Dialer, Side::Listener].map(|side| NodeBuilder::new(&switch, side, 1).start());
    for (fabric, expected) in [(None, Fabric::Rdma), (Some(Fabric::Tcp), Fabric::Tcp)] {
        let peer = dialer.dial(PeerAddress { fabric, ..listener.address() }, 1);
        super::service::read(&peer.connection_pool, &dialer.arena, Lane::Demand, 0, 64 * KIB)
            .await
            .unwrap();
        assert_eq!(peer.fabric(), (expected, None));
    }
}

#[tokio::test]
async fn a_call_does_not_try_every_nic_when_the_fabric_fails() {
    let switch = Switch::default();
    let link = Link::with(&switch, 8, |_, _| {});
    link.read(Lane::Demand, 0, 64 * KIB).await.unwrap();
    until("every NIC has a channel", || {
        link.peer.connection_pool.state.borrow().connections.len() == 8
    })
    .await;
    switch.network().is_black_hole = true;
    link.read(Lane::Demand, 1, 64 * KIB).await.unwrap();
    assert!(link.peer.connection_pool.is_up());
}

#[tokio::test]
async fn channels_are_opened_once_devices_that_were_slow_to_open_are_ready() {
    for slow in [Side::Dialer, Side::Listener] {
        let (switch, gate) = (Switch::default(), Arc::new(OnceLock::new()));
        let start = |side| {
            let mut builder = NodeBuilder::new(&switch, side, 2);
            if side != slow {
                return builder.start();
            }
            builder.arena = tierio_io::arena::Arena::new(builder.arena.capacity_bytes()).unwrap();
            let (switch, arena, gate) = (switch.clone(), builder.arena.clone(), gate.clone());
            let open = move |_, bounce_region| {
                gate.wait();
                Ok(switch.nics(side, 2, &arena, bounce_region))
            };
            builder.nic_set =
                Some(NicSet::with_opener(Some(Fabric::Rdma), &builder.arena, Box::new(open)));
            builder.start_unopened().unwrap()
        };
        let link = Link::between(start(Side::Dialer), start(Side::Listener));
        assert_mentions(cause_of_fallback(&link).await, "still being opened");
        gate.set(()).unwrap();
        until("both NICs have a channel", || {
            let state = link.peer.connection_pool.state.borrow();
            state.connections.iter().filter(|one| one.channel.is_some()).count() == 2
        })
        .await;
        assert_eq!(link.peer.fabric(), (Fabric::Rdma, None));
    }
}
