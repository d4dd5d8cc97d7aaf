//! Finds a node, and keeps connections to it across restarts.
//!
//! Each call takes an idle connection or opens one, so threads never wait for each other. If the
//! node has gone, the call is repeated on a new connection, after starting a node or waiting for
//! its supervisor to. Every call goes through `Node::retry`, which is the place to start reading.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tierio_io::arena::SharedArena;
use tierio_io::lock;
use tierio_local::location::system_config;
use tierio_local::socket::{Client, Waiting, is_absent};
use tierio_local::wire::kv::check_namespace;
use tierio_local::wire::{Request, Response};

use crate::per_process::PerProcess;
use crate::session::{NodeSession, SessionError, SessionResult, protocol_error};
use crate::{Error, ErrorKind, Kv, Options, Result, launch};

/// Calls wait this long for a node that has gone to come back. After that they fail at once.
const RESTART_WITHIN: Duration = Duration::from_secs(3);
/// Once a node has been silent for the timeout, later calls give it only this long to wake.
const WAKE_WITHIN: Duration = Duration::from_millis(100);
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_millis(20);
/// A call may be what ends the serving process, so it fails before the supervisor would give up.
const MAX_RETRIES: usize = 3;

#[derive(Default)]
struct SessionPool {
    idle: Vec<NodeSession>,
    /// The arena that all sessions share, with the node's instance and the memfd's inode. A tenant
    /// can be given another arena by the same node.
    arena: ([u64; 2], Weak<SharedArena>),
    absent_since: Option<Instant>,
    is_silent: bool,
}

#[derive(Default)]
struct Connections {
    pool: Mutex<SessionPool>,
    /// Pins end with the connection that made them, so they all go through one.
    for_pins: Mutex<Option<NodeSession>>,
}

impl Connections {
    /// Closes the other connections to a node that has gone. They would keep all its memory alive.
    fn drop_siblings(&self, broken: &NodeSession) {
        let is_sibling = |other: &NodeSession| Arc::ptr_eq(&other.arena, &broken.arena);
        lock(&self.pool).idle.retain(|idle| !is_sibling(idle));
        if let Ok(mut for_pins) = self.for_pins.try_lock() {
            for_pins.take_if(|session| is_sibling(session));
        }
    }
}

struct NodeState {
    options: Options,
    /// The node's cache directory, or the tenant's socket.
    path: PathBuf,
    was_supervised: AtomicBool,
    connections: PerProcess<Connections>,
}

