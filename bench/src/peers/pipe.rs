//! A tensorduct pipe, at its defaults but over the network, unless the contender's name says more.

use anyhow::{Context, Result};
use bytes::Bytes;
use tensorduct::{
    ClusterKey, Config, Credentials, DType, Encoding, Endpoint, Message, Pipe, Tensor, TensorMut,
};

use super::{ACCEPTS_TCP, INT8, LANES, POSTED, Peer, SHARED, SMALL_BUFFERS};
use crate::worker::{Job, announce};
use crate::workload::{Pattern, receipt};

const KEY_FILE: &str = "cluster.key";
const TENSOR: &str = "x";

/// How many buffers a `POSTED` server takes turns with.
const POSTED_BUFFERS: usize = 8;

pub struct PipePeer {
    pipe: Pipe,
    int8: bool,
    _endpoint: Endpoint,
}

impl Peer for PipePeer {
    type Reply = Message;

    async fn serve(job: &Job) -> Result<()> {
        let endpoint = server_endpoint(job)?;
        let mut listener = endpoint.listen(job.address).await?;
        announce(listener.local_addr())?;
        let mut pipe = listener.accept().await?;
        if job.contender == POSTED {
            for _ in 0..POSTED_BUFFERS {
                pipe.post(vec![TensorMut::zeros(DType::U8, &[job.workload.bytes])?]);
            }
        }
        let (mut count, mut total) = (0, 0);
        while let Some(message) = pipe.recv().await? {
            let reply = match job.workload.pattern {
                Pattern::OneWay { messages } => {
                    count += 1;
                    total += Self::bytes(&message)?.len();
                    if job.contender == POSTED {
                        let (_, tensor) = message.into_tensors().next().context("no tensor")?;
                        pipe.post(vec![tensor.try_into_mut().ok().context("a shared buffer")?]);
                    }
                    if count % messages != 0 {
                        continue;
                    }
                    Message::new().with_tensor(TENSOR, tensor(receipt(std::mem::take(&mut total)))?)
                }
                _ => message,
            };
            pipe.send(reply).await?;
        }
        // The client has checked every reply, and may exit before it confirms this close.
        let _ = pipe.close().await;
        // The endpoint must live until the client's own close has been answered.
        std::future::pending().await
    }

    async fn connect(job: &Job) -> Result<Self> {
        let endpoint = endpoint(job)?;
        let pipe = endpoint.connect(job.address).await?;
        Ok(Self { pipe, int8: job.contender == INT8, _endpoint: endpoint })
    }

    async fn echo(&mut self, payload: &Bytes) -> Result<Message> {
        self.burst(payload, 1).await
    }

    async fn burst(&mut self, payload: &Bytes, count: usize) -> Result<Message> {
        let tensor = match self.int8 {
            true => Tensor::from_bytes(DType::F32, &[payload.len() / 4], payload.clone())?
                .with_encoding(Encoding::Int8)?,
            false => tensor(payload.clone())?,
        };
        for _ in 0..count {
            self.pipe.send(Message::new().with_tensor(TENSOR, tensor.clone())).await?;
        }
        self.pipe.recv().await?.context("the server closed without a reply")
    }

    fn bytes(reply: &Message) -> Result<&[u8]> {
        Ok(reply.tensor(TENSOR)?.as_bytes()?)
    }

    async fn close(self) -> Result<()> {
        Ok(self.pipe.close().await?)
    }
}

/// Makes a throwaway key, and leaves it where the client will look.
pub fn server_endpoint(job: &Job) -> Result<Endpoint> {
    ClusterKey::generate()?.save(job.scratch.join(KEY_FILE))?;
    endpoint(job)
}

pub fn endpoint(job: &Job) -> Result<Endpoint> {
    let config = match &*job.contender {
        ACCEPTS_TCP => Config::default().accept_tcp(true),
        LANES => Config::default().lanes(16),
        SMALL_BUFFERS => Config::default().socket_buffer(208 << 10),
        _ => Config::default(),
    };
    let config = config.shared_memory(job.contender == SHARED);
    Ok(Endpoint::with_config(Credentials::from_key_file(job.scratch.join(KEY_FILE))?, config)?)
}

pub fn tensor(bytes: Bytes) -> Result<Tensor> {
    Ok(Tensor::from_bytes(DType::U8, &[bytes.len()], bytes)?)
}
