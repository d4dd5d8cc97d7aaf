//! The command line as typed. `settings` reads the values, so that a flag, a variable and a file
//! all mean the same.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueHint};

/// An I/O cache for model serving
#[derive(Parser)]
#[command(
    name = "tierio",
    version,
    after_help = "Each option of mount and serve is also a TIERIO_* variable and a key in the --config file."
)]
pub struct Cli {
    /// The directory that holds the cache and names the node [default: ~/.cache/tierio]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Global options")]
    pub cache_dir: Option<PathBuf>,

    /// A TOML file of settings [default for root, without --cache-dir: /etc/tierio/tierio.toml]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Global options")]
    pub config: Option<PathBuf>,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show an origin as a directory, starting a node if none is running
    Mount(MountArgs),
    /// End a mount, wait for what its origin is owed, and end the node if that was its last
    #[command(alias = "umount")]
    Unmount {
        /// Where it is mounted
        mountpoint: PathBuf,
    },
    /// Run a node without a mount, in the foreground
    Serve(NodeArgs),
    /// Make the running node this program, keeping its mounts, open files and memory
    Upgrade,
    /// Show what the node holds and has done
    Stats(FormatArgs),
    /// Explain recent loads: how long each took, where its bytes came from, and what it waited for
    Loads(FormatArgs),
    /// Watch the node's tiers and busiest files live
    Top {
        /// How often to look [default: 1s]
        #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
        interval: Option<String>,
    },
    /// Check the machine, the node, origins and peers, and say how to mend what they lack
    Doctor {
        /// Origins to try, besides those that are mounted
        #[arg(value_name = "ORIGIN", value_hint = ValueHint::DirPath)]
        origins: Vec<OsString>,
        #[command(flatten)]
        format: FormatArgs,
    },
    /// Measure the cache directory's disk, and the pool
    Bench(BenchArgs),
    /// List the files in the disk cache
    Ls(FormatArgs),
    /// Fetch files into the cache
    Warm(PathArgs),
    /// Fetch files and keep them from eviction
    Pin(PathArgs),
    /// Let pinned files be evicted again, by path or by the name that `ls` shows
    Unpin(PathArgs),
    /// Drop files from the cache, by path or by the name that `ls` shows
    Evict(PathArgs),
    /// Print one digest that stands for the content of these files, to name what is made from them
    Digest {
        /// Files, in a mount or anywhere else
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Store, fetch and list KV values, starting a node if none is running
    #[command(subcommand)]
    Kv(KvCommand),
    /// Add, drain and list the running node's raw devices
    #[command(subcommand)]
    Device(DeviceCommand),
    /// Let other users' programs use the running node, each kept from the rest
    #[command(subcommand)]
    Tenant(TenantCommand),
    /// Manage the running node's part in its pool
    #[command(subcommand)]
    Pool(PoolCommand),
    /// Give Kubernetes' pods the running node's mounts and tenants, as a CSI driver
    Csi(CsiArgs),
    /// Print the script that completes commands in a shell
    Completions {
        /// The shell to print it for
        shell: clap_complete::Shell,
    },
    /// Print the manual page, for `man -l -`
    Manual,
    /// What the SDK runs to start a node.
    #[command(hide = true)]
    StartNode(NodeArgs),
    /// What the SDK runs to learn the cache directory from a file of settings.
    #[command(hide = true)]
    CacheDir,
    /// What `mount` and `start-node` start. It reads its settings from standard input.
    #[command(hide = true)]
    BackgroundNode,
    /// What a node's supervisor starts. Its standard input leads to the supervisor.
    #[command(hide = true)]
    ServingProcess,
}

#[derive(Subcommand)]
pub enum KvCommand {
    /// Store standard input under a key
    Put {
        #[command(flatten)]
        key: KeyArgs,
        /// How long the value lasts at most
        #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
        ttl: Option<String>,
        /// Keep any value that the key has, and exit 1 then
        #[arg(long)]
        if_absent: bool,
    },
    /// Write a key's value to standard output. Exits 1 for a miss
    Get(KeyArgs),
    /// Exit 0 if a key has a value, and 1 if not
    Exists(KeyArgs),
    /// Delete a key. Exits 1 if it had no value
    Rm(KeyArgs),
    /// Delete every key of a namespace, on every node of the pool
    Clear {
        /// The name that the keys are under, such as a model's
        namespace: String,
    },
    /// List the keys of a namespace, or else the namespaces, one a line
    Ls {
        /// The name that the keys are under, such as a model's
        namespace: Option<String>,
        /// Print the keys in hexadecimal
        #[arg(long, requires = "namespace")]
        hex: bool,
        #[command(flatten)]
        format: FormatArgs,
    },
    /// Limit the bytes of a namespace's values
    Quota {
        /// The name that the keys are under, such as a model's
        namespace: String,
        /// A size such as 100G, or `none`
        #[arg(allow_hyphen_values = true)]
        size: String,
    },
    /// Wait until every value is safe on the disk
    Flush,
}

#[derive(Subcommand)]
pub enum DeviceCommand {
    /// Give the node a blank device, partition or file, which it keeps across restarts
    Add {
        /// PATH, or PATH:fast or PATH:capacity to set its class
        #[arg(value_name = "PATH")]
        device: String,
        /// Destroy whatever it holds, unless that is this node's cache
        #[arg(long)]
        wipe: bool,
    },
    /// Move what fits to the other devices, and let this one go
    Drain {
        /// Its path, or the id that `device ls` shows
        #[arg(value_name = "PATH")]
        device: PathBuf,
    },
    /// List the devices
    Ls(FormatArgs),
}

#[derive(Subcommand)]
pub enum TenantCommand {
    /// Give a tenant a socket and budgets, which the node keeps across restarts, or change them
    Add(TenantArgs),
    /// End a tenant's connections, and delete its socket and its values on this node
    Rm {
        /// The name that `tenant ls` shows
        name: String,
    },
    /// List the tenants
    Ls(FormatArgs),
}

#[derive(Args)]
pub struct TenantArgs {
    /// Up to 63 letters, digits and `._-`. Tenants of one name share their KV in a pool
    pub name: String,

