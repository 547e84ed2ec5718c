//! Where a client's calls go: to one server, or to any of several replicas.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    call::{Call, Destination, Failure, Progress, Replies},
    replicas::{Replicas, Turn},
};
use crate::{
    Address, Endpoint, Error, ErrorKind, Result, SendHalf,
    per_process::PerProcess,
    retry::Retry,
    rpc::{
        envelope::Answer,
        meter::{MethodMeter, Side, UNKNOWN_METHOD},
    },
    sync::lock,
    wire::Marker,
};

/// How many methods get a label of their own. A proxy may take their names from its own callers,
/// and make a client for each.
const MAX_METERED_METHODS: usize = 256;

static METERED_METHODS: PerProcess<Mutex<FxHashSet<Box<str>>>> = PerProcess::new();

#[derive(Debug)]
pub(super) struct Target {
    pub(super) endpoint: Endpoint,
    /// The one server's, or the first that the replicas were given.
    pub(super) address: Address,
    marker: Marker,
    replicas: Option<Replicas>,
    meters: Mutex<FxHashMap<Box<str>, Arc<MethodMeter>>>,
}

/// A stream whose request has left.
#[derive(Debug)]
pub(super) struct Started {
    pub(super) inputs: SendHalf,
    pub(super) replies: Replies,
    /// Counts it as load on its replica.
    pub(super) turn: Option<Turn>,
}

impl Target {
    pub(super) fn one(endpoint: &Endpoint, address: Address, marker: Marker) -> Self {
        let meters = Mutex::default();
        Self { endpoint: endpoint.clone(), address, marker, replicas: None, meters }
    }

    pub(super) fn any_of(replicas: &Replicas) -> Self {
        let (endpoint, marker) = replicas.endpoint_and_marker();
        let one = Self::one(endpoint, replicas.first_address().clone(), marker.clone());
        Self { replicas: Some(replicas.clone()), ..one }
    }

    /// Tries a call that has one answer, for as long as another try is safe and may help.
    pub(super) async fn exchange(&self, call: &Call, progress: &Progress) -> Result<Answer> {
        if let Some(replicas) = &self.replicas {
            return replicas.exchange(call, progress).await;
        }
        let mut retry = Retry::new(Duration::from_millis(10), Duration::from_secs(1));
        loop {
            let error = match call.exchange(self.destination(), progress).await {
                Ok(answer) => return Ok(answer),
                Err(Failure::TurnedAway(error)) => error,
                Err(Failure::Lost(error)) if call.is_idempotent => error,
                Err(failure) => return Err(failure.into_error()),
            };
            tracing::debug!(%error, "trying again");
            retry.pause().await;
            call.meter.count_retry();
        }
    }

    pub(super) async fn start_stream(&self, call: &Call, progress: &Progress) -> Result<Started> {
        let ((inputs, replies), turn) = match &self.replicas {
            Some(replicas) => {
                let (ends, turn) = replicas.start_stream(call, progress).await?;
                (ends, Some(turn))
            }
            None => {
                (call.send(self.destination(), progress).await.map_err(Failure::into_error)?, None)
            }
        };
        Ok(Started { inputs, replies, turn })
    }

    /// The error of a call whose time, which was `allowed`, has run out.
    pub(super) fn expired(&self, allowed: Duration, progress: &Progress) -> Error {
        if progress.may_have_run() {
            let text = format!("no reply came within the deadline of {allowed:?}");
            return Error::new(ErrorKind::TimedOut, text);
        }
        let cause = match &self.replicas {
            Some(replicas) => replicas
                .describe()
                .context(format!("no replica took the call within the deadline of {allowed:?}")),
            None => Error::unreachable(&self.address, self.setback()).context(format!(
                "the server did not take the call within the deadline of {allowed:?}"
            )),
        };
        cause.with_kind(ErrorKind::TimedOut)
    }

    /// Names the server and the `method` in `error`.
    pub(super) fn blame(&self, error: Error, method: &str, progress: &Progress) -> Error {
        let error = match progress.server() {
            _ if self.replicas.is_none() => error.with_peer(&self.address),
            Some(server) if error.peer().is_none() && progress.may_have_run() => {
                error.with_peer(server)
            }
            _ => error,
        };
        error.context(method)
    }

    /// Why the one server has not been reached, if that is known to be more than silence.
    pub(super) fn setback(&self) -> Option<Error> {
        self.endpoint.connect_setback(&self.address)
    }

    pub(super) fn meter(&self, method: &str) -> Arc<MethodMeter> {
        let mut meters = lock(&self.meters);
        if let Some(meter) = meters.get(method) {
            return meter.clone();
        }
        let method = if claim_label(method) { method } else { UNKNOWN_METHOD };
        let new = || MethodMeter::new(Side::Client, self.marker.service(), method);
        meters.entry(method.into()).or_insert_with(new).clone()
    }

    fn destination(&self) -> Destination<'_> {
        Destination { endpoint: &self.endpoint, address: &self.address, marker: &self.marker }
    }
}

/// Whether `method` has a label of its own, or can have one from now on.
fn claim_label(method: &str) -> bool {
    let mut known = lock(METERED_METHODS.get());
    if known.len() < MAX_METERED_METHODS && method.len() <= u8::MAX.into() {
        known.insert(method.into());
    }
    known.contains(method)
}
