//! How QUIC is configured, and why.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use aws_lc_rs::hmac;
use quinn_proto::{
    AckFrequencyConfig, ClientConfig, EndpointConfig, HashedConnectionIdGenerator,
    MtuDiscoveryConfig, ServerConfig, TransportConfig, VarInt,
    congestion::{ControllerFactory, CubicConfig},
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

use super::{
    Congestion, Network,
    congestion::{self, Hints},
};
use crate::{Credentials, Error, Result};

/// The most UDP payload in one system call, over IPv4 or IPv6.
pub(super) const MAX_BATCH_BYTES: usize = 65_487;

/// The largest packet. Cost is per packet, so larger is faster, and two fill a batch.
const MAX_PACKET_BYTES: u16 = (MAX_BATCH_BYTES / 2) as u16;

/// What every QUIC path must carry (RFC 9000, section 14).
const MIN_PACKET_BYTES: u16 = 1200;

/// What the layers above decide about the transport.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(crate) network: Network,
    pub(crate) liveness: Duration,
    pub(crate) congestion: Congestion,
    pub(crate) socket_buffer: usize,
    pub(crate) max_connections: usize,
    /// The most unread bytes on a connection. Credit keeps an honest peer well below it.
    pub(crate) window: u64,
}

/// What all ports of one endpoint share.
pub(crate) struct Transport {
    pub(crate) settings: Settings,
    pub(crate) credentials: Credentials,
    pub(crate) tasks: TaskTracker,
    pub(crate) runtime: Handle,
    client: Arc<QuicClientConfig>,
    server: ServerConfig,
}

impl Transport {
    pub(crate) fn new(
        credentials: Credentials,
        settings: Settings,
        runtime: Handle,
    ) -> Result<Self> {
        let client = QuicClientConfig::try_from(credentials.client_config()?);
        let server = QuicServerConfig::try_from(credentials.server_config()?);
        let (client, server) = (client.map_err(Error::invalid)?, server.map_err(Error::invalid)?);
        Ok(Self {
            settings,
            credentials,
            tasks: TaskTracker::new(),
            runtime,
            client: Arc::new(client),
            server: ServerConfig::with_crypto(Arc::new(server)),
        })
    }

    /// Spawns a task that shutdown waits for.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn_on(task, &self.runtime);
    }

    /// Both keys follow from the credentials and the address, so a restarted server can tell its
    /// old clients at once that their connections are gone.
    pub(super) fn endpoint_config(&self, addr: SocketAddr) -> EndpointConfig {
        // Many hosts bind the same wildcard address, and must not be able to reset each other.
        let place = format!("{addr} {}", host_name());
        let secret = |label| self.credentials.derive_secret(label, place.as_bytes());
        let reset_key = hmac::Key::new(hmac::HMAC_SHA256, &*secret("stateless reset"));
        let id_key = bytemuck::pod_read_unaligned(&secret("connection id")[..8]);
        let mut config = EndpointConfig::new(Arc::new(reset_key));
        config
            .cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)))
            .min_reset_interval(Duration::from_micros(200))
            .rng_seed(self.settings.network.seed())
            .max_udp_payload_size(MAX_PACKET_BYTES)
            .expect("the largest packet is a legal UDP payload");
        config
    }

    pub(super) fn client_config(&self, peer: SocketAddr, hints: Arc<Hints>) -> ClientConfig {
        let mut config = ClientConfig::new(self.client.clone());
        config.transport_config(self.path_config(peer, hints));
        config
    }

    /// With no `peer`, the configuration that looks at a first packet.
    pub(super) fn server_config(
        &self,
        peer: Option<(SocketAddr, Arc<Hints>)>,
    ) -> Arc<ServerConfig> {
        let mut config = self.server.clone();
        if let Some((peer, hints)) = peer {
            config.transport_config(self.path_config(peer, hints));
        }
        Arc::new(config)
    }

    fn path_config(&self, peer: SocketAddr, hints: Arc<Hints>) -> Arc<TransportConfig> {
        let Settings { liveness, window, ref network, .. } = self.settings;
        let route = network.route(peer);
        let packet = route.payload.clamp(MIN_PACKET_BYTES, MAX_PACKET_BYTES);
        let mut discovery = MtuDiscoveryConfig::default();
        // A burst of ordinary loss can look like a black hole, so look again soon.
        discovery
            .upper_bound(packet)
            .minimum_change(4)
            .black_hole_cooldown(Duration::from_millis(20));

        // A batch of packets gets one acknowledgement, and a lone request gets it with its reply.
        let mut acks = AckFrequencyConfig::default();
        acks.ack_eliciting_threshold(VarInt::from_u32(1))
            .max_ack_delay(Some(Duration::from_millis(2)));

        // The idle timer restarts at the first keep-alive that goes unanswered.
        let keep_alive = liveness / 10;
        let window = VarInt::from_u64(window).unwrap_or(VarInt::MAX);
        // 32 Ethernet packets, as much of the web starts with, or 6 of the largest.
        let initial_window = (6 * u64::from(packet)).max(32 * 1452);
        let controller: Arc<dyn ControllerFactory + Send + Sync> = match self.settings.congestion {
            Congestion::Model => Arc::new(congestion::Factory { initial_window, hints }),
            Congestion::Cubic => {
                Arc::new(CubicConfig::default().initial_window(initial_window).clone())
            }
        };

        let mut config = TransportConfig::default();
        config
            .max_idle_timeout((liveness - keep_alive).try_into().ok())
            .keep_alive_interval(Some(keep_alive))
            // Until a peer is admitted it may open one stream, for its hello.
            .max_concurrent_bidi_streams(VarInt::from_u32(0))
            .max_concurrent_uni_streams(VarInt::from_u32(1))
            .stream_receive_window(window)
            .receive_window(window)
            .send_window(window.into_inner())
            .datagram_receive_buffer_size(None)
            // A millisecond of reordering at 1 Gbit/s is not loss. Time still finds real loss.
            .packet_threshold(128)
            .initial_rtt(Duration::from_millis(100))
            .initial_mtu(if route.local { packet } else { MIN_PACKET_BYTES })
            .mtu_discovery_config(Some(discovery))
            .ack_frequency_config(Some(acks))
            .congestion_controller_factory(controller);
        Arc::new(config)
    }
}

#[cfg(unix)]
fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

#[cfg(not(unix))]
fn host_name() -> String {
    std::env::var("COMPUTERNAME").unwrap_or_default()
}
