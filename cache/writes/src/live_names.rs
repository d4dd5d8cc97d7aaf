//! The paths of whatever a writable mount has in use, which follow each rename and removal.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_types::paths::moved;

const MIN_SWEEP_AT: usize = 1024;

/// A file's paths: several with hard links, and none once it has been removed or replaced.
#[derive(Default)]
pub struct Paths(Mutex<PathList>);

#[derive(Default)]
struct PathList {
    paths: SmallVec<[PathBuf; 1]>,
    /// Once there is an entry, it follows every change.
    entry: Option<StashEntry>,
}

#[derive(Serialize, Deserialize)]
pub struct StashedPaths(pub SmallVec<[OsString; 1]>);

impl Stashed for StashedPaths {
    const KIND: [u8; 8] = *b"wr-paths";
}

impl StashedPaths {
    fn of(paths: &[PathBuf]) -> Self {
        Self(paths.iter().map(Into::into).collect())
    }
}

impl Paths {
    pub fn first(&self) -> Option<PathBuf> {
        self.0.lock().paths.first().cloned()
    }

    pub fn all(&self) -> Vec<PathBuf> {
        self.0.lock().paths.to_vec()
    }

    /// Keeps the paths in the stash from now on, and returns the key by which other entries refer
    /// to their file.
    pub(crate) fn key(&self, stash: &Stash) -> u64 {
        let PathList { paths, entry } = &mut *self.0.lock();
        entry.get_or_insert_with(|| stash.add(&StashedPaths::of(paths))).id()
    }

    pub(crate) fn take_over(&self, entry: StashEntry) {
        self.0.lock().entry = Some(entry);
        self.change(|_| ());
    }

    fn change(&self, change: impl FnOnce(&mut SmallVec<[PathBuf; 1]>)) {
        let PathList { paths, entry } = &mut *self.0.lock();
        change(paths);
        entry.iter_mut().for_each(|entry| entry.set(&StashedPaths::of(paths)));
    }
}

/// The files and directories in use, by path. The references are weak, and keep nothing alive.
pub struct LiveNames<T> {
    by_path: BTreeMap<PathBuf, Weak<T>>,
    sweep_at: usize,
}

impl<T> Default for LiveNames<T> {
    fn default() -> Self {
        Self { by_path: BTreeMap::new(), sweep_at: MIN_SWEEP_AT }
    }
}

impl<T: AsRef<Paths>> LiveNames<T> {
    pub fn get(&self, path: &Path) -> Option<Arc<T>> {
        self.by_path.get(path)?.upgrade()
    }

    /// Gives `path` to `named`, in place of whatever had it.
    pub fn insert(&mut self, path: PathBuf, named: &Arc<T>) {
        if self.by_path.len() >= self.sweep_at {
            self.by_path.retain(|_, named| named.strong_count() > 0);
            self.sweep_at = MIN_SWEEP_AT.max(2 * self.by_path.len());
        }
        self.remove_one(&path);
        (**named).as_ref().change(|paths| paths.push(path.clone()));
        self.by_path.insert(path, Arc::downgrade(named));
    }

    /// Removes the path and all that is under it.
    pub fn remove(&mut self, path: &Path) {
        self.under(path).iter().for_each(|(path, _)| self.remove_one(path));
    }

    fn remove_one(&mut self, path: &Path) {
        if let Some(named) = self.by_path.remove(path).and_then(|named| named.upgrade()) {
            (*named).as_ref().change(|paths| paths.retain(|own| own != path));
        }
    }

    pub fn rename(&mut self, from: &Path, to: &Path) {
        let moving = self.under(from);
        self.remove(to);
        for (path, named) in moving {
            // The new path comes first, so that it is never seen without one.
            moved(&path, from, to).into_iter().for_each(|new| self.insert(new, &named));
            self.remove_one(&path);
        }
    }

    /// The live entries at `path` and under it.
    pub fn under(&self, path: &Path) -> Vec<(PathBuf, Arc<T>)> {
        let from_there = self.by_path.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        let under = from_there.take_while(|(other, _)| other.starts_with(path));
        under.filter_map(|(path, named)| Some((path.clone(), named.upgrade()?))).collect()
    }

    pub fn children<'a>(
        &'a self,
        directory: &'a Path,
    ) -> impl Iterator<Item = (&'a OsStr, Arc<T>)> {
        let mut after = directory.to_owned();
        let names = std::iter::from_fn(move || {
            let mut rest =
                self.by_path.range::<Path, _>((Bound::Excluded(&*after), Bound::Unbounded));
            let (path, named) = rest.next()?;
            let name = path.strip_prefix(directory).ok()?.iter().next()?;
            // No name has a zero byte, so this lies between the child's tree and the next child.
            after = directory.join([name, "\0".as_ref()].join(OsStr::new("")));
            Some(
                named.upgrade().filter(|_| path.parent() == Some(directory)).map(|one| (name, one)),
            )
        });
        names.flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl AsRef<Self> for Paths {
        fn as_ref(&self) -> &Self {
            self
        }
    }

    #[test]
    fn a_rename_takes_a_tree_along_and_leaves_its_neighbours() {
        let mut names = LiveNames::<Paths>::default();
        let held = ["a", "a/b", "a/b/c", "a.x", "ab", "z", "z/old"].map(|path| {
            let named = Arc::default();
            names.insert(path.into(), &named);
            named
        });
        names.rename("a".as_ref(), "z".as_ref());
        let paths = held.each_ref().map(|named| named.first().unwrap_or_default());
        assert_eq!(paths, ["z", "z/b", "z/b/c", "a.x", "ab", "", ""].map(PathBuf::from));
        let children = |path| names.children(Path::new(path)).map(|one| one.0).collect::<Vec<_>>();
        assert_eq!([children(""), children("z")], [vec!["a.x", "ab", "z"], vec!["b"]]);
    }
}
