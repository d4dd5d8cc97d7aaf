//! `warm`, `pin`, `unpin` and `evict`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tierio_fs::mountpoint;
use tierio_local::socket::Client;
use tierio_local::wire::{Action, ManageRequest, MemberFailure, Patterns, Request, Response};
use tierio_reports::text;

use super::embedded::with_any_node;
use super::progress::ProgressMeter;
use super::{connect, launch, paths, receive, send, try_connect, unexpected};
use crate::cli::{MountArgs, PathArgs};
use crate::node::NodeLifetime;
use crate::settings::Sources;

const MAX_PATTERN_BYTES: usize = 32 << 10;

pub fn run(sources: &Sources, cache_dir: PathBuf, action: Action, args: PathArgs) -> Result<()> {
    let PathArgs { paths: given, include, exclude, all_members } = args;
    let pattern_bytes: usize = include.iter().chain(&exclude).map(|it| it.len() + 1).sum();
    ensure!(
        pattern_bytes <= MAX_PATTERN_BYTES,
        "the patterns have more than 32 KiB, which is their limit"
    );
    let paths: Vec<_> = given.iter().map(|path| for_the_node(path)).collect::<Result<_>>()?;
    let settings = sources.node(cache_dir.clone(), &Default::default())?;
    if action.fetches() && try_connect(&cache_dir)?.is_none() && paths.iter().all(is_address) {
        launch::background_node(&settings, NodeLifetime::OnDemand)?;
    }
    let (patterns, access) = (
        Patterns { include, exclude },
        sources.mount(&MountArgs::default(), &settings)?.for_reading(),
    );
    let request = Request::Manage(ManageRequest { action, paths, patterns, all_members, access });
    let manage = |client: &mut Client| {
        send(client, &request)?;
        report(client, action, all_members)
    };
    match action.fetches() || all_members {
        true => manage(&mut connect(&cache_dir)?),
        false => with_any_node(&cache_dir, manage),
    }
}

fn report(client: &mut Client, action: Action, all_members: bool) -> Result<()> {
    let mut progress = action.fetches().then(ProgressMeter::new);
    let (files, bytes, members, failures) = loop {
        match receive(client)? {
            Response::Progress { done_bytes, total_bytes } => {
                progress.iter_mut().for_each(|progress| progress.show(done_bytes, total_bytes));
            }
            Response::Managed { files, bytes, members, failures } => {
                break (files, bytes, members, failures);
            }
            other => return Err(unexpected(&other)),
        }
    };
    drop(progress);
    let verb = match action {
        Action::Warm => "warmed",
        Action::Pin => "pinned",
        Action::Unpin => "unpinned",
        Action::Evict => "evicted",
    };
    let on = if all_members {
        format!(" in all, on {}", text::count(members, "member"))
    } else {
        String::new()
    };
    text::print(&format!("{verb} {}, {}{on}", text::count(files, "file"), text::size(bytes)))?;
    for MemberFailure { address, was_away, cause } in &failures {
        text::complain(&format!(
            "{address} {}: {cause}",
            if *was_away { "was away" } else { "failed" }
        ));
    }
    let left = text::count(failures.len() as u64, "member");
    ensure!(failures.is_empty(), "{left} did not finish; fix the cause and run the command again");
    Ok(())
}

fn is_url(path: &Path) -> bool {
    path.to_str().is_some_and(|text| text.contains(":/") && !text.starts_with(['/', '.']))
        && !path.exists()
}

/// Whether it names an origin, as opposed to a mount of some other node or an empty mountpoint.
fn is_address(path: &OsString) -> bool {
    let path = Path::new(path);
    let is_mounted =
        || mountpoint::all().iter().any(|it| it.is_tierio() && path.starts_with(&it.path));
    let is_filled =
        || path.is_file() || path.read_dir().is_ok_and(|mut names| names.next().is_some());
    is_url(path) || (!is_mounted() && is_filled())
}

fn for_the_node(path: &Path) -> Result<OsString> {
    Ok(if is_url(path) { path.into() } else { paths::resolve(path)?.into() })
}
