//! Directories whose files may be on any node, and which any node may remove.

use std::collections::{BTreeMap, BTreeSet};

use tierio_folders::folders::join;
use tierio_folders::spelling::key_of;
use tierio_index::Now;
use tierio_pool::kv::{DIRECTORIES, QueryPurpose, marker_of, names_in_pool};
use tierio_types::entry::is_file_name;

use super::NamespaceFiles;
use super::reading::{Listed, ListingPosition};
use crate::store::Shape;

impl NamespaceFiles {
    /// Gives whether each has a marker, and drops here those that another node has removed.
    pub(super) async fn check_directories(&self, paths: &[&str]) -> Vec<bool> {
        let markers: Vec<_> = paths.iter().map(|path| marker_of(&self.name, path)).collect();
        let keys: Vec<_> = markers.iter().map(|marker| &marker[..]).collect();
        let resolutions =
            self.replicated.query_versions(DIRECTORIES, &keys, QueryPurpose::Lookup).await;
        let mut are_marked = Vec::with_capacity(paths.len());
        for ((path, key), resolution) in paths.iter().zip(keys).zip(resolutions) {
            let is_marked = resolution.remote.is_some() || {
                let index = self.kv.index();
                index.find_named(DIRECTORIES, key, Now::read()).is_some()
            };
            if !is_marked && resolution.was_changed {
                self.drop_removed(path).await;
            }
            are_marked.push(is_marked);
        }
        are_marked
    }

    /// Drops a directory that another node has removed, unless a file in it still exists.
    async fn drop_removed(&self, path: &str) {
        let (mut directories, mut keys) = (vec![path.to_owned()], Vec::new());
        {
            let (index, mut done) = (self.kv.index(), 0);
            while let Some(directory) = directories.get(done).cloned() {
                let folder = index.mounted(self.namespace).folders.get(&directory);
                let Some(folder) = folder else { return };
                keys.extend(folder.files.iter().map(|&slot| index.table().key(slot).to_vec()));
                directories.extend(folder.subfolders.iter().map(|name| join(&directory, name)));
                done += 1;
            }
        }
        let keys: Vec<_> = keys.iter().map(Vec::as_slice).collect();
        self.replicated.query_versions(&self.name, &keys, QueryPurpose::Look).await;
        let mut index = self.kv.index();
        let folders = &mut index.mounted_mut(self.namespace).folders;
        for directory in &directories {
            folders.get_mut(directory).into_iter().for_each(|folder| folder.is_made = false);
            folders.prune(directory);
        }
    }

    /// Lists a directory across the pool, in one page since several nodes may have the same name.
    pub(super) async fn list_pool(&self, directory: &str) -> Listed {
        let theirs = names_in_pool(&self.replicated, &self.name, directory).await;
        let (subdirectories, files): (BTreeSet<_>, BTreeSet<_>) =
            theirs.iter().map(String::as_str).partition(|name| name.ends_with('/'));
        let subdirectories = subdirectories.iter().filter_map(|name| name.strip_suffix('/'));
        let subdirectories: Vec<_> = subdirectories.filter(|name| is_file_name(name)).collect();
        // Subdirectories are announced, so each can be looked up even if its marker was lost.
        let marker = |name: &&str| marker_of(&self.name, &join(directory, name));
        self.replicated.announce(subdirectories.iter().map(marker).collect()).await;

        let own = self.own_names(directory).into_iter();
        let own = own.filter(|(_, shape)| *shape == Shape::Directory);
        let paths: Vec<_> = own.map(|(name, _)| join(directory, &name)).collect();
        self.check_directories(&paths.iter().map(String::as_str).collect::<Vec<_>>()).await;

        let files = files.into_iter().filter(|name| is_file_name(name));
        let mut names: BTreeMap<_, _> = files.map(|name| (name.into(), Shape::File)).collect();
        names.extend(self.own_names(directory));
        names.extend(subdirectories.into_iter().map(|name| (name.into(), Shape::Directory)));
        let files = names.iter().filter(|(_, shape)| **shape == Shape::File);
        let keys: Vec<_> =
            files.map(|(name, _)| key_of(&join(directory, name)).into_owned()).collect();
        let keys: Vec<_> = keys.iter().map(Vec::as_slice).collect();
        let mut lengths = self.replicated.lengths_in_pool(&self.name, &keys).await.into_iter();
        names.retain(|_, shape| *shape != Shape::File || lengths.next().flatten().is_some());
        let names = names.into_iter().map(|(name, shape)| (name.into(), shape));
        names.collect()
    }

    fn own_names(&self, directory: &str) -> Vec<(String, Shape)> {
        let (mut names, mut next) = (Vec::new(), Some(None::<ListingPosition>));
        while let Some(from) = next {
            let (own, more) = self.list_page(directory, from);
            let own = own.into_iter();
            names.extend(own.filter_map(|(name, shape)| Some((name.into_string().ok()?, shape))));
            next = more.map(Some);
        }
        names
    }
}
