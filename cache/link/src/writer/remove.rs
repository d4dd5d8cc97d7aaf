//! Removes a file.
//!
//! A bucket's delete always names the version. It may be retried through an outage, or reach the
//! server after its sender has timed out or crashed, and by then the name may be a newer file's.

use std::path::Path;

use rustix::io::Errno;
use tierio_origin::sink::Observed;
use tierio_types::entry::{Entry, Kind};
use tierio_types::error::{Error, Result};

use super::{Expected, OriginWriter};

/// A removal gives up on a file that is replaced this often before the delete arrives.
const MAX_VERSIONS: usize = 8;

impl OriginWriter {
    /// Removes whatever file is at `path`. `cached` saves a request if it is still the version there.
    pub async fn remove_file(&self, path: &Path, cached: Option<Entry>) -> Result<()> {
        if self.link.is_file_system() {
            return self.remove(path, false).await;
        }
        if let Some(cached) = cached.filter(|it| it.version().is_some())
            && self.remove_version(path, &Observed::of(cached)).await?
        {
            return Ok(());
        }
        self.remove_present(path, None).await
    }

    /// Removes the file at `path`, but fails with `EBUSY` for one that somebody else has written.
    pub async fn remove_expected(&self, path: &Path, expected: &Expected) -> Result<()> {
        self.remove_present(path, Some(expected)).await
    }

    async fn remove_present(&self, path: &Path, expected: Option<&Expected>) -> Result<()> {
        for _ in 0..MAX_VERSIONS {
            let Some(found) = self.look(path).await? else { return Ok(()) };
            if let Some(expected) = expected
                && !self.is_expected(path, &found, expected).await?
            {
                let cause = "somebody else has written it since it was removed here";
                return Err(Error::refused(Errno::BUSY, cause));
            }
            // If a directory has taken the name, the file has gone.
            if found.entry.kind == Kind::Directory || self.remove_version(path, &found).await? {
                return Ok(());
            }
        }
        Err(Error::refused(Errno::BUSY, "somebody else keeps replacing it"))
    }

    /// Returns false if a bucket no longer has that version. A file system cannot tell.
    pub(super) async fn remove_version(&self, path: &Path, known: &Observed) -> Result<bool> {
        let Some(store) = self.link.sink()?.object_store() else {
            return self.remove(path, false).await.map(|()| true);
        };
        match self.ask(path, || store.delete(path, known)).await {
            Err(Error::Changed) => Ok(false),
            other => other.map(|()| true),
        }
    }
}
