//! The names that a mount's files had in the process that served before this one.
//!
//! The stash follows each change of a file's [`Paths`], but a rename changes several files and the
//! store too, and may have been cut short anywhere. So it is announced first, as a [`MoveUnderWay`].
//! The successor asks the store whether it has happened, and puts all paths before or after it.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_types::paths::moved;

use crate::live_names::{LiveNames, Paths, StashedPaths};

/// A rename or a removal. Its entry must last no longer than the locks on its paths.
#[derive(Serialize, Deserialize)]
pub struct MoveUnderWay {
    /// The key of the file at `from`.
    pub subject: u64,
    pub from: OsString,
    pub to: Option<OsString>,
    /// The key of the file at `to`.
    pub replaced: Option<u64>,
    /// The keys of all that was at `from` and under it. Others under `to` were there before.
    movers: HashSet<u64>,
}

impl Stashed for MoveUnderWay {
    const KIND: [u8; 8] = *b"wr-move ";
}

impl MoveUnderWay {
    /// Announces the move, if the mount has a file at `from`.
    pub fn announce<T: AsRef<Paths>>(
        stash: &Stash,
        names: &LiveNames<T>,
        from: &Path,
        to: Option<&Path>,
    ) -> Option<StashEntry> {
        let key_at = |path| Some((*names.get(path)?).as_ref().key(stash));
        let (subject, replaced) = (key_at(from)?, to.and_then(key_at));
        let movers =
            names.under(from).into_iter().map(|(_, it)| (*it).as_ref().key(stash)).collect();
        Some(stash.add(&Self {
            subject,
            from: from.into(),
            to: to.map(Into::into),
            replaced,
            movers,
        }))
    }
}

/// Each file's paths, by its key.
pub struct InheritedNames(HashMap<u64, (StashEntry, Vec<PathBuf>)>);

impl InheritedNames {
    pub fn take(stash: &Stash) -> Self {
        let keyed = stash.take().into_iter().map(|(entry, StashedPaths(paths))| {
            (entry.id(), (entry, paths.into_iter().map(PathBuf::from).collect()))
        });
        Self(keyed.collect())
    }

    pub fn paths(&self, key: u64) -> &[PathBuf] {
        self.0.get(&key).map_or(&[], |(_, paths)| paths)
    }

    /// Makes the paths what they are after the move, or what they were before it.
    pub fn settle(&mut self, under_way: &MoveUnderWay, has_happened: bool) {
        let (from, to) = (Path::new(&under_way.from), under_way.to.as_ref().map(Path::new));
        let (loser, lost) =
            to.map_or((Some(under_way.subject), from), |to| (under_way.replaced, to));
        for (key, (_, paths)) in &mut self.0 {
            if has_happened && !under_way.movers.contains(key) {
                paths.retain(|path| !path.starts_with(lost));
            }
            if Some(*key) == loser {
                paths.retain(|path| path != lost);
                paths.extend((!has_happened).then(|| lost.into()));
            } else if let Some(to) = to.filter(|_| has_happened || under_way.movers.contains(key)) {
                let (old, new) = if has_happened { (from, to) } else { (to, from) };
                for path in paths.iter_mut() {
                    *path = moved(path, old, new).unwrap_or(path.clone());
                }
                paths.sort();
                paths.dedup();
            }
        }
    }

    pub fn take_away(&mut self, key: u64, lost: &Path) {
        if let Some((_, paths)) = self.0.get_mut(&key) {
            paths.retain(|path| path != lost);
        }
    }

    /// Gives `named` the paths of the file with this key.
    pub fn restore<T: AsRef<Paths>>(&mut self, key: u64, named: &Arc<T>, names: &mut LiveNames<T>) {
        if let Some((entry, paths)) = self.0.remove(&key) {
            paths.into_iter().for_each(|path| names.insert(path, named));
            (**named).as_ref().take_over(entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The paths of `old`, `new` and a child of each, after a kill that many steps into their rename.
    fn settled(steps: usize, has_happened: bool) -> [Vec<PathBuf>; 4] {
        let (stash, mut names) = (Stash::new().unwrap(), LiveNames::<Paths>::default());
        let files = ["old", "old/child", "new", "new/child"].map(|path| {
            let file = Arc::<Paths>::default();
            names.insert(path.into(), &file);
            file
        });
        let keys = files.each_ref().map(|file| file.key(&stash));
        let announced =
            MoveUnderWay::announce(&stash, &names, "old".as_ref(), Some("new".as_ref()));
        for step in 0..steps {
            match step {
                0 => names.remove("new".as_ref()),
                1 => names.insert("new".into(), &files[0]),
                2 => names.rename("old/child".as_ref(), "new/child".as_ref()),
                _ => names.remove("old".as_ref()),
            }
        }
        std::mem::forget((files, announced));
        let stash = Stash::open(stash.memfd().try_clone_to_owned().unwrap()).unwrap();
        let mut inherited = InheritedNames::take(&stash);
        inherited.settle(&stash.take::<MoveUnderWay>()[0].1, has_happened);
        keys.map(|key| inherited.paths(key).to_vec())
    }

    #[test]
    fn a_rename_that_was_cut_short_anywhere_ends_up_whole_or_undone() {
        let at = |path: &str| vec![PathBuf::from(path)];
        for steps in 0..=4 {
            assert_eq!(settled(steps, true), [at("new"), at("new/child"), vec![], vec![]]);
            assert_eq!(settled(steps, false)[..3], [at("old"), at("old/child"), at("new")]);
        }
        // A rename onto a directory that is not empty fails, and must leave what is in there alone.
        assert_eq!(settled(0, false)[3], at("new/child"));
    }
}
