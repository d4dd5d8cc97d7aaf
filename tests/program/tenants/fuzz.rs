//! Seeded sequences of requests on a tenant's socket, some of them with altered bytes.
//!
//! `TIERIO_FUZZ_SESSIONS` says how many sessions there are, and `TIERIO_FUZZ_SEED` seeds the first.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use tierio_io::arena::Run;
use tierio_local::report::DirectTraffic;
use tierio_local::socket::handle_token::HandleToken;
use tierio_local::wire::direct::{DirectRequest, MountedFile, Target, Want};
use tierio_local::wire::kv::{Batch, KvRequest, PutRequest};
use tierio_local::wire::{Message, PROTOCOL_VERSION, Request};

use super::*;
use crate::pool::Cluster;

const FILE_BYTES: usize = 3 * MIB + 1;
const AT_ONCE: u64 = 4;

struct Fuzzer {
    rng: Rng,
    file: MountedFile,
}

impl Fuzzer {
    fn number(&mut self) -> usize {
        let edges = [0, 1, 2048, 2049, 4096, MIB, 17 * MIB, 32 * MIB, 1 << 32, usize::MAX];
        match self.rng.u8(..40) {
            0 => edges[self.rng.usize(..edges.len())],
            1..20 => self.rng.usize(..4),
            _ => self.rng.usize(..300_000),
        }
    }

    /// Usually there is one for each key.
    fn each<T>(&mut self, count: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let count = if self.rng.u8(..20) == 0 { self.rng.usize(..4) } else { count };
        (0..count).map(|_| make(self)).collect()
    }

    fn namespace(&mut self) -> String {
        let odd = ["", "\u{1}victim/model", "\0blocks", "../victim/model"];
        match self.rng.usize(..40) {
            number @ 0..4 => odd[number].into(),
            number => ["model", "other"][number % 2].into(),
        }
    }

    fn key(&mut self) -> Vec<u8> {
        format!("key-{}", self.rng.usize(..200)).into()
    }

    fn batch(&mut self) -> Batch {
        let count = self.rng.usize(..12);
        let mut batch = Batch::new(&self.namespace(), &self.each(count, Self::key));
        batch.is_immutable = self.rng.bool();
        batch
    }

    fn direct(&mut self) -> DirectRequest {
        let (file, batch, size) = (self.file, self.batch(), FILE_BYTES as u64);
        let target = |this: &mut Self| {
            let runs = [Run { offset: this.number(), len: this.number() }].into();
            Target { buffer: this.number() as u64, runs }
        };
        match self.rng.u8(..9) {
            0 => DirectRequest::Land { file, size, blocks: vec![(self.number(), target(self))] },
            1 => {
                let want = |it: &mut Self| Want {
                    offset: it.number(),
                    capacity: it.number(),
                    target: Some(target(it)),
                };
                DirectRequest::Values {
                    wants: self.each(batch.count(), want),
                    batch,
                    are_whole: self.rng.bool(),
                }
            }
            2 => DirectRequest::Unchecked { file, size },
            3 => DirectRequest::Descriptor(self.number()),
            4 => DirectRequest::Register,
            5 => DirectRequest::Report(DirectTraffic {
                disk_bytes: self.number() as u64,
                ..Default::default()
            }),
            _ => DirectRequest::Locate {
                file,
                size,
                blocks: self.each(2, Self::number),
                may_lend_disk: self.rng.bool(),
            },
        }
    }

    fn request(&mut self) -> KvRequest {
        let (batch, namespace) = (self.batch(), self.namespace());
        match self.rng.u8(..200) {
            0..40 => {
                let (chain, ttl) = (self.rng.bool(), Duration::from_secs(self.number() as u64));
                KvRequest::Put(PutRequest {
                    lengths: self.each(batch.count(), Self::number),
                    batch,
                    after: Some(self.key()).filter(|_| chain && self.rng.bool()),
                    chain,
                    ttl: Some(ttl).filter(|_| self.rng.bool()),
                    if_absent: self.rng.bool(),
                })
            }
            40..60 => KvRequest::Get { batch, capacities: Vec::new() },
            60..65 => KvRequest::Get { capacities: self.each(batch.count(), Self::number), batch },
            65..70 => KvRequest::Lookup { batch, until_miss: self.rng.bool() },
            70..73 => KvRequest::Delete(batch),
            73 => KvRequest::WouldDelete(batch),
            74..82 => KvRequest::Pin(batch),
            82..86 => KvRequest::Unpin(batch),
            86..90 => {
                KvRequest::List { namespace, prefix: Vec::new(), cursor: self.number() as u64 }
            }
            90..92 => {
                let quota_bytes = Some(self.number() as u64 | 1 << 20).filter(|_| self.rng.bool());
                KvRequest::SetQuota { namespace, quota_bytes }
            }
            92 => KvRequest::Losses { namespace },
            93 => KvRequest::Clear { namespace },
            94 => KvRequest::Flush,
            95 => KvRequest::Namespaces,
            96..100 => KvRequest::Release,
            100..106 => KvRequest::Part(vec![7; self.rng.usize(..200_000)]),
            106..126 => KvRequest::Direct(self.direct()),
            _ => KvRequest::Next,
        }
    }

