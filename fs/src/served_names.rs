//! The names that an open directory has given out, for a successor to go on from.
//!
//! The kernel asks for more by an offset, which means nothing in a new listing: `rm -r` removes the
//! names that it has read, and counting them off again would skip as many others.

use std::collections::HashMap;
use std::ffi::OsString;

use fuser::INodeNo;
use serde::{Deserialize, Serialize};
use tierio_io::stash::{Stash, StashEntry, Stashed};

#[derive(Serialize, Deserialize)]
struct StashedDirectory(u64);

/// One answer's names.
#[derive(Serialize, Deserialize)]
struct StashedPage {
    handle: u64,
    start: usize,
    names: Vec<OsString>,
}

impl Stashed for StashedDirectory {
    const KIND: [u8; 8] = *b"fs-dir  ";
}

impl Stashed for StashedPage {
    const KIND: [u8; 8] = *b"fs-names";
}

pub struct ServedNames {
    directory: StashEntry,
    /// Each page with the index of its first name. A page overrules the end of the one before it.
    pages: Vec<(usize, StashEntry)>,
}

fn names_of(page: &StashEntry) -> Vec<OsString> {
    page.get::<StashedPage>().map(|page| page.names).unwrap_or_default()
}

impl ServedNames {
    pub fn new(stash: &Stash, directory: INodeNo) -> Self {
        Self { directory: stash.add(&StashedDirectory(directory.0)), pages: Vec::new() }
    }

    /// Takes over the predecessor's open directories.
    pub fn inherit(stash: &Stash) -> impl Iterator<Item = (INodeNo, Self)> + use<> {
        let mut pages = HashMap::<_, Vec<_>>::new();
        for (entry, StashedPage { handle, start, .. }) in stash.take() {
            pages.entry(handle).or_default().push((start, entry));
        }
        stash.take().into_iter().map(move |(directory, StashedDirectory(inode))| {
            let pages = pages.remove(&directory.id()).unwrap_or_default();
            (INodeNo(inode), Self { directory, pages })
        })
    }

    pub fn handle(&self) -> u64 {
        self.directory.id()
    }

    /// Notes the names of an answer, whose first has the index `start`.
    pub fn note(&mut self, start: usize, names: Vec<OsString>) {
        while self.pages.pop_if(|(other, _)| *other >= start).is_some() {}
        let page = StashedPage { handle: self.handle(), start, names };
        self.pages.push((start, self.directory.stash().add(&page)));
    }

    pub fn name_before(&self, index: usize) -> Option<OsString> {
        let (start, page) = self.pages.iter().rfind(|(start, _)| *start < index)?;
        names_of(page).into_iter().nth(index - 1 - start)
    }

    pub fn all(&self) -> Vec<OsString> {
        let mut all = Vec::new();
        for (start, page) in &self.pages {
            all.truncate(*start);
            all.extend(names_of(page));
        }
        all
    }
}
