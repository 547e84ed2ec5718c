//! Length-prefixed messages on a byte stream, for TCP, TLS and bare QUIC alike.

use anyhow::{Context, Result, ensure};
use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Peer;
use crate::worker::Job;
use crate::workload::{Pattern, receipt};

/// Gathers small messages into few system calls. Larger reads and writes bypass it.
pub const BUFFER: usize = 64 << 10;

/// Messages over a [`Transport`], received into one reused buffer.
pub struct Framed<T: Transport> {
    stream: T::Stream,
    buffer: BytesMut,
}

/// A way to get a buffered byte stream.
pub trait Transport: 'static {
    type Stream: AsyncBufRead + AsyncWrite + Unpin + Send;

    /// Listens, announces the address, and takes one client.
    fn accept(job: &Job) -> impl Future<Output = Result<Self::Stream>> + Send;

    fn connect(job: &Job) -> impl Future<Output = Result<Self::Stream>> + Send;

    /// Writes a message's body. A transport that can share `body` need not copy it.
    fn write(stream: &mut Self::Stream, body: &Bytes) -> impl Future<Output = Result<()>> + Send {
        async move { Ok(stream.write_all(body).await?) }
    }
}

impl<T: Transport> Framed<T> {
    fn new(stream: T::Stream) -> Self {
        Self { stream, buffer: BytesMut::new() }
    }

    async fn feed(&mut self, body: &Bytes) -> Result<()> {
        self.stream.write_u32_le(body.len().try_into()?).await?;
        T::write(&mut self.stream, body).await
    }

    async fn recv(&mut self) -> Result<Option<Bytes>> {
        if self.stream.fill_buf().await?.is_empty() {
            return Ok(None);
        }
        let len = self.stream.read_u32_le().await? as usize;
        // This takes back the last message's memory, provided that it has been dropped.
        self.buffer.reserve(len);
        let mut room = (&mut self.buffer).limit(len);
        while room.has_remaining_mut() {
            ensure!(self.stream.read_buf(&mut room).await? > 0, "the stream ended in a message");
        }
        Ok(Some(self.buffer.split().freeze()))
    }
}

impl<T: Transport> Peer for Framed<T> {
    type Reply = Bytes;

    async fn serve(job: &Job) -> Result<()> {
        let mut framed = Self::new(T::accept(job).await?);
        let (mut count, mut total) = (0, 0);
        while let Some(message) = framed.recv().await? {
            let reply = match job.workload.pattern {
                Pattern::OneWay { messages } => {
                    count += 1;
                    total += message.len();
                    if count % messages != 0 {
                        continue;
                    }
                    receipt(std::mem::take(&mut total))
                }
                _ => message,
            };
            framed.feed(&reply).await?;
            framed.stream.flush().await?;
        }
        framed.stream.shutdown().await?;
        // Dropping a QUIC connection would discard the end of the stream.
        std::future::pending().await
    }

    async fn connect(job: &Job) -> Result<Self> {
        Ok(Self::new(T::connect(job).await?))
    }

    async fn echo(&mut self, payload: &Bytes) -> Result<Bytes> {
        self.burst(payload, 1).await
    }

    async fn burst(&mut self, payload: &Bytes, count: usize) -> Result<Bytes> {
        for _ in 0..count {
            self.feed(payload).await?;
        }
        self.stream.flush().await?;
        self.recv().await?.context("the server closed without a reply")
    }

    fn bytes(reply: &Bytes) -> Result<&[u8]> {
        Ok(reply)
    }

    async fn close(mut self) -> Result<()> {
        self.stream.shutdown().await?;
        ensure!(self.recv().await?.is_none(), "the server sent a reply too many");
        Ok(())
    }
}
