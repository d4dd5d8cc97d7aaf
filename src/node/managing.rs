//! Answers `warm`, `pin`, `unpin` and `evict`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use tierio_files::{Revision, Selection, Tally, View};
use tierio_fs::{MountSource, mountpoint};
use tierio_local::socket::Connection;
use tierio_local::wire::{Action, ManageRequest, MemberFailure, Response};
use tierio_origin::Address;
use tierio_pool::{FleetOrder, Follower, MemberProgress};
use tierio_types::error::Error;

use super::ServingNode;
use super::requests::{PROGRESS_EVERY, while_connected};

/// Finds the files that a request is about.
struct Selecting<'a> {
    node: &'a ServingNode,
    request: &'a ManageRequest,
    selection: Selection,
    /// The names under which other members may have versions that this node has not.
    names: Vec<String>,
    /// The views of addresses, which last as long as the command.
    views: Vec<View>,
}

pub async fn manage(
    node: &Arc<ServingNode>,
    request: &ManageRequest,
    connection: &mut Connection,
) -> Result<Response> {
    let action = request.action;
    let _keeps_the_node = match action.fetches() && node.mounts().is_empty() {
        true => match node.begin_session()? {
            None => return Ok(Response::Ending),
            user => user,
        },
        false => None,
    };
    let followers = match request.all_members {
        true => {
            node.cache.pool().context("--all-members needs a node with --pool")?.followers().await?
        }
        false => Vec::new(),
    };
    let selection = Selection::new(node.cache.files.clone(), &request.patterns)?;
    let mut selecting =
        Selecting { node, request, selection, names: Vec::new(), views: Vec::new() };
    let mut unfound = None;
    for path in request.paths.iter().map(Path::new) {
        match while_connected(connection, selecting.add(path)).await? {
            // Other members may have it cached under that name.
            Err(error) if request.all_members && !action.fetches() => unfound = Some(error),
            added => added?,
        }
    }
    let Selecting { selection, names, views, .. } = selecting;
    let has_patterns = request.patterns != Default::default();
    ensure!(
        !(action.fetches() && has_patterns) || selection.total().files > 0,
        "the patterns leave no file; they match whole paths, so end a folder's with a slash"
    );

    let notes = match action.fetches() && request.all_members {
        true => selection.layer_notes().await,
        false => Vec::new(),
    };
    let (patterns, objects) = (request.patterns.clone(), selection.objects());
    let order = FleetOrder {
        action,
        patterns,
        names,
        objects,
        revisions: selection.revisions.clone(),
        notes,
    };
    let work = async {
        let tally = match action {
            Action::Warm => selection.warm().await,
            Action::Pin => selection.pin().await,
            Action::Unpin => selection.unpin().await,
            Action::Evict => selection.evict().await,
        }?;
        if let Some(pool) = node.cache.pool() {
            join_all(followers.iter().map(|follower| follower.carry_out(pool, &order))).await;
        }
        anyhow::Ok(tally)
    };
    let outcome = tokio::select! {
        tally = work => tally,
        failure = report_progress(&selection, &followers, connection) => failure,
    };
    join_all(views.iter().map(View::close)).await;
    match (summarize(outcome?, &followers), unfound) {
        (Response::Managed { files: 0, .. }, Some(error)) => Err(error),
        (summary, _) => Ok(summary),
    }
}

async fn report_progress(
    selection: &Selection,
    followers: &[Follower],
    connection: &mut Connection,
) -> Result<Tally> {
    let each_bytes = selection.total().bytes;
    loop {
        while_connected(connection, tokio::time::sleep(PROGRESS_EVERY)).await?;
        let of_followers = followers.iter().filter_map(|it| match *it.progress.lock() {
            MemberProgress::Working { done_bytes } => Some(done_bytes),
            MemberProgress::Done(_) => Some(each_bytes),
            MemberProgress::Failed(_) | MemberProgress::Away(_) => None,
        });
        let all = Vec::from_iter(
            of_followers.chain([selection.warmed_bytes()]).map(|it| it.min(each_bytes)),
        );
        let (done_bytes, total_bytes) = (all.iter().sum(), each_bytes * all.len() as u64);
        connection.send(&Response::Progress { done_bytes, total_bytes }).await?;
    }
}

fn summarize(Tally { mut files, mut bytes }: Tally, followers: &[Follower]) -> Response {
    let mut failures = Vec::new();
    for follower in followers {
        let mut fail = |was_away, cause: &str| {
            failures.push(MemberFailure {
                address: follower.address.clone(),
                was_away,
                cause: cause.into(),
            })
        };
        match &*follower.progress.lock() {
            MemberProgress::Done(tally) => {
                (files, bytes) = (files + tally.files, bytes + tally.bytes)
            }
            MemberProgress::Away(cause) => fail(true, cause),
            MemberProgress::Failed(cause) => fail(false, cause),
            MemberProgress::Working { .. } => unreachable!("its order has been carried out"),
        }
    }
    Response::Managed {
        files,
        bytes,
        members: (1 + followers.len() - failures.len()) as u64,
        failures,
    }
}

