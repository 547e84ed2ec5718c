//! One bare quinn stream, tuned by hand for a fast link.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    AckFrequencyConfig, ClientConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, RecvStream,
    SendStream, ServerConfig, TokioRuntime, TransportConfig,
};
use socket2::SockRef;
use tokio::io::{AsyncWriteExt, BufStream, Join};

use super::framed::{BUFFER, Transport};
use super::tls;
use crate::worker::{Job, announce};

const WINDOW: u32 = 64 << 20;
const SOCKET_BUFFER: usize = 4 << 20;
/// quinn sends ten packets in a batch, which must fit in 64 KiB.
const MAX_PACKET: u16 = 6500;
/// How many packets may go unacknowledged: one batch. QUIC's default is one packet.
const ACK_THRESHOLD: u32 = 10;

pub struct Quic;

impl Transport for Quic {
    type Stream = BufStream<Join<RecvStream, SendStream>>;

    async fn accept(job: &Job) -> Result<Self::Stream> {
        let crypto = QuicServerConfig::try_from(tls::server_config(job)?)?;
        let mut config = ServerConfig::with_crypto(Arc::new(crypto));
        config.transport_config(transport(job));
        let endpoint = endpoint(job.address, Some(config))?;
        announce(endpoint.local_addr()?)?;
        let connection = endpoint.accept().await.context("the endpoint closed")?.await?;
        Ok(buffered(connection.accept_bi().await?))
    }

    async fn connect(job: &Job) -> Result<Self::Stream> {
        let crypto = QuicClientConfig::try_from(tls::client_config(job)?)?;
        let mut config = ClientConfig::new(Arc::new(crypto));
        config.transport_config(transport(job));
        let any = if job.address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        let endpoint = endpoint(any.parse()?, None)?;
        let connection = endpoint.connect_with(config, job.address, tls::SERVER_NAME)?.await?;
        Ok(buffered(connection.open_bi().await?))
    }

    async fn write(stream: &mut Self::Stream, body: &Bytes) -> Result<()> {
        if body.len() < BUFFER {
            return Ok(stream.write_all(body).await?);
        }
        // quinn shares a chunk, where it would copy a slice.
        stream.flush().await?;
        Ok(stream.get_mut().writer_mut().write_chunk(body.clone()).await?)
    }
}

fn buffered((send, recv): (SendStream, RecvStream)) -> BufStream<Join<RecvStream, SendStream>> {
    BufStream::with_capacity(BUFFER, BUFFER, tokio::io::join(recv, send))
}

fn endpoint(address: SocketAddr, server: Option<ServerConfig>) -> Result<Endpoint> {
    let socket = UdpSocket::bind(address)?;
    SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER)?;
    SockRef::from(&socket).set_send_buffer_size(SOCKET_BUFFER)?;
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_PACKET)?;
    Ok(Endpoint::new(config, server, socket, Arc::new(TokioRuntime))?)
}

fn transport(job: &Job) -> Arc<TransportConfig> {
    let ip_and_udp_headers = if job.address.is_ipv4() { 28 } else { 48 };
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(job.mtu.saturating_sub(ip_and_udp_headers).min(MAX_PACKET));
    let mut acks = AckFrequencyConfig::default();
    acks.ack_eliciting_threshold(ACK_THRESHOLD.into());
    let mut config = TransportConfig::default();
    config
        .stream_receive_window(WINDOW.into())
        .send_window(WINDOW.into())
        .mtu_discovery_config(Some(discovery))
        .ack_frequency_config(Some(acks));
    Arc::new(config)
}
