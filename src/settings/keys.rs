//! Files that hold a secret.

use std::fs::File;
use std::io::{self, Read};
use std::net::ToSocketAddrs;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use tierio_net::PeerAddress;

const MIN_KEY_BYTES: usize = 16;
const MAX_KEY_FILE_BYTES: usize = 64 << 10;

/// Whether the address is only loopback, where a node may listen without a key.
pub fn is_loopback(address: &PeerAddress) -> io::Result<bool> {
    let mut sockets = (address.host.as_str(), address.port).to_socket_addrs()?;
    Ok(sockets.all(|socket| socket.ip().to_canonical().is_loopback()))
}

/// Reads a secret, without the surrounding whitespace and BOM that editors add.
pub fn read(flag: &str, path: &Path, how_to_make_one: &str) -> Result<Vec<u8>> {
    let (name, mut bytes) = (format!("{flag} {}", path.display()), Vec::new());
    File::open(path)
        .and_then(|file| file.take(MAX_KEY_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("cannot read {name}: {error}; {how_to_make_one}"))?;
    ensure!(
        bytes.len() <= MAX_KEY_FILE_BYTES,
        "{name} is over 64 KiB, and so not a key; {how_to_make_one}"
    );
    let secret = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
    ensure!(
        secret.len() >= MIN_KEY_BYTES,
        "{name} has under {MIN_KEY_BYTES} bytes; {how_to_make_one}"
    );
    Ok(secret.into())
}
