//! Pipes. Each direction has a lock of its own, so one thread can send while another receives.

use futures::future::ready;
use pyo3::prelude::*;
use tensorduct::{Descriptor, Error, ErrorKind, RecvHalf, SendHalf, TensorMut};

use crate::{
    closable::Closable,
    cluster::{PeerFields, peer_fields},
    future::Future,
    handle::Handle,
    message::{Outgoing, describe, incoming},
    network::Network,
    tensor::Outputs,
};

#[pyclass(frozen)]
pub struct Pipe {
    halves: Handle<(Closable<SendHalf>, Closable<RecvHalf>)>,
    #[pyo3(get)]
    peer: PeerFields,
}

/// It becomes a `dict`.
#[derive(IntoPyObject)]
pub struct Stats {
    messages_delivered: u64,
    messages_received: u64,
    bytes_sent: u64,
    bytes_received: u64,
    packets_sent: u64,
    packets_lost: u64,
    round_trip: f64,
    min_round_trip: f64,
    congestion_window: u64,
    mtu: usize,
    lanes: usize,
    carrier: String,
    data_path: String,
    shared_bytes_sent: u64,
    shared_bytes_received: u64,
}

impl Pipe {
    pub fn new(pipe: tensorduct::Pipe, network: Network) -> Self {
        let peer = peer_fields(pipe.peer());
        let (send, recv) = pipe.split();
        let halves = (Closable::new("pipe", send), Closable::new("pipe", recv));
        Self { halves: Handle::new(halves, network), peer }
    }
}

#[pymethods]
impl Pipe {
    /// Its result is a future that is done once the tensors are no longer read.
    fn send(&self, message: Outgoing<'_>) -> PyResult<Future> {
        let (message, released) = message.build(self.halves.get()?.1)?;
        self.halves.run(|(send, _)| {
            send.alone(|mut send| async move { send.send(message).await.map(|()| released) })
        })
    }

    fn recv(&self) -> PyResult<Future> {
        self.halves.run(|(_, recv)| {
            recv.alone(|mut recv| async move { recv.recv().await.map(|next| next.map(incoming)) })
        })
    }

    fn recv_into(&self, buffers: Vec<(String, Bound<'_, PyAny>)>) -> PyResult<Future> {
        let quoted: Vec<_> =
            buffers.iter().map(|(name, object)| (format!("{name:?}"), object.clone())).collect();
        let names = buffers.into_iter().map(|(name, _)| name);
        let buffers = names.zip(Outputs::contiguous(&quoted)?).collect();
        self.halves.run(|(_, recv)| {
            recv.alone(|mut recv| async move {
                let Some(offer) = recv.recv_offer().await? else { return Ok(None) };
                let buffers = in_order(buffers, offer.descriptor())?;
                offer.accept_into(buffers).await.map(incoming).map(Some)
            })
        })
    }

    fn peek(&self) -> PyResult<Future> {
        self.halves.run(|(_, recv)| {
            recv.alone(|mut recv| async move {
                let offer = recv.recv_offer().await;
                offer.map(|offer| offer.map(|offer| describe(offer.descriptor())))
            })
        })
    }

    fn refuse(&self, reason: String) -> PyResult<Future> {
        self.halves.run(|(_, recv)| {
            recv.alone(|mut recv| async move {
                if let Some(offer) = recv.recv_offer().await? {
                    offer.refuse(&reason);
                }
                Ok::<_, Error>(())
            })
        })
    }

    fn flush(&self) -> PyResult<Future> {
        self.halves.run(|(send, _)| send.alone(|mut send| async move { send.flush().await }))
    }

    fn finish(&self) -> PyResult<Future> {
        self.halves.run(|(send, _)| {
            send.alone(|mut send| {
                send.finish();
                ready(Ok::<_, Error>(()))
            })
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.halves.run(|(send, recv)| async move {
            // Stopping first means that two ends which close with messages untaken do not wait for
            // each other.
            recv.discard().await?;
            send.close(SendHalf::close).await
        })
    }

    fn abort(&self, reason: String) -> PyResult<Future> {
        self.halves.run(|(send, recv)| async move {
            if let Some(send) = send.take().await {
                send.abort(&reason);
            }
            recv.discard().await
        })
    }

    /// It asks whichever half no other call is waiting on.
    fn stats(&self) -> PyResult<Future> {
        let convert = |stats| ready(Ok::<_, Error>(Stats::from(&stats)));
        self.halves.run(|(send, recv)| async move {
            tokio::select! {
                biased;
                stats = send.shared(|half| convert(half.stats())) => stats,
                stats = recv.shared(|half| convert(half.stats())) => stats,
            }
        })
    }
}

/// Puts named `buffers` in the order of a message's tensors.
fn in_order(
    mut buffers: Vec<(String, TensorMut)>,
    descriptor: &Descriptor,
) -> tensorduct::Result<Vec<TensorMut>> {
    let wanted: Vec<_> = descriptor.tensors().map(|(name, _)| name).collect();
    let places: std::collections::HashMap<_, _> = wanted.iter().copied().zip(0..).collect();
    buffers.sort_by_key(|(name, _)| places.get(name.as_str()).copied().unwrap_or(usize::MAX));
    let (names, buffers): (Vec<_>, Vec<_>) = buffers.into_iter().unzip();
    if names == wanted {
        return Ok(buffers);
    }
    let text =
        format!("the next message has the tensors {wanted:?}, but the buffers are {names:?}");
    Err(Error::new(ErrorKind::InvalidInput, text))
}

impl From<&tensorduct::Stats> for Stats {
    fn from(stats: &tensorduct::Stats) -> Self {
        Self {
            messages_delivered: stats.messages_delivered(),
            messages_received: stats.messages_received(),
            bytes_sent: stats.bytes_sent(),
            bytes_received: stats.bytes_received(),
            packets_sent: stats.packets_sent(),
            packets_lost: stats.packets_lost(),
            round_trip: stats.round_trip().as_secs_f64(),
            min_round_trip: stats.min_round_trip().as_secs_f64(),
            congestion_window: stats.congestion_window(),
            mtu: stats.mtu(),
            lanes: stats.lanes(),
            carrier: stats.carrier().to_string(),
            data_path: stats.data_path().to_string(),
            shared_bytes_sent: stats.shared_bytes_sent(),
            shared_bytes_received: stats.shared_bytes_received(),
        }
    }
}
