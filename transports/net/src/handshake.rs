//! The messages that follow authentication, each as postcard behind its length.
//!
//! The dialer sends a [`Greeting`] and gets a [`Welcome`]. It may then send a [`ChannelRequest`],
//! get a [`ChannelReply`], and confirm with [`Probed`] that the channel works.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::fabric::NicReport;
use super::socket::PeerStream;
use super::{Fabric, Identity, Lane, Marks, malformed};

#[derive(Serialize, Deserialize)]
pub struct Greeting {
    /// This id is the same on all of a dialer's connections, so that the listener can group them.
    pub connection_pool: u64,
    pub lane: Lane,
    pub marks: Marks,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Welcome {
    pub identity: Identity,
    pub fabric: Fabric,
    /// The marks that the listener uses on this connection.
    pub marks: Marks,
    /// The listener's devices on a one-sided fabric, or why it has none.
    pub devices: Result<Vec<NicReport>, String>,
    pub probe_offset: usize,
}

#[derive(Serialize, Deserialize)]
pub struct ChannelRequest {
    /// An index into the listener's list of devices.
    pub device: usize,
    pub info: Vec<u8>,
}

pub type ChannelReply = Result<Vec<u8>, String>;

/// The channel has carried a transfer, so the listener may use it too.
#[derive(Serialize, Deserialize)]
pub struct Probed;

impl PeerStream {
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let len = u16::try_from(bytes.len()).map_err(io::Error::other)?;
        self.output.write_all(&[&len.to_le_bytes(), &bytes[..]].concat()).await?;
        self.output.flush().await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut bytes = vec![0; self.input.read_u16_le().await?.into()];
        self.input.read_exact(&mut bytes).await?;
        postcard::from_bytes(&bytes).map_err(|_| malformed("its handshake is malformed"))
    }
}
