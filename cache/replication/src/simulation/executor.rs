//! Runs the nodes' tasks one step at a time, on a clock that jumps to the next timer.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::future::{BoxFuture, poll_fn};
use parking_lot::Mutex;

type Woken = Arc<Mutex<VecDeque<usize>>>;

struct TaskWaker(usize, Woken);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.1.lock().push_back(self.0);
    }
}

struct Task {
    node: usize,
    future: BoxFuture<'static, ()>,
    waker: Waker,
}

#[derive(Default)]
struct State {
    now: Duration,
    /// By their time, and then by the order in which they were set.
    timers: BTreeMap<(Duration, u64), Waker>,
    timer_count: u64,
    tasks: Vec<Option<Task>>,
    free: Vec<usize>,
    pauses: BTreeMap<usize, Range<Duration>>,
}

impl State {
    fn set_timer(&mut self, at: Duration, waker: Waker) {
        self.timer_count += 1;
        self.timers.insert((at, self.timer_count), waker);
    }
}

#[derive(Default)]
pub struct Executor {
    state: Mutex<State>,
    woken: Woken,
}

impl Executor {
    pub fn now(&self) -> Duration {
        self.state.lock().now
    }

    pub fn step_count(&self) -> u64 {
        self.state.lock().timer_count
    }

    pub async fn sleep(&self, time: Duration) {
        let (at, mut is_set) = (self.now() + time, false);
        poll_fn(|context| {
            let mut state = self.state.lock();
            if state.now >= at {
                return Poll::Ready(());
            }
            if !std::mem::replace(&mut is_set, true) {
                state.set_timer(at, context.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }

    pub fn spawn(&self, node: usize, future: impl Future<Output = ()> + Send + 'static) {
        let mut state = self.state.lock();
        let number = state.free.pop().unwrap_or(state.tasks.len());
        if number == state.tasks.len() {
            state.tasks.push(None);
        }
        let waker = Waker::from(Arc::new(TaskWaker(number, self.woken.clone())));
        state.tasks[number] = Some(Task { node, future: Box::pin(future), waker });
        self.woken.lock().push_back(number);
    }

    pub fn pause(&self, node: usize, until: Duration) {
        let now = self.now();
        self.state.lock().pauses.insert(node, now..until);
    }

    /// How long the node has been paused, if it is.
    pub fn paused_for(&self, node: usize) -> Option<Duration> {
        let state = self.state.lock();
        let pause = state.pauses.get(&node).filter(|pause| pause.contains(&state.now))?;
        Some(state.now - pause.start)
    }

    /// Ends tasks wherever they are, as a crash does.
    pub fn end_tasks(&self, is_ended: impl Fn(usize) -> bool) {
        let mut state = self.state.lock();
        state.pauses.retain(|&node, _| !is_ended(node));
        let tasks =
            state.tasks.iter_mut().filter_map(|task| task.take_if(|one| is_ended(one.node)));
        let ended = Vec::from_iter(tasks);
        drop(state);
        drop(ended);
    }

    pub fn run_for(&self, time: Duration) {
        let end = self.now() + time;
        loop {
            let next = self.woken.lock().pop_front();
            if let Some(number) = next {
                self.step(number);
                continue;
            }
            let mut state = self.state.lock();
            let Some(timer) = state.timers.first_entry().filter(|timer| timer.key().0 <= end)
            else {
                state.now = end;
                return;
            };
            let ((at, _), waker) = timer.remove_entry();
            state.now = at;
            drop(state);
            waker.wake();
        }
    }

    fn step(&self, number: usize) {
        let mut state = self.state.lock();
        let Some(mut task) = state.tasks[number].take() else { return };
        if let Some(until) =
            state.pauses.get(&task.node).map(|pause| pause.end).filter(|&at| at > state.now)
        {
            state.set_timer(until, task.waker.clone());
            state.tasks[number] = Some(task);
            return;
        }
        drop(state);
        match task.future.as_mut().poll(&mut Context::from_waker(&task.waker)) {
            Poll::Ready(()) => self.state.lock().free.push(number),
            Poll::Pending => self.state.lock().tasks[number] = Some(task),
        }
    }
}
