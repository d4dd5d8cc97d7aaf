//! Histories in which clients change a few keys over and over, while anything befalls the nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tierio_types::version::{KvVersion, Role};

use super::histories::SECOND;
use super::node::Client;
use super::pool::{Checked, Pool};
use super::promises::MENDS_WITHIN;
use super::store::{Copy, NAMESPACES};
use crate::{Limits, Slot};

pub struct Storm {
    pub pool: Pool,
    nodes: usize,
    members: BTreeSet<usize>,
    keys: Slot,
    /// When each node that is down or apart is started properly.
    restarts: BTreeMap<usize, Duration>,
    /// When each node gets the latest list of members.
    relistings: BTreeMap<usize, Duration>,
    /// The kinds of fault that are drawn. Most histories have only a few, so that each gets the
    /// time to show.
    kinds: Vec<fn(&mut Self)>,
    cuts_into_writes: bool,
}

impl Storm {
    pub fn new(seed: u64, size: impl FnOnce(&mut fastrand::Rng) -> usize) -> Self {
        let mut pool = Pool::new(seed, usize::try_from(seed % 4).unwrap().max(1));
        let random = &mut pool.random;
        let (count, users, keys) = (size(random), random.usize(0..=3), 3 * random.u32(1..=3));
        if random.bool() {
            let (generation, page) = ([1, 2, 4, 7, 30][random.usize(..5)], random.usize(1..10));
            pool.limits = Limits { generation, page, writers: [4, 100][random.usize(..2)] };
        }
        let all: [fn(&mut Self); 8] = [
            Self::crash,
            Self::crash_several,
            Self::pause,
            Self::partition,
            Self::cut_some_links,
            Self::lose_room_or_values,
            Self::change_members,
            Self::start_apart,
        ];
        let mut kinds = all.to_vec();
        random.shuffle(&mut kinds);
        kinds.truncate([1, 2, 2, 3, 8][random.usize(..5)]);
        {
            let mut wires = pool.world.wires.lock();
            wires.lost_one_in = [0, 0, 3000, 100][random.usize(..4)];
            wires.late_one_in = [0, 200, 20][random.usize(..3)];
        }
        let (nodes, members) = (count + users, BTreeSet::from_iter(0..count));
        for number in 0..nodes {
            pool.set_list(number, &members);
            // Some nodes bring values from before they joined.
            let old = (0..keys).filter(|_| pool.random.u8(..8) == 0);
            let old =
                old.map(|slot| (slot, Copy { version: KvVersion::default(), role: Role::Kept }));
            let copies = old.collect();
            pool.disks.entry(number).or_default().lock().copies = copies;
            pool.start(number, false);
        }
        pool.run_for(MENDS_WITHIN);
        let (restarts, relistings) = Default::default();
        let cuts_into_writes = seed.is_multiple_of(3);
        Self { pool, nodes, members, keys, restarts, relistings, kinds, cuts_into_writes }
    }

    /// Leaves out the faults that strike many nodes, which among a thousand take minutes each.
    pub fn strike_one_node_at_a_time(&mut self) {
        self.kinds = vec![Self::crash, Self::pause, Self::lose_room_or_values, Self::start_apart];
        self.cuts_into_writes = false;
    }

    fn any_node(&mut self) -> usize {
        self.pool.random.usize(..self.nodes)
    }

    fn some_nodes(&mut self) -> BTreeSet<usize> {
        (0..self.nodes).filter(|_| self.pool.random.bool()).collect()
    }

    fn take_down(&mut self, number: usize, is_power_cut: bool) {
        if self.pool.world.node(number).is_some() {
            self.pool.crash(number, is_power_cut);
        }
        let most_millis = [300, 3000, 10_000, 100_000][self.pool.random.usize(..4)];
        let time = self.pool.millis(0..most_millis);
        self.restarts.insert(number, self.pool.now() + time);
    }

    fn crash(&mut self) {
        let (number, is_power_cut) = (self.any_node(), self.pool.random.bool());
        self.take_down(number, is_power_cut);
    }

    fn crash_several(&mut self) {
        let (is_all, is_power_cut) = (self.pool.random.bool(), self.pool.random.bool());
        let nodes = if is_all { (0..self.nodes).collect() } else { self.some_nodes() };
        nodes.into_iter().for_each(|number| self.take_down(number, is_power_cut));
    }

    fn start_apart(&mut self) {
        let number = self.any_node();
        self.take_down(number, false);
        self.pool.start(number, true);
    }

    fn pause(&mut self) {
        let (number, time) = (self.any_node(), self.pool.millis(100..6000));
        self.pool.pause(number, time);
        // Its clients' requests wait for it.
        self.read_all_on(number);
    }

    fn partition(&mut self) {
        let (side, time) = (self.some_nodes(), self.pool.millis(100..10_000));
        let rest = (0..self.nodes).filter(|number| !side.contains(number)).collect();
        self.pool.cut([side, rest], time);
    }

    fn cut_some_links(&mut self) {
        let (number, mut others) = (self.any_node(), self.some_nodes());
        others.remove(&number);
        let time = self.pool.millis(100..15_000);
        self.pool.cut([[number].into(), others], time);
    }

    fn lose_room_or_values(&mut self) {
        let (number, time) = (self.any_node(), self.pool.millis(0..10_000));
        let Some(node) = self.pool.world.node(number) else { return };
        self.pool.trace(format_args!("{number} evicts, and is full for {time:?}"));
        let mut values = node.host().values.lock();
        values.full_until = self.pool.now() + time;
        (0..self.keys).filter(|_| self.pool.random.bool()).for_each(|slot| values.set(slot, None));
    }

