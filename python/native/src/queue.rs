//! The receiver queue.

use futures::future::ready;
use pyo3::prelude::*;
use tensorduct::{
    Error,
    queue::{Event, Receiver, Sender},
};

use crate::{
    arguments::Seconds,
    closable::{Closable, Exclusive, Shared},
    cluster::Target,
    endpoint::Endpoint,
    future::Future,
    handle::Handle,
    message::{Outgoing, incoming},
};

#[pyclass(frozen)]
pub struct QueueSender(Handle<Closable<Sender>>);

#[pymethods]
impl QueueSender {
    #[staticmethod]
    fn connect(endpoint: &Endpoint, rank: u32, receivers: Vec<(u32, Target)>) -> PyResult<Future> {
        let receivers = Target::numbered(receivers)?;
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            let sender = Sender::connect(&endpoint, rank, receivers).await?;
            Ok(Self(Handle::new(Closable::new("sender", sender), network)))
        })
    }

    /// Its result is a future that is done once the tensors are no longer read.
    fn send(&self, receiver: u32, message: Outgoing<'_>) -> PyResult<Future> {
        let (message, released) = message.build(self.0.get()?.1)?;
        self.0.run(|sender| {
            sender.shared(move |sender| async move {
                sender.send(receiver, message).await.map(|()| released)
            })
        })
    }

    fn recv(&self, receiver: u32) -> PyResult<Future> {
        let recv = move |sender: Shared<Sender>| async move {
            sender.recv(receiver).await.map(|reply| reply.map(incoming))
        };
        self.0.run(|sender| sender.giving_way(move |sender| sender.shared(recv)))
    }

    fn finish(&self) -> PyResult<Future> {
        self.0.run(|sender| {
            sender.ahead(|mut sender| {
                sender.finish();
                ready(Ok::<_, Error>(()))
            })
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.0.run(|sender| sender.close(Sender::close))
    }

    fn abort(&self) -> PyResult<Future> {
        self.0.run(Closable::discard)
    }
}

#[pyclass(frozen)]
pub struct QueueReceiver {
    receiver: Handle<Closable<Receiver>>,
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl QueueReceiver {
    #[staticmethod]
    fn listen(endpoint: &Endpoint, address: String, senders: u32) -> PyResult<Future> {
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            let receiver = Receiver::listen(&endpoint, address, senders).await?;
            let address = receiver.local_addr().to_string();
            Ok(Self {
                receiver: Handle::new(Closable::new("receiver", receiver), network),
                address,
            })
        })
    }

    fn wait_for_senders(&self, timeout: Seconds) -> PyResult<Future> {
        self.receiver.run(|receiver| {
            receiver.alone(
                move |mut receiver| async move { receiver.wait_for_senders(timeout.0).await },
            )
        })
    }

    /// Its result is a sender's rank with a message, or with `None` if that sender has finished.
    fn recv(&self) -> PyResult<Future> {
        let recv = |mut receiver: Exclusive<Receiver>| async move {
            while let Some(event) = receiver.recv().await? {
                match event {
                    Event::Message { sender, message, .. } => {
                        return Ok(Some((sender, Some(incoming(message)))));
                    }
                    Event::Finished { sender, .. } => return Ok(Some((sender, None))),
                    _ => {}
                }
            }
            Ok::<_, Error>(None)
        };
        self.receiver.run(|receiver| receiver.giving_way(move |receiver| receiver.alone(recv)))
    }

    /// Its result is a future that is done once the tensors are no longer read.
    fn reply(&self, sender: u32, message: Outgoing<'_>) -> PyResult<Future> {
        let (message, released) = message.build(self.receiver.get()?.1)?;
        self.receiver.run(|receiver| {
            receiver.ahead(move |mut receiver| async move {
                receiver.reply(sender, message).await.map(|()| released)
            })
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.receiver.run(|receiver| receiver.close(Receiver::close))
    }

    fn abort(&self) -> PyResult<Future> {
        self.receiver.run(Closable::discard)
    }
}
