//! The names and inodes of KV files that the kernel knows. No I/O happens here.
//!
//! A reader keeps the value that it opened, and a writer's *draft* is hidden until it is published.
//! So a name has an inode for each [`FileBody`] that is open, and the kernel never mixes two.
//!
//! A lookup does not say what will be opened. An open that finds its inode taken gets `ESTALE`, on
//! which the kernel looks the name up again, once. The name is then *contended*: each lookup gets a
//! new inode, which nobody can take first.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use tierio_io::stash::{Stash, StashEntry};
use tierio_types::error::{Error, Result};

use super::body::FileBody;
use super::stashed::{StashedContention, StashedKvInode};
use crate::inodes::{InodeId, Inodes, ROOT_INODE, number_at};
use crate::live_names::{LiveNames, Paths};
use crate::store::{Found, Intent, Name, Shape, Stat};

/// How long a name stays contended. By then an open that was told to try again has done so.
const CONTENDED_FOR: Duration = Duration::from_secs(10);

pub struct Dentry {
    pub paths: Paths,
    pub is_directory: bool,
    state: Mutex<DentryState>,
}

#[derive(Default)]
struct DentryState {
    /// What the last lookup found.
    inode: Weak<KvInode>,
    /// The drafts of this name, oldest first, each with the inode that it was begun on.
    drafts: Vec<(Weak<FileBody>, Weak<KvInode>)>,
}

struct Contention {
    at: Instant,
    /// The threads that are trying again to join the name's writers.
    joining: Vec<u32>,
    /// The kernel tries only once more, and that try may come to the next process.
    entry: StashEntry,
}

pub struct KvInode(Mutex<KvInodeState>);

struct KvInodeState {
    id: InodeId,
    dentry: Arc<Dentry>,
    /// The path as it was looked up, for an open that a rename or removal has overtaken.
    path: PathBuf,
    /// The last known attributes. While the file is open, its body has the current ones.
    stat: Stat,
    body: Weak<FileBody>,
    /// What the kernel has cached may be of another value.
    is_stale: bool,
    was_written: bool,
    entry: Option<StashEntry>,
}

/// What an open is to do.
pub enum OpenPlan {
    Join(Arc<FileBody>),
    Load(PathBuf, Arc<Dentry>),
}

pub struct KvInodes {
    pub inodes: Inodes<KvInode>,
    pub names: LiveNames<Dentry>,
    /// The bodies that have writers, by their ids.
    pub drafts: HashMap<u64, Arc<FileBody>>,
    pub directory_renames: usize,
    /// The contended names, by path, since a rename may change the dentry between two tries.
    contended: HashMap<PathBuf, Contention>,
    /// The directories that `mkdir` has made, by the keys of their paths.
    made: HashMap<u64, (Arc<Dentry>, StashEntry)>,
    stash: Stash,
}

impl AsRef<Paths> for Dentry {
    fn as_ref(&self) -> &Paths {
        &self.paths
    }
}

impl Dentry {
    pub fn new(is_directory: bool) -> Arc<Self> {
        Arc::new(Self { paths: Paths::default(), is_directory, state: Mutex::default() })
    }

    /// Makes the next lookup give a new inode. The kernel would report a failed write on the old
    /// one to its next user too.
    pub fn retire_inode(&self) {
        self.state.lock().inode = Weak::new();
    }

    /// The drafts that still have writers, newest first.
    pub fn drafts(&self) -> Vec<(Arc<FileBody>, Weak<KvInode>)> {
        let drafts = &mut self.state.lock().drafts;
        drafts.retain(|(body, _)| body.upgrade().is_some_and(|body| body.status.lock().is_draft()));
        drafts
            .iter()
            .rev()
            .filter_map(|(body, inode)| Some((body.upgrade()?, inode.clone())))
            .collect()
    }

