//! The contenders, behind one interface.

mod framed;
mod grpc;
mod pipe;
mod quic;
mod rpc;
mod tcp;
mod tls;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures::future::BoxFuture;

use crate::worker::Job;

/// Pipes with one setting changed. Only `SHARED` may use shared memory, which is not encrypted.
pub const ACCEPTS_TCP: &str = "tensorduct --tcp";
pub const INT8: &str = "tensorduct int8";
pub const LANES: &str = "tensorduct 16 lanes";
pub const POSTED: &str = "tensorduct posted";
pub const SHARED: &str = "tensorduct shared memory";
pub const SMALL_BUFFERS: &str = "tensorduct 208 KiB";

static CONTENDERS: &[Contender] = &[
    Contender::new::<pipe::PipePeer>("tensorduct"),
    Contender::new::<pipe::PipePeer>(ACCEPTS_TCP),
    Contender::new::<pipe::PipePeer>(INT8),
    Contender::new::<pipe::PipePeer>(LANES),
    Contender::new::<pipe::PipePeer>(POSTED),
    Contender::new::<pipe::PipePeer>(SHARED),
    Contender::new::<pipe::PipePeer>(SMALL_BUFFERS),
    Contender::new::<rpc::Rpc>("tensorduct rpc"),
    Contender::new::<framed::Framed<tcp::Tcp>>("tcp"),
    Contender::new::<framed::Framed<tls::Tls>>("rustls"),
    Contender::new::<grpc::Grpc>("tonic"),
    Contender::new::<framed::Framed<quic::Quic>>("quinn"),
];

/// A way to move messages. A value is the client's end of one connection.
pub trait Peer: Sized + Send + 'static {
    /// A received message, in whatever form costs the contender least.
    type Reply: Send + 'static;

    /// Listens, calls [`announce`](crate::worker::announce), and serves the job's pattern to one
    /// client. It need not return: the harness stops it.
    fn serve(job: &Job) -> impl Future<Output = Result<()>> + Send;

    fn connect(job: &Job) -> impl Future<Output = Result<Self>> + Send;

    /// Sends one message and waits for it to come back.
    fn echo(&mut self, payload: &Bytes) -> impl Future<Output = Result<Self::Reply>> + Send;

    /// Sends `count` messages without waiting between them, then waits for the receipt.
    fn burst(
        &mut self,
        _payload: &Bytes,
        _count: usize,
    ) -> impl Future<Output = Result<Self::Reply>> + Send {
        async { bail!("this contender only echoes") }
    }

    /// Another caller on the same connection, if the contender can have several.
    fn fork(&mut self) -> impl Future<Output = Result<Self>> + Send {
        async { bail!("this contender has one caller for each connection") }
    }

    fn bytes(reply: &Self::Reply) -> Result<&[u8]>;

    fn close(self) -> impl Future<Output = Result<()>> + Send;
}

/// A [`Peer`] by name. Only whole runs are boxed, so no round pays for dynamic dispatch.
pub struct Contender {
    pub name: &'static str,
    pub serve: fn(Job) -> BoxFuture<'static, Result<()>>,
    pub measure: fn(Job) -> BoxFuture<'static, Result<Vec<Duration>>>,
}

impl Contender {
    const fn new<P: Peer>(name: &'static str) -> Self {
        Self {
            name,
            serve: |job| Box::pin(async move { P::serve(&job).await }),
            measure: |job| {
                Box::pin(async move {
                    let mut peer = P::connect(&job).await?;
                    let rounds = job.workload.run(&mut peer).await?;
                    peer.close().await?;
                    Ok(rounds)
                })
            },
        }
    }
}

pub fn find(name: &str) -> Result<&'static Contender> {
    let found = CONTENDERS.iter().find(|contender| contender.name == name);
    found.with_context(|| format!("no contender is named {name:?}"))
}
