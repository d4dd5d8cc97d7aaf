//! Making, removing and renaming the directories of KV files, and keeping them for the next mount.

use std::io;

use rustix::io::Errno;
use tierio_folders::directory_log::{DirectoryChange, DirectoryLog};
use tierio_folders::folders::{join, split};
use tierio_pool::kv::{DIRECTORIES, marker_of};
use tierio_staging::blocking;
use tierio_types::entry::Access;
use tierio_types::error::{Error, Result};

use super::NamespaceFiles;
use super::changes::disk_error;
use crate::store::{Shape, Stat};

/// The limit on a namespace's directories. vLLM makes up to a million for each rank.
const MAX_DIRECTORIES: usize = 1 << 24;

impl NamespaceFiles {
    pub(super) fn touch_parent_of(&self, path: &str) {
        self.kv.index().mounted_mut(self.namespace).folders.touch_parent_of(path);
    }

    pub(super) async fn make_directory(&self, path: &str, access: Access) -> Result<Stat> {
        let attributes = {
            let mut index = self.kv.index();
            if self.stat_in(&index, path).is_some() {
                return Err(Errno::EXIST.into());
            }
            let folders = &mut index.mounted_mut(self.namespace).folders;
            if folders.count() >= MAX_DIRECTORIES {
                let cause = format!("the namespace has {MAX_DIRECTORIES} directories, its limit");
                return Err(Error::refused(Errno::NOSPC, cause));
            }
            folders.touch_parent_of(path);
            let folder = folders.get_or_add(path);
            (folder.is_made, folder.attributes.access) = (true, access);
            folder.attributes
        };
        if self.replicated.pool().is_some() {
            self.replicated.announce(vec![marker_of(&self.name, path)]).await;
        }
        self.save_access(vec![path.into()]).await;
        Ok(Stat::new(Shape::Directory, 0, attributes, 0))
    }

    pub(super) async fn make_like_parent(&self, path: &str) -> Result<Stat> {
        let access = self.kv.index().mounted(self.namespace).folders.access_of(path);
        self.make_directory(path, access).await
    }

    pub(super) async fn remove_directory(&self, path: &str) -> Result<()> {
        if self.replicated.pool().is_some() {
            if !self.list_pool(path).await.is_empty() {
                return Err(Errno::NOTEMPTY.into());
            }
            let marker = marker_of(&self.name, path);
            if self.replicated.delete_in_pool(DIRECTORIES, &[&marker]).await.map_err(disk_error)?
                == [true]
            {
                self.kv.index().mounted_mut(self.namespace).folders.get_or_add(path);
            }
        }
        {
            let mut index = self.kv.index();
            let folders = &mut index.mounted_mut(self.namespace).folders;
            let folder = folders.get_mut(path).ok_or(Errno::NOENT)?;
            if !folder.is_empty() {
                return Err(Errno::NOTEMPTY.into());
            }
            folder.is_made = false;
            folders.touch_parent_of(path);
            folders.prune(path);
        }
        self.save_access(vec![path.into()]).await;
        Ok(())
    }

    /// Renames a directory key by key. It is logged first, so a crash half way is made good.
    pub(super) async fn rename_directory(
        &self,
        from: &str,
        to: &str,
        may_replace: bool,
    ) -> Result<()> {
        let (directories, files) = self.walk(from).await;
        for path in directories.iter().chain(&files) {
            self.check_name(format!("{to}{}", &path[from.len()..]).as_ref())?;
        }
        match self.stat_anywhere(to).await {
            Some(_) if may_replace => self.remove_directory(to).await?,
            Some(_) => return Err(Errno::EXIST.into()),
            None => {}
        }
        let logged = self
            .log(|_| vec![DirectoryChange::Rename { from: from.into(), to: Some(to.into()) }])
            .await;
        // A failure to log matters only with a disk, since otherwise a crash leaves no keys.
        if self.kv.has_disk() {
            logged?;
        }
        self.move_tree(from, to, (directories, files)).await
    }

    /// The directories, each before those in it, and the files.
    async fn walk(&self, top: &str) -> (Vec<String>, Vec<String>) {
        let (mut directories, mut files, mut done) = (vec![top.to_owned()], Vec::new(), 0);
        while let Some(directory) = directories.get(done).cloned() {
            let mut next = Some(None);
            while let Some(page) = next {
                let (names, more) = self.list(&directory, page).await;
                for (name, shape) in names {
                    let found =
                        if shape == Shape::Directory { &mut directories } else { &mut files };
                    found.push(join(&directory, &name.to_string_lossy()));
                }
                next = more.map(Some);
            }
            done += 1;
        }
        (directories, files)
    }

