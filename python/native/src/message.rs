//! Messages, to and from Python.

use futures::future::join_all;
use pyo3::{prelude::*, pybacked::PyBackedBytes};
use tensorduct::{DType, Descriptor, Message};

use crate::{
    arguments,
    error::OrRaise,
    future::Future,
    network::Network,
    tensor::{Received, dtype_name, input},
};

/// A message to send, as Python gives it: named tensors, metadata, and an encoding for `f32`.
#[derive(FromPyObject)]
pub struct Outgoing<'py>(Vec<(String, Bound<'py, PyAny>)>, PyBackedBytes, Option<String>);

/// A message's named tensors and its metadata.
pub type Incoming = (Vec<(String, Received)>, Vec<u8>);

/// The name, dtype and shape of each of a message's tensors, and its metadata.
pub type Described = (Vec<(String, &'static str, Vec<usize>)>, Vec<u8>);

impl Outgoing<'_> {
    /// The message, and a future that is done once its tensors are no longer read.
    pub fn build(self, network: &Network) -> PyResult<(Message, Future)> {
        let Self(tensors, metadata, encoding) = self;
        let encoding = arguments::encoding(encoding.as_deref())?;
        let mut message = Message::new().with_metadata(metadata.to_vec());
        let mut releases = Vec::new();
        for (name, object) in tensors {
            let (mut tensor, released) = input(&object, &format_args!("{name:?}"))?.track();
            if tensor.dtype() == DType::F32 {
                tensor = tensor.with_encoding(encoding).or_raise()?;
            }
            message = message.with_tensor(name, tensor);
            releases.push(released);
        }
        let released = async {
            join_all(releases).await;
            Ok(())
        };
        Ok((message, Future::new(network, released)))
    }
}

pub fn incoming(message: Message) -> Incoming {
    let metadata = message.metadata().to_vec();
    (message.into_tensors().map(|(name, tensor)| (name, Received(tensor))).collect(), metadata)
}

pub fn describe(descriptor: &Descriptor) -> Described {
    let tensors = descriptor
        .tensors()
        .map(|(name, spec)| (name.to_owned(), dtype_name(spec.dtype()), spec.shape().to_vec()));
    (tensors.collect(), descriptor.metadata().to_vec())
}
