//! Plain TCP: the ceiling, with no encryption.

use std::net::SocketAddr;

use anyhow::Result;
use tokio::io::BufStream;
use tokio::net::{TcpListener, TcpStream};

use super::framed::{BUFFER, Transport};
use crate::worker::{Job, announce};

pub struct Tcp;

impl Transport for Tcp {
    type Stream = BufStream<TcpStream>;

    async fn accept(job: &Job) -> Result<Self::Stream> {
        Ok(BufStream::with_capacity(BUFFER, BUFFER, accept(job.address).await?))
    }

    async fn connect(job: &Job) -> Result<Self::Stream> {
        Ok(BufStream::with_capacity(BUFFER, BUFFER, connect(job.address).await?))
    }
}

/// Listens, announces the address, and takes one client.
pub async fn accept(address: SocketAddr) -> Result<TcpStream> {
    let listener = TcpListener::bind(address).await?;
    announce(listener.local_addr()?)?;
    let (stream, _) = listener.accept().await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

pub async fn connect(address: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}
