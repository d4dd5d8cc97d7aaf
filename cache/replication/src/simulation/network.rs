//! Connections and calls between simulated nodes. As on a real network, a node learns that another
//! is out of reach only from a call that fails, and it keeps dialing those that are down.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{Either, select};
use parking_lot::Mutex;

use super::executor::Executor;
use super::node::Node;
use super::promises::{Promises, Trouble};

pub const TIMEOUT: Duration = Duration::from_secs(1);

/// A connection's way from one node to another. It is the other's own connection if `is_back`.
#[derive(Clone, Copy)]
pub struct Route {
    pub from: usize,
    pub to: usize,
    pub is_back: bool,
    /// A way back lasts only as long as the session in which the other node called.
    pub session: u64,
}

impl Route {
    fn dial(self) -> (usize, usize) {
        if self.is_back { (self.to, self.from) } else { (self.from, self.to) }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Dial {
    pub is_up: bool,
    pub session: u64,
    /// The instance that last answered, or zero.
    pub instance: u64,
}

/// The nodes on either side cannot reach those on the other.
pub struct Cut {
    pub sides: [BTreeSet<usize>; 2],
    pub until: Duration,
}

impl Cut {
    pub fn parts(&self, a: usize, b: usize) -> bool {
        let [one, other] = &self.sides;
        (one.contains(&a) && other.contains(&b)) || (one.contains(&b) && other.contains(&a))
    }
}

pub struct Wires {
    pub random: fastrand::Rng,
    pub running: BTreeMap<usize, Node>,
    /// By the node that dials, and then by the member on its list.
    pub dials: BTreeMap<usize, BTreeMap<usize, Dial>>,
    pub cuts: Vec<Cut>,
    /// One message in so many is lost, and one in so many is late. Zero stands for none.
    pub lost_one_in: u32,
    pub late_one_in: u32,
    pub calls: u64,
    pub head_bytes: u64,
    pub value_bytes: u64,
}

pub struct World {
    pub executor: Executor,
    pub wires: Mutex<Wires>,
    pub promises: Mutex<Promises>,
}

impl World {
    pub fn new(seed: u64) -> Arc<Self> {
        let (running, dials, cuts, lost_one_in, late_one_in) = Default::default();
        let (random, calls, head_bytes, value_bytes) = (fastrand::Rng::with_seed(seed), 0, 0, 0);
        let wires = Wires {
            random,
            running,
            dials,
            cuts,
            lost_one_in,
            late_one_in,
            calls,
            head_bytes,
            value_bytes,
        };
        Arc::new(Self {
            executor: Executor::default(),
            wires: wires.into(),
            promises: Mutex::default(),
        })
    }

    pub fn node(&self, number: usize) -> Option<Node> {
        self.wires.lock().running.get(&number).cloned()
    }

    pub fn micros(&self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_micros(self.wires.lock().random.u64(range))
    }

    fn is_cut(&self, a: usize, b: usize) -> bool {
        let now = self.executor.now();
        self.wires.lock().cuts.iter().any(|cut| cut.until > now && cut.parts(a, b))
    }

    fn is_silent(&self, node: usize) -> bool {
        self.executor.paused_for(node).is_some_and(|time| time >= TIMEOUT * 3 / 4)
    }

    /// The node at the other end, if it would answer a ping in time.
    fn reach(&self, from: usize, to: usize) -> Option<Node> {
        let answers = !self.is_cut(from, to) && !self.is_silent(to);
        self.node(to).filter(|node| answers && !node.host().is_apart)
    }

    pub fn is_up(&self, route: Route) -> bool {
        let (dialer, member) = route.dial();
        let wires = self.wires.lock();
        wires
            .dials
            .get(&dialer)
            .and_then(|all| all.get(&member))
            .is_some_and(|dial| dial.is_up && (!route.is_back || dial.session == route.session))
    }

    /// Dials the node's members that are down. Returns whether any has answered.
    pub fn redial(&self, from: usize) -> bool {
        let down = {
            let wires = self.wires.lock();
            let down = wires.dials[&from].iter().filter(|(_, dial)| !dial.is_up);
            Vec::from_iter(down.map(|(&to, _)| to))
        };
        let mut has_news = false;
        for (to, node) in down.into_iter().filter_map(|to| Some((to, self.reach(from, to)?))) {
            let mut wires = self.wires.lock();
            let dial = wires.dials.entry(from).or_default().entry(to).or_default();
            *dial = Dial { is_up: true, session: dial.session + 1, instance: node.host().instance };
            has_news = true;
        }
        has_news
    }

    /// Breaks the connection, and has the node that dialed notice.
    pub fn hang_up(&self, dialer: usize, member: usize) {
        let was_up = {
            let mut wires = self.wires.lock();
            let dial = wires.dials.get_mut(&dialer).and_then(|all| all.get_mut(&member));
            dial.is_some_and(|dial| std::mem::take(&mut dial.is_up))
        };
        if let Some(node) = self.node(dialer).filter(|_| was_up) {
            self.executor.spawn(dialer, async move { node.follow_members().await });
        }
    }

    /// How long a message takes, unless it is lost.
    fn delay(&self) -> Option<Duration> {
        let mut wires = self.wires.lock();
        let (lost, late) = (wires.lost_one_in, wires.late_one_in);
        let mut one_in = |count: u32| count > 0 && wires.random.u32(..count) == 0;
        let (is_lost, most_micros) = (one_in(lost), if one_in(late) { 900_000 } else { 500 });
        (!is_lost).then(|| Duration::from_micros(wires.random.u64(50..most_micros)))
    }

    pub fn count(&self, message: &impl serde::Serialize) {
        self.wires.lock().head_bytes += postcard::to_stdvec(message).unwrap().len() as u64;
    }

    /// Has the other node run `answer`. It may do so long after the call has failed.
    pub async fn call<T: Send + 'static, F: Future<Output = T> + Send>(
        self: &Arc<Self>,
        route: Route,
        answer: impl FnOnce(Node, Route) -> F + Send + 'static,
    ) -> Option<T> {
        let Route { from, to, is_back, .. } = route;
        if !self.is_up(route) {
            return None;
        }
        self.wires.lock().calls += 1;
        let (sender, receiver) = oneshot::channel();
        let (dialer, member) = route.dial();
        let Dial { instance: connected, session, .. } = self.wires.lock().dials[&dialer][&member];
        // A connection does not outlive the process that took it.
        let is_same = self.node(member).is_some_and(|node| node.host().instance == connected);
        if let Some((there, node)) = self.delay().zip(self.node(to)).filter(|_| is_same) {
            let world = self.clone();
            self.executor.spawn(to, async move {
                world.executor.sleep(there).await;
                if world.is_cut(from, to) {
                    return;
                }
                let outcome =
                    answer(node, Route { from: to, to: from, is_back: !is_back, session }).await;
                let Some(back) = world.delay() else { return };
                world.executor.sleep(back).await;
                if !world.is_cut(from, to) {
                    let _ = sender.send(outcome);
                }
            });
        } else {
            drop(sender);
        }
        let mut receiver = pin!(receiver);
        loop {
            match select(receiver.as_mut(), pin!(self.executor.sleep(TIMEOUT))).await {
                Either::Left((Ok(outcome), _)) => return Some(outcome),
                Either::Left((Err(_), _)) if !self.is_up(route) => break,
                Either::Left((Err(_), timeout)) => break timeout.await,
                Either::Right(_) if self.reach(from, to).is_some() => {}
                Either::Right(_) => break,
            }
        }
        let now = self.executor.now();
        // A pause is a trouble of its own, which excuses less.
        if !self.is_silent(to) {
            self.promises.lock().note(Trouble::Between(from, to), now);
        }
        // A node dials again at once when it finds a connection closed, and waits for that.
        if is_back && self.is_silent(dialer) {
            let mut wires = self.wires.lock();
            let dial = wires.dials.get_mut(&dialer).and_then(|all| all.get_mut(&member));
            dial.into_iter().for_each(|dial| dial.session += 1);
            return None;
        }
        self.hang_up(dialer, member);
        None
    }
}
