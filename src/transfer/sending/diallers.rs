//! The receivers that dial a listening sender.

use std::{collections::HashSet, net::IpAddr, time::Duration};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::timeout;

use crate::{ErrorKind, Listener, Pipe, Result, transfer::format::Packet, wire::Reason};

pub(super) struct Diallers {
    listener: Listener,
    /// How long one may take to say who it is. It holds up no other meanwhile.
    patience: Duration,
    greetings: FuturesUnordered<BoxFuture<'static, Option<(Pipe, Packet)>>>,
    seen: HashSet<(IpAddr, String)>,
}

impl Diallers {
    pub(super) fn new(listener: Listener, patience: Duration) -> Self {
        Self { listener, patience, greetings: FuturesUnordered::new(), seen: HashSet::new() }
    }

    /// The next receiver that has not come before. Dropping the future loses none.
    pub(super) async fn next(&mut self) -> Result<Pipe> {
        loop {
            let (pipe, first) = tokio::select! {
                biased;
                Some(greeted) = self.greetings.next() => match greeted {
                    Some(greeted) => greeted,
                    None => continue,
                },
                pipe = self.listener.accept() => {
                    self.greetings.push(Box::pin(greet(pipe?, self.patience)));
                    continue;
                }
            };
            let reason = if let Packet::Hello { name } = first {
                if self.seen.insert((pipe.peer().addr().ip(), name)) {
                    return Ok(pipe);
                }
                let text =
                    "it has offered its version to this receiver already, and waits for others";
                Reason::new(ErrorKind::Closed, text)
            } else {
                Reason::new(ErrorKind::Refused, "it is a sender too, and waits for a receiver")
            };
            pipe.split().0.abort_with(reason);
        }
    }
}

async fn greet(mut pipe: Pipe, patience: Duration) -> Option<(Pipe, Packet)> {
    let first = timeout(patience, pipe.recv()).await.ok()?.ok()?;
    Some((pipe, Packet::expect(first).ok()?.0))
}
