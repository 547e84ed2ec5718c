//! How QUIC is configured, and why.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use aws_lc_rs::hmac;
use quinn_proto::{
    AckFrequencyConfig, ClientConfig, EndpointConfig, HashedConnectionIdGenerator,
    MtuDiscoveryConfig, ServerConfig, TransportConfig, VarInt,
    congestion::{ControllerFactory, CubicConfig},
    crypto::rustls::QuicClientConfig,
};
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

use super::{
    Carrier, Congestion, Network, Tls,
    congestion::{self, BypassFactory, Hints},
    datagram::Route,
    tcp,
};
use crate::{Credentials, Result, sync::lock};

/// The most UDP payload in one system call, over IPv4 or IPv6.
pub(super) const MAX_BATCH_BYTES: usize = 65_487;

/// The largest packet. Cost is per packet, so larger is faster, and two fill a batch.
const MAX_PACKET_BYTES: u16 = (MAX_BATCH_BYTES / 2) as u16;

/// What every QUIC path must carry (RFC 9000, section 14).
const MIN_PACKET_BYTES: u16 = 1200;

/// quinn panics if a packet of a handshake has 16,384 bytes. So if the certificates could fill one
/// that large, a local path starts at this size, and finds its own by MTU discovery. That costs
/// half a megabyte of probes, which a crowd of new connections cannot afford.
const CAUTIOUS_PACKET_BYTES: u16 = 16_000;

/// With the rest of a handshake, which is under 5 KB, these fit one such packet.
const FEW_CERTIFICATE_BYTES: usize = 10_000;

/// The most of a handshake that may wait for a lost packet. rustls takes a chain of up to 64 KiB.
const HANDSHAKE_BYTES: usize = 72 << 10;

/// What QUIC assumes before it has measured: a long link, but a third of RFC 9002's 333 ms, so that
/// a lost first packet is repeated sooner.
pub(super) const INITIAL_ROUND_TRIP: Duration = Duration::from_millis(100);

/// What the layers above decide about the transport.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(crate) network: Network,
    pub(crate) liveness: Duration,
    pub(crate) congestion: Congestion,
    pub(crate) socket_buffer: usize,
    /// Where a socket's port comes from when any will do, unless the system is to pick it.
    pub(crate) ports: Option<std::ops::RangeInclusive<u16>>,
    pub(crate) max_connections: usize,
    /// Whether listening ports take clients over TCP too.
    pub(crate) accepts_tcp: bool,
    /// The most unread bytes on a connection. Credit keeps an honest peer well below it.
    pub(crate) window: u64,
}

/// What all ports of one endpoint share.
pub(crate) struct Transport {
    pub(crate) settings: Settings,
    tls: Mutex<Arc<Tls>>,
    pub(crate) tasks: TaskTracker,
    pub(crate) runtime: Handle,
    /// Each admitted connection holds a clone.
    pub(super) company: Arc<()>,
    /// It holds the key of the tokens by which clients prove their address, which outlasts a `Tls`.
    server: ServerConfig,
}

/// What a port makes its connection ids and stateless resets with. Both follow from the credentials
/// and the address, so a restarted server can tell its old clients at once that they are forgotten.
#[derive(Clone)]
pub(super) struct PortKeys {
    reset: Arc<hmac::Key>,
    ids: u64,
}

impl PortKeys {
    pub(super) fn id_generator(&self) -> HashedConnectionIdGenerator {
        HashedConnectionIdGenerator::from_key(self.ids)
    }
}

impl Transport {
    pub(crate) fn new(
        credentials: &Credentials,
        settings: Settings,
        runtime: Handle,
    ) -> Result<Self> {
        let tls = Tls::new(credentials.material())?;
        Ok(Self {
            settings,
            tasks: TaskTracker::new(),
            runtime,
            company: Arc::default(),
            server: ServerConfig::with_crypto(tls.server.clone()),
            tls: Mutex::new(tls),
        })
    }

    /// What new connections use.
    pub(crate) fn tls(&self) -> Arc<Tls> {
        lock(&self.tls).clone()
    }

    pub(crate) fn set_tls(&self, tls: Arc<Tls>) {
        *lock(&self.tls) = tls;
    }

