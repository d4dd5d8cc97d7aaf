//! Checks that a mount may read a file. The bytes may have been fetched by another mount or node
//! with other credentials, so having them in the cache proves nothing.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use lru::LruCache;
use parking_lot::Mutex;
use tierio_origin::FileAt;
use tierio_types::clock;
use tierio_types::error::{Error, Result};
use tierio_types::object::ObjectId;

use super::{Catalog, Known, OUTAGE_AFTER};

const REMEMBERED_GRANTS: NonZeroUsize = NonZeroUsize::new(32_768).unwrap();

/// When the origin last let the mount read each object, and under which path.
pub struct Grants(Mutex<LruCache<ObjectId, (Instant, PathBuf)>>);

#[derive(Default)]
pub struct Damaged(Mutex<HashMap<ObjectId, Error>>);

impl Default for Grants {
    fn default() -> Self {
        Self(LruCache::new(REMEMBERED_GRANTS).into())
    }
}

impl Catalog {
    /// Records that the origin accepted a request to read the object, which was made at `asked`.
    pub fn note_readable(&self, path: &Path, object: ObjectId, asked: Instant) {
        // The grant is saved again after each TTL, since the directory's record may have been
        // pruned.
        let earlier = self.grants.0.lock().put(object, (asked, path.into()));
        if earlier.is_none_or(|earlier| earlier.0 + self.ttl < asked || earlier.1 != path) {
            self.remembered.note_readable(path, Some(object));
        }
    }

    /// Like [`Self::note_readable`], but a read from a presigned URL counts only from when the URL
    /// was signed.
    pub fn note_granted(&self, file: FileAt<'_>, asked: Instant) {
        let signed = self.link.origin.signed_at(file).unwrap_or(asked);
        self.note_readable(file.path, file.version.object, asked.min(signed));
    }

    pub fn note_refused(&self, file: FileAt<'_>) {
        self.grants.0.lock().pop(&file.version.object);
        self.remembered.note_readable(file.path, None);
    }

    /// The origin's bytes do not match their digest, so the mount refuses the file from now on.
    pub fn note_damaged(&self, file: FileAt<'_>, error: Error) {
        self.damaged.0.lock().insert(file.version.object, error);
        self.note_refused(file);
    }

    pub fn require_undamaged(&self, object: ObjectId) -> Result<()> {
        self.damaged.0.lock().get(&object).cloned().map_or(Ok(()), Err)
    }

    /// Carries a grant over to a file that has only changed its name or attributes.
    pub fn pass_grant_on(&self, old: ObjectId, path: &Path, new: ObjectId) {
        let granted = self.grants.0.lock().get(&old).map(|grant| grant.0);
        granted.into_iter().for_each(|asked| self.note_readable(path, new, asked));
    }

    /// Saves the grants under a directory whose records are gone. Nothing else would within the TTL.
    pub(super) fn save_grants_under(&self, directory: &Path) {
        let grants = self.grants.0.lock();
        for (object, (_, path)) in grants.iter().rev().filter(|(_, it)| it.1.starts_with(directory))
        {
            self.remembered.note_readable(path, Some(*object));
        }
    }

    /// Fails unless the origin lets this mount read the file. A grant counts if it was no older
    /// than the TTL at `wanted_since`. In an outage, the last answer counts.
    pub async fn require_readable(
        self: &Arc<Self>,
        file: FileAt<'_>,
        wanted_since: Instant,
    ) -> Result<()> {
        let (path, size, object) = (file.path, file.size, file.version.object);
        self.require_undamaged(object)?;
        let granted =
            self.grants.0.lock().get(&object).filter(|one| one.1 == path).map(|one| one.0);
        if size == 0 || granted.is_some_and(|asked| asked + self.ttl >= wanted_since) {
            return Ok(());
        }
        if let Some(Known { value: Some(entry), valid_until, .. }) = self.cached(path).await
            && entry.is_readable
            && entry.version() == Some(file.version)
        {
            self.note_readable(path, object, valid_until - self.ttl);
            return Ok(());
        }
        let (this, owned, version) = (self.clone(), path.to_owned(), file.version.clone());
        let asking = async move {
            let file = FileAt { path: &owned, version: &version, size };
            this.ask_if_readable(file).await.map_err(Arc::new)
        };
        let recall = || async {
            self.remembered.is_readable(path, object).await.then_some((OUTAGE_AFTER, ()))
        };
        self.or_remembered(path, asking, recall).await.map(drop)
    }

    async fn ask_if_readable(&self, file: FileAt<'_>) -> Result<Known<()>> {
        let (link, asked) = (&self.link, clock::now());
        let answer = link.ask(file.path, link.timeout, || link.origin.check_readable(file)).await;
        match answer {
            Ok(()) => self.note_granted(file, asked),
            Err(Error::Denied(_)) => self.note_refused(file),
            Err(_) => {}
        }
        answer.map(|value| Known::new(value, asked + self.ttl, 0))
    }
}