    /// What those who may not see a draft see of a file that has no value yet.
    pub fn placeholder(&self) -> Option<Stat> {
        let (draft, _) = self.drafts().into_iter().find(|(body, _)| body.status.lock().is_dirty)?;
        Some(Stat::new(Shape::File, 0, draft.stat().attributes, u64::MAX))
    }
}

impl KvInodeState {
    /// Returns the key under which the stash has the inode.
    fn stash(&mut self, stash: &Stash) -> u64 {
        let stashed = StashedKvInode {
            dentry: self.dentry.paths.key(stash),
            path: self.path.clone().into(),
            is_directory: self.dentry.is_directory,
            size: self.stat.size,
            attributes: self.stat.attributes.into(),
        };
        self.entry.iter_mut().for_each(|entry| entry.set(&stashed));
        self.entry.get_or_insert_with(|| stash.add(&stashed)).id()
    }
}

impl KvInode {
    fn new(id: InodeId, dentry: Arc<Dentry>, path: &Path, stat: Stat) -> Arc<Self> {
        Arc::new(Self(
            KvInodeState {
                id,
                dentry,
                path: path.into(),
                stat,
                body: Weak::new(),
                is_stale: false,
                was_written: false,
                entry: None,
            }
            .into(),
        ))
    }

    /// Makes the inode that `entry` describes. [`KvInodes::resume`] gives it its number.
    pub fn resume(entry: StashEntry, dentry: Arc<Dentry>, path: &Path, stat: Stat) -> Arc<Self> {
        let inode = Self::new(number_at(path), dentry, path, stat);
        inode.0.lock().entry = Some(entry);
        inode
    }

    pub fn id(&self) -> InodeId {
        self.0.lock().id
    }

    pub fn dentry(&self) -> Arc<Dentry> {
        self.0.lock().dentry.clone()
    }

    /// Changes the attributes that the inode has while it is not open.
    pub fn change_stat(&self, stash: &Stash, change: impl FnOnce(&mut Stat)) {
        let mut state = self.0.lock();
        change(&mut state.stat);
        if state.id != ROOT_INODE {
            state.stash(stash);
        }
    }

    pub fn body(&self) -> Option<Arc<FileBody>> {
        self.0.lock().body.upgrade().filter(|body| body.status.lock().handles > 0)
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.0.lock().dentry.paths.first()
    }

    pub fn stat(&self) -> Stat {
        let stat = self.body().map_or_else(|| self.0.lock().stat.clone(), |body| body.stat());
        Stat { links: self.path().is_some().into(), ..stat }
    }

    /// Returns whether the kernel must drop what it has cached.
    pub fn bind(&self, body: &Arc<FileBody>, stash: &Stash) -> bool {
        let (mut state, stat) = (self.0.lock(), body.stat());
        if state.body.as_ptr() == Arc::as_ptr(body) {
            return false;
        }
        body.status.lock().inodes += 1;
        (state.dentry, state.was_written) = (body.dentry.clone(), body.is_written);
        let is_stale = state.is_stale || state.stat.version != stat.version || body.is_written;
        (state.body, state.stat, state.is_stale) = (Arc::downgrade(body), stat, body.is_written);
        state.stash(stash);
        is_stale
    }
}

impl KvInodes {
    pub fn new(root: Stat, stash: Stash) -> Self {
        let (dentry, mut names) = (Dentry::new(true), LiveNames::default());
        names.insert(PathBuf::new(), &dentry);
        let inodes =
            Inodes::new(KvInode::new(ROOT_INODE, dentry, Path::new(""), root), stash.clone());
        Self {
            inodes,
            names,
            drafts: HashMap::new(),
            directory_renames: 0,
            contended: HashMap::new(),
            made: HashMap::new(),
            stash,
        }
    }

    /// Gives the predecessor's inodes their numbers. `by_key` has them by their keys in the stash.
    pub fn resume(&mut self, by_key: &HashMap<u64, Arc<KvInode>>) {
        self.inodes.resume(|id, key| {
            let inode = by_key.get(&key)?;
            inode.0.lock().id = id;
            inode.dentry().state.lock().inode = Arc::downgrade(inode);
            Some(inode.clone())
        });
    }

