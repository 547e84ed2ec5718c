//! Errors that say why a connection could not be made, or has ended.

use std::io;

use quinn_proto::{ConnectionError, TransportErrorCode};

use crate::{
    Error, ErrorKind,
    transport::{Tls, tuning::Transport},
    wire::Reason,
};

/// Why QUIC ended a connection. `obstacle` is what last stood in the way of its packets.
pub(super) fn ending(
    transport: &Transport,
    tls: &Tls,
    reason: ConnectionError,
    obstacle: Option<&Error>,
) -> Error {
    let failure = |code: TransportErrorCode, detail: &str, by_peer| match u64::from(code) {
        // RFC 9001, section 4.8: these codes carry a TLS alert.
        code @ 0x100..0x200 => tls.material.explain_failure(code as u8, detail, by_peer),
        _ if code == TransportErrorCode::CONNECTION_REFUSED => port_is_full(),
        _ if code == TransportErrorCode::APPLICATION_ERROR => {
            Error::new(ErrorKind::Closed, "the peer closed the connection during the handshake")
        }
        _ => Error::protocol(format!("QUIC failed: {code}: {detail}")),
    };
    let error = match &reason {
        ConnectionError::TransportError(error) => failure(error.code, &error.reason, false),
        ConnectionError::ConnectionClosed(close) => {
            failure(close.error_code, &String::from_utf8_lossy(&close.reason), true)
        }
        ConnectionError::ApplicationClosed(close) => {
            let text = String::from_utf8_lossy(&close.reason);
            return Reason::from_code(close.error_code.into_inner(), &text).to_error();
        }
        ConnectionError::Reset => {
            let text = "the peer has restarted, or has forgotten the connection";
            Error::new(ErrorKind::PeerLost, text)
        }
        ConnectionError::TimedOut => return silence(transport, obstacle),
        other => Error::protocol(format!("QUIC failed: {other}")),
    };
    error.with_source(reason)
}

/// The peer has been silent for the liveness timeout.
pub(super) fn silence(transport: &Transport, obstacle: Option<&Error>) -> Error {
    let limit = transport.settings.liveness;
    let stopped = format!("the peer stopped answering (the liveness timeout is {limit:?})");
    let cause = obstacle.cloned().unwrap_or_else(|| {
        Error::new(ErrorKind::PeerLost, "it died, is frozen, or the network is down")
    });
    cause.with_kind(ErrorKind::PeerLost).context(stopped)
}

/// The peer has given this end up, and its word of that came through.
pub(super) fn one_way(obstacle: Option<&Error>) -> Error {
    let cause = obstacle.cloned().unwrap_or_else(|| {
        Error::new(ErrorKind::PeerLost, "the network is down in that direction only")
    });
    cause.with_kind(ErrorKind::PeerLost).context("the peer heard nothing from us, and gave up")
}

/// The peer's host has refused several probes in a row.
pub(super) fn port_closed() -> Error {
    let text = "the peer's process has ended: its host says that its UDP port is closed";
    let source = io::Error::from(io::ErrorKind::ConnectionRefused);
    Error::new(ErrorKind::PeerLost, text).with_source(source)
}

/// The TCP connection that carried it has ended.
pub(super) fn tcp_ended(error: io::Error) -> Error {
    let text = "the TCP connection has ended, as it does when the peer's process ends";
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::new(ErrorKind::PeerLost, text).with_source(error),
        _ => Error::caused(ErrorKind::PeerLost, text, error),
    }
}

/// This host would not send a packet.
pub(super) fn send_failure(error: io::Error) -> Error {
    use io::ErrorKind::{HostUnreachable, InvalidInput, NetworkDown, NetworkUnreachable};
    let doing = match error.kind() {
        NetworkUnreachable | HostUnreachable | NetworkDown => "this host has no route to it",
        // Linux gives this for a blackhole route.
        InvalidInput => "this host has no usable route to it",
        io::ErrorKind::PermissionDenied => {
            "a firewall or a route on this host forbids sending UDP to it"
        }
        _ => "this host cannot send UDP to it",
    };
    Error::io(doing, error)
}

/// The network has answered a packet to `port` with an ICMP error.
pub(super) fn report(error: io::Error, port: u16) -> Error {
    let said = match error.kind() {
        io::ErrorKind::ConnectionRefused => format!(
            "its host says that UDP port {port} is closed, so no server listens there or a \
             firewall rejects it"
        ),
        _ => "a router or a firewall on the way says that UDP cannot reach it".to_owned(),
    };
    Error::io(said, error)
}

pub(super) fn port_is_full() -> Error {
    Error::new(ErrorKind::Overloaded, "the server is at its limit of connections")
}

pub(super) fn evicted() -> Error {
    Error::new(ErrorKind::Overloaded, "the handshake gave way to newer ones")
}
