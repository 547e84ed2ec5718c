//! tonic over the same TLS as the rustls peer, with raw bytes in place of protobuf.

use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::pin::Pin;
use std::task::{self, Poll};

use anyhow::{Context, Result};
use bytes::{Buf, BufMut, Bytes};
use futures::{StreamExt, stream};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::codegen::http::{self, uri::PathAndQuery};
use tonic::transport::server::Connected;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming, client, server};
use tower::service_fn;

use super::{Peer, tls};
use crate::worker::Job;
use crate::workload::receipt;

const ECHO: &str = "/bench.Bench/Echo";
const BURST: &str = "/bench.Bench/Burst";

const WINDOW: u32 = 64 << 20;
/// The fastest of 16 KiB, 256 KiB, 1 MiB and 8 MiB.
const FRAME: u32 = 8 << 20;

/// An echo is a unary call, and a burst is a client-streaming one.
pub struct Grpc(client::Grpc<Channel>);

impl Peer for Grpc {
    type Reply = Bytes;

    async fn serve(job: &Job) -> Result<()> {
        let connection = tls::accept(job).await?;
        // tonic stops serving when its stream of connections ends.
        let incoming =
            stream::iter([Ok::<_, Infallible>(Accepted(connection))]).chain(stream::pending());
        Server::builder()
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(FRAME)
            .serve_with_incoming(service_fn(route), incoming)
            .await?;
        Ok(())
    }

    async fn connect(job: &Job) -> Result<Self> {
        // Connecting here, since tonic's own TLS set-up cannot size the socket's buffers.
        let mut connection = Some(TokioIo::new(tls::connect(job).await?));
        let connector = service_fn(move |_| ready(connection.take().context("connection lost")));
        let channel = Endpoint::from_shared(format!("http://{}", job.address))?
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(FRAME)
            .connect_with_connector(connector)
            .await?;
        Ok(Self(client::Grpc::new(channel).max_decoding_message_size(usize::MAX)))
    }

    async fn echo(&mut self, payload: &Bytes) -> Result<Bytes> {
        self.0.ready().await?;
        let request = Request::new(payload.clone());
        Ok(self.0.unary(request, PathAndQuery::from_static(ECHO), Raw).await?.into_inner())
    }

    async fn burst(&mut self, payload: &Bytes, count: usize) -> Result<Bytes> {
        self.0.ready().await?;
        let request = Request::new(stream::iter(std::iter::repeat_n(payload.clone(), count)));
        let path = PathAndQuery::from_static(BURST);
        Ok(self.0.client_streaming(request, path, Raw).await?.into_inner())
    }

    async fn fork(&mut self) -> Result<Self> {
        Ok(Self(self.0.clone()))
    }

    fn bytes(reply: &Bytes) -> Result<&[u8]> {
        Ok(reply)
    }

    async fn close(self) -> Result<()> {
        Ok(())
    }
}

async fn route(request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
    let mut grpc = server::Grpc::new(Raw).max_decoding_message_size(usize::MAX);
    Ok(match request.uri().path() {
        ECHO => grpc.unary(service_fn(echo), request).await,
        BURST => grpc.client_streaming(service_fn(burst), request).await,
        path => Status::unimplemented(path).into_http(),
    })
}

async fn echo(request: Request<Bytes>) -> Result<Response<Bytes>, Status> {
    Ok(Response::new(request.into_inner()))
}

async fn burst(request: Request<Streaming<Bytes>>) -> Result<Response<Bytes>, Status> {
    let mut messages = request.into_inner();
    let mut total = 0;
    while let Some(message) = messages.message().await? {
        total += message.len();
    }
    Ok(Response::new(receipt(total)))
}

/// The cheapest codec that tonic allows: one copy to encode, and none to decode.
struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, item: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

/// Lets tonic serve a connection that it did not accept.
struct Accepted(tls::Connection);

impl Connected for Accepted {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