    /// Where its programs connect, by TIERIO_SOCKET
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,

    /// The user who may connect [default: the node's]
    #[arg(long, value_name = "UID", allow_hyphen_values = true)]
    pub user: Option<String>,

    /// A group whose members may connect too [default: none]
    #[arg(long, value_name = "GID", allow_hyphen_values = true)]
    pub group: Option<String>,

    /// Let everyone connect who can reach the socket's directory
    #[arg(long)]
    pub allow_other: bool,

    /// Memory for its values, beside the node's own [default: a quarter of the node's]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub memory: Option<String>,

    /// The most that its values take of the node's disk and devices, 0 for none [default: a quarter]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub disk: Option<String>,
}

#[derive(Args)]
pub struct CsiArgs {
    /// The name by which Kubernetes knows this machine
    #[arg(long, value_name = "NAME")]
    pub node_id: String,

    /// The kubelet's own directory
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,

    /// A tenant that pods may use, with its budgets, or `*` for all others. It may be repeated
    #[arg(long, value_name = "NAME=MEMORY,DISK")]
    pub tenant: Vec<String>,

    /// A server that pods may name, besides the clouds' and Hugging Face's. It may be repeated
    #[arg(long, value_name = "URL")]
    pub allow_server: Vec<String>,

    /// Make the node this program whenever it runs another
    #[arg(long)]
    pub upgrade_node: bool,
}

#[derive(Subcommand)]
pub enum PoolCommand {
    /// Hand this member's values over to the others, before it is stopped for good
    Drain,
}

#[derive(Args)]
pub struct KeyArgs {
    /// The name that the key is under, such as a model's
    pub namespace: String,

    /// Up to 4096 bytes
    pub key: OsString,

    /// The key is given in hexadecimal
    #[arg(long)]
    pub hex: bool,
}

#[derive(Args, Default)]
pub struct MountArgs {
    /// A directory, s3://, gs:// or az://BUCKET[/PREFIX], https://HOST/FILE, a model at hf://[OWNER/NAME] or modelscope://OWNER/NAME with any @REVISION, an artifact at oci://REGISTRY/NAME with any :TAG or @DIGEST, or kv://NAMESPACE
    #[arg(value_hint = ValueHint::DirPath)]
    pub origin: OsString,

    /// An empty directory. It is made if it is missing
    pub mountpoint: PathBuf,

    /// Stay in the foreground until the mount ends, and end it on Ctrl-C
    #[arg(long)]
    pub foreground: bool,

    /// How long a name is trusted before the origin is asked again [default: 60s]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub ttl: Option<String>,

    /// How long a failing origin is retried before a reader gets an error [default: 5m]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub timeout: Option<String>,

    /// The most requests that fetch ahead at once, and how many upload [default: 256, and 24 uploads]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub connections: Option<String>,

    /// Take writes: `through` returns once the origin has a file, `back` once the local disk has [default: off]
    #[arg(long, value_name = "HOW")]
    pub write: Option<String>,

    /// For kv://, evict no file, and give writers ENOSPC instead
    #[arg(long)]
    pub no_evict: bool,

    /// Let other users in, as far as the files' modes and ACLs allow
    #[arg(long)]
    pub allow_other: bool,

    /// Show this user and group as the owner of every file, except in a directory origin
    #[arg(long, value_name = "UID:GID")]
    pub owner: Option<String>,

    #[command(flatten)]
    pub node: NodeArgs,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Node options")]
pub struct NodeArgs {
    /// Memory for blocks and KV values [default: an eighth of the machine's or cgroup's, at most 8 GiB]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub memory: Option<String>,

    /// Disk space for the cache, 0 for none [default: half of what is free]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub disk: Option<String>,

    /// `always` turns passthrough off, and `scrub` lets it and cuFile read unchecked [default: auto]
    #[arg(long, value_name = "WHEN")]
    pub verify: Option<String>,

