//! Choosing the runtime that an endpoint's tasks run on, and checking that it will do.

use std::{
    net::UdpSocket,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use socket2::{Domain, Socket, Type};
use tokio::runtime::Handle;

use super::{config::Config, threads::IoThreads};
use crate::{Error, ErrorKind, Result, transport::Network};

/// The runtime that `config` calls for, and the threads that were started for it, if any.
pub(super) fn choose(config: &Config) -> Result<(Handle, Option<IoThreads>)> {
    if config.io_threads > 0 {
        let threads = IoThreads::start(config.io_threads)?;
        return Ok((threads.runtime.clone(), Some(threads)));
    }
    let runtime = match &config.runtime {
        Some(named) => named.clone(),
        None => Handle::try_current().map_err(|error| {
            let text = "make the endpoint inside a tokio runtime, or name one with Config::runtime";
            Error::invalid(text).with_source(error)
        })?,
    };
    check_drivers(&runtime, &config.network)?;
    Ok((runtime, None))
}

/// The error of whatever is tried on an endpoint whose runtime has been shut down.
pub(in crate::pipe) fn runtime_ended() -> Error {
    Error::new(ErrorKind::Closed, "the runtime of this endpoint has ended")
}

/// tokio has no way to ask what a runtime has enabled: it panics at the first use of what is
/// missing. So each is used once here, where the panic can be turned into an error.
fn check_drivers(runtime: &Handle, network: &Network) -> Result<()> {
    let _entered = runtime.enter();
    let missing = |what: &str| {
        Error::invalid(format!("the tokio runtime has no {what}; build it with `enable_all()`"))
    };
    catch_unwind(|| drop(tokio::time::sleep(Duration::ZERO))).map_err(|_| missing("timers"))?;
    if !matches!(network, Network::System) {
        return Ok(());
    }
    // The socket is never bound. If there is none to be had, connecting or listening will say why.
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None);
    let Ok(socket) = socket.and_then(|socket| socket.set_nonblocking(true).map(|()| socket)) else {
        return Ok(());
    };
    let register = || drop(tokio::net::UdpSocket::from_std(UdpSocket::from(socket)));
    catch_unwind(AssertUnwindSafe(register)).map_err(|_| missing("I/O"))
}
