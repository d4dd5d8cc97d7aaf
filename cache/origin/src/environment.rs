//! The variables that configure an origin. They belong to the mount, not to the node's process.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const PREFIXES: [&str; 6] = ["AWS_", "AZURE_", "GOOGLE_", "HF_", "HUGGING_FACE_", "CLOUDSDK_"];
/// Other variables with the prefixes of these belong to other programs.
const NAMES: [&str; 6] = [
    "DOCKER_AUTH_CONFIG",
    "DOCKER_CONFIG",
    "MODELSCOPE_API_TOKEN",
    "MODELSCOPE_ENDPOINT",
    "OCI_PLAIN_HTTP",
    "REGISTRY_AUTH_FILE",
];
const WORKING_DIRECTORY: &str = "PWD";

/// A mount's environment variables. It is not `Debug`, because it holds credentials.
#[derive(Clone, Default)]
pub struct Environment(pub BTreeMap<String, String>);

impl Environment {
    /// Captures all variables, since a credential command may depend on any.
    pub fn of_this_process() -> Self {
        let mut variables: BTreeMap<String, String> = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect();
        if let Ok(directory) = std::env::current_dir() {
            variables.insert(WORKING_DIRECTORY.into(), directory.to_string_lossy().into());
        }
        Self(variables)
    }

    pub fn configures_origins(name: &str) -> bool {
        NAMES.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    }

    /// The variable's value, trimmed, since secrets pasted from files end in a newline. Empty is
    /// unset.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub(super) fn first_of(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.get(name))
    }

    pub(super) fn is_true(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| {
            ["1", "true", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
        })
    }

    /// The path in a variable, resolved against the home and working directory of whoever mounted.
    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        self.resolve(self.get(name)?)
    }

    pub(super) fn resolve(&self, value: &str) -> Option<PathBuf> {
        match value.strip_prefix("~/") {
            Some(rest) => self.in_home(rest),
            None => Some(self.working_directory().join(value)),
        }
    }

    pub(super) fn working_directory(&self) -> &Path {
        Path::new(self.get(WORKING_DIRECTORY).unwrap_or("/"))
    }

    pub(super) fn in_home(&self, relative: &str) -> Option<PathBuf> {
        self.get("HOME").map(|home| Path::new(home).join(relative))
    }

    /// All clouds answer at the same link-local address, so Amazon's variable turns off all of
    /// them.
    pub(super) fn allows_instance_metadata(&self) -> bool {
        !self.is_true("AWS_EC2_METADATA_DISABLED")
    }
}
