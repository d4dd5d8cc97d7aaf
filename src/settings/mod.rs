//! Settings: each comes from a flag, else a `TIERIO_*` variable, else a key in the TOML file.
//!
//! [`Sources`] finds a setting's text, and `values` parses it, so all three forms accept the same
//! values and give the same errors. The result is [`NodeSettings`], which keeps what was given
//! apart from the defaults. That lets `mount` join a running node unless it asks for something
//! different, which is checked by comparing canonical spellings. Start with [`Sources::node`].

mod addresses;
pub mod devices;
mod etcd;
mod file;
mod keys;
mod lanes;
pub mod limits;
pub mod machine;
mod metrics;
mod pool;
mod ub;
pub mod values;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use tierio_files::Verify;
use tierio_local::location::{self, variable};
use tierio_local::wire::MountRequest;
use tierio_origin::Environment;
use tierio_store::memory::MIN_MEMORY_BYTES;

use crate::cli::{MountArgs, NodeArgs};
use crate::node::CacheSettings;
use devices::DeviceOptions;
pub use file::misspelt_variables;
use file::variable_for;
use metrics::MetricsOptions;
pub use metrics::MetricsSettings;
use pool::PoolOptions;

const DEFAULT_TTL: Duration = Duration::from_secs(60);
/// The default outlasts the Hugging Face Hub's rate limit, whose window is five minutes.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const TEMP_NODE_MEMORY_BYTES: u64 = 256 << 20;
const DEFAULT_SCRUB: Duration = Duration::from_secs(7 * 24 * 3600);

/// An option's name, and the canonical spelling of its value if it is set.
type Spelling = (&'static str, Option<String>);

#[derive(Default)]
pub struct Sources {
    file: Option<(PathBuf, BTreeMap<String, String>)>,
}

impl Sources {
    pub fn load(config: Option<PathBuf>) -> Result<Self> {
        let Some(path) = config.or_else(|| variable(location::CONFIG_VARIABLE).map(PathBuf::from))
        else {
            return Ok(Self { file: None });
        };
        let settings =
            file::read(&path).with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self { file: Some((path, settings)) })
    }

    fn get<T>(
        &self,
        key: &str,
        flag: Option<&str>,
        parse: fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let found = self.texts(key, flag).next();
        found.map(|(source, text)| values::read(&source, &text, parse)).transpose()
    }

    /// Like `get`, but an empty flag or key counts as unset, since templates leave them empty.
    fn unless_empty<T>(
        &self,
        key: &str,
        flag: &Option<String>,
        parse: fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let found = self.texts(key, flag.as_deref()).find(|(_, text)| !text.trim().is_empty());
        found.map(|(source, text)| values::read(&source, &text, parse)).transpose()
    }

    /// Each place that gives the setting, with its text, in order of precedence.
    fn texts(&self, key: &str, flag: Option<&str>) -> impl Iterator<Item = (String, String)> {
        let name = variable_for(key);
        let places = [
            flag.map(|text| (format!("--{key}"), text.to_owned())),
            variable(&name).map(|text| (name, text.to_string_lossy().into_owned())),
            self.in_file(key)
                .map(|(path, text)| (format!("{key} in {}", path.display()), text.clone())),
        ];
        places.into_iter().flatten()
    }

    /// Reads a path and makes it absolute, since a background node runs in `/`. A path in the file
    /// is relative to the file.
    fn path(&self, key: &str, flag: Option<&OsStr>) -> std::io::Result<Option<PathBuf>> {
        let given = flag.filter(|path| !path.is_empty()).map(OsString::from);
        if let Some(path) = given.or_else(|| variable(&variable_for(key))) {
            return location::expand(path.as_ref(), Path::new("")).map(Some);
        }
        let in_file = self.in_file(key).filter(|(_, text)| !text.is_empty());
        in_file
            .map(|(file, text)| location::expand(text.as_ref(), file.parent().unwrap_or(file)))
            .transpose()
    }

    fn in_file(&self, key: &str) -> Option<(&PathBuf, &String)> {
        self.file.as_ref().and_then(|(path, settings)| Some((path, settings.get(key)?)))
    }

    pub fn switch(&self, key: &str, flag: bool) -> Result<bool> {
        Ok(self.get(key, flag.then_some("true"), values::switch)?.unwrap_or(false))
    }

    /// A relative path in the file is relative to the file, so that it names one node from anywhere.
    pub fn cache_dir(&self, flag: Option<PathBuf>) -> Result<PathBuf> {
        let in_file = || {
            let (file, text) = self.in_file("cache-dir")?;
            Some(location::expand(text.as_ref(), file.parent().unwrap_or(file)))
        };
        let directory = location::given(flag).or_else(in_file);
        (directory.unwrap_or_else(location::default_cache_dir))
            .map_err(|error| anyhow!("cannot use the cache directory: {error}; give --cache-dir"))
    }

    pub fn node(&self, cache_dir: PathBuf, args: &NodeArgs) -> Result<NodeSettings> {
        Ok(NodeSettings {
            cache_dir: cache_dir.into(),
            memory_bytes: self.get("memory", args.memory.as_deref(), values::memory)?,
            disk_bytes: self.get("disk", args.disk.as_deref(), values::disk)?,
            verify: self.get("verify", args.verify.as_deref(), values::verify)?,
            scrub_interval: self.get("scrub", args.scrub.as_deref(), values::period)?,
            log_level: self.get("log-level", args.log_level.as_deref(), values::log_level)?,
            metrics: MetricsOptions::read(self, args)?,
            devices: DeviceOptions::read(self, &args.devices)?,
            pool: PoolOptions::read(self, &args.pool, &args.lanes)?,
        })
    }

    pub fn mount(&self, args: &MountArgs, node: &NodeSettings) -> Result<MountRequest> {
        let connections =
            self.get("connections", args.connections.as_deref(), values::connections)?;
        let write = self.get("write", args.write.as_deref(), values::write)?;
        Ok(MountRequest {
            origin: args.origin.clone(),
            mountpoint: args.mountpoint.clone().into(),
            ttl: self.get("ttl", args.ttl.as_deref(), values::time)?.unwrap_or(DEFAULT_TTL),
            timeout: self
                .get("timeout", args.timeout.as_deref(), values::period)?
                .unwrap_or(DEFAULT_TIMEOUT),
            connections,
            allow_other: self.switch("allow-other", args.allow_other)?,
            owner: self.get("owner", args.owner.as_deref(), values::owner)?,
            scope: None,
            write: write.flatten(),
            keeps_own_files: write.is_none(),
            no_evict: self.switch("no-evict", args.no_evict)?,
            environment: Environment::of_this_process().0,
            node_options: node.given(),
        })
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

impl LogLevel {
    fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warn => "warn",
            Self::Info => "info",
            Self::Debug => "debug",
        }
    }
}

