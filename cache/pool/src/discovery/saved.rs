//! The last good address list on the disk, for a node that starts while etcd or DNS is down.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tierio_net::PeerAddress;
use tokio::task::spawn_blocking;

use super::{Board, Discovery};

const VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct SavedMembers {
    path: PathBuf,
    discovery: Discovery,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    /// Where the list came from, so that one saved for another pool is not used.
    discovery: Discovery,
    addresses: Vec<PeerAddress>,
}

impl SavedMembers {
    pub fn new(path: PathBuf, discovery: Discovery) -> Self {
        Self { path, discovery }
    }

    /// Restores the address list, and then saves its changes while `following` makes them.
    pub async fn around(self, board: Board, following: impl Future<Output = ()>) {
        let restored = self.off_thread(|saved| saved.read()).await.unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                tracing::warn!("cannot use the members in {}: {error}", self.path.display());
            }
            Vec::new()
        });
        board.restore(restored.clone());
        tokio::join!(following, self.save_changes(&board, restored));
    }

    async fn save_changes(&self, board: &Board, mut on_disk: Vec<PeerAddress>) {
        let (mut address_list, mut is_failing) = (board.subscribe(), false);
        while let Ok(addresses) =
            (address_list.wait_for(|address_list| address_list.addresses != on_disk).await)
                .map(|address_list| address_list.addresses.clone())
        {
            on_disk.clone_from(&addresses);
            let outcome = self.off_thread(|saved| saved.write(addresses)).await;
            if let (Err(error), false) = (&outcome, is_failing) {
                tracing::warn!("cannot save the members in {}: {error}", self.path.display());
            }
            is_failing = outcome.is_err();
        }
    }

    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let saved = self.clone();
        spawn_blocking(|| work(saved)).await?
    }

    pub fn read(&self) -> io::Result<Vec<PeerAddress>> {
        let mut bytes = Vec::new();
        File::open(&self.path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        let json: serde_json::Value = serde_json::from_slice(&bytes)?;
        let version = &json["version"];
        if *version != VERSION {
            let problem = format!("it has format {version}, and this tierio reads {VERSION}");
            return Err(io::Error::other(problem));
        }
        let contents: Contents = serde_json::from_value(json)?;
        Ok(if contents.discovery == self.discovery { contents.addresses } else { Vec::new() })
    }

    pub fn write(&self, addresses: Vec<PeerAddress>) -> io::Result<()> {
        let contents = Contents { version: VERSION, discovery: self.discovery.clone(), addresses };
        tierio_types::durable::replace(&self.path, serde_json::to_vec(&contents)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_list_is_restored_only_for_its_own_pool_and_format() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("members.json");
        let saved =
            |port| SavedMembers::new(path.clone(), Discovery::Dns { name: "pool".into(), port });
        let addresses = vec!["rdma://10.0.0.1:1".parse().unwrap()];
        saved(1).write(addresses.clone()).unwrap();
        assert_eq!(saved(1).read().unwrap(), addresses);
        assert_eq!(saved(2).read().unwrap(), []);

        std::fs::write(&path, r#"{"version": 2}"#).unwrap();
        assert!(saved(1).read().unwrap_err().to_string().contains("format 2"));
        std::fs::write(&path, r#"{"version": 1, "addr"#).unwrap();
        assert!(saved(1).read().is_err());
    }
}
