//! The changes that an origin has yet to get, and the order in which it may get them. No I/O
//! happens here.
//!
//! A change only ever waits for earlier ones, so the oldest can always go.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use tierio_types::paths::moved;

use super::inode::Inode;
use super::pending::{PendingChange, Serial, UploadOrder, UploadProgress};

#[derive(Default)]
pub struct UploadQueue {
    changes: BTreeMap<Serial, PendingChange>,
    /// Changes up to this serial, and those that have absorbed one, go without lingering.
    hurried_through: Serial,
    by_path: BTreeSet<(PathBuf, Serial)>,
    by_copy: BTreeSet<(u64, Serial)>,
    by_inode: BTreeSet<(usize, Serial)>,
    /// The changes that [`UploadOrder::AfterAll`] waits for, and (below) those that have that order.
    promised: BTreeSet<Serial>,
    ordered: BTreeSet<Serial>,
    /// What [`UploadOrder::AfterHeavy`] waits for, each with its `since` first.
    heavy: BTreeSet<(Serial, Serial)>,
    renames: BTreeSet<Serial>,
    failed: BTreeSet<Serial>,
}

fn address(inode: &Arc<Inode>) -> usize {
    Arc::as_ptr(inode).addr()
}

fn serials_of<K: Ord + Clone>(
    index: &BTreeSet<(K, Serial)>,
    key: K,
) -> impl DoubleEndedIterator<Item = Serial> {
    index.range((key.clone(), 0)..=(key, Serial::MAX)).map(|(_, serial)| *serial)
}

impl UploadQueue {
    fn index(&mut self, serial: Serial, change: &PendingChange, is_added: bool) {
        fn set<K: Ord>(index: &mut BTreeSet<K>, key: K, is_there: bool) {
            let _ = if is_there { index.insert(key) } else { index.remove(&key) };
        }
        let is_awaited = is_added && change.is_promised && !change.is_removal();
        change.paths().for_each(|path| set(&mut self.by_path, (path.into(), serial), is_added));
        change.copy().iter().for_each(|copy| set(&mut self.by_copy, (copy.id, serial), is_added));
        set(&mut self.by_inode, (address(&change.inode), serial), is_added);
        set(&mut self.promised, serial, is_awaited);
        set(&mut self.ordered, serial, is_added && change.order == UploadOrder::AfterAll);
        set(&mut self.heavy, (change.since, serial), is_awaited && change.is_heavy);
        set(&mut self.renames, serial, is_added && change.target().is_some());
        set(&mut self.failed, serial, is_added && change.failure.is_some());
        let step = |count: &mut usize| *count = if is_added { *count + 1 } else { *count - 1 };
        step(&mut change.inode.state.lock().pending);
        change.replaces.iter().for_each(|old| step(&mut old.state.lock().pending_replacements));
        change.parents.iter().for_each(|parent| step(&mut parent.state.lock().pending_children));
    }

    pub fn insert(&mut self, serial: Serial, mut change: PendingChange) {
        change.since = change.since.min(serial);
        self.index(serial, &change, true);
        self.changes.insert(serial, change);
    }

    pub fn remove(&mut self, serial: Serial) -> Option<PendingChange> {
        let change = self.changes.remove(&serial)?;
        self.index(serial, &change, false);
        Some(change)
    }

    pub fn update<T>(
        &mut self,
        serial: Serial,
        update: impl FnOnce(&mut PendingChange) -> T,
    ) -> Option<T> {
        // The count is raised meanwhile, so the inode never appears to have no pending change.
        let inode = self.changes.get(&serial)?.inode.clone();
        inode.state.lock().pending += 1;
        let outcome = self.remove(serial).map(|mut change| {
            let outcome = update(&mut change);
            self.insert(serial, change);
            outcome
        });
        inode.state.lock().pending -= 1;
        outcome
    }

    pub fn get(&self, serial: Serial) -> Option<&PendingChange> {
        self.changes.get(&serial)
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// The changes, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Serial, &PendingChange)> {
        self.after(0)
    }

    pub fn after(&self, serial: Serial) -> impl Iterator<Item = (Serial, &PendingChange)> {
        self.changes.range(serial + 1..).map(|(serial, change)| (*serial, change))
    }

    pub fn at(&self, path: &Path) -> impl DoubleEndedIterator<Item = Serial> {
        serials_of(&self.by_path, path.to_owned())
    }

