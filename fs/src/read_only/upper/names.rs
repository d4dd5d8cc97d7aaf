//! What a name means with the upper layer over the origin, and how programs change that.

use std::fs::Metadata;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use tierio_files::View;
use tierio_types::entry::{Entry, Kind, Listing};
use tierio_types::error::{Error, Result};
use tierio_types::object::BLOCK_BYTES;

use super::Upper;
use super::files::access_of;
use super::folder::is_whiteout;

/// The least time for which a removal, or a ref that a program has written, hides the origin's name.
/// After that the Hub knows better. A removal has to last only until its program has made the name
/// anew, and a ref would otherwise stay behind its branch for good.
const HIDES_FOR: Duration = Duration::from_secs(60);

pub enum Merged {
    Absent,
    /// Anything of the origin's, or a directory or link of the upper layer.
    Entry(Entry),
    UpperFile(Metadata),
}

#[derive(Clone, Copy)]
pub struct Overlay<'a> {
    pub upper: &'a Upper,
    pub view: &'a View,
}

impl Overlay<'_> {
    fn hides_origin(&self, path: &Path, own: &Metadata) -> bool {
        let is_ref = !own.is_dir() && path.iter().nth(1).is_some_and(|section| section == "refs");
        let age = own.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
        !(is_ref || is_whiteout(own)) || age < HIDES_FOR.max(self.view.catalog.ttl)
    }

    fn shown(&self, path: &Path, own: Metadata) -> Result<Merged> {
        let kind = match own.file_type() {
            kind if kind.is_file() => return Ok(Merged::UpperFile(own)),
            kind if kind.is_symlink() => Kind::Symlink(self.upper.folder.read_link(path)?.into()),
            kind if kind.is_dir() => Kind::Directory,
            _ => return Ok(Merged::Absent),
        };
        let (size, access) = (if own.is_dir() { 0 } else { own.len() }, Some(access_of(&own)));
        let modified = own.modified().ok().map(Into::into);
        Ok(Merged::Entry(Entry { kind, size, access, modified, ..Entry::directory() }))
    }

    /// What the mount's token may not see is absent, so that a program can fetch it with its own.
    async fn at_origin(&self, path: &Path) -> Result<(Duration, Option<Entry>)> {
        match self.view.lookup(path).await {
            Err(Error::Denied(cause)) => {
                tracing::warn!("{} is shown as absent: {cause}", self.view.name_of(path));
                self.remember_empty(path.parent().unwrap_or(path));
                Ok((self.view.catalog.ttl, None))
            }
            known => known.map(|known| (known.time_left(), known.value)),
        }
    }

    /// Lets a program use its own download of a gated model while the Hub is down.
    fn remember_empty(&self, directory: &Path) {
        self.view.catalog.note_new_directory(directory);
    }

    /// Also gives for how long the kernel may keep the answer.
    pub async fn look_up(&self, path: &Path) -> Result<(Duration, Merged)> {
        let own = match self.upper.folder.stat(path)? {
            Some(own) if self.hides_origin(path, &own) => {
                return Ok((Duration::ZERO, self.shown(path, own)?));
            }
            own => own,
        };
        Ok(match (self.at_origin(path).await?, own) {
            ((ttl, Some(entry)), _) => (ttl, Merged::Entry(entry)),
            (_, Some(own)) => (Duration::ZERO, self.shown(path, own)?),
            ((ttl, None), None) => (ttl, Merged::Absent),
        })
    }

    /// The upper layer's names are partial entries, for [`Self::own`] to fill in.
    pub async fn list(&self, directory: &Path) -> Result<(Duration, Listing)> {
        let (ttl, mut listing) = match self.view.list(directory).await {
            Err(Error::Denied(_)) => {
                self.remember_empty(directory);
                Default::default()
            }
            known => known.map(|known| (known.time_left(), Listing::clone(&known.value)))?,
        };
        for name in self.upper.folder.names_in(directory)? {
            let path = directory.join(&name);
            let counts =
                |own: &Metadata| self.hides_origin(&path, own) || !listing.contains_key(&name);
            match self.upper.folder.stat(&path)?.filter(counts) {
                Some(own) if is_whiteout(&own) => listing.remove(&name),
                Some(_) => listing.insert(name, Entry { is_partial: true, ..Entry::directory() }),
                None => None,
            };
        }
        Ok((ttl, listing))
    }

    pub fn own(&self, path: &Path) -> Result<Merged> {
        self.upper.folder.stat(path)?.map_or(Ok(Merged::Absent), |own| self.shown(path, own))
    }

    pub fn create(&self, path: &Path, mode: u32) -> Result<()> {
        Ok(self.upper.folder.create(path, mode).map(drop)?)
    }

    pub fn make_directory(&self, path: &Path, mode: u32) -> Result<()> {
        Ok(self.upper.folder.make_directory(path, mode)?)
    }

    pub fn set_directory_mode(&self, path: &Path, mode: u32) -> Result<()> {
        Ok(self.upper.folder.set_directory_mode(path, mode)?)
    }

    pub fn make_symlink(&self, path: &Path, target: &Path) -> Result<()> {
        Ok(self.upper.folder.make_symlink(path, target)?)
    }

    pub async fn sync_directory(&self, path: &Path) -> Result<()> {
        let (folder, path) = (self.upper.folder.clone(), path.to_owned());
        Ok(tierio_io::on_thread(move || folder.sync_directory(&path)).await?)
    }

    pub async fn remove(&self, path: &Path, is_directory: bool) -> Result<()> {
        if is_directory && !self.list(path).await?.1.is_empty() {
            return Err(Errno::NOTEMPTY.into());
        }
        let is_at_origin = self.at_origin(path).await?.1.is_some();
        self.upper.folder.remove(path)?;
        if is_at_origin {
            self.upper.folder.make_whiteout(path)?;
        }
        Ok(())
    }

    /// Only the upper layer's files and links can be renamed. On `EXDEV`, `mv` and `shutil` copy.
    pub async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let own = match self.look_up(from).await?.1 {
            Merged::UpperFile(own) => Some(own),
            Merged::Entry(Entry { kind: Kind::Symlink(_), .. }) => None,
            Merged::Entry(_) => return Err(Errno::XDEV.into()),
            Merged::Absent => return Err(Errno::NOENT.into()),
        };
        let is_at_origin = self.at_origin(from).await?.1.is_some();
        self.upper.folder.rename(from, to)?;
        own.iter().for_each(|own| self.upper.files.note_path(own, to));
        if is_at_origin {
            self.upper.folder.make_whiteout(from)?;
        }
        Ok(())
    }

    /// Copies a small file of the origin's into the upper layer, where it can be changed.
    pub async fn copy_up(&self, path: &Path, entry: &Entry) -> Result<()> {
        if entry.size > BLOCK_BYTES as u64 {
            let cause =
                "a file of the Hub's over 1 MiB cannot be changed in place; replace it instead";
            return Err(Error::refused(Errno::ROFS, cause));
        }
        let pieces = self.view.reader(path, entry)?.read(0, BLOCK_BYTES).await?;
        let folder = &self.upper.folder;
        if folder.stat(path)?.is_some_and(|own| self.hides_origin(path, &own)) {
            return Ok(());
        }
        // It is written elsewhere first, so that neither a reader nor a crash finds half of it.
        let staged = Path::new(&format!(".tierio-{:016x}.part", fastrand::u64(..))).to_owned();
        let mut file = folder.create(&staged, 0o644)?;
        let written = pieces.iter().try_for_each(|piece| file.write_all(piece));
        let placed =
            written.and_then(|()| file.sync_data()).and_then(|()| folder.rename(&staged, path));
        Ok(placed.inspect_err(|_| drop(folder.remove(&staged)))?)
    }
}