    /// How often whole files are read back and checked [default: 7d]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub scrub: Option<String>,

    /// How much is logged: error, warn, info or debug [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<String>,

    /// Serve /metrics for Prometheus, and /ready, at this address
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics: Option<String>,

    /// The bearer token that /metrics asks for. Needed to serve it beyond loopback
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub metrics_key_file: Option<OsString>,

    #[command(flatten)]
    pub devices: Box<DeviceArgs>,

    #[command(flatten)]
    pub pool: Box<PoolArgs>,

    #[command(flatten)]
    pub lanes: Box<LaneArgs>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Device options")]
pub struct DeviceArgs {
    /// Blank devices, partitions or files to cache on: PATH[:fast|:capacity],... It may be repeated
    #[arg(long, value_name = "PATH")]
    pub device: Vec<String>,

    /// Destroy whatever the new ones among those hold. It is not for the --config file
    #[arg(long)]
    pub device_wipe: bool,

    /// How much each device may be written in a day [default: none]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub device_daily_writes: Option<String>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Pool options")]
pub struct PoolArgs {
    /// Offer this node's memory and disk at tcp://, rdma:// or ub://HOST:PORT
    #[arg(long, value_name = "URL")]
    pub listen: Option<String>,

    /// Use the nodes at URL,..., or those in etcd://HOST:PORT[,...]/NAME or dns://NAME:PORT
    #[arg(long, value_name = "MEMBERS")]
    pub pool: Option<String>,

    /// The secret that all nodes share. Needed to listen beyond loopback
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub pool_key_file: Option<OsString>,

    /// Encrypt what goes between nodes. Needs a key, and tcp://
    #[arg(long)]
    pub pool_tls: bool,

    /// How long a member may be silent [default: 1s]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub pool_timeout: Option<String>,

    /// How many members hold each item, 1 to 8 [default: 1]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub replicas: Option<String>,

    /// How long a member may be away before its values are copied again [default: 15s]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub repair_after: Option<String>,

    /// The authority that signed the certificate of etcd+https:// [default: the system's]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub etcd_ca_file: Option<OsString>,

    /// This node's certificate for etcd
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub etcd_cert_file: Option<OsString>,

    /// The key of that certificate
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub etcd_key_file: Option<OsString>,

    /// The user to sign in to etcd as
    #[arg(long, value_name = "NAME")]
    pub etcd_user: Option<String>,

    /// That user's password
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub etcd_password_file: Option<OsString>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Lane options")]
pub struct LaneArgs {
    /// Service level on RDMA and UB, 0 to 15 [default: 0]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub ib_sl: Option<String>,

    /// Traffic class, and TCP's TOS byte, 0 to 255 [default: 0]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub ib_tc: Option<String>,

    /// Service level of background traffic [default: as --ib-sl]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub ib_background_sl: Option<String>,

    /// Traffic class of background traffic [default: as --ib-tc]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub ib_background_tc: Option<String>,

    /// Bytes a second of background traffic, each way [default: none]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub background_rate: Option<String>,

    /// Index of the partition key, 0 to 65535 [default: 0]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub ib_pkey_index: Option<String>,

    /// Index of the GID, 0 to 255 [default: chosen for each device]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub ib_gid_index: Option<String>,

    /// Port of each RDMA device, 1 to 255 [default: chosen for each device]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub ib_port: Option<String>,

    /// 512, 1024, 2048 or 4096 [default: the port's]
    #[arg(long, value_name = "BYTES", allow_hyphen_values = true)]
    pub ib_mtu: Option<String>,

    /// RDMA devices to use, such as mlx5_0,mlx5_1 [default: chosen]
    #[arg(long, value_name = "NAMES")]
    pub ib_devices: Option<String>,

    /// Unified Bus devices to use, such as udma2,udma3 [default: chosen]
    #[arg(long, value_name = "NAMES")]
    pub ub_devices: Option<String>,

    /// Port whose state counts for each UB device, 0 to 7 [default: any that is active]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub ub_port: Option<String>,

    /// Index of the EID, 0 to 65535 [default: each device's lowest]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub ub_eid_index: Option<String>,

    /// rc, rm, rc-ctp or rm-ctp [default: the first of these that the device offers]
    #[arg(long, value_name = "MODE")]
    pub ub_mode: Option<String>,
}

#[derive(Args)]
pub struct BenchArgs {
    /// How much to write to each and read back, at least 32M. The pool gets at most a 16th of its size [default: 1G]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pub size: Option<String>,

    #[command(flatten)]
    pub format: FormatArgs,
}

#[derive(Args)]
pub struct FormatArgs {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct PathArgs {
    /// Files or directories in a mount, or origins' addresses
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,

    /// Take only the files that match, such as '*.safetensors'. It may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub include: Vec<String>,

    /// Leave out the files that match, such as '*.bin' or 'onnx/'. It may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub exclude: Vec<String>,

    /// Do it on every member of the pool, reading the origin once
    #[arg(long)]
    pub all_members: bool,
}
