//! A client that takes the protocol's steps one at a time.

use std::path::Path;

use tierio_io::arena::{Run, Runs, SharedArena};
use tierio_io::copy::Copier;
use tierio_local::socket::Client;
use tierio_local::wire::kv::{Batch, KvRequest, KvResponse, PutRequest};
use tierio_local::wire::{Request, Response};

use crate::support::World;

pub struct Stepper {
    pub client: Client,
    pub arena: SharedArena,
    /// All of the arena.
    pub whole: Run,
}

impl Stepper {
    pub fn connect(world: &World) -> Self {
        Self::begin(Client::connect(&world.cache, Default::default()).unwrap().unwrap())
    }

    pub fn connect_as_tenant(socket: &Path) -> Self {
        Self::begin(Client::connect_as_tenant(socket, Default::default()).unwrap().unwrap())
    }

    fn begin(mut client: Client) -> Self {
        client.send(&Request::KvSession).unwrap();
        assert!(matches!(client.receive().unwrap(), Response::KvSession { .. }));
        let memfd = client.receive_arena().unwrap();
        let len = rustix::fs::fstat(&memfd).unwrap().st_size.try_into().unwrap();
        Self { client, arena: SharedArena::map(memfd).unwrap(), whole: Run { offset: 0, len } }
    }

    pub fn ask(&mut self, request: &KvRequest) -> KvResponse {
        self.client.send(request).unwrap();
        let mut answers = std::iter::repeat_with(|| self.client.receive().unwrap());
        answers.find(|answer| !matches!(answer, KvResponse::Waiting)).unwrap()
    }

    pub fn begin_put(&mut self, key: &str, len: usize) -> Runs {
        match self.ask(&put_request(key, vec![len])) {
            KvResponse::Room { mut room, .. } => room.remove(0).unwrap(),
            other => panic!("{other:?}"),
        }
    }

    pub fn scribble(&self, runs: &[Run], byte: u8) {
        let copier = &mut Copier::for_value(0);
        runs.iter().for_each(|&run| self.arena.write(run, &vec![byte; run.len], copier));
    }
}

pub fn put_request(key: &str, lengths: Vec<usize>) -> KvRequest {
    let (batch, after, ttl) = (Batch::new("model", &[key]), None, None);
    KvRequest::Put(PutRequest { batch, lengths, after, chain: true, ttl, if_absent: false })
}

pub fn get_request(keys: &[impl AsRef<[u8]>]) -> KvRequest {
    KvRequest::Get { batch: Batch::new("model", keys), capacities: Vec::new() }
}
