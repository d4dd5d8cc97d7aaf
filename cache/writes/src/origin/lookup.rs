//! What a name means in a writable mount: what has been changed here, or else what the origin has.
//!
//! Other machines write to the origin too. So a name is never taken to be absent, nor a file
//! opened, on an answer that was asked for before the program's call.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;

use rustix::io::Errno;
use tierio_types::error::{Error, Result};

use super::OriginFiles;
use super::inode::{Inode, Presence};
use super::tree::Tree;
use super::unanswered::QueuedRename;
use crate::inodes::InodeId;
use crate::store::{Found, Name, Shape};

/// After `ESTALE` the kernel checks the name that it has, and then looks it up anew.
const LOOKUPS_OF_A_RETRY: u8 = 2;

pub struct Resolved {
    pub inode: Arc<Inode>,
    /// The origin was asked just now.
    pub is_fresh: bool,
}

impl OriginFiles {
    /// `path` is asked again after each wait, since a rename above may have changed it.
    pub(super) async fn resolve(
        &self,
        path: impl Fn(&Tree) -> Result<PathBuf>,
        mut wants_fresh: bool,
    ) -> Result<Option<Resolved>> {
        let catalog = &self.view.catalog;
        loop {
            let (wanted, place, is_kept) = {
                let tree = self.tree.lock();
                let wanted = path(&tree)?;
                let (live, place) = (tree.names.get(&wanted), tree.queue.path_at_origin(&wanted));
                let Some(place) = place.filter(|_| !live.as_ref().is_some_and(|it| it.is_local()))
                else {
                    return Ok(live.map(|inode| Resolved { inode, is_fresh: false }));
                };
                (wanted, place, live.is_some_and(|it| it.state.lock().presence == Presence::Kept))
            };
            let cached = if wants_fresh { None } else { catalog.cached(&place).await };
            let (known, is_fresh) = match cached.filter(|it| it.value.is_some() || is_kept) {
                Some(known) => (known, false),
                None => (catalog.lookup_afresh(&place).await?, true),
            };
            if known.value.is_none() && !known.is_remembered {
                QueuedRename::settle(&self.applier().copies, &place).await;
            }
            // The answer may be from the middle of one of our own changes.
            drop(self.applier().at_origin.lock(&place).await);
            let mut tree = self.tree.lock();
            let is_same_place = tree.queue.path_at_origin(&wanted).as_ref() == Some(&place);
            if path(&tree)? != wanted || !is_same_place || !catalog.is_current(&place, &known) {
                continue;
            }
            let live = tree.names.get(&wanted);
            let is_news = match (&live, &known.value) {
                (Some(inode), Some(entry)) => !tree.is_as_known(inode, entry),
                (live, entry) => live.is_some() != entry.is_some(),
            };
            // A cached answer may be older than what another of the file's names has shown.
            if is_news && !is_fresh && live.is_some() && !is_kept {
                wants_fresh = true;
                continue;
            }
            if is_news && is_fresh {
                catalog.outdate_listing(place.parent().unwrap_or(&place));
            }
            return Ok(tree.adopt(&wanted, known.value).map(|inode| Resolved { inode, is_fresh }));
        }
    }

    pub(super) async fn look_up(&self, name: Name<'_>, thread: u32) -> Result<Option<Found>> {
        let found = self.resolve(|tree| tree.path_of(name), false).await?;
        let Some(Resolved { inode, is_fresh }) = found else { return Ok(None) };
        {
            let confirmed = &mut inode.state.lock().kernel.confirmed_for;
            *confirmed = match *confirmed {
                Some((own, left @ 1..)) if own == thread => Some((own, left - 1)),
                _ => is_fresh.then_some((thread, 0)),
            };
        }
        Ok(Some(self.tree.lock().found(&inode)))
    }

    /// Fails with `Changed` if the origin has another file under the inode's name by now.
    pub(super) async fn confirm(&self, inode: &Arc<Inode>, thread: u32) -> Result<()> {
        let confirmed = inode.state.lock().kernel.confirmed_for.take_if(|it| it.0 == thread);
        if confirmed.is_some() && inode.paths.first().is_some() {
            return Ok(());
        }
        match self.resolve(|_| inode.paths.first().ok_or(Error::Changed), true).await {
            Ok(Some(found)) if Arc::ptr_eq(&found.inode, inode) => Ok(()),
            Ok(Some(found)) => {
                found.inode.state.lock().kernel.confirmed_for = Some((thread, LOOKUPS_OF_A_RETRY));
                self.tree.lock().keep_recent(&found.inode);
                Err(Error::Changed)
            }
            Ok(None) => Err(Error::Changed),
            // The file has no name, as when it is opened through `/proc`.
            Err(Error::Changed) if inode.state.lock().bytes.are_at_hand() => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Only a directory is refreshed, since a file's lookup has just done that.
    pub(super) async fn refreshed(&self, id: InodeId) -> Result<Arc<Inode>> {
        let inode = self.tree.lock().inodes.get(id)?;
        if inode.is_directory() {
            match self.resolve(|tree| tree.path(id), false).await {
                Ok(_) | Err(Error::Refused { errno: Errno::NOENT, .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(inode)
    }

    pub(super) async fn names_in(&self, directory: &Inode) -> Result<BTreeMap<OsString, Shape>> {
        let catalog = &self.view.catalog;
        loop {
            let path = directory.paths.first().ok_or(Errno::NOENT)?;
            let place = self.tree.lock().queue.path_at_origin(&path);
            let listing = match &place {
                Some(place) => Some(self.view.list(place).await.map(|known| (place, known))),
                None => None,
            };
            if let Some(place) = &place {
                if matches!(&listing, Some(Err(error)) if !error.is_outage()) {
                    QueuedRename::settle(&self.applier().copies, place).await;
                }
                drop(self.applier().at_origin.lock(place).await);
            }
            let tree = self.tree.lock();
            if directory.paths.first().as_ref() != Some(&path)
                || tree.queue.path_at_origin(&path) != place
            {
                continue;
            }
            // Only now is an error known not to come from our own rename of the directory.
            let listing = listing.transpose()?;
            // Waiting for a listing that no upload overtakes could take for ever. But what was
            // changed meanwhile is known: it is live if it is there.
            let has_changed = |name: &OsStr| {
                listing
                    .as_ref()
                    .is_none_or(|(place, known)| !catalog.is_current(&place.join(name), known))
            };
            let mut names = BTreeMap::new();
            if let Some((place, known)) = &listing {
                let is_there = |name: &OsStr| {
                    !catalog.has_removed_since(&place.join(name), known)
                        && (tree.queue.is_empty()
                            || tree.queue.path_at_origin(&path.join(name))
                                == Some(place.join(name)))
                };
                let listed = known.value.iter().filter(|(name, _)| is_there(name));
                names.extend(listed.map(|(name, entry)| (name.clone(), (&entry.kind).into())));
            }
            let own = tree
                .names
                .children(&path)
                .filter(|(name, inode)| inode.is_kept_here() || has_changed(name));
            names.extend(own.map(|(name, inode)| (name.into(), inode.shape.clone())));
            return Ok(names);
        }
    }
}