    fn frame(&mut self, message: &impl Message) -> Vec<u8> {
        let mut body = postcard::to_stdvec(message).unwrap();
        while self.rng.u8(..40) == 0 && !body.is_empty() {
            let at = self.rng.usize(..body.len());
            match self.rng.u8(..4) {
                0 => body.truncate(at),
                1 => drop(body.splice(at..at, [0xff; 9])),
                _ => body[at] = self.rng.u8(..),
            }
        }
        [&u32::try_from(body.len()).unwrap().to_le_bytes()[..], &body].concat()
    }

    /// It reads every answer, and looks at none.
    fn run_session(&mut self, socket: &Path) {
        let greeting = [*b"TIOL", PROTOCOL_VERSION.to_le_bytes()].concat();
        let mut bytes = [greeting, self.frame(&Request::KvSession), vec![0]].concat();
        for _ in 0..self.rng.usize(..60) {
            let request = self.request();
            bytes.extend(self.frame(&request));
        }
        bytes.truncate(bytes.len() - self.rng.usize(..2));
        let stream = UnixStream::connect(socket).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (&stream).write_all(&bytes).and_then(|()| stream.shutdown(Shutdown::Write))
            });
            let hangs = |error: std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
            assert!(!(&stream).read_to_end(&mut Vec::new()).is_err_and(hangs));
        });
    }
}

fn fuzz(world: &World, bucket: &Bucket) {
    let setting =
        |name, default| std::env::var(name).map_or(default, |it: String| it.parse().unwrap());
    let (first, count) = (setting("TIERIO_FUZZ_SEED", 0), setting("TIERIO_FUZZ_SESSIONS", 200));
    bucket.put("f", FILE_BYTES);
    world.run(&["mount", "s3://b", "mnt"]);
    let (own, victim) = (crate::kv::open(world), add(world, "victim", &[]));
    [&own, &victim].into_iter().for_each(|kv| fill(kv, 0..200, 10 * KIB));
    let kv = add(world, "a", &["--user", "61234", "--disk", "48M"]);
    let (open, socket) =
        (std::fs::File::open(world.mnt.join("f")).unwrap(), &socket_of(world, "a"));
    let file = HandleToken::of(&open).unwrap().file;
    std::thread::scope(|scope| {
        for thread in 0..AT_ONCE {
            let seeds = (first..first + count).filter(move |seed| seed % AT_ONCE == thread);
            let run = move |seed| Fuzzer { rng: Rng::with_seed(seed), file }.run_session(socket);
            scope.spawn(move || as_user(USER, USER, || seeds.for_each(run)));
        }
    });
    assert_eq!(world.stat("/node/crashes"), 0);
    assert!(world.stat("/tenants/0/puts") > 0 && world.stat("/tenants/0/hits") > 0);
    assert_eq!([&own, &victim].map(|kv| hits(kv, 0..200, 10 * KIB)), [200; 2]);

    let node = connect(world, "a").unwrap();
    node.namespaces().unwrap().iter().for_each(|it| node.kv(&it.name).unwrap().clear().unwrap());
    let left = || {
        ["keys", "memory_used_bytes", "pinned_bytes"]
            .map(|it| world.stat(&format!("/tenants/0/{it}")))
    };
    eventually("nothing is left of it", || left() == [0; 3]);
    kv.set_quota(None).unwrap();
    fill(&kv, 0..20, MIB);
    assert_eq!(hits(&kv, 0..20, MIB), 20);
}

#[test]
fn no_sequence_of_requests_harms_a_node() {
    let (world, bucket) = World::with_bucket();
    world.serve(&NODE);
    fuzz(&world, &bucket);
}

#[test]
fn no_sequence_of_requests_harms_a_pool() {
    let cluster = Cluster::on_loopback(2);
    cluster.start_members(0..2, &["--disk", "512M"]);
    add(&cluster[1], "a", &["--disk", "48M"]);
    fuzz(&cluster[0], &cluster.bucket);
    assert_eq!(cluster[1].stat("/node/crashes") + cluster[1].stat("/pool/damage_found"), 0);
}