    pub fn resume_contention(&mut self) {
        for (entry, StashedContention { path, joining }) in self.stash.take() {
            self.contended.insert(path.into(), Contention { at: Instant::now(), joining, entry });
        }
    }

    pub fn note_made(&mut self, directory: Arc<Dentry>, entry: StashEntry) {
        if self.made.len() == self.made.capacity() {
            self.made.retain(|_, (directory, _)| directory.paths.first().is_some());
        }
        self.made.insert(directory.paths.key(&self.stash), (directory, entry));
    }

    pub fn path(&self, id: InodeId) -> Result<PathBuf> {
        Ok(self.inodes.get(id)?.path().ok_or(Errno::NOENT)?)
    }

    pub fn path_of(&self, (parent, name): Name<'_>) -> Result<PathBuf> {
        Ok(self.path(parent)?.join(name))
    }

    pub fn dentry(&mut self, path: &Path, is_directory: bool) -> Arc<Dentry> {
        self.names.get(path).filter(|known| known.is_directory == is_directory).unwrap_or_else(
            || {
                let dentry = Dentry::new(is_directory);
                self.names.remove(path);
                self.names.insert(path.into(), &dentry);
                dentry
            },
        )
    }

    pub fn placeholder(&self, path: &Path) -> Option<Stat> {
        self.names.get(path)?.placeholder()
    }

    /// The paths of the drafts that the namespace may know nothing of.
    pub fn draft_paths(&self) -> impl Iterator<Item = PathBuf> {
        let is_listed = |body: &&Arc<FileBody>| {
            let status = body.status.lock();
            status.is_draft() && status.is_dirty
        };
        self.drafts.values().filter(is_listed).filter_map(|body| body.dentry.paths.first())
    }

    fn contention(&self, path: &Path) -> Option<&Contention> {
        self.contended.get(path).filter(|contention| contention.at.elapsed() < CONTENDED_FOR)
    }

    fn is_joining(&self, path: &Path, thread: u32) -> bool {
        self.contention(path).is_some_and(|contention| contention.joining.contains(&thread))
    }

    /// Marks the name as contended, and returns the error on which the kernel tries again.
    pub fn contend(&mut self, path: &Path, intent: Intent) -> Error {
        if self.contended.len() == self.contended.capacity() {
            self.contended.retain(|_, contention| contention.at.elapsed() < CONTENDED_FOR);
        }
        let mut joining = self.contention(path).map(|old| old.joining.clone()).unwrap_or_default();
        joining.extend(
            Some(intent.thread).filter(|thread| *thread != 0 && intent.writes && !intent.truncates),
        );
        let entry = self.stash.add(&StashedContention::new(path, &joining));
        self.contended.insert(path.into(), Contention { at: Instant::now(), joining, entry });
        Error::Changed
    }

    fn count(&mut self, inode: &Arc<KvInode>) -> Found {
        let key = inode.0.lock().stash(&self.stash);
        let id = self.inodes.remember(inode.id(), inode, key);
        inode.0.lock().id = id;
        (id, inode.stat())
    }

    /// Counts a lookup of the draft that the thread writes, or is about to.
    pub fn find_draft(&mut self, path: &Path, thread: u32) -> Option<Found> {
        let dentry = self.names.get(path)?;
        let is_joining = self.is_joining(path, thread);
        let is_own = |body: &FileBody| is_joining || body.status.lock().threads.contains(&thread);
        let own = dentry.drafts().into_iter().filter(|(body, _)| is_own(body));
        let inode = own.filter_map(|(_, inode)| inode.upgrade()).next()?;
        inode.0.lock().path = path.into();
        Some(self.count(&inode))
    }

