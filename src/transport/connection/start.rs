//! Starting a connection, as a client or as a server.
//!
//! Each has a QUIC endpoint of its own. quinn does a server's part of the TLS handshake inside its
//! endpoint, so one that a port's connections shared would have to be locked for that long.

use std::{net::SocketAddr, sync::Arc};

use quinn_proto::{
    ConnectionId, ConnectionIdGenerator, DatagramEvent, Endpoint, RandomConnectionIdGenerator,
};

use super::Connection;
use crate::{
    Error, Result,
    transport::{
        Carrier,
        datagram::Datagram,
        port::{Arrival, LANE_ID_PREFIX, Port, Registration},
        tuning::Transport,
    },
};

impl Connection {
    /// Starts a connection to `peer`, whose certificate must be for `name`, from a port of its own.
    pub(crate) fn dial(transport: &Arc<Transport>, peer: SocketAddr, name: &str) -> Result<Self> {
        Self::start(Port::for_dialling(transport, peer)?, peer, name, None)
    }

    /// The same over TCP, once the server has greeted.
    pub(crate) async fn dial_tcp(
        transport: &Arc<Transport>,
        peer: SocketAddr,
        name: &str,
    ) -> Result<Self> {
        Self::start(Port::for_dialling_tcp(transport, peer).await?, peer, name, None)
    }

    /// The same for a lane, which a server answers even if it takes no more clients.
    pub(crate) async fn dial_lane(
        transport: &Arc<Transport>,
        carrier: Carrier,
        peer: SocketAddr,
        name: &str,
    ) -> Result<Self> {
        let random = RandomConnectionIdGenerator::new(12).generate_cid();
        let id = ConnectionId::new(&[LANE_ID_PREFIX, &random[..]].concat());
        let registration = match carrier {
            Carrier::Udp => Port::for_dialling(transport, peer)?,
            Carrier::Tcp => Port::for_dialling_tcp(transport, peer).await?,
        };
        Self::start(registration, peer, name, Some(id))
    }

    fn start(
        registration: Registration,
        peer: SocketAddr,
        name: &str,
        first_id: Option<ConnectionId>,
    ) -> Result<Self> {
        let transport = &registration.port.transport;
        let mut endpoint = Endpoint::new(registration.endpoint_config(), None, true, None);
        let tls = transport.tls();
        let (crypto, name) = tls.client_for(name)?;
        let carrier = registration.socket().carrier();
        let (mut config, hints) = transport.client_config(&tls, crypto, peer, carrier);
        if let Some(id) = first_id {
            config.initial_dst_cid_provider(Arc::new(move || id));
        }
        let started = endpoint.connect(transport.settings.network.now(), config, peer, &name);
        let (handle, quic) = started.map_err(|error| {
            Error::invalid(format!("cannot connect: {error}")).with_source(error)
        })?;
        Ok(Self::new(registration, endpoint, handle, quic, hints, tls))
    }

    /// Answers a client's first packet. `None` if the packet is bad; the client is told why, if it
    /// can be.
    pub(crate) fn accept_from(arrival: Arrival) -> Option<Self> {
        let Arrival { registration, first, time } = arrival;
        let Datagram { from, to, ecn, bytes } = first;
        let port = &registration.port;
        let tls = port.transport.tls();
        let (config, hints) =
            port.transport.server_config(&tls, from, registration.socket().carrier());
        let mut endpoint = Endpoint::new(registration.endpoint_config(), Some(config), true, None);
        let mut response = Vec::new();
        let DatagramEvent::NewConnection(incoming) =
            endpoint.handle(time, from, to, ecn, bytes, &mut response)?
        else {
            return None;
        };
        let now = port.transport.settings.network.now();
        match endpoint.accept(incoming, now, &mut response, None) {
            Ok((handle, quic)) => {
                // The endpoint is for this connection alone.
                endpoint.set_server_config(None);
                let mut conn = Self::new(registration, endpoint, handle, quic, hints, tls);
                // A client that has stopped marking its packets has found that the path drops them.
                conn.may_mark = ecn.is_some();
                Some(conn)
            }
            Err(error) => {
                registration.socket().send(&error.response?, &response);
                None
            }
        }
    }
}
