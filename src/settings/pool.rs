//! The settings of a node's pool: where it listens, who its members are, and what guards them.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tierio_net::{Fabric, Key, PeerAddress, urma, verbs};
use tierio_pool::{Discovery, EtcdAccess, PoolSettings};

use super::lanes::LaneOptions;
use super::{Sources, Spelling, addresses, etcd, keys, ub, values};
use crate::cli::{LaneArgs, PoolArgs};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);
const DEFAULT_REPAIR_AFTER: Duration = Duration::from_secs(15);
const DEFAULT_REPLICAS: u8 = 1;
const HOW_TO_MAKE_A_KEY: &str = "make one with `(umask 077; head -c 32 /dev/urandom | base64 > pool.key)`, and copy it to every node";

/// The pool's options. They are passed between processes, so they hold the key's path and never the
/// key.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PoolOptions {
    listen: Option<PeerAddress>,
    members: Option<Discovery>,
    #[serde(default)]
    etcd: EtcdAccess,
    key_file: Option<OsString>,
    tls: Option<bool>,
    timeout: Option<Duration>,
    replicas: Option<u8>,
    repair_after: Option<Duration>,
    lanes: LaneOptions,
    ub: urma::UrmaSettings,
}

impl PoolOptions {
    pub fn read(sources: &Sources, args: &PoolArgs, lane_args: &LaneArgs) -> Result<Self> {
        let key_file = sources.path("pool-key-file", args.pool_key_file.as_deref());
        let mut options = Self {
            listen: sources.unless_empty("listen", &args.listen, addresses::listen)?,
            members: sources.unless_empty("pool", &args.pool, addresses::pool)?,
            etcd: etcd::read(sources, args)?,
            key_file: key_file.context("cannot use --pool-key-file")?.map(Into::into),
            tls: sources.get("pool-tls", args.pool_tls.then_some("true"), values::switch)?,
            timeout: sources.unless_empty("pool-timeout", &args.pool_timeout, values::moment)?,
            replicas: sources.unless_empty(
                "replicas",
                &args.replicas,
                values::between::<_, 1, 8>,
            )?,
            repair_after: sources.unless_empty("repair-after", &args.repair_after, values::time)?,
            lanes: LaneOptions::default(),
            ub: ub::read(sources, lane_args)?,
        };
        options.lanes = LaneOptions::read(sources, lane_args, options.has_pool())?;
        Ok(options)
    }

    pub fn has_pool(&self) -> bool {
        self.listen.is_some() || self.members.is_some()
    }

    pub fn has_members(&self) -> bool {
        self.members.is_some()
    }

    fn listed(&self) -> &[PeerAddress] {
        if let Some(Discovery::List(addresses)) = &self.members { addresses } else { &[] }
    }

    /// Whether any address is on that fabric.
    pub fn names(&self, fabric: Fabric) -> bool {
        self.listen.iter().chain(self.listed()).any(|address| address.fabric == Some(fabric))
    }

    pub fn devices(&self) -> (&verbs::VerbsSettings, &urma::UrmaSettings) {
        (&self.lanes.verbs, &self.ub)
    }

    pub fn without_listening(&self) -> Self {
        Self { listen: None, ..self.clone() }
    }

    /// Options are checked against one another only here, since a `mount` that joins a node may
    /// repeat any part of them.
    pub fn resolve(&self) -> Result<Option<PoolSettings>> {
        let read =
            |path: &OsString| keys::read("--pool-key-file", path.as_ref(), HOW_TO_MAKE_A_KEY);
        let key = self.key_file.as_ref().map(read).transpose()?.map(|secret| Key::derive(&secret));
        let tls = self.tls.unwrap_or(false);
        if tls {
            ensure!(key.is_some(), "--pool-tls needs --pool-key-file; {HOW_TO_MAKE_A_KEY}");
        }
        self.check_fabrics(tls)?;
        if let Some(Discovery::Etcd { tls, .. }) = self.members {
            self.etcd.check(tls).map_err(anyhow::Error::msg)?;
        }
        if let (Some(listen), None) = (&self.listen, &key) {
            ensure!(
                keys::is_loopback(listen)
                    .with_context(|| format!("cannot resolve --listen {listen}"))?,
                "--listen {listen} is beyond loopback, and so needs --pool-key-file; {HOW_TO_MAKE_A_KEY}"
            );
        }
        Ok(self.has_pool().then(|| PoolSettings {
            net: tierio_net::Settings {
                listen: self.listen.clone(),
                key,
                tls,
                timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
                lanes: self.lanes.lanes(),
                verbs: self.lanes.verbs.clone(),
                urma: self.ub.clone(),
            },
            members: self.members.clone(),
            etcd: self.etcd.clone(),
            replicas: self.replicas.unwrap_or(DEFAULT_REPLICAS).into(),
            repair_after: self.repair_after.unwrap_or(DEFAULT_REPAIR_AFTER),
        }))
    }

