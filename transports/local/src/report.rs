//! What a node tells about itself. These names are public through `--json`, and kept for good.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tierio_io::nic::Fabric;
pub use tierio_io::nic::{DeviceStats, TrafficStats};

use crate::wire::WriteMode;
use crate::wire::devices::Class;

#[derive(Debug, Serialize, Deserialize)]
pub struct Stats {
    pub node: NodeStats,
    pub tiers: Tiers,
    pub files: FileStats,
    pub memory: MemoryStats,
    pub disk: DiskStats,
    pub devices: Vec<BlockDeviceStats>,
    pub kv: KvStats,
    pub direct: DirectStats,
    pub owed: OwedStats,
    pub pool: Option<PoolStats>,
    pub mounts: Vec<MountStats>,
    #[serde(default)]
    pub tenants: Vec<TenantStats>,
}

impl Stats {
    /// Counts the keys of gets that memory, disk and the pool served, and last the misses.
    pub fn kv_gets(&self) -> [u64; 4] {
        let KvEvents { memory_hits, disk_hits, misses, .. } = self.kv.events;
        [memory_hits, disk_hits, self.pool.as_ref().map_or(0, |pool| pool.kv_hits), misses]
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStats {
    pub version: String,
    /// The process that serves.
    pub pid: u32,
    /// The process that starts the other again. A node inside a command has none.
    #[serde(default)]
    pub supervisor_pid: Option<u32>,
    /// How often the supervisor has had to do that.
    #[serde(default)]
    pub crashes: u64,
    pub cache_dir: String,
    pub uptime_seconds: u64,
    pub stopping: bool,
    /// The address at which the node serves metrics.
    pub metrics: Option<String>,
    /// For each lock that all work shares, how long it has been held.
    #[serde(default)]
    pub lock_seconds: BTreeMap<String, f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tiers {
    pub memory: TierStats,
    pub disk: TierStats,
    pub pool: TierStats,
    pub origin: TierStats,
}

impl Tiers {
    pub fn named(&self) -> [(&'static str, &TierStats); 4] {
        let Self { memory, disk, pool, origin } = self;
        [("memory", memory), ("disk", disk), ("pool", pool), ("origin", origin)]
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TierStats {
    /// The bytes given to readers of files for which this was the first tier that had them.
    pub served_file_bytes: u64,
    /// The bytes of files and KV read from this tier, whether or not anyone has used them yet.
    pub read_bytes: u64,
    pub read_bytes_per_second: u64,
    pub latency: Option<Latency>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileStats {
    pub spared_bytes: u64,
    pub passthrough_bytes: u64,
    pub prefetch_fetched_bytes: u64,
    pub prefetch_used_bytes: u64,
    pub prefetch_wasted_bytes: u64,
    pub busiest: Vec<BusyFile>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BusyFile {
    pub name: String,
    pub served_bytes: u64,
    pub fetched_bytes: u64,
    pub bytes_per_second: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemoryStats {
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    /// The bytes that are waiting to be written to the disk.
    pub unwritten_bytes: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DiskStats {
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    pub pinned_bytes: u64,
    pub files: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub verified_bytes: u64,
    pub evicted_files: u64,
    pub damage_found: u64,
    pub errors: u64,
    /// Whether writes fail or hang at present.
    pub failing: bool,
    pub engine: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceState {
    Up,
    /// The device has used up its writes for the day.
    Resting,
    Draining,
    Away,
}

impl DeviceState {
    pub const ALL: [Self; 4] = [Self::Up, Self::Resting, Self::Draining, Self::Away];

    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Resting => "resting",
            Self::Draining => "draining",
            Self::Away => "away",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BlockDeviceStats {
    pub id: String,
    pub path: String,
    pub class: Class,
    pub state: DeviceState,
    /// Why the device is away, if it is.
    pub error: Option<String>,
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    pub sector_bytes: Option<u32>,
    pub write_streams: u8,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub rewritten_bytes: u64,
    pub discarded_bytes: u64,
    pub write_amplification: Option<f64>,
    pub written_today_bytes: u64,
    pub daily_write_bytes: Option<u64>,
    pub read_latency: Option<Latency>,
    pub write_latency: Option<Latency>,
    pub errors: u64,
    pub damage_found: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    pub median_us: u64,
    pub p99_us: u64,
    /// The full histogram is only for the metrics, which the node writes itself, so it is not sent.
    #[serde(skip)]
    pub all: Histogram,
}

const BUCKET_BOUNDS_US: [u64; 19] = [
    10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000,
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Histogram {
    pub count: u64,
    pub sum_us: u64,
    counts: [u64; BUCKET_BOUNDS_US.len()],
}

impl Histogram {
    pub fn add(&mut self, took_us: u64) {
        (self.count, self.sum_us) = (self.count + 1, self.sum_us + took_us);
        let bucket = BUCKET_BOUNDS_US.partition_point(|&bound_us| bound_us < took_us);
        self.counts.get_mut(bucket).into_iter().for_each(|count| *count += 1);
    }

    /// Times in microseconds, each with how many operations took no longer.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> + use<> {
        BUCKET_BOUNDS_US.into_iter().zip(self.counts).scan(0, |within, (bound_us, count)| {
            *within += count;
            Some((bound_us, *within))
        })
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct KvStats {
    pub keys: u64,
    pub value_bytes: u64,
    pub pinned_keys: u64,
    pub memory_bytes: u64,
    pub lent_bytes: u64,
    pub index_bytes: u64,
    pub unwritten_bytes: u64,
    pub disk_bytes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub rewritten_bytes: u64,
    pub connections: u64,
    pub get_latency: Option<Latency>,
    pub put_latency: Option<Latency>,
    pub lookup_latency: Option<Latency>,
    #[serde(flatten)]
    pub events: KvEvents,
    pub namespaces: Vec<NamespaceStats>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KvEvents {
    pub lookup_hits: u64,
    pub lookup_misses: u64,
    pub memory_hits: u64,
    pub disk_hits: u64,
    pub misses: u64,
    pub puts: u64,
    pub refused_puts: u64,
    pub evictions: u64,
    pub expirations: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NamespaceStats {
    pub name: String,
    pub keys: u64,
    pub value_bytes: u64,
    pub quota_bytes: Option<u64>,
}

/// This is also all that a tenant is told of its node.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TenantStats {
    pub name: String,
    pub socket: String,
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub allow_other: bool,
    /// Why the socket does not listen.
    pub error: Option<String>,
    pub memory_capacity_bytes: u64,
    pub memory_used_bytes: u64,
    pub disk_capacity_bytes: u64,
    pub keys: u64,
    pub value_bytes: u64,
    pub pinned_bytes: u64,
    pub evictions: u64,
    pub connections: u64,
    #[serde(flatten)]
    pub events: TenantEvents,
    pub direct: DirectTraffic,
    pub namespaces: Vec<NamespaceStats>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TenantEvents {
    pub hits: u64,
    pub misses: u64,
    pub puts: u64,
    pub refused_puts: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DirectStats {
    #[serde(flatten)]
    pub traffic: DirectTraffic,
    /// The part of `pool_bytes` that the node copied from its bounce region.
    pub relayed_bytes: u64,
    pub buffers: u64,
    pub buffer_bytes: u64,
}

/// What clients have moved by each path of direct storage, as they tell it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DirectTraffic {
    pub disk_bytes: u64,
    /// The part of `disk_bytes` that was copied from a bounce buffer.
    pub bounced_bytes: u64,
    pub pool_bytes: u64,
    pub memory_bytes: u64,
    /// The part of `memory_bytes` that was asked for again after a read from the disk had failed.
    pub retried_bytes: u64,
    pub kernel_bytes: u64,
    pub cufile_bytes: u64,
    pub pinned_bytes: u64,
    pub staged_bytes: u64,
}

impl std::ops::AddAssign for DirectTraffic {
    fn add_assign(&mut self, more: Self) {
        let add = |total: &mut u64, bytes| *total = total.saturating_add(bytes);
        add(&mut self.disk_bytes, more.disk_bytes);
        add(&mut self.bounced_bytes, more.bounced_bytes);
        add(&mut self.pool_bytes, more.pool_bytes);
        add(&mut self.memory_bytes, more.memory_bytes);
        add(&mut self.retried_bytes, more.retried_bytes);
        add(&mut self.kernel_bytes, more.kernel_bytes);
        add(&mut self.cufile_bytes, more.cufile_bytes);
        add(&mut self.pinned_bytes, more.pinned_bytes);
        add(&mut self.staged_bytes, more.staged_bytes);
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MountStats {
    pub mountpoint: String,
    pub origin: OriginStats,
    pub opens: u64,
    pub passthrough_opens: u64,
    pub served_bytes: u64,
    pub failed_reads: u64,
    pub read_latency: Option<Latency>,
    pub written_bytes: u64,
    /// Files that were dropped because their writers were killed or could not publish them.
    pub discarded_files: u64,
    pub uploads: Option<UploadStats>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct UploadStats {
    pub mode: WriteMode,
    pub files: u64,
    pub sent_bytes: u64,
    #[serde(default)]
    pub owed_files: u64,
    /// Why the last attempt at one of those failed.
    pub error: Option<String>,
    pub conflicts: Vec<Conflict>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Conflict {
    pub name: String,
    pub kept_as: String,
    pub cause: ConflictCause,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConflictCause {
    /// The origin's file changed while ours was written.
    Changed,
    /// The writer who was replacing it was killed, or one of its writes failed.
    Unfinished,
    /// A removal or a rename came too late, or the origin refused it.
    NotApplied,
}

impl ConflictCause {
    pub fn summary(self) -> &'static str {
        match self {
            Self::Changed => "the origin's file changed while ours was written",
            Self::Unfinished => {
                "the file stays, since the writer of its replacement did not finish"
            }
            Self::NotApplied => "it could not be removed or renamed at the origin",
        }
    }
}

impl std::fmt::Display for Conflict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, kept_as, cause } = self;
        match cause {
            ConflictCause::Changed => {
                write!(f, "{name} changed while ours was written, so ours is kept as {kept_as}")
            }
            ConflictCause::Unfinished => write!(
                f,
                "{name} stays, since the writer of its replacement did not finish; that is kept as {kept_as}"
            ),
            ConflictCause::NotApplied => write!(
                f,
                "{name} could not be removed or renamed at the origin, and stays there as {kept_as}"
            ),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct OwedStats {
    pub files: u64,
    pub bytes: u64,
    pub origins: Vec<OwedTo>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct OwedTo {
    pub name: String,
    pub files: u64,
    pub bytes: u64,
    /// Whether a mount is uploading these files.
    pub uploading: bool,
    /// Why the last attempt at a file that is still owed failed.
    pub error: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct OriginStats {
    pub name: String,
    pub requests: u64,
    pub retries: u64,
    pub fetched_bytes: u64,
    pub prefetched_bytes: u64,
    pub remembered_answers: u64,
}

/// The reading of one model, or of one directory's files, until it paused.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoadReport {
    /// The directory at the origin, or the file if only one was read.
    pub name: String,
    /// The time of the first read, as in RFC 3339.
    pub began: String,
    pub ended: bool,
    pub seconds: f64,
    pub files: u64,
    pub bytes: LoadBytes,
    /// The part of `bytes` that the kernel was given to read by itself, at a time that is not known.
    pub passthrough_bytes: u64,
    pub waited_seconds: LoadWaits,
    pub origin_retries: u64,
}

/// The bytes that readers were given, by the tier that had them first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoadBytes {
    pub memory: u64,
    pub disk: u64,
    pub pool: u64,
    pub origin: u64,
}

/// For how long at least one reader waited, by the cause.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoadWaits {
    pub disk: f64,
    pub pool: f64,
    pub origin: f64,
    pub access: f64,
}

impl LoadBytes {
    pub fn total(&self) -> u64 {
        self.memory + self.disk + self.pool + self.origin
    }
}

impl LoadWaits {
    pub fn by_cause(&self) -> [(&'static str, f64); 4] {
        let Self { disk, pool, origin, access } = *self;
        [
            ("the origin", origin),
            ("the origin's check of access", access),
            ("the pool", pool),
            ("the disk", disk),
        ]
    }

    pub fn total(&self) -> f64 {
        self.by_cause().iter().map(|(_, seconds)| seconds).sum()
    }

    pub fn longest(&self) -> (&'static str, f64) {
        self.by_cause().into_iter().fold(("nothing", 0.0), |a, b| if b.1 > a.1 { b } else { a })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CachedFile {
    pub name: String,
    pub size_bytes: u64,
    pub cached_bytes: u64,
    /// Whether the file is whole, synced and verified, and so fit for passthrough.
    pub complete: bool,
    pub pinned: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolStats {
    pub listen: Option<String>,
    pub replicas: u64,
    pub tls: bool,
    /// Why the list of members may be out of date.
    pub discovery_error: Option<String>,
    #[serde(flatten)]
    pub traffic: TrafficStats,
    pub block_hits: u64,
    pub filled_blocks: u64,
    pub kv_hits: u64,
    pub owed_changes: u64,
    /// This node's values whose replicas may lack them.
    #[serde(default)]
    pub under_replicated_values: u64,
    #[serde(default)]
    pub draining: bool,
    pub lanes: LaneStats,
    pub devices: Vec<DeviceStats>,
    pub members: Vec<MemberStats>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LaneStats {
    pub service_level: Option<u8>,
    pub traffic_class: Option<u8>,
    pub background_service_level: Option<u8>,
    pub background_traffic_class: Option<u8>,
    pub background_bytes_per_second: Option<u64>,
    pub pkey_index: u16,
}

impl std::fmt::Display for LaneStats {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [level, class, background_level, background_class] = [
            self.service_level,
            self.traffic_class,
            self.background_service_level,
            self.background_traffic_class,
        ]
        .map(|mark| mark.map_or("unset".into(), |mark| mark.to_string()));
        write!(
            f,
            "demand SL {level}, TC {class}; background SL {background_level}, TC {background_class}"
        )?;
        if let Some(rate) = self.background_bytes_per_second {
            write!(f, ", {}/s", bytesize::ByteSize(rate))?;
        }
        write!(f, "; pkey index {}", self.pkey_index)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberStats {
    pub address: String,
    pub this_node: bool,
    pub up: bool,
    pub capacity_bytes: Option<u64>,
    pub fabric: Fabric,
    /// Why the fabric is TCP, if another was wanted.
    pub fallback: Option<String>,
    pub error: Option<String>,
}
