//! One mount's view of an origin: its names and its credentials, over the node's shared cache.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tierio_link::catalog::{Catalog, Known, NamesFolder, Remembered};
use tierio_link::{Link, RequestSlots};
use tierio_local::report::OriginStats;
use tierio_local::wire::OriginCheck;
use tierio_origin::{Address, Environment, Origin, ResolvedRoot, Use};
use tierio_types::entry::{Entry, Kind, Listing};
use tierio_types::error::{Error, Result};
use tierio_types::object::ObjectId;
use tierio_types::stashed::{StashedEntry, StashedTime};

use crate::cache::FileCache;
use crate::prefetch::{DirectoryPrefetch, LoadMember, Subjects};
use crate::reader::Reader;

/// The timeout for checking an origin. Someone is waiting at a prompt, so it is short.
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);
const CHECK_GIVEN_UP_AFTER: Duration = Duration::from_secs(8);
/// A pod's metadata server comes up after the pod, and a sign-on command may take its time.
const FIRST_CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(20);
const SAVE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ViewSettings {
    pub ttl: Duration,
    pub timeout: Duration,
    pub connections: Option<usize>,
    /// Only the node's own user can see the mount.
    pub private: bool,
    pub writable: bool,
    pub scope: Scope,
}

/// Whom a view is for, if not the node's own user. An origin tells users apart by a name that they
/// only claim during an outage, so what is kept for one scope is never offered to another.
pub struct Scope(pub Option<String>);

impl Scope {
    /// No unscoped name begins with a line break.
    fn qualify(&self, name: &str) -> String {
        self.0.as_ref().map_or_else(|| name.into(), |scope| format!("\n{scope:?} {name}"))
    }
}

pub struct View {
    pub cache: Arc<FileCache>,
    pub link: Arc<Link>,
    pub catalog: Arc<Catalog>,
    pub(crate) subjects: Arc<Subjects>,
    directories: DirectoryPrefetch,
    kernel_read_ahead_bytes: AtomicUsize,
    opened_with: (Address, Environment, Use),
    scope: Scope,
    /// Why the origin could not be reached, if the view was opened from remembered names.
    pub outage_at_start: Option<Error>,
    /// The commit or manifest that the view shows, even if its branch has moved since.
    commit: Option<String>,
    pub root: Entry,
    /// The time that is shown for whatever has none at the origin.
    pub opened_at: DateTime<Utc>,
}

/// What a view found when it was opened, which holds for as long as its mount lasts.
#[derive(Serialize, Deserialize)]
pub struct ViewRoot {
    commit: Option<String>,
    directory: Option<ResolvedRoot>,
    entry: StashedEntry,
    opened_at: StashedTime,
}

/// What a view is opened from.
pub struct ViewOpening {
    pub cache: Arc<FileCache>,
    pub address: Address,
    pub environment: Environment,
    pub settings: ViewSettings,
}

impl ViewOpening {
    fn usage(&self) -> Use {
        Use { private: self.settings.private, writable: self.settings.writable }
    }

    async fn connect(&self, commit: Option<&str>) -> Result<Arc<Link>> {
        let actual = commit.map_or_else(|| self.address.clone(), |it| self.address.at_commit(it));
        let layers = self.cache.folder("layers");
        Ok(self
            .link_to(tierio_origin::open(&actual, &self.environment, self.usage(), &layers).await?))
    }

    fn link_to(&self, origin: Box<dyn Origin>) -> Arc<Link> {
        let slots =
            RequestSlots::new(self.settings.connections, self.cache.memory.capacity_blocks());
        Arc::new(Link::new(self.address.to_string(), origin, slots, self.settings.timeout))
    }

    fn folder(&self, identity: &str) -> NamesFolder {
        NamesFolder::of(&self.cache.names_dir(), &self.settings.scope.qualify(identity))
    }

