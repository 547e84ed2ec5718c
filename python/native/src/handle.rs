//! The library's values, as Python objects hold them.

use crate::{
    error::{Failure, closed},
    network::Network,
};

/// A value that belongs to a network, which it keeps going.
///
/// In a forked child it cannot be used, and is never dropped: its locks may be held for ever, and
/// its sockets are still the parent's.
pub struct Handle<T>(Option<(T, Network)>);

impl<T> Handle<T> {
    pub fn new(value: T, network: Network) -> Self {
        Self(Some((value, network)))
    }

    pub fn get(&self) -> Result<(&T, &Network), Failure> {
        match &self.0 {
            Some((value, network)) if !network.is_inherited() => Ok((value, network)),
            _ => Err(closed(
                "this object belongs to the process that forked this one; make a new one here",
            )),
        }
    }

    pub fn value(&self) -> Result<&T, Failure> {
        Ok(self.get()?.0)
    }

    pub fn network(&self) -> Result<Network, Failure> {
        Ok(self.get()?.1.clone())
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        let Some((value, network)) = self.0.take() else { return };
        if network.is_inherited() {
            return std::mem::forget((value, network));
        }
        let _entered = network.runtime().enter();
        drop(value);
    }
}