    /// Spawns a task that shutdown waits for.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn_on(task, &self.runtime);
    }

    /// The keys of the port that is bound to `addr`.
    pub(super) fn port_keys(&self, addr: SocketAddr) -> PortKeys {
        // Many hosts bind the same wildcard address, and must not be able to reset each other.
        let place = format!("{addr} {}", host_name());
        let tls = self.tls();
        let secret = |label| tls.material.derive_secret(label, place.as_bytes());
        PortKeys {
            reset: Arc::new(hmac::Key::new(hmac::HMAC_SHA256, &*secret("stateless reset"))),
            ids: bytemuck::pod_read_unaligned(&secret("connection id")[..8]),
        }
    }

    pub(super) fn endpoint_config(&self, keys: &PortKeys) -> EndpointConfig {
        let mut config = EndpointConfig::new(keys.reset.clone());
        let keys = keys.clone();
        config
            .cid_generator(move || Box::new(keys.id_generator()))
            .min_reset_interval(Duration::from_micros(200))
            .rng_seed(self.settings.network.seed())
            .max_udp_payload_size(MAX_PACKET_BYTES)
            .expect("the largest packet is a legal UDP payload");
        config
    }

    pub(super) fn client_config(
        &self,
        tls: &Tls,
        crypto: Arc<QuicClientConfig>,
        peer: SocketAddr,
        carrier: Carrier,
    ) -> (ClientConfig, Arc<Hints>) {
        let (path, hints) = self.path_config(tls, peer, carrier);
        let mut config = ClientConfig::new(crypto);
        config.transport_config(path);
        (config, hints)
    }

    pub(super) fn server_config(
        &self,
        tls: &Tls,
        peer: SocketAddr,
        carrier: Carrier,
    ) -> (Arc<ServerConfig>, Arc<Hints>) {
        let (path, hints) = self.path_config(tls, peer, carrier);
        let mut config = self.server.clone();
        config.crypto = tls.server.clone();
        config.transport_config(path);
        (Arc::new(config), hints)
    }

    /// The configuration that looks at a first packet, and never accepts it.
    pub(super) fn screening_config(&self) -> Arc<ServerConfig> {
        Arc::new(self.server.clone())
    }

    /// QUIC's settings for one connection, and the way to its congestion controller.
    fn path_config(
        &self,
        tls: &Tls,
        peer: SocketAddr,
        carrier: Carrier,
    ) -> (Arc<TransportConfig>, Arc<Hints>) {
        let Settings { liveness, window, ref network, .. } = self.settings;
        let route = match carrier {
            Carrier::Udp => network.route(peer),
            // TCP takes a datagram of any size, as a path within this host does.
            Carrier::Tcp => Route { payload: tcp::DATAGRAM_BYTES, local: true },
        };
        let packet = route.payload.clamp(MIN_PACKET_BYTES, MAX_PACKET_BYTES);
        let first_packet = match route.local {
            true if tls.material.chain_bytes() <= FEW_CERTIFICATE_BYTES => packet,
            true => packet.min(CAUTIOUS_PACKET_BYTES),
            false => MIN_PACKET_BYTES,
        };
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

        let hints = Arc::<Hints>::default();
        let window = VarInt::from_u64(window).unwrap_or(VarInt::MAX);
        // 32 Ethernet packets, as much of the web starts with, or 6 of the largest.
        let initial_window = (6 * u64::from(packet)).max(32 * 1452);
        let controller: Arc<dyn ControllerFactory + Send + Sync> = match self.settings.congestion {
            Congestion::Model => {
                Arc::new(congestion::Factory { initial_window, hints: hints.clone() })
            }
            Congestion::Cubic => {
                Arc::new(CubicConfig::default().initial_window(initial_window).clone())
            }
        };

        let mut config = TransportConfig::default();
        config
            // Each end keeps its own limit, and sends its own keep-alives. This tells the peer ours.
            .max_idle_timeout(liveness.try_into().ok())
            .crypto_buffer_size(HANDSHAKE_BYTES)
            // Until a peer is admitted it may open one stream, for its hello.
            .max_concurrent_bidi_streams(VarInt::from_u32(0))
            .max_concurrent_uni_streams(VarInt::from_u32(1))
            .stream_receive_window(window)
            .receive_window(window)
            .send_window(window.into_inner())
            .datagram_receive_buffer_size(None)
            // A millisecond of reordering at 1 Gbit/s is not loss. Time still finds real loss.
            .packet_threshold(128)
            .initial_rtt(INITIAL_ROUND_TRIP)
            .initial_mtu(first_packet)
            .min_mtu(if carrier == Carrier::Tcp { packet } else { MIN_PACKET_BYTES })
            .mtu_discovery_config((carrier == Carrier::Udp).then_some(discovery))
            .ack_frequency_config(Some(acks))
            .congestion_controller_factory(Arc::new(BypassFactory {
                inner: controller,
                hints: hints.clone(),
            }));
        (Arc::new(config), hints)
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