    pub fn of_inode(
        &self,
        inode: &Arc<Inode>,
    ) -> impl DoubleEndedIterator<Item = Serial> + use<'_> {
        serials_of(&self.by_inode, address(inode))
    }

    /// The changes whose records say what the origin has of the inode.
    pub fn relying_on(&self, inode: &Arc<Inode>) -> Vec<Serial> {
        let count = inode.state.lock().pending_replacements;
        let replacing = self
            .iter()
            .filter(|(_, it)| it.replaces.as_ref().is_some_and(|old| Arc::ptr_eq(old, inode)));
        let next = self
            .of_inode(inode)
            .find(|serial| self.changes[serial].progress != UploadProgress::Done);
        next.into_iter().chain(replacing.take(count).map(|one| one.0)).collect()
    }

    pub fn of_copy(&self, id: u64) -> impl Iterator<Item = (Serial, &PendingChange)> {
        serials_of(&self.by_copy, id).map(|serial| (serial, &self.changes[&serial]))
    }

    pub fn last_upload_of(&self, inode: &Arc<Inode>) -> Option<(Serial, &PendingChange)> {
        let mut newest_first = self.of_inode(inode).rev().map(|one| (one, &self.changes[&one]));
        newest_first.find(|(_, change)| change.upload().is_some())
    }

    pub fn oldest_rename(&self) -> Option<(Serial, &PendingChange)> {
        self.renames.first().map(|serial| (*serial, &self.changes[serial]))
    }

    pub fn failures(&self) -> impl Iterator<Item = (Serial, &PendingChange)> {
        self.failed.iter().map(|serial| (*serial, &self.changes[serial]))
    }

    /// Whether a change before `before` is to the path or to a directory above it, or with
    /// `is_tree` to anything under it.
    fn touches(&self, path: &Path, is_tree: bool, before: Serial) -> bool {
        let from_there =
            self.by_path.range((Bound::Included((path.to_owned(), 0)), Bound::Unbounded));
        let mut under = from_there.take_while(|(other, _)| is_tree && other.starts_with(path));
        path.ancestors().any(|level| self.at(level).next().is_some_and(|first| first < before))
            || under.any(|(_, serial)| *serial < before)
    }

    pub fn has_changes_at(&self, path: &Path) -> bool {
        self.touches(path, true, Serial::MAX)
    }

    /// Whether a removal or rename of these paths would have to wait.
    pub fn would_hold_up(&self, paths: &[&Path]) -> bool {
        !self.promised.is_empty() || paths.iter().any(|path| self.has_changes_at(path))
    }

    /// Whether its path does not yet mean at the origin what it did when the change was made.
    pub fn awaits_its_path(&self, serial: Serial, change: &PendingChange) -> bool {
        let is_tree = change.inode.is_directory();
        change.after.is_some_and(|earlier| self.changes.contains_key(&earlier))
            || change.paths().any(|path| self.touches(path, is_tree, serial))
    }

    pub fn awaits_its_turn(&self, serial: Serial, change: &PendingChange) -> bool {
        match change.order {
            UploadOrder::Free => false,
            UploadOrder::AfterHeavy { began } => {
                self.heavy.range(..(began, 0)).any(|one| one.1 < serial)
            }
            UploadOrder::AfterAll => self.promised.first().is_some_and(|first| *first < serial),
        }
    }

    pub fn is_blocked(&self, serial: Serial, change: &PendingChange) -> bool {
        self.awaits_its_turn(serial, change) || self.awaits_its_path(serial, change)
    }

    /// Whether a change after `serial` and before `before` waits for its turn behind that one.
    pub fn is_awaited(&self, serial: Serial, before: Serial) -> bool {
        let change = &self.changes[&serial];
        let began_later = |(_, other): (_, &PendingChange)| matches!(other.order, UploadOrder::AfterHeavy { began } if began > change.since);
        let mut between = self.after(serial).take_while(|(other, _)| *other < before);
        change.is_promised
            && (self.ordered.range(serial + 1..before).next().is_some()
                || (change.is_heavy && between.any(began_later)))
    }

    /// Makes the changes up to `serial` due at once, and retries all that have failed.
    pub fn hurry_through(&mut self, serial: Serial) {
        self.hurried_through = self.hurried_through.max(serial);
        for serial in &self.failed {
            let failure = self.changes.get_mut(serial).and_then(|change| change.failure.as_mut());
            failure.into_iter().for_each(|failure| failure.retry_at = Instant::now());
        }
    }

    pub fn due_at(&self, change: &PendingChange) -> Instant {
        change.due_at(change.since <= self.hurried_through)
    }

    /// Where the origin has, right now, what the mount shows at `path`. `None` if it has nothing.
    pub fn path_at_origin(&self, path: &Path) -> Option<PathBuf> {
        let is_to_come = |serial: &Serial| self.changes[serial].progress != UploadProgress::Done;
        let is_removed = |path: &Path, serials: std::ops::Range<Serial>| {
            let mut to_come = self.at(path).filter(|one| serials.contains(one) && is_to_come(one));
            to_come.any(|serial| self.changes[&serial].is_removal())
        };
        let (mut path, mut before) = (path.to_owned(), Serial::MAX);
        let last_rename = |path: &Path, before: Serial| {
            let counts = |serial: &Serial| {
                *serial < before && self.renames.contains(serial) && is_to_come(serial)
            };
            let levels = path.ancestors().take_while(|_| !self.renames.is_empty());
            levels.filter_map(|level| self.at(level).rfind(counts)).max()
        };
        while let Some(serial) = last_rename(&path, before) {
            let rename = &self.changes[&serial];
            if let Some(earlier) = moved(&path, rename.target()?, &rename.path) {
                if is_removed(&path, serial..before) {
                    return None;
                }
                if rename.is_copied {
                    return Some(path);
                }
                (path, before) = (earlier, serial);
            } else {
                return None;
            }
        }
        (!is_removed(&path, 0..before)).then_some(path)
    }
}
