//! A simulated pool as its operator and its clients see it, and the faults that can befall it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tierio_types::version::{KvVersion, Role};

use super::network::{Cut, TIMEOUT, World};
use super::node::{Client, Node, SimulatedHost, weight_of};
use super::promises::{Trouble, Written};
use super::store::{Disk, Values, fingerprint_of, namespace_of, slot_of};
use crate::placement::ranked;
use crate::{Effect, Journal, Limits, ReplicationSettings, Replicator, Slot};

const DIALS_APART: Duration = Duration::from_millis(400);
pub const REPAIR_AFTER: Duration = Duration::from_secs(3);

pub struct Pool {
    pub world: Arc<World>,
    pub random: fastrand::Rng,
    pub replicas: usize,
    pub limits: Limits,
    pub value_bytes: usize,
    pub disks: BTreeMap<usize, Arc<Mutex<Disk>>>,
    is_traced: bool,
}

impl Pool {
    pub fn new(seed: u64, replicas: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let world = World::new(random.u64(..));
        Self {
            world,
            random,
            replicas,
            limits: Limits { generation: 1 << 17, page: 4096, writers: 8192 },
            value_bytes: 1000,
            disks: BTreeMap::new(),
            is_traced: std::env::var_os("TIERIO_SEED").is_some(),
        }
    }

    pub fn now(&self) -> Duration {
        self.world.executor.now()
    }

    pub fn trace(&self, step: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:?}: {step}", self.now());
        }
    }

    pub fn run_for(&self, time: Duration) {
        self.world.executor.run_for(time);
    }

    pub fn millis(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.random.u64(range))
    }

    pub fn running(&self) -> Vec<usize> {
        self.world.wires.lock().running.keys().copied().collect()
    }

    /// Gives the node its list of members, whether or not it is running.
    pub fn set_list(&self, number: usize, members: &BTreeSet<usize>) {
        self.trace(format_args!("{number} lists {members:?}"));
        self.world.promises.lock().lists.insert(number, (members.clone(), self.now()));
        let mut wires = self.world.wires.lock();
        let Some(dials) = wires.dials.get_mut(&number) else { return };
        dials.retain(|member, _| members.contains(member));
        members.iter().for_each(|&member| _ = dials.entry(member).or_default());
        let node = wires.running[&number].clone();
        self.world.executor.spawn(number, async move { node.follow_members().await });
    }

    pub fn start(&mut self, number: usize, is_apart: bool) {
        self.trace(format_args!("{number} starts{}", if is_apart { " apart" } else { "" }));
        let (world, instance, now) = (self.world.clone(), self.random.u64(1..), self.now());
        let disk = self.disks.entry(number).or_default().clone();
        let (copies, pages) = {
            let disk = disk.lock();
            (disk.copies.clone(), disk.journal.clone())
        };
        let owed = copies.iter().filter(|(_, copy)| copy.role == Role::Owed);
        let owed = Vec::from_iter(owed.map(|(&slot, copy)| (slot, copy.version)));
        let due = owed.iter().map(|&(slot, _)| (slot, now)).collect();
        let clock = copies.values().map(|copy| copy.version.time_us).max().unwrap_or(0);
        let host = SimulatedHost {
            world: world.clone(),
            number,
            instance,
            is_apart,
            clock_skew: Duration::from_millis(crate::placement::mix(number as u64) % 3000),
            value_bytes: self.value_bytes,
            values: Values { copies, due, clock, ..Values::default() }.into(),
            disk,
            link_free_at: Mutex::default(),
        };
        let settings = ReplicationSettings {
            instance,
            replicas: self.replicas,
            timeout: TIMEOUT,
            repair_after: REPAIR_AFTER,
        };
        let journal = Journal::recover(self.limits, instance, pages);
        let node = Arc::new(Replicator::new(host.into(), &settings, journal, Default::default()));
        for (slot, version) in owed {
            node.note_interrupted(namespace_of(slot), &slot.to_le_bytes(), version);
        }
        world.wires.lock().running.insert(number, node.clone());
        let list = {
            let mut promises = world.promises.lock();
            promises.note_start(number, now);
            if is_apart {
                promises.note(Trouble::Apart(number), Duration::MAX);
            }
            promises.lists[&number].0.clone()
        };
        let runner = node.clone();
        world.executor.spawn(number, async move { runner.run().await });
        if is_apart {
            return;
        }
        let dials = list.into_iter().map(|member| (member, Default::default())).collect();
        world.wires.lock().dials.insert(number, dials);
        world.redial(number);
        self.world.executor.spawn(number, async move {
            loop {
                if world.redial(number) {
                    let node = node.clone();
                    world.executor.spawn(number, async move { node.follow_members().await });
                }
                world.executor.sleep(DIALS_APART).await;
            }
        });
    }

    /// Others see a killed node's connections close. After a power cut they see nothing.
    pub fn crash(&mut self, number: usize, is_power_cut: bool) {
        self.trace(format_args!(
            "{number} {}",
            if is_power_cut { "loses power" } else { "is killed" }
        ));
        self.world.executor.end_tasks(|node| node == number);
        {
            let mut wires = self.world.wires.lock();
            wires.running.remove(&number);
            wires.dials.remove(&number);
        }
        self.world.promises.lock().note(Trouble::Down(number), Duration::MAX);
        if is_power_cut {
            let mut disk = self.disks[&number].lock();
            let synced_pages = disk.synced_pages;
            disk.journal.truncate(synced_pages);
        } else {
            self.running().into_iter().for_each(|other| self.world.hang_up(other, number));
        }
    }

    pub fn pause(&self, number: usize, time: Duration) {
        self.trace(format_args!("{number} pauses for {time:?}"));
        if self.world.node(number).is_some() && self.world.executor.paused_for(number).is_none() {
            self.world.executor.pause(number, self.now() + time);
            self.world
                .promises
                .lock()
                .note(Trouble::Paused { node: number, from: self.now() }, self.now() + time);
        }
    }

    pub fn cut(&self, sides: [BTreeSet<usize>; 2], time: Duration) {
        self.trace(format_args!("{sides:?} are parted for {time:?}"));
        let until = self.now() + time;
        self.world.promises.lock().note(Trouble::Cut(Cut { sides: sides.clone(), until }), until);
        self.world.wires.lock().cuts.push(Cut { sides, until });
    }

    /// Starts a client's work on the node, if that is running. It ends with the node.
    pub fn spawn<F>(&self, number: usize, work: impl FnOnce(Client) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if let Some(node) = self.world.node(number) {
            self.world.executor.spawn(number, work(Client(node)));
        }
    }

    /// Runs a client's work to its end.
    pub fn wait_for<T: Send + 'static, F>(&self, number: usize, work: impl FnOnce(Client) -> F) -> T
    where
        F: Future<Output = T> + Send + 'static,
    {
        let (sender, mut receiver) = futures::channel::oneshot::channel();
        self.spawn(number, |client| {
            let working = work(client);
            async move { drop(sender.send(working.await)) }
        });
        let deadline = self.now() + Duration::from_secs(120);
        loop {
            self.run_for(Duration::from_millis(5));
            if let Some(outcome) = receiver.try_recv().unwrap() {
                return outcome;
            }
            assert!(self.now() < deadline, "a call on node {number} never returns");
        }
    }

    /// The nodes among `members` that should have the key.
    pub fn replicas_among(&self, members: &[usize], slot: Slot) -> BTreeSet<usize> {
        let weights = Vec::from_iter(members.iter().map(|&member| weight_of(member)));
        let places = ranked(&weights, fingerprint_of(slot), self.replicas);
        places.into_iter().map(|place| members[place]).collect()
    }
}

