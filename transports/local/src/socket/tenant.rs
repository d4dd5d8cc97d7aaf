//! A tenant's socket, which faces programs that the node does not trust.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use tierio_io::anchor::{Anchor, path_of};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use super::Connection;
use super::peer::refuse_descriptors;
use crate::wire::tenant::MAX_TENANT_REQUEST_BYTES;

/// What the large requests of all of a tenant's connections may take of the node's memory.
const REQUESTS_BYTES: usize = 8 * MAX_TENANT_REQUEST_BYTES;

pub struct TenantListener {
    socket: UnixListener,
    request_bytes: Arc<Semaphore>,
}

impl TenantListener {
    /// Takes over the socket of an earlier process.
    pub fn inherit(socket: OwnedFd) -> io::Result<Self> {
        UnixListener::from_std(socket.into()).map(Self::new)
    }

    fn new(socket: UnixListener) -> Self {
        refuse_descriptors(&socket);
        Self { socket, request_bytes: Semaphore::new(REQUESTS_BYTES).into() }
    }

    pub async fn accept(&self) -> io::Result<Connection> {
        Ok(Connection::new(self.socket.accept().await?.0, Some(self.request_bytes.clone())))
    }
}

impl AsFd for TenantListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A socket under a temporary name, so that it appears with its owner and mode, or not at all.
pub struct NewSocket {
    _folder: Anchor,
    temporary: PathBuf,
    path: PathBuf,
}

impl NewSocket {
    /// Makes the folder if it is missing. Only a socket may be at `path` already, and only one that
    /// nothing listens on, unless it `is_own`.
    pub async fn bind(
        path: &Path,
        [user, group]: [Option<u32>; 2],
        mode: u32,
        is_own: bool,
    ) -> io::Result<(Self, TenantListener)> {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::IsADirectory)?;
        make_folders(folder)?;
        let folder = Anchor::open(folder)?;
        let path = folder.path().join(name);
        if let Ok(found) = open_itself(&path) {
            if !found.metadata()?.file_type().is_socket() {
                return Err(io::Error::other("something that is not a socket is there"));
            }
            let answer = UnixStream::connect(path_of(&found)).await;
            if !is_own && !answer.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
                return Err(io::Error::other("another program listens there"));
            }
        }
        let temporary = folder.path().join(format!(".tierio-{:08x}", fastrand::u32(..)));
        let listener = TenantListener::new(UnixListener::bind(&temporary)?);
        let new = Self { _folder: folder, temporary, path };

        // The tenant may be able to write the folder, and so to put a link in the socket's place.
        let file = open_itself(&new.temporary)?;
        let (found, own_user) = (file.metadata()?, rustix::process::geteuid().as_raw());
        if !found.file_type().is_socket() || found.uid() != own_user || found.nlink() != 1 {
            return Err(io::Error::other("another program has replaced it"));
        }
        fs::set_permissions(path_of(&file), Permissions::from_mode(mode))?;
        std::os::unix::fs::chown(path_of(&file), user, group).map_err(|error| {
            io::Error::other(format!("the node may not give it to that user or group: {error}"))
        })?;
        Ok((new, listener))
    }

    pub fn publish(self) -> io::Result<()> {
        fs::rename(&self.temporary, &self.path)
    }
}

impl Drop for NewSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary);
    }
}

fn open_itself(path: &Path) -> io::Result<fs::File> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// Others can enter the new folders, whatever the node's umask.
fn make_folders(folder: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(folder.ancestors().take_while(|one| !one.exists()));
    missing.into_iter().rev().try_for_each(|one| {
        fs::create_dir(one)?;
        fs::set_permissions(one, Permissions::from_mode(0o755))
    })
}
