//! The values of `--listen` and `--pool`. An error finishes a sentence that starts with the value.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, ensure};
use tierio_net::{Fabric, PeerAddress};
use tierio_pool::Discovery;

use super::values;

const MAX_POOL_NAME_BYTES: usize = 128;

fn after_scheme<'a>(text: &'a str, scheme: &str) -> Option<&'a str> {
    let (given, rest) = text.split_once("://")?;
    given.eq_ignore_ascii_case(scheme).then_some(rest)
}

pub fn address(text: &str) -> Result<PeerAddress> {
    let mut address: PeerAddress = text.parse().map_err(|problem: String| anyhow!(problem))?;
    if let Ok(ip) = address.host.parse::<IpAddr>() {
        address.host = ip.to_string();
    }
    Ok(address)
}

fn remote(text: &str) -> Result<PeerAddress> {
    let address = address(text)?;
    ensure!(address.port != 0, "has port 0, which only --listen takes");
    Ok(address)
}

/// Parses a list of addresses and sorts it, so that the same set always prints the same.
fn remotes(text: &str) -> Result<Vec<PeerAddress>> {
    let parse = |item| match remote(item) {
        Err(problem) if item != text => Err(anyhow!("lists {item:?}, which {problem}")),
        other => other,
    };
    let addresses = values::items(text).map(parse).collect::<Result<BTreeSet<_>>>()?;
    ensure!(!addresses.is_empty(), "has no address; write one such as 10.0.0.1:7300");
    Ok(addresses.into_iter().collect())
}

pub fn listen(text: &str) -> Result<PeerAddress> {
    let address = address(text)?;
    Ok(PeerAddress { fabric: address.fabric.or(Some(Fabric::Tcp)), ..address })
}

pub fn pool(text: &str) -> Result<Discovery> {
    if let Some(rest) = after_scheme(text, "etcd") {
        etcd(rest, false)
    } else if let Some(rest) = after_scheme(text, "etcd+https") {
        etcd(rest, true)
    } else if let Some(rest) = after_scheme(text, "dns") {
        let at = remote(rest).ok().filter(|at| at.fabric.is_none());
        let PeerAddress { host, port, .. } = at.context("is not like dns://NAME:PORT")?;
        Ok(Discovery::Dns { name: host, port })
    } else {
        let is_known = |item: &str| {
            !item.contains("://")
                || Fabric::ALL
                    .iter()
                    .any(|fabric| after_scheme(item, &fabric.to_string()).is_some())
        };
        ensure!(
            values::items(text).all(is_known),
            "has an unknown scheme, or mixes kinds; write tcp://, rdma:// or ub://HOST:PORT,..., etcd://HOST:PORT/NAME or dns://NAME:PORT"
        );
        remotes(text).map(Discovery::List)
    }
}

fn etcd(text: &str, tls: bool) -> Result<Discovery> {
    let malformed = "is not like etcd://HOST:PORT[,HOST:PORT...]/NAME";
    ensure!(!text.contains("://"), malformed);
    let (endpoints, name) = text.trim_end_matches('/').split_once('/').context(malformed)?;
    // A slash in the name would let one pool's etcd keys lie among another's.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    ensure!(
        name.len() <= MAX_POOL_NAME_BYTES && name.chars().all(is_plain),
        "has a bad pool name; use up to {MAX_POOL_NAME_BYTES} letters, digits, dots, dashes and underscores"
    );
    Ok(Discovery::Etcd {
        endpoints: remotes(endpoints).ok().context(malformed)?,
        pool: name.into(),
        tls,
    })
}

pub fn spell_pool(discovery: &Discovery) -> String {
    let joined =
        |all: &[PeerAddress]| all.iter().map(PeerAddress::to_string).collect::<Vec<_>>().join(",");
    match discovery {
        Discovery::List(addresses) => joined(addresses),
        Discovery::Dns { name, port } => {
            format!("dns://{}", PeerAddress { fabric: None, host: name.clone(), port: *port })
        }
        Discovery::Etcd { endpoints, pool, tls } => {
            format!("etcd{}://{}/{pool}", if *tls { "+https" } else { "" }, joined(endpoints))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listen_address_has_a_fabric_and_may_have_port_zero() {
        assert_eq!(listen("LocalHost:0").unwrap().to_string(), "tcp://localhost:0");
        assert_eq!(listen("RDMA://[0:0::1]:7").unwrap().to_string(), "rdma://[::1]:7");
    }

    #[test]
    fn a_pool_has_one_spelling() {
        for (text, spelling) in [
            ("rdma://b:2, tcp://A:1,c:3,rdma://b:2,", "c:3,tcp://a:1,rdma://b:2"),
            ("a:1,UB://b:1", "a:1,ub://b:1"),
            ("ETCD+https://a:1/p", "etcd+https://a:1/p"),
            ("DNS://Pool.svc:7300/", "dns://pool.svc:7300"),
            ("etcd://b:2379,[fd00::0:1]:2379/Llama-3/", "etcd://b:2379,[fd00::1]:2379/Llama-3"),
        ] {
            assert_eq!(spell_pool(&pool(text).unwrap()), spelling);
            assert_eq!(pool(spelling).unwrap(), pool(text).unwrap());
        }
    }

    #[test]
    fn a_bad_pool_is_told_what_it_lacks() {
        for (text, words) in [
            (",", "no address"),
            ("a:1,b", "\"b\", which has no port"),
            ("tcp://a:0", "port 0"),
            ("http://a:1", "etcd://HOST:PORT/NAME"),
            ("a:1,dns://b:1", "mixes kinds"),
            ("dns://a", "dns://NAME:PORT"),
            ("dns://a:1,b:1", "dns://NAME:PORT"),
            ("etcd://a:1", "/NAME"),
            ("etcd://a:1/", "/NAME"),
            ("etcd://a/p", "HOST:PORT"),
            ("etcd:///p", "HOST:PORT"),
            ("etcd://http://a:1/p", "HOST:PORT"),
            ("etcd://a:1/p/q", "bad pool name"),
        ] {
            let error = pool(text).unwrap_err().to_string();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
