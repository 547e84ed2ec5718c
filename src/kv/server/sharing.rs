//! Hands shared segments to processes on this host.
//!
//! The Unix socket proves only the user. So a client first asks over RPC, where the application's
//! hook sees its identity, and gets a token to show at the socket.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Result, SharedTensor,
    kv::protocol::Pass,
    per_process::random_id,
    pipe::ServiceTasks,
    shm::{Channel, Door},
    sync::lock,
};

/// How long a token, and a visitor at the socket, are waited for.
const PATIENCE: Duration = Duration::from_secs(30);

type Passes = Arc<Mutex<HashMap<[u64; 2], (SharedTensor, Instant)>>>;

/// The socket is bound when the first pass is asked for.
pub(super) struct Sharing {
    tasks: ServiceTasks,
    passes: Passes,
    door: Mutex<Option<(String, AbortOnDropHandle<()>)>>,
}

impl Sharing {
    pub(super) fn new(tasks: ServiceTasks) -> Self {
        Self { tasks, passes: Passes::default(), door: Mutex::default() }
    }

    pub(super) fn issue(&self, segment: SharedTensor) -> Result<Pass> {
        let mut door = lock(&self.door);
        let (name, _) = match &mut *door {
            Some(open) => open,
            closed => {
                let name = format!("kv-{:016x}", random_id::<u64>());
                let serve = serve(Door::bind(&name)?, self.passes.clone(), self.tasks.clone());
                let task = tokio::spawn(self.tasks.track(serve));
                closed.insert((name, AbortOnDropHandle::new(task)))
            }
        };
        let token = random_id();
        lock(&self.passes).insert(token, (segment, Instant::now()));
        Ok(Pass { door: name.clone(), token })
    }
}

async fn serve(door: Door, passes: Passes, tasks: ServiceTasks) {
    let (mut visitors, mut sweep) = (FuturesUnordered::new(), tokio::time::interval(PATIENCE));
    loop {
        tokio::select! {
            _ = tasks.stopping() => return,
            Some(_) = visitors.next() => {}
            _ = sweep.tick() => lock(&passes).retain(|_, (_, issued)| issued.elapsed() < PATIENCE),
            channel = door.accept() => match channel {
                Ok(channel) => visitors.push(timeout(PATIENCE, hand_over(channel, &passes))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a local process");
                    sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }
}

async fn hand_over(channel: Channel, passes: &Passes) -> Result<()> {
    let Some((token, _)) = channel.recv::<[u64; 2]>().await? else { return Ok(()) };
    let pass = lock(passes).remove(&token);
    match pass {
        Some((segment, _)) => channel.send(&(), &[segment.fd()]).await,
        None => Ok(()),
    }
}
