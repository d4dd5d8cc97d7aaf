//! The directories of a mounted namespace: those that its keys imply, and those that were made.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use chrono::Utc;
use tierio_policy::Slot;
use tierio_types::attributes::Attributes;
use tierio_types::entry::Access;

pub struct Folder {
    pub files: BTreeSet<Slot>,
    pub subfolders: BTreeSet<Box<str>>,
    /// The directory was made or changed through a mount, so it stays when its last key has gone.
    pub is_made: bool,
    pub attributes: Attributes,
}

impl Folder {
    fn new(access: Access) -> Self {
        let (files, subfolders) = Default::default();
        let attributes = Attributes::at(Utc::now(), access);
        Self { files, subfolders, is_made: false, attributes }
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.subfolders.is_empty()
    }
}

/// The directories by path. The root's path is empty.
pub struct Folders(HashMap<Box<str>, Folder>);

/// Splits a path into its directory and its name.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub fn join(directory: &str, name: &str) -> String {
    if directory.is_empty() { name.into() } else { format!("{directory}/{name}") }
}

impl Default for Folders {
    fn default() -> Self {
        Self([("".into(), Folder { is_made: true, ..Folder::new(Access::own(0o755)) })].into())
    }
}

impl Folders {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, path: &str) -> Option<&Folder> {
        self.0.get(path)
    }

    pub fn get_mut(&mut self, path: &str) -> Option<&mut Folder> {
        self.0.get_mut(path)
    }

    /// The directory's owner and mode, or those of its nearest ancestor if it does not exist.
    pub fn access_of(&self, mut path: &str) -> Access {
        loop {
            match self.get(path) {
                Some(folder) => return folder.attributes.access,
                None => path = split(path).0,
            }
        }
    }

    /// Finds the directory, or adds it with any missing ancestors.
    pub fn get_or_add(&mut self, path: &str) -> &mut Folder {
        let access = self.access_of(path);
        let (mut missing, mut child) = (Some(path), None);
        while let Some(path) = missing {
            let (parent, name) = split(path);
            missing = (!self.0.contains_key(path)).then_some(parent);
            if missing.is_some() {
                self.0.insert(path.into(), Folder::new(access));
            }
            if let Some(child) = child.replace(name) {
                self.0.get_mut(path).expect("it is there by now").subfolders.insert(child.into());
            }
        }
        self.0.get_mut(path).expect("it is there by now")
    }

    /// Makes these directories, and gives each one's owner and mode to all under it that have none
    /// here.
    pub fn restore(&mut self, saved: &BTreeMap<String, Access>) {
        saved.keys().for_each(|path| self.get_or_add(path).is_made = true);
        for (path, folder) in &mut self.0 {
            let mut upwards = std::iter::successors(Some(&**path), |path| {
                (!path.is_empty()).then(|| split(path).0)
            });
            upwards
                .find_map(|path| saved.get(path))
                .into_iter()
                .for_each(|access| folder.attributes.access = *access);
        }
    }

    /// Notes a change through a mount in the path's directory, which then stays even if empty.
    pub fn touch_parent_of(&mut self, path: &str) {
        let parent = self.get_or_add(split(path).0);
        parent.is_made = true;
        parent.attributes.note_modified();
    }

    pub fn add_file(&mut self, path: &str, slot: Slot) {
        self.get_or_add(split(path).0).files.insert(slot);
    }

    pub fn remove_file(&mut self, path: &str, slot: Slot) {
        let parent = split(path).0;
        self.get_mut(parent).map(|folder| folder.files.remove(&slot));
        self.prune(parent);
    }

    /// Removes the directory and those above it, as far as nothing keeps them.
    pub fn prune(&mut self, mut path: &str) {
        while self.get(path).is_some_and(|folder| folder.is_empty() && !folder.is_made) {
            self.0.remove(path);
            let (parent, name) = split(path);
            self.get_mut(parent).map(|folder| folder.subfolders.remove(name));
            path = parent;
        }
    }
}