    /// Nodes get the new list at different times, as from etcd or DNS.
    fn change_members(&mut self) {
        for _ in 0..self.pool.random.usize(1..4) {
            let number = self.any_node();
            if self.members.len() == 1 || !self.members.remove(&number) {
                self.members.insert(number);
            }
        }
        let most_millis = [500, 12_000][self.pool.random.usize(..2)];
        for number in 0..self.nodes {
            let at = self.pool.now() + self.pool.millis(0..most_millis);
            self.relistings.insert(number, at);
        }
    }

    fn mend(&mut self, now: Duration) {
        for (number, _) in Vec::from_iter(self.relistings.extract_if(.., |_, at| *at <= now)) {
            self.pool.set_list(number, &self.members);
        }
        for (number, _) in Vec::from_iter(self.restarts.extract_if(.., |_, at| *at <= now)) {
            if self.pool.world.node(number).is_some() {
                self.pool.crash(number, false);
            }
            self.pool.start(number, false);
            self.read_all_on(number);
        }
    }

    fn read_all_on(&mut self, number: usize) {
        (0..self.keys).for_each(|slot| self.read(number, slot));
    }

    fn read(&mut self, number: usize, slot: Slot) {
        let keeps = self.pool.random.bool();
        self.pool.spawn(number, |client| async move { _ = Checked(client).get(slot, keeps).await });
    }

    /// Other nodes read the key the moment that its write returns, when a mistake is most likely.
    fn write(&mut self) {
        let (number, slot, kind) =
            (self.any_node(), self.pool.random.u32(..self.keys), self.pool.random.u8(..20));
        let readers = Vec::from_iter((0..3).map(|_| self.any_node()));
        let (pair, is_cut) =
            ([number, readers[0]], self.cuts_into_writes && self.pool.random.u8(..6) == 0);
        // A put would learn of the cut from its offers, before it tells anyone.
        let kind = if is_cut && self.pool.random.u8(..4) > 0 { 1 } else { kind };
        let step = NAMESPACES.len();
        let of_namespace =
            (slot % Slot::try_from(step).unwrap()..self.keys).step_by(step).collect();
        let name = ["clears", "deletes", "puts"][usize::from(kind > 0) + usize::from(kind > 5)];
        self.pool.trace(format_args!("{number} {name} key {slot}"));
        self.pool.spawn(number, |client| async move {
            let (world, client) = (client.0.host().world.clone(), Checked(client));
            match kind {
                0 => client.clear(of_namespace).await,
                _ => drop(client.write(&[slot], kind > 5).await),
            }
            world.executor.sleep(Duration::from_micros(1)).await;
            for (reader, node) in
                readers.into_iter().filter_map(|one| Some((one, world.node(one)?)))
            {
                let client = Checked(Client(node));
                world.executor.spawn(reader, async move { _ = client.get(slot, true).await });
            }
            if kind % 2 == 0 {
                client.0.flush().await;
            }
        });
        if is_cut {
            self.cut_into_write(pair);
        }
    }

    /// The pair is a writer and a reader. The writer loses all other nodes during its write, or
    /// they are killed the moment that it returns.
    fn cut_into_write(&mut self, pair: [usize; 2]) {
        let others = (0..self.nodes).filter(|number| !pair.contains(number));
        if self.pool.random.u8(..4) > 0 {
            self.pool.run_for(self.pool.world.micros(300..1000));
            let time = self.pool.millis(1000..4000);
            // Its connections are reset, so its calls fail at once, and what it sends next is late.
            others.clone().for_each(|other| self.pool.world.hang_up(pair[0], other));
            self.pool.cut([[pair[0]].into(), others.collect()], time);
            let late_one_in = std::mem::replace(&mut self.pool.world.wires.lock().late_one_in, 1);
            self.pool.run_for(Duration::from_micros(1));
            self.pool.world.wires.lock().late_one_in = late_one_in;
            return;
        }
        let written = self.pool.world.promises.lock().written_count();
        for _ in 0..200 {
            if self.pool.world.promises.lock().written_count() == written {
                self.pool.run_for(Duration::from_micros(50));
            }
        }
        self.pool.run_for(Duration::from_micros(2));
        for number in
            others.filter(|&number| self.pool.world.node(number).is_some()).collect::<Vec<_>>()
        {
            self.pool.crash(number, false);
            self.restarts.insert(number, self.pool.now());
        }
        self.pool.run_for(Duration::from_millis(2));
    }

    pub fn run(mut self, steps: usize) -> Pool {
        for _ in 0..steps {
            match self.pool.random.u8(..20) {
                0..2 => self.kinds[self.pool.random.usize(..self.kinds.len())](&mut self),
                2..12 => self.write(),
                _ => {
                    let (number, slot) = (self.any_node(), self.pool.random.u32(..self.keys));
                    self.read(number, slot);
                }
            }
            let most_millis = [2, 50, 500, 1500][self.pool.random.usize(..4)];
            let time = self.pool.millis(0..most_millis);
            self.pool.run_for(time);
            self.mend(self.pool.now());
        }
        // In the end nearly all is mended, and every node must come to know the last writes.
        self.pool.world.wires.lock().lost_one_in = 0;
        self.restarts.pop_last();
        self.mend(Duration::MAX);
        for _ in 0..3 {
            self.pool.run_for(6 * SECOND);
            (0..self.nodes.min(10)).for_each(|number| self.read_all_on(number));
        }
        for number in self.pool.running().into_iter().take(10) {
            self.pool.wait_for(number, |client| async move { Checked(client).get(0, false).await });
        }
        self.pool
    }
}
