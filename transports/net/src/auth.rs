//! The first bytes of a connection, in which both ends prove the pool's key.
//!
//! Each sends a *hello*: the magic, the protocol's version as four little-endian bytes, a byte each
//! for having a key and for wanting TLS, and a nonce. Then the dialer sends a keyed hash of both
//! hellos, and the listener its own if that was right. Nothing of variable length comes before.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::socket::PeerStream;
use super::socket_owner::require_same_user;
use super::tls::Tls;
use super::{Key, malformed};

pub const PROTOCOL_VERSION: u32 = 3;
const MAGIC: &[u8; 12] = b"tierio pool\n";
const FLAGS_AT: usize = MAGIC.len() + 4;
const NONCE_AT: usize = FLAGS_AT + 2;
pub const HELLO_BYTES: usize = NONCE_AT + 32;

#[derive(Clone, Copy, PartialEq)]
pub enum HandshakeRole {
    Dialer = 1,
    Listener = 2,
}

pub async fn admit(
    mut socket: TcpStream,
    role: HandshakeRole,
    key: Option<&Key>,
    tls: Option<&Tls>,
) -> io::Result<PeerStream> {
    let own = hello(key.is_some(), tls.is_some())?;
    socket.write_all(&own).await?;
    let mut theirs = [0; HELLO_BYTES];
    socket.read_exact(&mut theirs[..FLAGS_AT]).await?;
    check_version(&theirs)?;
    socket.read_exact(&mut theirs[FLAGS_AT..]).await?;
    for (at, option) in (FLAGS_AT..).zip(["--pool-key-file", "--pool-tls"]) {
        if own[at] != theirs[at] {
            let who = if own[at] == 0 { "it has" } else { "only this node has" };
            return Err(malformed(format!("{who} {option}; give both the same")));
        }
    }

    if key.is_none() {
        require_same_user(&socket).await?;
    }

    let hellos = if role == HandshakeRole::Dialer { [own, theirs] } else { [theirs, own] };
    let key = key.map_or([0; 32], |key| key.0);
    let (mut input, mut output) = socket.split();
    prove(&mut input, &mut output, role, &key, hellos.as_flattened()).await?;
    let Some(tls) = tls else {
        let (input, output) = socket.into_split();
        return Ok(PeerStream { input: Box::new(input), output: Box::new(output) });
    };
    let (mut stream, secret) = tls.wrap(socket, role).await?;
    prove(&mut stream.input, &mut stream.output, role, &key, &secret).await?;
    Ok(stream)
}

pub fn hello(has_key: bool, has_tls: bool) -> io::Result<[u8; HELLO_BYTES]> {
    let mut hello = [0; HELLO_BYTES];
    let flags = [has_key.into(), has_tls.into()];
    hello[..NONCE_AT]
        .copy_from_slice(&[&MAGIC[..], &PROTOCOL_VERSION.to_le_bytes(), &flags].concat());
    aws_lc_rs::rand::fill(&mut hello[NONCE_AT..]).map_err(io::Error::other)?;
    Ok(hello)
}

fn check_version(hello: &[u8; HELLO_BYTES]) -> io::Result<()> {
    let version = hello.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk());
    match version.map(|&bytes| u32::from_le_bytes(bytes)) {
        Some(PROTOCOL_VERSION) => Ok(()),
        Some(other) => Err(malformed(format!(
            "it speaks pool protocol {other} and this tierio {PROTOCOL_VERSION}; upgrade the older"
        ))),
        None => Err(malformed("it is not a tierio node")),
    }
}

async fn prove(
    input: &mut (impl AsyncRead + Unpin),
    output: &mut (impl AsyncWrite + Unpin),
    role: HandshakeRole,
    key: &[u8; 32],
    subject: &[u8],
) -> io::Result<()> {
    let proof_of =
        |role: HandshakeRole| blake3::keyed_hash(key, &[&[role as u8], subject].concat());
    let mut theirs = [0; 32];
    if role == HandshakeRole::Dialer {
        output.write_all(proof_of(role).as_bytes()).await?;
        output.flush().await?;
    }
    input.read_exact(&mut theirs).await?;
    // Hashes are compared in constant time.
    let is_right = proof_of(if role == HandshakeRole::Dialer {
        HandshakeRole::Listener
    } else {
        HandshakeRole::Dialer
    }) == theirs;
    if role == HandshakeRole::Listener {
        output.write_all(&if is_right { proof_of(role).into() } else { [0; 32] }).await?;
        output.flush().await?;
    }
    is_right
        .then_some(())
        .ok_or_else(|| malformed("its key differs; give both the same --pool-key-file"))
}