fn has_revisions(address: &Address) -> bool {
    matches!(address, Address::Hub(_) | Address::ModelScope { .. } | Address::Oci(_))
}

impl Selecting<'_> {
    async fn add(&mut self, path: &Path) -> Result<()> {
        let mounts = self.node.mounts();
        let mounts = mounts.iter().filter(|mount| !mount.has_ended());
        let inside =
            mounts.filter_map(|mount| Some((mount, path.strip_prefix(&mount.mountpoint).ok()?)));
        let Some((mount, relative)) = inside.min_by_key(|(_, it)| it.as_os_str().len()) else {
            return self.add_unmounted(path).await;
        };
        let adding = async {
            if let MountSource::Origin(files) = &*mount.files {
                files.until_uploaded(relative).await?;
            }
            let cure = "it is a KV file; delete it, or keep such files with `mount --no-evict`";
            let view = mount.files.view().context(cure)?;
            let is_cached = self.add_cached(view.name_of(relative));
            match self.selection.add_tree(view, relative).await {
                Err(Error::NotFound(_) | Error::Denied(_)) if is_cached => Ok(()),
                other => anyhow::Ok(other.map(drop)?),
            }
        };
        adding.await.with_context(|| path.display().to_string())
    }

    /// Returns whether the cache has something under the name, which counts only when files are let go.
    fn add_cached(&mut self, name: String) -> bool {
        if self.request.action.fetches() {
            return false;
        }
        self.names.push(name.clone());
        self.selection.add_cached(&name)
    }

    async fn add_unmounted(&mut self, given: &Path) -> Result<()> {
        if self.add_cached(given.display().to_string()) {
            return Ok(());
        }
        ensure!(
            Address::namespace_in(given.as_os_str()).is_none(),
            "kv:// has no origin; use `tierio kv`"
        );
        let address = Address::parse(given.as_os_str())?;
        ensure!(address != Address::HubCache, "hf:// is the whole Hub; name a repository");
        let is_directory = matches!(address, Address::Directory(_));
        let (fetches, cache_dir) = (self.request.action.fetches(), self.node.settings.cache_dir());
        let may_be_opened = match address {
            // The names of cached files lack the revision.
            _ if has_revisions(&address) => true,
            Address::Directory(_) => {
                let is_in =
                    |it: &mountpoint::Mounted| it.is_tierio() && given.starts_with(&it.path);
                fetches && !cache_dir.starts_with(given) && !mountpoint::all().iter().any(is_in)
            }
            _ => fetches,
        };
        if self.add_cached(address.to_string()) {
            return Ok(());
        } else if may_be_opened {
            // Its tag may be gone, or its origin down, and this or another member still have it pinned.
            let was_pinned =
                !fetches && self.node.cache.files.revisions.has(&address.to_string()).await;
            if !fetches {
                let (address, (top, files)) = (address.to_string(), Default::default());
                self.selection.revisions.push(Revision { address, top, files });
            }
            match self.add_address(&address).await {
                Ok(true) => return Ok(()),
                _ if was_pinned => return Ok(()),
                // The path may well be a mountpoint that is no longer mounted.
                Ok(false) | Err(Error::NotFound(_) | Error::Unavailable { .. }) if is_directory => {
                }
                Ok(false) => bail!("{address} has no files"),
                Err(error) => return Err(error).context(address.to_string()),
            }
        }
        let nor = if fetches { "an origin with files" } else { "a name that `tierio ls` shows" };
        bail!(
            "{address}: it is not in a mount of the node in {}, nor {nor}; check the path and --cache-dir",
            cache_dir.display()
        )
    }

    /// Returns whether there is anything at the address, which may be that of one file.
    async fn add_address(&mut self, address: &Address) -> Result<bool, Error> {
        let open = |address| self.node.view_opening(address, &self.request.access).open();
        let (view, path) = match (open(address.clone()).await, address.split_last()) {
            (Ok(view), _) if !view.list("".as_ref()).await?.value.is_empty() => {
                (view, Default::default())
            }
            (Err(error), _) if matches!(error, Error::Denied(_)) => return Err(error),
            (as_folder, Some((above, name))) => match open(above).await {
                Ok(view)
                    if view.lookup(&name).await?.value.is_some_and(|it| it.version().is_some()) =>
                {
                    (view, name)
                }
                _ => return as_folder.map(|_| false),
            },
            (as_folder, None) => return as_folder.map(|_| false),
        };
        let files = self.selection.add_tree(&view, &path).await?;
        if has_revisions(address) && self.request.action.fetches() {
            let (address, top) = (address.to_string(), view.name_of(&path));
            self.selection.revisions.push(Revision { address, top, files });
        }
        self.views.push(view);
        Ok(true)
    }
}