    /// Opens the view of a new mount, after checking that the origin lets it in.
    pub async fn open(self) -> Result<View> {
        let (mut link, root_path) = (self.connect(None).await?, Path::new(""));
        if self.settings.writable && !link.is_writable() {
            let cause =
                "only directories, s3://, gs:// and az:// can be written; leave --write out";
            return Err(Error::Invalid(cause.into()));
        }
        let (folder, address) = (self.folder(&link.origin.identity()), &self.address);
        let mut checked = check(&link, CHECK_TIMEOUT).await;
        if checked.as_ref().is_err_and(Error::is_outage) && folder.is_empty().await {
            if link.origin.awaits_credentials() {
                checked = check(&link, FIRST_CREDENTIALS_TIMEOUT).await;
            } else if let Some(anyone) = link.origin.anonymous_identity() {
                // In format 1, a machine without a role keeps its names under this identity.
                folder.copy_from(self.folder(&anyone)).await;
            }
        }
        let is_unmounted =
            |error: &Error| matches!((address, error), (Address::Directory(_), Error::NotFound(_)));
        let (commit, outage_at_start) = match checked {
            Ok(()) => (link.origin.commit(), None),
            Err(error) if error.is_outage() || is_unmounted(&error) => {
                // A branch may have moved when the origin is back, and a mount never mixes commits.
                let commit = folder.last_commit().await;
                if commit.is_some() {
                    link = self.connect(commit.as_deref()).await?;
                }
                (commit, Some(error))
            }
            Err(error) => {
                if matches!(error, Error::Denied(_)) {
                    folder.erase().await;
                }
                return Err(error);
            }
        };
        let unless_opened = link.stop.clone().drop_guard();
        let remembered = Remembered::start(folder, commit.clone(), link.stop.clone());
        if let Some(error) = &outage_at_start
            && remembered.entry(root_path).await.is_none()
        {
            let cure = match address {
                Address::Directory(_) => {
                    "give a directory, or a URL such as s3://BUCKET or hf://OWNER/NAME"
                }
                _ => "check its address and the network",
            };
            return Err(Error::unavailable(format!("{error}; {cure}")));
        }
        let catalog = Catalog::new(link.clone(), self.settings.ttl, remembered);
        let root = catalog.lookup(root_path).await?.value;
        let root = root.ok_or_else(|| Error::NotFound("it has just been removed".into()))?;
        unless_opened.disarm();
        let (entry, opened_at) = ((&root).into(), Utc::now().into());
        let root = ViewRoot { commit, directory: None, entry, opened_at };
        Ok(self.finish(link, catalog, root, outage_at_start))
    }

    /// Opens the view of a mount that an earlier process served. It asks the origin nothing, since
    /// programs are waiting and the mount must go on whatever the answer.
    pub async fn resume(self, root: ViewRoot) -> Result<View> {
        let link = match (&self.address, root.directory.clone()) {
            (Address::Directory(path), Some(resolved)) => {
                self.link_to(tierio_origin::reopen_directory(path, resolved, self.usage()))
            }
            _ => self.connect(root.commit.as_deref()).await?,
        };
        // The names are kept under the branch or tag, where the next mount looks for them.
        let as_given = match root.commit {
            Some(_) => self.connect(None).await?,
            None => link.clone(),
        };
        let folder = self.folder(&as_given.origin.identity());
        let remembered = Remembered::start(folder, root.commit.clone(), link.stop.clone());
        let catalog = Catalog::new(link.clone(), self.settings.ttl, remembered);
        Ok(self.finish(link, catalog, root, None))
    }

    fn finish(
        self,
        link: Arc<Link>,
        catalog: Arc<Catalog>,
        ViewRoot { commit, entry, opened_at, .. }: ViewRoot,
        outage_at_start: Option<Error>,
    ) -> View {
        let usage = self.usage();
        View {
            directories: DirectoryPrefetch::start(self.cache.clone(), catalog.clone()),
            cache: self.cache,
            link,
            catalog,
            subjects: Subjects::new(),
            kernel_read_ahead_bytes: AtomicUsize::new(0),
            opened_with: (self.address, self.environment, usage),
            scope: self.settings.scope,
            outage_at_start,
            commit,
            root: entry.into(),
            opened_at: opened_at.into(),
        }
    }
}

impl View {
    /// What [`ViewOpening::resume`] needs.
    pub fn describe_root(&self) -> ViewRoot {
        let (entry, opened_at) = ((&self.root).into(), self.opened_at.into());
        let (commit, directory) = (self.commit.clone(), self.link.origin.resolved_root());
        ViewRoot { commit, directory, entry, opened_at }
    }

    /// Fails if [`ViewOpening::resume`] would, as when a file with credentials has gone.
    pub async fn check_resumable(&self) -> Result<()> {
        match &self.opened_with {
            (Address::Directory(_), ..) => Ok(()),
            (address, environment, usage) => {
                tierio_origin::open(address, environment, *usage, Path::new("")).await.map(drop)
            }
        }
    }

    /// As [`check_origin`], with the view's own credentials.
    pub async fn check(&self) -> OriginCheck {
        let (address, environment, usage) = &self.opened_with;
        check_as(address, environment, *usage).await
    }

    /// Ends the view's requests, and stores what it has learnt of names and loads.
    pub async fn close(&self) {
        let _ =
            tokio::time::timeout(SAVE_TIMEOUT, self.cache.loads.save_orders(self.link.id)).await;
        self.link.stop.cancel();
        let _ = tokio::time::timeout(SAVE_TIMEOUT, self.catalog.remembered.save()).await;
    }

    /// `path` is relative to the root, and has no links on its way.
    pub async fn lookup(&self, path: &Path) -> Result<Known<Option<Entry>>> {
        self.catalog.lookup(path).await
    }

    pub async fn list(&self, path: &Path) -> Result<Known<Arc<Listing>>> {
        self.catalog.list(path).await
    }