/// The tasks and the nodes hold the world that holds them.
impl Drop for Pool {
    fn drop(&mut self) {
        self.world.executor.end_tasks(|_| true);
        self.world.wires.lock().running.clear();
    }
}

/// A client whose every call is checked against the promises.
pub struct Checked(pub Client);

impl Checked {
    fn node(&self) -> &Node {
        &self.0.0
    }

    pub async fn get(&self, slot: Slot, keeps: bool) -> Option<KvVersion> {
        let SimulatedHost { world, number, .. } = &**self.node().host();
        let began = world.executor.now();
        let version = self.0.get(slot, keeps).await?;
        world.promises.lock().check_read(*number, slot, version, began);
        Some(version)
    }

    pub async fn write(&self, slots: &[Slot], is_put: bool) -> Vec<KvVersion> {
        let began = self.node().host().world.executor.now();
        let writes = self.0.write(slots, is_put).await.unwrap_or_default();
        for write in &writes {
            self.note(vec![slot_of(&write.key)], write.version, write.effect, began).await;
        }
        writes.iter().map(|write| write.version).collect()
    }

    /// `slots` are all the keys of one namespace.
    pub async fn clear(&self, slots: Vec<Slot>) {
        let (host, namespace) = (self.node().host(), namespace_of(slots[0]));
        let began = host.world.executor.now();
        if let Ok(version) = self.node().clear(namespace).await {
            self.note(slots, version, Effect::Replaces, began).await;
        }
    }

    async fn note(&self, slots: Vec<Slot>, version: KvVersion, effect: Effect, began: Duration) {
        let SimulatedHost { world, number, instance, .. } = &**self.node().host();
        let head = self.node().copier.gossip.journal.lock().await.head(*instance);
        let (mut promises, time) = (world.promises.lock(), began..world.executor.now());
        let savers = promises.savers(*instance, head);
        promises.check_write(Written { slots, version, effect, writer: *number, time, savers });
    }
}
