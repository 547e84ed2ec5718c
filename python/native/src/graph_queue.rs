//! Sending and receiving subgraphs.

use pyo3::prelude::*;
use tensorduct::{
    Error, Tensor,
    graph::{self, Event, Receiver, Sender},
};

use crate::{
    arguments::Seconds,
    closable::Closable,
    cluster::Target,
    endpoint::Endpoint,
    future::Future,
    graph::Subgraph,
    handle::Handle,
    tensor::{Received, input},
};

#[pyclass(frozen)]
pub struct SubgraphSender(Handle<Closable<Sender>>);

#[pymethods]
impl SubgraphSender {
    #[staticmethod]
    fn connect(
        endpoint: &Endpoint,
        rank: u32,
        receivers: Vec<(u32, Target)>,
        epoch: u64,
    ) -> PyResult<Future> {
        let receivers = Target::numbered(receivers)?;
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            let sender = Sender::connect(&endpoint, rank, receivers).await?.start_at(epoch);
            Ok(Self(Handle::new(Closable::new("sender", sender), network)))
        })
    }

    fn send(
        &self,
        receiver: u32,
        subgraph: &Subgraph,
        features: Vec<(String, Bound<'_, PyAny>)>,
    ) -> PyResult<Future> {
        let mut subgraph = subgraph.0.clone();
        for (name, object) in features {
            let feature = input(&object, &format_args!("the feature {name:?}"))?;
            subgraph = subgraph.with_feature(name, feature);
        }
        self.0.run(|sender| {
            sender.shared(move |sender| async move { sender.send(receiver, &subgraph).await })
        })
    }

    fn end_epoch(&self) -> PyResult<Future> {
        self.0.run(|sender| sender.alone(|mut sender| async move { sender.end_epoch().await }))
    }

    fn close(&self) -> PyResult<Future> {
        self.0.run(|sender| sender.close(Sender::close))
    }

    fn abort(&self) -> PyResult<Future> {
        self.0.run(Closable::discard)
    }
}

#[pyclass(frozen)]
pub struct SubgraphReceiver {
    receiver: Handle<Closable<Receiver>>,
    #[pyo3(get)]
    address: String,
}

#[derive(IntoPyObject)]
#[expect(clippy::large_enum_variant, reason = "nearly every event is the large one")]
enum Next {
    /// With its features and its sender's rank.
    Subgraph(Subgraph, Vec<(String, Received)>, u32),
    #[pyo3(transparent)]
    EndOfEpoch(u64),
}

#[pymethods]
impl SubgraphReceiver {
    /// `parent` is the number of nodes and of edges that ids must stay below.
    #[staticmethod]
    fn listen(
        endpoint: &Endpoint,
        address: String,
        senders: u32,
        parent: Option<(usize, usize)>,
    ) -> PyResult<Future> {
        let network = endpoint.0.network()?;
        endpoint.0.run(|endpoint| async move {
            let mut receiver = Receiver::listen(&endpoint, address, senders).await?;
            if let Some((nodes, edges)) = parent {
                receiver = receiver.expect_parent(nodes, edges);
            }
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

    fn recv(&self) -> PyResult<Future> {
        self.receiver.run(|receiver| {
            receiver.alone(|mut receiver| async move {
                while let Some(event) = receiver.recv().await? {
                    match event {
                        Event::Subgraph { sender, subgraph, .. } => {
                            return Ok(Some(take_features(subgraph, sender)));
                        }
                        Event::EndOfEpoch { epoch, .. } => {
                            return Ok(Some(Next::EndOfEpoch(epoch)));
                        }
                        _ => {}
                    }
                }
                Ok::<_, Error>(None)
            })
        })
    }

    fn close(&self) -> PyResult<Future> {
        self.receiver.run(Closable::discard)
    }
}

/// Leaves an empty tensor in each feature's place, so that Python gets the feature without a copy.
fn take_features(mut subgraph: graph::Subgraph, sender: u32) -> Next {
    let features = subgraph.features();
    let features: Vec<_> =
        features.map(|(name, tensor)| (name.to_owned(), Received(tensor.clone()))).collect();
    for (name, _) in &features {
        subgraph = subgraph.with_feature(name, Tensor::from(Vec::<u8>::new()));
    }
    Next::Subgraph(Subgraph(subgraph), features, sender)
}