    async fn move_tree(
        &self,
        from: &str,
        to: &str,
        (directories, files): (Vec<String>, Vec<String>),
    ) -> Result<()> {
        let moved = |path: &str| format!("{to}{}", &path[from.len()..]);
        let unless = |outcome: Result<()>, expected: &[Errno]| match outcome {
            Err(Error::Refused { errno, .. }) if expected.contains(&errno) => Ok(()),
            other => other,
        };
        let moving = async {
            for directory in &directories {
                let access =
                    self.kv.index().mounted_mut(self.namespace).folders.access_of(directory);
                unless(
                    self.make_directory(&moved(directory), access).await.map(drop),
                    &[Errno::EXIST],
                )?;
            }
            for file in &files {
                let (to, before) = (moved(file), self.query_versions(&moved(file)).await);
                // The file may have been evicted.
                unless(self.rename_file(file, &to, true, &before).await, &[Errno::NOENT])?;
            }
            for directory in directories.iter().rev() {
                // Others may have put keys there meanwhile.
                unless(self.remove_directory(directory).await, &[Errno::NOENT, Errno::NOTEMPTY])?;
            }
            Ok(())
        };
        let outcome = moving.await;
        let _a_second_completion_finds_nothing =
            self.log(|_| vec![DirectoryChange::Rename { from: from.into(), to: None }]).await;
        outcome
    }

    async fn log(
        &self,
        entries: impl FnOnce(&DirectoryLog) -> Vec<DirectoryChange>,
    ) -> io::Result<()> {
        let log = self.kv.index().mounted_mut(self.namespace).log.clone();
        let mut log = log.lock().await;
        let log = log.as_mut().expect("a mount reads it first");
        match entries(log) {
            entries if entries.is_empty() => Ok(()),
            entries => blocking(|| log.append(&entries)).await,
        }
    }

    /// Saves a directory's new owner or mode, and that of its subdirectories, which may now differ.
    pub(super) async fn save_access_around(&self, path: &str) {
        let mut paths = vec![path.to_owned()];
        if let Some(folder) = self.kv.index().mounted_mut(self.namespace).folders.get(path) {
            paths.extend(folder.subfolders.iter().map(|name| join(path, name)));
        }
        self.save_access(paths).await;
    }

    async fn save_access(&self, paths: Vec<String>) {
        let changes = |log: &DirectoryLog| {
            let index = self.kv.index();
            let folders = &index.mounted(self.namespace).folders;
            let change = |path: String| {
                let differs =
                    |own: &Access| path.is_empty() || *own != folders.access_of(split(&path).0);
                let access =
                    folders.get(&path).map(|folder| folder.attributes.access).filter(differs);
                (log.directories.get(&path) != access.as_ref())
                    .then_some(DirectoryChange::Directory { path, access })
            };
            paths.into_iter().filter_map(change).collect()
        };
        if let Err(error) = self.log(changes).await {
            tracing::warn!(namespace = ?self.name, "the next mount will not know a directory's owner and mode: {error}");
        }
    }

    /// Reads the directory log and completes its renames. The namespace's first mount does this,
    /// and others wait until it has read the log.
    pub(super) async fn restore_directories(&self) -> Result<()> {
        let shared = self.kv.index().mounted_mut(self.namespace).log.clone();
        let mut slot = shared.lock().await;
        if slot.is_some() {
            return Ok(());
        }
        let log = slot.insert(match blocking(|| DirectoryLog::read(self.kv.folder(), &self.name)).await {
            Err(error) if error.kind() != io::ErrorKind::Unsupported => {
                tracing::warn!(namespace = ?self.name, "going on without its directories' owners and modes: {error}");
                DirectoryLog::default()
            }
            log => log?,
        });
        self.kv.index().mounted_mut(self.namespace).folders.restore(&log.directories);
        let renames = log.renames.clone();
        drop(slot);
        for (from, to) in renames {
            self.move_tree(&from, &to, self.walk(&from).await).await?;
        }
        Ok(())
    }
}