    /// Counts a lookup of what the namespace has.
    pub fn find(&mut self, path: &Path, stat: Stat) -> Found {
        let dentry = self.dentry(path, stat.shape == Shape::Directory);
        let last = dentry.state.lock().inode.upgrade().filter(|_| self.contention(path).is_none());
        let fits = |body: Arc<FileBody>| !body.is_written && body.stat().version == stat.version;
        let Some(inode) = last.filter(|last| last.body().is_none_or(fits)) else {
            return self.add(&dentry, path, stat).0;
        };
        inode.body().iter().for_each(|body| body.status.lock().stat = stat.clone());
        let mut state = inode.0.lock();
        state.is_stale |= state.stat.version != stat.version;
        (state.stat, state.path) = (stat, path.into());
        drop(state);
        self.count(&inode)
    }

    /// Counts a lookup of a new inode.
    pub fn add(&mut self, dentry: &Arc<Dentry>, path: &Path, stat: Stat) -> (Found, Arc<KvInode>) {
        let inode = KvInode::new(number_at(path), dentry.clone(), path, stat);
        dentry.state.lock().inode = Arc::downgrade(&inode);
        (self.count(&inode), inode)
    }

    pub fn add_draft(&mut self, body: &Arc<FileBody>, inode: &Arc<KvInode>) {
        body.dentry.state.lock().drafts.push((Arc::downgrade(body), Arc::downgrade(inode)));
        self.drafts.insert(body.id, body.clone());
    }

    /// The path that an open of the inode is to. One that has just lost its name takes the name's
    /// present file, since a second `ESTALE` would reach the program.
    pub fn path_to_open(inode: &KvInode) -> PathBuf {
        inode.path().unwrap_or_else(|| inode.0.lock().path.clone())
    }

    pub fn plan(&mut self, inode: &KvInode, intent: Intent) -> Result<OpenPlan> {
        let path = Self::path_to_open(inode);
        let is_joining = self.is_joining(&path, intent.thread);
        // The writers that it was sent to may have left since, and only their own readers stay.
        let is_over =
            |body: &FileBody| is_joining && body.is_written && body.status.lock().writers == 0;
        let Some(body) = inode.body().filter(|body| !is_over(body)) else {
            if self.names.get(&path).is_some_and(|dentry| dentry.is_directory) {
                return Err(Error::Changed);
            }
            let dentry = self.dentry(&path, false);
            let shared =
                dentry.drafts().into_iter().next().filter(|_| intent.writes && !intent.truncates);
            let is_awaited = inode.0.lock().was_written
                && self.contention(&path).is_some_and(|it| !it.joining.is_empty());
            return match shared {
                // A writer may be on its way here for its last try.
                None if is_awaited && !intent.writes => Err(self.contend(&path, intent)),
                None => Ok(OpenPlan::Load(path, dentry)),
                // The thread was sent to the writers' inode before, or is unknown.
                Some((draft, _)) if is_joining || intent.thread == 0 => Ok(OpenPlan::Join(draft)),
                Some(_) => Err(self.contend(&path, intent)),
            };
        };
        let mut status = body.status.lock();
        let is_own = status.threads.contains(&intent.thread);
        let suits = match (intent.truncates, intent.writes) {
            (true, _) => status.is_draft() && status.threads == [intent.thread],
            (false, true) => status.is_draft(),
            (false, false) => !body.is_written || (is_own && status.failure.is_none()),
        };
        if !suits {
            status.threads.retain(|thread| *thread != intent.thread);
        }
        drop(status);
        if suits { Ok(OpenPlan::Join(body)) } else { Err(self.contend(&path, intent)) }
    }

    /// The thread's open has come to an end.
    pub fn note_opened(&mut self, inode: &KvInode, thread: u32) {
        let path = &inode.0.lock().path;
        if let Some(contention) = self.contended.get_mut(path) {
            contention.joining.retain(|other| *other != thread);
            contention.entry.set(&StashedContention::new(path, &contention.joining));
        }
    }
}
