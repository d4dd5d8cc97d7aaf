//! The mount beside a model of its origin, under random reads, changes, evictions and restarts.
//!
//! `TIERIO_TEST_SEED` runs one seed in place of the usual ones.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use fastrand::Rng;
use rustix::io::Errno;
use rustix::process::Signal;

use crate::support::bucket::Bytes;
use crate::support::*;

const STEPS: usize = 400;
const NAMES: [&str; 6] = ["a", "b", "d/c", "d/e", "m-1-of-2.bin", "m-2-of-2.bin"];

struct Handle {
    file: File,
    name: &'static str,
    version: Bytes,
    direct: bool,
}

struct Model {
    handles: Vec<Handle>,
    bucket: Bucket,
    world: World,
    on_s3: bool,
    rng: Rng,
    files: BTreeMap<&'static str, Bytes>,
}

impl Model {
    fn mount(&mut self) {
        let disk = self.rng.choice(["0", "12M", "12M", "1G"]).unwrap();
        let verify = self.rng.choice(["auto", "auto", "always"]).unwrap();
        let options =
            ["--ttl", "0", "--memory", "32M", "--disk", disk, "--verify", verify, "--scrub", "1s"];
        self.world.mount(if self.on_s3 { "s3://b" } else { "origin" }, &options);
    }

    fn replace(&mut self, name: &'static str) {
        let len = match self.rng.u8(..4) {
            0 => self.files.get(name).map_or(0, |old| old.len()),
            1 => self.rng.usize(..10_000),
            _ => self.rng.usize(..14 * MIB),
        };
        let (bytes, path) = (self.bucket.put(name, len), self.world.root.join("origin").join(name));
        if self.rng.bool() {
            let _ = std::fs::remove_file(&path);
        }
        write(&path, &bytes);
        self.files.insert(name, bytes);
    }

    fn delete(&mut self, name: &str) {
        self.bucket.delete(name);
        let _ = std::fs::remove_file(self.world.root.join("origin").join(name));
        self.files.remove(name);
    }

    fn open(&mut self, name: &'static str) {
        let (path, direct) = (self.world.mnt.join(name), self.rng.bool());
        let opened = if direct { open_direct(&path) } else { File::open(&path) };
        let Some(version) = self.files.get(name).cloned() else {
            return assert_eq!(errno(opened), Some(Errno::NOENT));
        };
        let file = opened.unwrap();
        assert_eq!(file.metadata().unwrap().len(), version.len() as u64);
        self.handles.insert(0, Handle { file, name, version, direct });
        self.handles.truncate(8);
    }

    /// All handles at once. Each gets its own version, or `ESTALE` if that has gone.
    fn read(&mut self) {
        let (files, rng) = (&self.files, &mut self.rng);
        std::thread::scope(|scope| {
            for Handle { file, name, version, direct } in &self.handles {
                let unit = if *direct { 4096 } else { 1 };
                let offset = rng.usize(..version.len() + 5000) / unit * unit;
                let len = (1 + (rng.usize(..3 * MIB) >> rng.u8(..10))).next_multiple_of(unit);
                let is_current = files.get(name).is_some_and(|now| Arc::ptr_eq(now, version));
                scope.spawn(move || match read_at(file, offset, len) {
                    Ok(got) => {
                        let expected =
                            &version[offset.min(version.len())..version.len().min(offset + len)];
                        assert!(expected.starts_with(&got), "wrong bytes in {name}");
                        let may_stop_early = !is_current && !got.is_empty();
                        assert!(
                            got.len() == expected.len() || may_stop_early,
                            "a short read of {name}"
                        );
                    }
                    failed => assert_eq!((errno(failed), is_current), (Some(Errno::STALE), false)),
                });
            }
        });
    }

    fn restart(&mut self) {
        if self.rng.bool() {
            self.world.signal_node(Signal::KILL);
            self.handles.clear();
        } else {
            self.handles.clear();
            self.world.unmount();
        }
        self.mount();
    }

    fn step(&mut self) {
        let name = self.rng.choice(NAMES).unwrap();
        let (path, current) = (self.world.mnt.join(name), self.files.get(name).cloned());
        match (self.rng.u8(..100), current) {
            (0..25, _) => self.open(name),
            (25..60, _) => self.read(),
            (60..70, _) => self.replace(name),
            (70..73, _) => self.delete(name),
            (73..81, Some(bytes)) => assert_holds(&path, &bytes),
            (81..84, Some(bytes)) if !bytes.is_empty() => assert!(read_mapped(&path) == *bytes),
            (84..90, Some(_)) => drop(self.world.run(&["evict", &format!("mnt/{name}")])),
            // It may rightly find no room.
            (90..94, Some(_)) => drop(self.world.tierio(&["warm"]).arg(path).output()),
            (94..97, _) => self.restart(),
            _ => {
                let mut listed = files_under(&self.world.mnt);
                listed.sort();
                assert_eq!(
                    listed,
                    self.files.keys().map(|name| self.world.mnt.join(name)).collect::<Vec<_>>()
                );
                assert!(
                    self.world.stat("/disk/used_bytes") <= self.world.stat("/disk/capacity_bytes")
                );
                assert_eq!(
                    (self.world.stat("/disk/damage_found"), self.world.stat("/disk/errors")),
                    (0, 0)
                );
            }
        }
    }
}

fn run(on_s3: bool) {
    let chosen = std::env::var("TIERIO_TEST_SEED").map(|seed| vec![seed.parse().unwrap()]);
    for seed in chosen.unwrap_or(vec![1, 2]) {
        println!("seed {seed}");
        let (world, bucket) = World::with_bucket();
        let mut faults = Rng::with_seed(seed);
        bucket.server.misbehave(move |_| {
            [Fault::Status(503), Fault::Reset, Fault::CutBody].get(faults.usize(..60)).copied()
        });
        let (rng, files, handles) = (Rng::with_seed(seed), BTreeMap::new(), Vec::new());
        let mut model = Model { handles, bucket, world, on_s3, rng, files };
        NAMES.into_iter().for_each(|name| model.replace(name));
        model.mount();
        (0..STEPS).for_each(|_| model.step());
    }
}

#[test]
fn a_bucket() {
    run(true);
}

#[test]
fn a_directory() {
    run(false);
}
