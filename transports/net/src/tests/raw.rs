//! Connections whose bytes a test writes itself.

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::TEST_TIMEOUT;
use super::node::Node;
use crate::auth::HandshakeRole;
use crate::frame::{FrameKind, WireFrame};
use crate::handshake::{ChannelRequest, Greeting, Welcome};
use crate::socket::PeerStream;
use crate::{Fabric, Lane, Marks, Peer, PeerAddress};

pub async fn connect(node: &Node) -> TcpStream {
    TcpStream::connect(("127.0.0.1", node.address().port)).await.unwrap()
}

/// Returns a connection that has proved the key and sent nothing more.
pub async fn admitted(node: &Node) -> PeerStream {
    node.endpoint.admit(connect(node).await, HandshakeRole::Dialer).await.unwrap()
}

pub fn greeting() -> Greeting {
    Greeting { connection_pool: fastrand::u64(..), lane: Lane::Demand, marks: Marks::default() }
}

/// Returns a connection that has finished its handshake and is ready for frames.
pub async fn dial(node: &Node) -> PeerStream {
    let mut stream = admitted(node).await;
    stream.send(&greeting()).await.unwrap();
    stream.receive::<Welcome>().await.unwrap();
    stream.send(&None::<ChannelRequest>).await.unwrap();
    stream
}

/// Has the node dial a socket that the test listens on.
pub async fn dialed_by(dialer: &Node) -> (Arc<Peer>, TcpListener) {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (dialer.dial(PeerAddress::of(None, socket.local_addr().unwrap()), 1), socket)
}

/// Takes a connection from `dialer`, ready for frames.
pub async fn accept(socket: &TcpListener, dialer: &Node) -> PeerStream {
    let socket = socket.accept().await.unwrap().0;
    let mut stream = dialer.endpoint.admit(socket, HandshakeRole::Listener).await.unwrap();
    stream.receive::<Greeting>().await.unwrap();
    let welcome = Welcome {
        identity: dialer.endpoint.identity,
        fabric: Fabric::Tcp,
        marks: Marks::default(),
        devices: Ok(Vec::new()),
        probe_offset: 0,
    };
    stream.send(&welcome).await.unwrap();
    assert!(stream.receive::<Option<ChannelRequest>>().await.unwrap().is_none());
    stream
}

pub fn bytes_of(frame: &WireFrame) -> Vec<u8> {
    [&frame.header()[..], &frame.head].concat()
}

impl PeerStream {
    /// Writes the bytes and ignores errors, since the other end may have hung up already.
    pub(super) async fn offer(&mut self, bytes: &[u8]) {
        drop(self.output.write_all(bytes).await);
    }

    /// Skips pings.
    pub(super) async fn next_frame(&mut self) -> WireFrame {
        loop {
            let frame = WireFrame::read(&mut self.input).await.unwrap();
            if frame.kind != FrameKind::Ping {
                return frame;
            }
        }
    }
}

pub async fn until_hung_up(mut input: impl AsyncRead + Unpin) {
    let mut nowhere = tokio::io::sink();
    let drained =
        tokio::time::timeout(TEST_TIMEOUT, tokio::io::copy(&mut input, &mut nowhere)).await;
    assert!(drained.is_ok(), "the connection stays open");
}
