//! Whether origins answer: those that are given, and those that are mounted.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use tierio_files::check_origin;
use tierio_local::wire::{OriginCheck, Request, Response};
use tierio_origin::{Address, Environment};
use tierio_reports::text::time;

use super::{Check, CheckStatus};
use crate::commands::{connect_briefly, receive, send, unexpected};

pub fn check(cache_dir: &Path, given: &[OsString], has_node: bool) -> Vec<Check> {
    let mounted = if has_node { ask_node(cache_dir) } else { Ok(Vec::new()) };
    let mut checks = Vec::new();
    for outcome in [mounted, ask_origins(given)] {
        match outcome {
            Ok(answers) => checks.extend(answers.into_iter().map(describe)),
            Err(error) => {
                checks.push(Check::new(
                    "origin",
                    CheckStatus::Skipped,
                    format!("not tried: {error:#}"),
                ));
            }
        }
    }
    if checks.is_empty() {
        let finding = "none was tried; `tierio doctor ORIGIN` tries one that is not mounted";
        checks.push(Check::new("origin", CheckStatus::Skipped, finding));
    }
    checks
}

fn ask_node(cache_dir: &Path) -> Result<Vec<OriginCheck>> {
    let Some(mut client) = connect_briefly(cache_dir)? else { return Ok(Vec::new()) };
    send(&mut client, &Request::CheckOrigins)?;
    match receive(&mut client)? {
        Response::Origins(answers) => Ok(answers),
        other => Err(unexpected(&other)),
    }
}

fn ask_origins(given: &[OsString]) -> Result<Vec<OriginCheck>> {
    let environment = Environment::of_this_process();
    let ask = async |origin: &OsString| {
        if let Some(namespace) = Address::namespace_in(origin) {
            return OriginCheck { name: format!("kv://{namespace}"), answer: Ok(None) };
        }
        match Address::parse(origin) {
            Ok(address) => check_origin(&address, &environment).await,
            // The address is not shown, since it may hold a password.
            Err(error) => {
                OriginCheck { name: "the address".into(), answer: Err(error.to_string()) }
            }
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answers = runtime.block_on(join_all(given.iter().map(ask)));
    // Do not wait for the runtime's threads: a directory that hangs keeps one for ever.
    runtime.shutdown_background();
    Ok(answers)
}

fn describe(OriginCheck { name, answer }: OriginCheck) -> Check {
    let spell = |took: Duration| time(took.as_micros().try_into().unwrap_or(u64::MAX));
    match answer {
        Ok(Some(took)) => {
            Check::new("origin", CheckStatus::Ok, format!("{name} answers in {}", spell(took)))
        }
        Ok(None) => Check::new(
            "origin",
            CheckStatus::Skipped,
            format!("{name} names no repository to check"),
        ),
        Err(cause) => Check::from_error(
            "origin",
            &format!("{name}: {cause}"),
            "files that are not cached cannot be read, and any uploads wait",
            "check its address and the network",
        ),
    }
}
