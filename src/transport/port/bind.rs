//! Finding a port number, and binding its sockets.

use std::{io, net::SocketAddr};

use tokio::net::TcpListener;

use crate::{
    Error, ErrorKind, Result,
    transport::{socket::Socket, tcp, tuning::Settings},
};

/// How many of the system's free UDP ports are tried, to find one that is free for TCP too.
const TRIES: usize = 64;

/// A listening port's UDP socket, and its TCP socket if it is to have one.
pub(super) fn to_listen(
    settings: &Settings,
    addr: SocketAddr,
) -> Result<(Socket, Option<TcpListener>)> {
    first_free(settings, addr, |addr| {
        let failed = |error| Error::io(format!("cannot bind UDP address {addr}"), error);
        let socket = settings.network.bind(addr, settings.socket_buffer).map_err(failed)?;
        if !settings.accepts_tcp {
            return Ok((socket, None));
        }
        let addr = socket.local_addr()?;
        let failed = |error| Error::io(format!("cannot bind TCP address {addr}"), error);
        Ok((socket, Some(tcp::listen(addr).map_err(failed)?)))
    })
}

pub(super) fn to_dial(settings: &Settings, addr: SocketAddr) -> Result<Socket> {
    first_free(settings, addr, |addr| {
        let socket = settings.network.bind(addr, settings.socket_buffer);
        socket.map_err(|error| Error::io("cannot open a UDP socket", error))
    })
}

/// Port 0 in `addr` stands for any free port of those that `settings` allow.
fn first_free<T>(
    settings: &Settings,
    mut addr: SocketAddr,
    bind: impl Fn(SocketAddr) -> Result<T>,
) -> Result<T> {
    let is_in_use = |bound: &Result<T>| {
        bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddressInUse)
    };
    if addr.port() != 0 {
        return bind(addr);
    }
    let Some(ports) = &settings.ports else {
        let found = (1..TRIES).map(|_| bind(addr)).find(|bound| !is_in_use(bound));
        return found.unwrap_or_else(|| bind(addr));
    };
    for port in ports.clone() {
        addr.set_port(port);
        let bound = bind(addr);
        if !is_in_use(&bound) {
            return bound;
        }
    }
    let (first, last) = (ports.start(), ports.end());
    let text = format!("all of the allowed ports, {first} to {last}, are in use; allow more");
    Err(Error::io("cannot open a socket", io::Error::new(io::ErrorKind::AddrInUse, text)))
}
