//! The listening socket.

use std::{io, net::SocketAddr};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// Connections that may wait to be accepted. The system may allow fewer.
const BACKLOG: i32 = 1024;

pub(in crate::transport) fn listen(addr: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
    if addr.is_ipv6() {
        // A wish, as for UDP.
        let _ = socket.set_only_v6(false);
    }
    // So that a restarted server need not wait for its old connections. On Windows it would let
    // another program take the port.
    socket.set_reuse_address(cfg!(unix))?;
    socket.set_nonblocking(true)?;
    socket.bind(&addr.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}