/// A node's settings as given. A `None` is left to its default, and does not conflict with a
/// running node.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeSettings {
    cache_dir: OsString,
    pub memory_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
    verify: Option<Verify>,
    scrub_interval: Option<Duration>,
    log_level: Option<LogLevel>,
    devices: DeviceOptions,
    pub pool: PoolOptions,
    metrics: MetricsOptions,
}

impl NodeSettings {
    /// Settings for a node inside a command. The cache's usual budget is not known, so it must
    /// evict nothing.
    pub fn embedded(cache_dir: &Path) -> Self {
        Self {
            cache_dir: cache_dir.into(),
            memory_bytes: Some(MIN_MEMORY_BYTES),
            disk_bytes: Some(u64::MAX),
            verify: None,
            scrub_interval: None,
            log_level: None,
            devices: DeviceOptions::default(),
            pool: PoolOptions::default(),
            metrics: MetricsOptions::default(),
        }
    }

    /// Settings for a temporary node in `cache_dir` that uses the same pool, and keeps and offers
    /// nothing.
    pub fn for_temp_node(&self, cache_dir: &Path) -> Self {
        Self {
            memory_bytes: Some(
                TEMP_NODE_MEMORY_BYTES.min(self.memory_budget().unwrap_or(u64::MAX)),
            ),
            disk_bytes: Some(0),
            pool: self.pool.without_listening(),
            ..Self::embedded(cache_dir)
        }
    }

    /// Takes what is not given from `last`, except the list of devices, which the cache itself
    /// remembers.
    pub fn or(self, last: Self) -> Self {
        Self {
            memory_bytes: self.memory_bytes.or(last.memory_bytes),
            disk_bytes: self.disk_bytes.or(last.disk_bytes),
            verify: self.verify.or(last.verify),
            scrub_interval: self.scrub_interval.or(last.scrub_interval),
            devices: self.devices.or(&last.devices),
            // A pool's options make sense only together.
            pool: if self.pool.has_pool() { self.pool } else { last.pool },
            ..self
        }
    }

    pub fn names_device(&self, path: &Path) -> bool {
        self.devices.names(path)
    }

    pub fn memory_budget(&self) -> Result<u64> {
        machine::memory_budget(self.memory_bytes)
    }

    pub fn log_level(&self) -> LogLevel {
        self.log_level.unwrap_or_default()
    }

    pub fn cache_dir(&self) -> &Path {
        self.cache_dir.as_ref()
    }

    /// Fills in the defaults, except the pool's and that of the disk, which depends on what the
    /// cache holds.
    pub fn resolve(&mut self, serves_kv: bool) -> Result<(CacheSettings, Option<MetricsSettings>)> {
        let cache = CacheSettings {
            directory: self.cache_dir().into(),
            memory_bytes: *self.memory_bytes.insert(self.memory_budget()?),
            disk_bytes: self.disk_bytes,
            devices: self.devices.resolve(),
            verify: *self.verify.get_or_insert(Verify::Auto),
            scrub_interval: *self.scrub_interval.get_or_insert(DEFAULT_SCRUB),
            serves_kv,
            pool: self.pool.resolve()?,
        };
        Ok((cache, self.metrics.resolve()?))
    }

    /// The settings that are set, by name, each in its canonical spelling.
    pub fn given(&self) -> BTreeMap<String, String> {
        let options = [
            ("memory", self.memory_bytes.map(values::exact_size)),
            ("disk", self.disk_bytes.map(values::exact_size)),
            ("verify", self.verify.map(values::exact_verify)),
            ("scrub", self.scrub_interval.map(values::exact_time)),
            ("log-level", self.log_level.map(|level| level.name().into())),
        ];
        let options = options
            .into_iter()
            .chain(self.metrics.spellings())
            .chain(self.devices.spellings())
            .chain(self.pool.spellings());
        options.filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }

    /// As `given`, with the pool's defaults too.
    pub fn in_force(&self) -> BTreeMap<String, String> {
        Self {
            log_level: Some(self.log_level()),
            devices: self.devices.with_defaults(),
            pool: self.pool.with_defaults(),
            ..self.clone()
        }
        .given()
    }
}
