//! When a node ends by itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::mounts::Mounts;
use super::{Node, Started};

/// In case the command that started the node dies before it asks for its mount.
const FIRST_MOUNT_WITHIN: Duration = Duration::from_secs(10);
/// So that programs run one after another find their values still in memory.
const ON_DEMAND_STAYS_FOR: Duration = Duration::from_secs(60);
/// In case a command that uses another's stand-in has stopped reading.
const STAND_IN_FINISHES_WITHIN: Duration = Duration::from_secs(30);
const MAX_SESSIONS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Lifetime {
    /// Started by `mount`. It ends with its last mount or KV client.
    WhileUsed,
    /// Started by a KV client. It ends once it has been unused for a while.
    OnDemand,
    UntilStopped,
    /// Inside a command that only looks at the cache or shrinks it. It takes no mounts or clients.
    OneCommand,
}

#[derive(Default)]
pub struct Users {
    pub mounts: Mounts,
    sessions: usize,
    last_left: Option<Instant>,
}

impl Users {
    fn is_empty(&self) -> bool {
        self.mounts.is_empty() && self.sessions == 0
    }
}

/// Keeps the node from ending by itself.
pub struct SessionUser(Arc<Node>);

impl Drop for SessionUser {
    fn drop(&mut self) {
        self.0.users.lock().sessions -= 1;
        self.0.note_user_left();
    }
}

/// Dropping it waits for the requests that the node has taken up from other commands.
pub struct StandIn(Arc<Node>, Handle);

impl Drop for StandIn {
    fn drop(&mut self) {
        let Self(node, runtime) = self;
        node.answers_owed.close();
        let answered = node.answers_owed.wait();
        let _ = runtime.block_on(async { timeout(STAND_IN_FINISHES_WITHIN, answered).await });
    }
}

impl Started {
    /// For [`Lifetime::OneCommand`]. The node ends with the process.
    pub fn run_beside_command(self) -> StandIn {
        let stand_in = StandIn(self.node.clone(), self.runtime.handle().clone());
        std::thread::spawn(|| self.run(None));
        stand_in
    }
}

impl Node {
    /// Its process may end at any moment. Ask while holding a token of `answers_owed`.
    pub fn has_stood_down(&self) -> bool {
        self.lifetime == Lifetime::OneCommand && self.answers_owed.is_closed()
    }

    /// Call it under the lock of the users.
    pub fn takes_users(&self) -> bool {
        !self.ending.is_cancelled() && self.lifetime != Lifetime::OneCommand
    }

    /// One that `mount` started is of no use without a mount.
    pub fn is_ready(&self) -> bool {
        let users = self.users.lock();
        self.takes_users() && (self.lifetime != Lifetime::WhileUsed || users.mounts.serves_any())
    }

    /// Gives `None` if the node is ending.
    pub fn begin_session(self: &Arc<Self>) -> Result<Option<SessionUser>> {
        let mut users = self.users.lock();
        if !self.takes_users() {
            return Ok(None);
        }
        ensure!(users.sessions < MAX_SESSIONS, "it has {MAX_SESSIONS} connections, its limit");
        users.sessions += 1;
        Ok(Some(SessionUser(self.clone())))
    }

    pub fn note_user_left(&self) {
        let mut users = self.users.lock();
        users.last_left = Some(Instant::now());
        if self.lifetime == Lifetime::WhileUsed && users.is_empty() {
            self.ending.cancel();
        }
        self.user_left.notify_one();
    }

    /// Makes way for a node that someone wants with other options. Returns whether it is ending.
    pub fn retire(&self) -> bool {
        let users = self.users.lock();
        if self.lifetime == Lifetime::OnDemand && users.is_empty() {
            self.ending.cancel();
        }
        !self.takes_users()
    }

    pub async fn end_when_unused(self: Arc<Self>) {
        let stay = match self.lifetime {
            Lifetime::WhileUsed => FIRST_MOUNT_WITHIN,
            Lifetime::OnDemand => ON_DEMAND_STAYS_FOR,
            Lifetime::UntilStopped | Lifetime::OneCommand => return,
        };
        loop {
            let ends_at = {
                let users = self.users.lock();
                let ends_at = users.last_left.unwrap_or(self.started) + stay;
                if users.is_empty() && ends_at <= Instant::now() {
                    return self.ending.cancel();
                }
                users.is_empty().then_some(ends_at)
            };
            match ends_at {
                Some(at) => tokio::time::sleep_until(at.into()).await,
                None => self.user_left.notified().await,
            }
        }
    }
}
