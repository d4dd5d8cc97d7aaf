//! What systemd is told of a node's life, as sd_notify(3) describes it. The crate for that takes no
//! abstract socket, which is what a service manager in a container may give.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use tierio_local::location::variable;

pub const SOCKET_VARIABLE: &str = "NOTIFY_SOCKET";

pub fn say_ready() {
    say("READY=1");
}

pub fn say_stopping() {
    say("STOPPING=1");
}

/// Does nothing unless a service manager has started this process.
fn say(state: &str) {
    if let Some(Err(error)) = variable(SOCKET_VARIABLE).map(|socket| send(&socket, state)) {
        tierio_reports::text::complain(&format!(
            "warning: cannot reach ${SOCKET_VARIABLE}: {error}"
        ));
    }
}

fn send(socket: &OsStr, state: &str) -> io::Result<()> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(socket),
    };
    UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address?).map(drop)
}