    fn check_fabrics(&self, tls: bool) -> Result<()> {
        let mut one_sided = (self.listen.iter().map(|address| ("--listen", address)))
            .chain(self.listed().iter().map(|address| ("--pool", address)))
            .filter(|(_, address)| address.fabric.is_some_and(|fabric| fabric != Fabric::Tcp));
        let Some((flag, first)) = one_sided.next() else { return Ok(()) };
        ensure!(
            !tls,
            "--pool-tls cannot cover {flag} {first}, whose payloads are not encrypted; use tcp://, or leave --pool-tls out"
        );
        if let Some((other_flag, other)) = one_sided.find(|(_, other)| other.fabric != first.fabric)
        {
            bail!(
                "{flag} {first} and {other_flag} {other} are on two fabrics, and a node has one; use tcp:// for either"
            );
        }
        Ok(())
    }

    pub fn with_defaults(&self) -> Self {
        Self {
            tls: self.tls.or(Some(false)),
            timeout: self.timeout.or(Some(DEFAULT_TIMEOUT)),
            replicas: self.replicas.or(Some(DEFAULT_REPLICAS)),
            repair_after: self.repair_after.or(Some(DEFAULT_REPAIR_AFTER)),
            lanes: self.lanes.with_defaults(),
            ..self.clone()
        }
    }

    pub fn spellings(&self) -> impl Iterator<Item = Spelling> + use<> {
        let own = [
            ("listen", self.listen.as_ref().map(PeerAddress::to_string)),
            ("pool", self.members.as_ref().map(addresses::spell_pool)),
            ("pool-key-file", self.key_file.as_ref().map(|path| path.display().to_string())),
            ("pool-tls", self.tls.map(|tls| if tls { "on" } else { "off" }.into())),
            ("pool-timeout", self.timeout.map(values::exact_time)),
            ("replicas", self.replicas.map(|count| count.to_string())),
            ("repair-after", self.repair_after.map(values::exact_time)),
        ];
        own.into_iter()
            .chain(etcd::spellings(&self.etcd))
            .chain(self.lanes.spellings())
            .chain(ub::spellings(&self.ub))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_has_a_pool_if_it_listens_or_has_members() {
        assert!(PoolOptions::default().with_defaults().resolve().unwrap().is_none());
        let members = addresses::pool("10.0.0.1:1").ok();
        let pool = PoolOptions { members, ..Default::default() }.resolve().unwrap().unwrap();
        assert_eq!((pool.replicas, pool.net.timeout), (1, Duration::from_secs(1)));
    }

    #[test]
    fn only_loopback_goes_without_a_key() {
        let key = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&key, " 0123456789abcdef\n").unwrap();
        let loopback = ["127.0.0.2:0", "localhost:1", "[::1]:1", "[::ffff:127.0.0.1]:1"];
        for text in loopback.into_iter().chain(["0.0.0.0:1", "[::]:1", "10.0.0.1:1", "0:1"]) {
            let mut options =
                PoolOptions { listen: addresses::listen(text).ok(), ..Default::default() };
            assert_eq!(options.resolve().is_ok(), loopback.contains(&text), "{text}");
            options.key_file = Some(key.path().into());
            assert!(options.resolve().unwrap().unwrap().net.key.is_some());
        }
    }
}
