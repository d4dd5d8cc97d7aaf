//! TCP sockets as the pool wants them, and the interfaces that they can use.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::fabric::NicReport;
use super::{Fabric, Marks, PeerAddress};

/// Keepalive frees the idle connections of a host that has vanished.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);
const BACKLOG: u32 = 4096;
/// On a path this short, a buffer of `SHORT_PATH_BUFFER_BYTES` carries more than a core can copy.
const SHORT_ROUND_TRIP: Duration = Duration::from_micros(100);
const SHORT_PATH_BUFFER_BYTES: usize = 512 << 10;

pub struct PeerStream {
    pub input: Box<dyn AsyncRead + Send + Unpin>,
    pub output: Box<dyn AsyncWrite + Send + Unpin>,
}

fn open_for(address: SocketAddr, marks: Marks) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Accepted sockets inherit these.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_AFTER)?;
    mark(&socket, marks)?;
    Ok(socket)
}

pub fn mark(socket: impl AsFd, marks: Marks) -> io::Result<()> {
    let class = marks.traffic_class.unwrap_or(0);
    if sockopt::socket_domain(&socket)? == rustix::net::AddressFamily::INET6 {
        sockopt::set_ipv6_tclass(&socket, class.into())?;
    }
    // An IPv6 socket may carry IPv4.
    Ok(sockopt::set_ip_tos(&socket, class)?)
}

/// The kernel grows a send buffer to megabytes even where the path holds far less, and the bytes
/// have then left the processor's cache before they are sent. That costs a fifth of the speed.
pub fn fit_to_path(socket: &TcpStream) -> io::Result<()> {
    if round_trip(socket).is_some_and(|time| time <= SHORT_ROUND_TRIP) {
        sockopt::set_socket_send_buffer_size(socket, SHORT_PATH_BUFFER_BYTES)?;
    }
    Ok(())
}

/// The round-trip time that the kernel has measured, which on a new connection is the handshake's.
#[allow(unsafe_code)]
fn round_trip(socket: &TcpStream) -> Option<Duration> {
    let mut len = libc::socklen_t::try_from(size_of::<libc::tcp_info>()).ok()?;
    // SAFETY: the struct is integers, and the kernel writes no more of it than `len`.
    let (status, info) = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (level, name, place) = (libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast());
        (libc::getsockopt(socket.as_raw_fd(), level, name, place, &raw mut len), info)
    };
    (status == 0 && info.tcpi_rtt > 0).then(|| Duration::from_micros(info.tcpi_rtt.into()))
}

pub async fn connect(address: &PeerAddress, marks: Marks) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("its name has no address");
    for address in tokio::net::lookup_host((&*address.host, address.port)).await? {
        match async { open_for(address, marks)?.connect(address).await }.await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

pub fn listen(address: SocketAddr, marks: Marks) -> io::Result<TcpListener> {
    let socket = open_for(address, marks)?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Lists the interfaces through which a listener at `host` is reached.
pub fn devices(host: IpAddr) -> Vec<NicReport> {
    let describe = |interface: if_addrs::Interface| {
        let number = |file: &str| {
            let path = format!("/sys/class/net/{}/{file}", interface.name);
            std::fs::read_to_string(path).ok()?.trim().parse::<u32>().ok()
        };
        let address: Ipv6Addr = match interface.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        NicReport {
            fabric: Fabric::Tcp,
            port: 1,
            address,
            address_index: None,
            mode: None,
            mtu_bytes: number("mtu").unwrap_or(0),
            numa_node: number("device/numa_node"),
            near: true,
            up: interface.is_oper_up() || interface.is_loopback(),
            name: interface.name,
        }
    };
    let serves = |interface: &if_addrs::Interface| match host.is_unspecified() {
        true => !interface.is_loopback() && (host.is_ipv6() || interface.ip().is_ipv4()),
        false => {
            interface.ip() == host
                || (host.is_loopback() && interface.ip() == std::net::Ipv4Addr::LOCALHOST)
        }
    };
    if_addrs::get_if_addrs().unwrap_or_default().into_iter().filter(serves).map(describe).collect()
}
