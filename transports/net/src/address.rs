//! Where a node listens.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tierio_io::nic::Fabric;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PeerAddress {
    /// The fabric to use. `None` takes whichever the node offers.
    pub fabric: Option<Fabric>,
    /// A name or an IP address, without brackets.
    pub host: String,
    pub port: u16,
}

impl PeerAddress {
    pub fn of(fabric: Option<Fabric>, socket: SocketAddr) -> Self {
        Self { fabric, host: socket.ip().to_string(), port: socket.port() }
    }
}

impl fmt::Display for PeerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(fabric) = self.fabric {
            write!(f, "{fabric}://")?;
        }
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// The error is worded to follow the text that could not be parsed.
impl FromStr for PeerAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (fabric, rest) = match text.split_once("://") {
            None => (None, text),
            Some((scheme, rest)) => {
                let is_named = |fabric: &Fabric| scheme.eq_ignore_ascii_case(&fabric.to_string());
                let unknown = "has an unknown scheme; write tcp://, rdma:// or ub://HOST:PORT";
                (Some(Fabric::ALL.into_iter().find(is_named).ok_or(unknown)?), rest)
            }
        };
        let (host, port) = (rest.trim_end_matches('/').rsplit_once(':'))
            .filter(|(_, port)| !port.ends_with(']'))
            .ok_or("has no port; write one such as tcp://10.0.0.1:7300")?;
        let port = port.parse().map_err(|_| "has a port that is not a number up to 65535")?;
        let is_name = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(host) if host.parse::<Ipv6Addr>().is_ok() => host,
            None if !host.is_empty() && host.chars().all(is_name) => host,
            _ => return Err("has no valid host; write a name, 10.0.0.1 or [fd00::1]".into()),
        };
        Ok(Self { fabric, host: host.to_lowercase(), port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_print_as_they_are_read() {
        for text in ["tcp://10.0.0.1:7300", "rdma://[fd00::1]:1", "ub://a:1", "node-3.pool:65535"] {
            assert_eq!(text.parse::<PeerAddress>().unwrap().to_string(), text);
        }
        for text in ["", "a", "tcp://a", ":1", "a:65536", "udp://a:1", "::1:5", "[::1]", "a b:1"] {
            assert!(text.parse::<PeerAddress>().is_err(), "{text}");
        }
    }
}
