//! rustls over TCP, and the TLS settings that every encrypted peer shares.
//!
//! Only the server has a certificate: the handshake is not timed, and a second one changes nothing
//! after it.

use std::fs;
use std::sync::Arc;

use anyhow::Result;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{BufReader, BufStream};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::framed::{BUFFER, Transport};
use super::tcp;
use crate::worker::Job;

pub const SERVER_NAME: &str = "localhost";
const CERTIFICATE_FILE: &str = "server.der";

/// Left alone, rustls reads at most one record in a system call. Of 16 KiB to 1 MiB, this is fastest.
const SOCKET_BATCH: usize = 64 << 10;

pub type Connection = TlsStream<BufReader<TcpStream>>;

pub struct Tls;

impl Transport for Tls {
    type Stream = BufStream<Connection>;

    async fn accept(job: &Job) -> Result<Self::Stream> {
        Ok(BufStream::with_capacity(BUFFER, BUFFER, accept(job).await?))
    }

    async fn connect(job: &Job) -> Result<Self::Stream> {
        Ok(BufStream::with_capacity(BUFFER, BUFFER, connect(job).await?))
    }
}

/// Listens, announces the address, and takes one client.
pub async fn accept(job: &Job) -> Result<Connection> {
    let acceptor = TlsAcceptor::from(server_config(job)?);
    let socket = BufReader::with_capacity(SOCKET_BATCH, tcp::accept(job.address).await?);
    let mut stream = acceptor.accept(socket).await?;
    stream.get_mut().1.set_buffer_limit(Some(SOCKET_BATCH));
    Ok(stream.into())
}

pub async fn connect(job: &Job) -> Result<Connection> {
    let connector = TlsConnector::from(client_config(job)?);
    let socket = BufReader::with_capacity(SOCKET_BATCH, tcp::connect(job.address).await?);
    let mut stream = connector.connect(SERVER_NAME.try_into()?, socket).await?;
    stream.get_mut().1.set_buffer_limit(Some(SOCKET_BATCH));
    Ok(stream.into())
}

/// Makes a throwaway certificate, and leaves it where the client will look.
pub fn server_config(job: &Job) -> Result<Arc<ServerConfig>> {
    let identity = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()])?;
    fs::write(job.scratch.join(CERTIFICATE_FILE), identity.cert.der())?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into())?;
    Ok(Arc::new(config))
}

pub fn client_config(job: &Job) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(fs::read(job.scratch.join(CERTIFICATE_FILE))?.into())?;
    let config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config))
}

/// The cipher that tensorduct uses. rustls would prefer the slower AES-256.
fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() })
}
