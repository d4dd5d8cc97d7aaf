//! When a node ends by itself, which depends on who started it and on whether mounts, clients or
//! tenants still use it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::mounts::Mounts;
use super::{ServingNode, Started};

/// How long a new node waits for its first mount, in case the command that started it dies.
const FIRST_MOUNT_WITHIN: Duration = Duration::from_secs(10);
/// How long an idle on-demand node stays, so that programs run in turn find their values in memory.
const ON_DEMAND_STAYS_FOR: Duration = Duration::from_secs(60);
/// How long a node inside a command waits to finish other commands' requests, in case one has
/// stopped reading.
const EMBEDDED_FINISHES_WITHIN: Duration = Duration::from_secs(30);
const MAX_SESSIONS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum NodeLifetime {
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

/// Counts one SDK session, and so keeps the node from ending by itself.
pub struct SessionUser(Arc<ServingNode>);

impl Drop for SessionUser {
    fn drop(&mut self) {
        self.0.users.lock().sessions -= 1;
        self.0.note_user_left();
    }
}

/// A node inside a command. Dropping it waits for the requests that it has taken from other
/// commands.
pub struct EmbeddedNode(Arc<ServingNode>, Handle);

impl Drop for EmbeddedNode {
    fn drop(&mut self) {
        let Self(node, runtime) = self;
        node.answers_owed.close();
        let answered = node.answers_owed.wait();
        let _ = runtime.block_on(async { timeout(EMBEDDED_FINISHES_WITHIN, answered).await });
    }
}

impl Started {
    /// Runs a [`NodeLifetime::OneCommand`] node on a thread. The node ends with the process.
    pub fn run_beside_command(self) -> EmbeddedNode {
        let embedded = EmbeddedNode(self.node.clone(), self.runtime.handle().clone());
        std::thread::spawn(|| self.run(None));
        embedded
    }
}

impl ServingNode {
    /// Whether the command that this node runs inside is done, so that its process may end at any
    /// moment. Call it while holding a token of `answers_owed`.
    pub fn has_stood_down(&self) -> bool {
        self.lifetime == NodeLifetime::OneCommand && self.answers_owed.is_closed()
    }

    /// Whether the node accepts new mounts and sessions. Call it with `users` locked.
    pub fn takes_users(&self) -> bool {
        !self.ending.is_cancelled() && self.lifetime != NodeLifetime::OneCommand
    }

    /// Whether `/ready` succeeds. A node that `mount` started is not ready without a mount.
    pub fn is_ready(&self) -> bool {
        let users = self.users.lock();
        self.takes_users()
            && (self.lifetime != NodeLifetime::WhileUsed || users.mounts.serves_any())
    }

    /// Counts a new SDK session. Returns `None` if the node is ending.
    pub fn begin_session(self: &Arc<Self>) -> Result<Option<SessionUser>> {
        let mut users = self.users.lock();
        if !self.takes_users() {
            return Ok(None);
        }
        ensure!(users.sessions < MAX_SESSIONS, "it has {MAX_SESSIONS} connections, its limit");
        users.sessions += 1;
        Ok(Some(SessionUser(self.clone())))
    }

    /// A tenant cannot start a node, so one that has tenants stays.
    fn is_unused(&self, users: &Users) -> bool {
        users.is_empty() && self.tenants.count() == 0
    }

    pub fn note_user_left(&self) {
        let mut users = self.users.lock();
        users.last_left = Some(Instant::now());
        if self.lifetime == NodeLifetime::WhileUsed && self.is_unused(&users) {
            self.ending.cancel();
        }
        self.user_left.notify_one();
    }

    /// Ends an idle on-demand node, to make way for one with other options. Returns whether it is
    /// ending.
    pub fn retire(&self) -> bool {
        let users = self.users.lock();
        if self.lifetime == NodeLifetime::OnDemand && users.is_empty() {
            self.ending.cancel();
        }
        !self.takes_users()
    }

    pub async fn end_when_unused(self: Arc<Self>) {
        let stay = match self.lifetime {
            NodeLifetime::WhileUsed => FIRST_MOUNT_WITHIN,
            NodeLifetime::OnDemand => ON_DEMAND_STAYS_FOR,
            NodeLifetime::UntilStopped | NodeLifetime::OneCommand => return,
        };
        loop {
            let ends_at = {
                let users = self.users.lock();
                let ends_at = users.last_left.unwrap_or(self.started) + stay;
                if self.is_unused(&users) && ends_at <= Instant::now() {
                    return self.ending.cancel();
                }
                self.is_unused(&users).then_some(ends_at)
            };
            match ends_at {
                Some(at) => tokio::time::sleep_until(at.into()).await,
                None => self.user_left.notified().await,
            }
        }
    }
}