fn is_timeout(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

/// A client of one node. Clones share its connections: one for each call in progress.
#[derive(Clone)]
pub struct Node(Arc<NodeState>);

pub(crate) struct WeakNode(Weak<NodeState>);

impl WeakNode {
    pub fn upgrade(&self) -> Option<Node> {
        self.0.upgrade().map(Node)
    }
}

impl Node {
    /// Reaches the node, starting it if need be.
    pub fn connect(mut options: Options) -> Result<Self> {
        if options.timeout.is_zero() {
            return Err(Error::new(ErrorKind::Invalid, "the timeout is zero"));
        }
        options.socket = launch::tenant_socket(&options)?;
        match options.socket {
            Some(_) => options.start = false,
            None if options.config.is_some() => {}
            None => options.config = system_config(options.cache_dir.as_deref()),
        }
        let node = Self(Arc::new(NodeState {
            path: options.socket.clone().map_or_else(|| launch::cache_dir(&options), Ok)?,
            options,
            was_supervised: AtomicBool::new(false),
            connections: PerProcess::new(),
        }));
        node.call(|_| Ok(()))?;
        Ok(node)
    }

    /// The keys under one name. A namespace needs no making.
    pub fn kv(&self, namespace: &str) -> Result<Kv> {
        check_namespace(namespace).map_err(Error::refused)?;
        Ok(Kv::new(self.clone(), namespace))
    }

    /// The directory that names the node, or for a tenant its socket.
    pub fn cache_dir(&self) -> &Path {
        &self.0.path
    }

    pub(crate) fn downgrade(&self) -> WeakNode {
        WeakNode(Arc::downgrade(&self.0))
    }

    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    pub(crate) fn should_stop(&self) -> bool {
        self.0.options.should_stop.is_some_and(|ask| ask())
    }

    /// Runs `call` on an idle connection, and again on a new one if the node has gone.
    pub(crate) fn call<T>(
        &self,
        call: impl FnMut(&mut NodeSession) -> SessionResult<T>,
    ) -> Result<T> {
        let connections = self.0.connections.get();
        let mut session = lock(&connections.pool).idle.pop();
        let result = self.retry(&connections, &mut session, call);
        lock(&connections.pool).idle.extend(session);
        result
    }

    pub(crate) fn call_for_pins<T>(
        &self,
        call: impl FnMut(&mut NodeSession) -> SessionResult<T>,
    ) -> Result<T> {
        let connections = self.0.connections.get();
        self.retry(&connections, &mut lock(&connections.for_pins), call)
    }

    /// Like [`Self::call`], for a caller that keeps a connection of its own.
    pub(crate) fn call_on<T>(
        &self,
        session: &mut Option<NodeSession>,
        call: impl FnMut(&mut NodeSession) -> SessionResult<T>,
    ) -> Result<T> {
        self.retry(&self.0.connections.get(), session, call)
    }

    fn retry<T>(
        &self,
        connections: &Connections,
        place: &mut Option<NodeSession>,
        mut call: impl FnMut(&mut NodeSession) -> SessionResult<T>,
    ) -> Result<T> {
        let (mut retries, mut lost) = (0, None);
        loop {
            let mut session = place.take().map_or_else(|| self.open(&connections.pool), Ok)?;
            if let Some((error, instance, history)) = lost.take() {
                let is_upgrade =
                    session.instance != instance && (session.lineage, session.crashes) == history;
                retries += usize::from(!is_upgrade);
                if retries > MAX_RETRIES {
                    return Err(self.unusable(&error));
                }
            }
            let result = match call(&mut session) {
                Ok(value) => Ok(value),
                Err(SessionError::Refused(error)) => Err(error),
                Err(SessionError::Broken(error)) if is_absent(&error) => {
                    connections.drop_siblings(&session);
                    lost = Some((error, session.instance, (session.lineage, session.crashes)));
                    continue;
                }
                Err(SessionError::Broken(error)) => {
                    if is_timeout(&error) {
                        let mut pool = lock(&connections.pool);
                        pool.is_silent = true;
                        pool.idle.clear();
                    }
                    return Err(self.unusable(&error));
                }
            };
            session.end_call();
            *place = Some(session);
            return result;
        }
    }

    fn open(&self, pool: &Mutex<SessionPool>) -> Result<NodeSession> {
        let NodeState { options, path, was_supervised, .. } = &*self.0;
        let mut first_start = None;
        loop {
            match self.try_open(pool) {
                Ok(Some(session)) => return Ok(session),
                Err(error) if !is_absent(&error) => {
                    lock(pool).is_silent = is_timeout(&error);
                    return Err(self.unusable(&error));
                }
                // Allow the next node the full timeout, since it may take long to read its disk.
                _ => lock(pool).is_silent = false,
            }
            let was_supervised = was_supervised.load(Ordering::Relaxed);
            let starts_it = options.start && !was_supervised;
            let waits = match starts_it {
                true => first_start.is_none_or(|at: Instant| at.elapsed() < options.timeout),
                false => {
                    let since = *lock(pool).absent_since.get_or_insert_with(Instant::now);
                    was_supervised && since.elapsed() < RESTART_WITHIN.min(options.timeout)
                }
            };
            if !waits {
                let path = path.display();
                return Err(Error::unavailable(match options.socket {
                    Some(_) => format!(
                        "no node listens at {path}; is that a tenant's socket, and is its node running?"
                    ),
                    None => format!("no node is running in {path}; start one with `tierio serve`"),
                }));
            }
            if !starts_it || first_start.is_some() {
                std::thread::sleep(PAUSE_BETWEEN_TRIES);
            }
            if starts_it {
                launch::start_node(options, path)?;
                first_start.get_or_insert_with(Instant::now);
            }
        }
    }

    fn try_open(&self, pool: &Mutex<SessionPool>) -> io::Result<Option<NodeSession>> {
        let Options { timeout, should_stop, .. } = self.0.options;
        let waiting = |timeout| Waiting { timeout: Some(timeout), should_stop };
        let at_first = waiting(if lock(pool).is_silent { WAKE_WITHIN } else { timeout });
        let client = match &self.0.options.socket {
            Some(socket) => Client::connect_as_tenant(socket, at_first),
            None => Client::connect(self.cache_dir(), at_first),
        };
        let Some(mut client) = client? else { return Ok(None) };
        client.set_waiting(waiting(timeout))?;
        client.send(&Request::KvSession)?;
        let (process @ [instance, ..], has_pool) = match client.receive()? {
            Response::KvSession { instance, lineage, crashes, is_supervised, has_pool } => {
                self.0.was_supervised.store(is_supervised, Ordering::Relaxed);
                ([instance, lineage, crashes], has_pool)
            }
            Response::Ending => return client.receive::<Response>().map(|_| None),
            Response::Failed(cause) => return Err(io::Error::other(cause)),
            _ => return Err(protocol_error()),
        };
        let memfd = client.receive_arena()?;
        let identity = [instance, rustix::fs::fstat(&memfd)?.st_ino];
        let mut pool = lock(pool);
        let arena = match pool.arena.1.upgrade().filter(|_| pool.arena.0 == identity) {
            Some(arena) => arena,
            None => Arc::new(SharedArena::map(memfd)?),
        };
        pool.arena = (identity, Arc::downgrade(&arena));
        (pool.absent_since, pool.is_silent) = (None, false);
        Ok(Some(NodeSession::new(client, arena, process, has_pool)))
    }

    fn unusable(&self, error: &io::Error) -> Error {
        let preposition = if self.0.options.socket.is_some() { "at" } else { "in" };
        let node = format!("the node {preposition} {}", self.cache_dir().display());
        Error::unavailable(match error.kind() {
            io::ErrorKind::ConnectionAborted => return Error::interrupted(),
            _ if is_timeout(error) => {
                let timeout = self.0.options.timeout;
                format!("{node} has not answered for {timeout:?}")
            }
            _ if is_absent(error) => format!("{node} ended before it answered"),
            _ => format!("cannot use {node}: {error}"),
        })
    }
}