    /// Tells the catalog that this mount has changed `path` to `entry` at the origin.
    pub async fn note_change(&self, path: &Path, entry: Option<Entry>) {
        let catalog = &self.catalog;
        let old = catalog.cached(path).await.and_then(|known| known.value);
        // A file's hard links share its link count and times, so their entries are outdated too.
        let has_names =
            |it: &Entry| it.kind != Kind::Directory && it.details.is_some_and(|it| it.links > 1);
        if old.iter().chain(&entry).any(has_names) {
            catalog.outdate_all();
        }
        let replaced = old.filter(|old| Some(&old.kind) != entry.as_ref().map(|new| &new.kind));
        let is_there = entry.is_some();
        catalog.note(path, entry).await;
        // Nothing will ask for the old version again, so its room is freed for other files.
        if let Some(old) = replaced.as_ref().and_then(Entry::version) {
            self.cache.local.evict_if_unused(old.object).await;
        }
        if self.link.is_file_system() {
            path.parent().into_iter().for_each(|parent| catalog.outdate(parent));
        } else if is_there {
            for above in path.ancestors().skip(1).filter(|above| above.parent().is_some()) {
                catalog.note_implied_directory(above).await;
            }
        }
    }

    /// As [`Self::note_change`], for a rename or removal whose outcome only the origin knows.
    pub async fn learn_of_move(&self, paths: &[&Path], is_directory: bool) {
        if is_directory {
            self.catalog.forget_trees(paths).await;
        }
        for path in paths {
            match self.link.stat(path).await {
                Ok(entry) => self.note_change(path, entry).await,
                Err(_) => self.catalog.note_unknown(path).await,
            }
        }
    }

    /// In a Hugging Face cache only the links say which blobs are one model's shards.
    pub fn note_link_followed(&self, link: &Path, target: &Path) {
        self.subjects.note_link(link, target);
    }

    /// Opens a file for a program. `entry` is what this view found at `path`.
    pub fn open_file(&self, path: &Path, entry: &Entry) -> Result<Reader> {
        self.directories.note_open(path, entry.size);
        self.reader(path, entry)
    }

    /// As [`Self::open_file`], for the node's own use, which says nothing of what comes next.
    pub fn reader(&self, path: &Path, entry: &Entry) -> Result<Reader> {
        let member = LoadMember::join(self, path, entry)?;
        let known_as = self.subjects.known_as(path);
        let meter = self.cache.load_log.meter(&self.link, known_as.parent().unwrap_or(path));
        Ok(Reader::new(self.cache.clone(), member, meter))
    }

    /// Reads within this reach of a header do not show that a program wants more.
    pub fn note_kernel_read_ahead(&self, bytes: usize) {
        self.kernel_read_ahead_bytes.store(bytes, Ordering::Relaxed);
    }

    pub(crate) fn kernel_read_ahead_bytes(&self) -> usize {
        self.kernel_read_ahead_bytes.load(Ordering::Relaxed)
    }

    /// The name under which the file at `path` is cached.
    pub fn name_of(&self, path: &Path) -> String {
        self.link.origin.name_of(path)
    }

    /// Only the node's own user can see the mount.
    pub fn is_private(&self) -> bool {
        self.opened_with.2.private
    }

    /// For a view of the whole Hub, where to keep what programs write to it. Mounts with other
    /// credentials have other folders.
    pub fn folder_for_own_files(&self) -> Option<PathBuf> {
        let identity = || self.scope.qualify(&self.link.origin.identity());
        let name = || ObjectId::of(&[identity().as_bytes()]).to_string();
        (self.opened_with.0 == Address::HubCache).then(|| self.cache.folder("hub").join(name()))
    }

    /// Views with the same home may take over each other's pending uploads.
    pub fn home(&self) -> String {
        self.scope.qualify(&self.link.origin.home())
    }

    pub fn stats(&self) -> OriginStats {
        self.link.stats()
    }
}

/// Asks whether the origin is there and lets us in.
pub async fn check_origin(address: &Address, environment: &Environment) -> OriginCheck {
    check_as(address, environment, Use { private: true, writable: false }).await
}

/// Checks over a new link, since one that is in use may have cached the answer.
async fn check_as(address: &Address, environment: &Environment, usage: Use) -> OriginCheck {
    let checking = async {
        let origin = tierio_origin::open(address, environment, usage, Path::new("")).await?;
        let link =
            Link::new(address.to_string(), origin, RequestSlots::new(Some(1), 1), CHECK_TIMEOUT);
        let asked = Instant::now();
        check(&link, CHECK_TIMEOUT).await?;
        Ok((*address != Address::HubCache).then(|| asked.elapsed()))
    };
    let answer = tokio::time::timeout(CHECK_GIVEN_UP_AFTER, checking).await;
    let answer = answer.unwrap_or(Err(Error::Stalled(CHECK_GIVEN_UP_AFTER)));
    OriginCheck { name: address.to_string(), answer: answer.map_err(|error| error.to_string()) }
}

async fn check(link: &Link, limit: Duration) -> Result<()> {
    link.ask(Path::new(""), limit, || link.origin.check()).await
}

impl Drop for View {
    fn drop(&mut self) {
        self.link.stop.cancel();
    }
}
