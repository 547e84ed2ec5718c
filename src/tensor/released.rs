//! Learning when a tensor's memory is no longer in use.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::storage::Storage;

/// Resolves once a tensor from [`Tensor::track`](crate::Tensor::track) is dropped, along with
/// every tensor and [`Bytes`] that shares memory through it.
///
/// # Cancel safety
///
/// Dropping this future has no effect on the tensor. It can be awaited by reference any number of
/// times, also after it has resolved.
#[derive(Debug)]
#[must_use = "await this to learn when the tensor is released"]
pub struct Released(Option<oneshot::Receiver<Infallible>>);

// Fields drop in order, so the storage is already let go when the waiter wakes.
struct Tracked {
    storage: Storage,
    _signal: oneshot::Sender<Infallible>,
}

impl Released {
    pub(super) fn track(storage: Storage) -> (Storage, Self) {
        let (signal, released) = oneshot::channel();
        #[cfg(feature = "kv")]
        if let Storage::Pieces(pieces) = &storage {
            pieces.drop_with_memory(signal);
            return (storage, Self(Some(released)));
        }
        if let Storage::Device(bytes) = storage {
            return (Storage::Device(bytes.keeping(signal)), Self(Some(released)));
        }
        let bytes = Bytes::from_owner(Tracked { storage, _signal: signal });
        (Storage::Foreign(bytes), Self(Some(released)))
    }
}

impl Future for Released {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(released) = &mut self.0 {
            let Err(_) = ready!(Pin::new(released).poll(cx));
            self.0 = None;
        }
        Poll::Ready(())
    }
}

impl AsRef<[u8]> for Tracked {
    fn as_ref(&self) -> &[u8] {
        self.storage.bytes()
    }
}
