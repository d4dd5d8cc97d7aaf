//! `doctor`: finds what the machine, the origins and the pool lack, what that costs, and the cure.
//!
//! Each submodule returns a list of [`Check`]s. They try the real thing where they can, such as a
//! mount or a ring, because versions and permissions alone mislead in containers. A running node is
//! asked first, since its limits may differ from this command's. Start with [`run`].

mod fabrics;
mod loads;
mod machine;
mod node;
mod origins;
mod settings;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use tierio_reports::text::{count, print, printable, wrapped};

use super::{running_settings, stats};
use crate::settings::{NodeSettings, Sources};
pub use node::troubles;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum CheckStatus {
    Ok,
    /// There is nothing to check, or nothing that needs it.
    Skipped,
    /// The thing checked works, but worse than it could.
    Warning,
    Failed,
}

/// One finding. The fields' names are public through `--json`.
#[derive(Serialize)]
pub struct Check {
    check: &'static str,
    status: CheckStatus,
    pub finding: String,
    cost: Option<String>,
    cure: Option<String>,
}

impl Check {
    fn new(check: &'static str, status: CheckStatus, finding: impl Into<String>) -> Self {
        Self { check, status, finding: finding.into(), cost: None, cure: None }
    }

    fn costs(self, cost: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { cost: Some(cost.into()), cure: Some(cure.into()), ..self }
    }

    /// Makes a failed check from an error. Our errors end in their cure, after a semicolon, if they
    /// know one.
    fn from_error(check: &'static str, error: &str, cost: &str, usual_cure: &str) -> Self {
        let (finding, cure) = error.rsplit_once("; ").unwrap_or((error, usual_cure));
        Self::new(check, CheckStatus::Failed, finding).costs(cost, cure)
    }

    fn describe(&self) -> String {
        let status = match self.status {
            CheckStatus::Ok => "ok",
            CheckStatus::Skipped => "-",
            CheckStatus::Warning => "WARNING",
            CheckStatus::Failed => "FAILED",
        };
        let paragraph = |lead: String, text: &str| wrapped(&lead, &printable(text));
        let mut lines = vec![paragraph(format!("{status:8}{:15}", self.check), &self.finding)];
        for (label, text) in [("cost", &self.cost), ("cure", &self.cure)] {
            lines.extend(text.iter().map(|text| paragraph(format!("{label:>20}:  "), text)));
        }
        lines.join("\n")
    }
}

/// Exits 1 if any check has failed.
pub fn run(
    sources: Result<Sources>,
    cache_dir: Option<PathBuf>,
    given: &[OsString],
    json: bool,
) -> Result<ExitCode> {
    let cache_dir = sources.as_ref().unwrap_or(&Sources::default()).cache_dir(cache_dir)?;
    let mut checks = Vec::new();
    let mut add = |found: Vec<Check>| {
        let shown = found.iter().filter(|_| !json).try_for_each(|check| print(&check.describe()));
        checks.extend(found);
        shown
    };
    let running = stats::fetch_if_running(&cache_dir);
    let stats = running.as_ref().ok().and_then(Option::as_ref);
    let (found, own) = settings::check(sources, &cache_dir, !matches!(running, Ok(None)));
    let settings = stats.and_then(|_| running_settings(&cache_dir).ok().flatten()).or(own);
    let settings = settings.unwrap_or_else(|| NodeSettings::embedded(&cache_dir));
    add(found)?;
    add(machine::check(&settings, stats))?;
    add(fabrics::check(&settings, stats))?;
    add(node::check(&cache_dir, &running))?;
    add(loads::check(
        &stats.and_then(|_| super::loads::fetch(&cache_dir).ok()).unwrap_or_default(),
    ))?;
    add(origins::check(&cache_dir, given, stats.is_some()))?;
    if running.is_ok() {
        add(node::check_peers(&settings, stats))?;
    }

    let [failures, warnings] = [CheckStatus::Failed, CheckStatus::Warning]
        .map(|status| checks.iter().filter(|check| check.status == status).count() as u64);
    print(&match json {
        true => format!("{:#}", serde_json::json!({ "checks": checks })),
        false => format!("\n{}, {}", count(failures, "failure"), count(warnings, "warning")),
    })?;
    Ok(ExitCode::from(u8::from(failures > 0)))
}
