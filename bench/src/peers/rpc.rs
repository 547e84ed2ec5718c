//! A tensorduct call, at its defaults.

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tensorduct::Tensor;
use tensorduct::rpc::{Client, Method, Router};

use super::{Peer, pipe};
use crate::worker::{Job, announce};

#[derive(Serialize, Deserialize)]
struct Echo {
    tensor: Tensor,
}

impl Method for Echo {
    const NAME: &str = "bench.Echo";
    type Reply = Tensor;
    type Error = String;
}

pub struct Rpc(Client);

impl Peer for Rpc {
    type Reply = Tensor;

    async fn serve(job: &Job) -> Result<()> {
        let router = Router::new(()).method(|_, echo: Echo| async { Ok(echo.tensor) });
        let server = router.serve(&pipe::server_endpoint(job)?, job.address).await?;
        announce(server.local_addr())?;
        std::future::pending().await
    }

    async fn connect(job: &Job) -> Result<Self> {
        let endpoint = pipe::endpoint(job)?;
        // No contender's handshake is timed.
        endpoint.ping(job.address).await?;
        Ok(Self(Client::new(&endpoint, job.address)?))
    }

    async fn echo(&mut self, payload: &Bytes) -> Result<Tensor> {
        Ok(self.0.call(Echo { tensor: pipe::tensor(payload.clone())? }).await?)
    }

    async fn fork(&mut self) -> Result<Self> {
        Ok(Self(self.0.clone()))
    }

    fn bytes(reply: &Tensor) -> Result<&[u8]> {
        Ok(reply.as_bytes()?)
    }

    async fn close(self) -> Result<()> {
        Ok(())
    }
}
