//! The heads of the calls between nodes, as postcard. Any change to them needs a new
//! version of the protocol.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tierio_net::{ConnectionPool, Lane, Payload, Reply, Room};

use super::blocks::BlockCall;
use crate::kv::KvCall;
use crate::orders::OrderCall;

#[derive(Serialize, Deserialize)]
pub enum PeerRequest {
    Blocks(BlockCall),
    Kv(KvCall),
    Order(OrderCall),
}

pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent a malformed message")
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("every message can be encoded")
}

pub fn decode<T: DeserializeOwned>(head: &[u8]) -> io::Result<T> {
    postcard::from_bytes(head).map_err(|_| malformed())
}

pub fn reply(head: &impl Serialize) -> Reply {
    Reply { head: encode(head), payload: Payload::default() }
}

pub async fn ask<T: DeserializeOwned>(
    connection_pool: &ConnectionPool,
    lane: Lane,
    request: impl Into<PeerRequest>,
) -> io::Result<T> {
    Ok(ask_into(connection_pool, lane, request, Room::default()).await?.0)
}

/// As [`ask`], with `room` for the answer's payload. Also says whether that has been filled.
pub async fn ask_into<T: DeserializeOwned>(
    connection_pool: &ConnectionPool,
    lane: Lane,
    request: impl Into<PeerRequest>,
    room: Room,
) -> io::Result<(T, bool)> {
    let head = encode(&request.into());
    let answer = connection_pool.call(lane, &head, room).await?;
    Ok((decode(&answer.head)?, answer.is_filled))
}

impl From<BlockCall> for PeerRequest {
    fn from(call: BlockCall) -> Self {
        Self::Blocks(call)
    }
}

impl From<KvCall> for PeerRequest {
    fn from(call: KvCall) -> Self {
        Self::Kv(call)
    }
}

impl From<OrderCall> for PeerRequest {
    fn from(call: OrderCall) -> Self {
        Self::Order(call)
    }
}
