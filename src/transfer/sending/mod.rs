//! The end that has the version.

mod block_set;
mod diallers;
mod first_release;
mod hashing;
mod schedule;
mod session;
mod shared;
mod source;

use std::{fmt, net::SocketAddr, sync::Arc};

use diallers::Diallers;
use futures::future::Either;
use shared::Shared;
pub use source::Source;
use tokio::{
    sync::{Mutex, mpsc},
    task::JoinSet,
};

use super::{
    format::{FIRST_RELEASE_SERVICE, SERVICE},
    summary::{Progress, Summary},
};
use crate::{Address, Endpoint, Error, ErrorKind, Pipe, Result, ToAddress};

/// The most receivers of one transfer.
const MAX_RECEIVERS: usize = 1024;

/// One version on its way to some receivers. It goes on in the background, and dropping this ends it.
///
/// A receiver that is slow, or fails, holds up no other. [The module](super) has an example.
pub struct Sender {
    outcomes: mpsc::UnboundedReceiver<Outcome>,
    /// How many receivers there are, and how many of their outcomes have not been taken.
    count: usize,
    remaining: usize,
    progress: Progress,
    local_addr: Option<SocketAddr>,
    tasks: JoinSet<()>,
}

/// What became of one receiver.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// Its address as it was given, or as it was seen if it dialled. Empty if none had come.
    pub receiver: String,
    /// Success means that the version is in place there.
    pub result: Result<Summary>,
}

/// How one receiver is met.
enum Meeting {
    Dial(Address),
    Accept(Arc<Mutex<Diallers>>),
}

impl Sender {
    /// Starts to send to the [`Receiver`](super::Receiver) that listens at `address`.
    pub fn dial(endpoint: &Endpoint, source: Source, address: impl ToAddress) -> Result<Self> {
        Self::dial_all(endpoint, source, [address])
    }

    /// Starts to send to up to 1,024 receivers that listen. They pass blocks on to each other, at
    /// the addresses at which this end reaches them.
    pub fn dial_all(
        endpoint: &Endpoint,
        source: Source,
        addresses: impl IntoIterator<Item = impl ToAddress>,
    ) -> Result<Self> {
        let addresses = addresses.into_iter().map(|address| address.to_address());
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        check_count(addresses.len())?;
        let mut places = addresses.iter().enumerate();
        if let Some((_, twice)) = places.find(|&(place, it)| addresses[..place].contains(it)) {
            return Err(Error::invalid(format!("the receiver {twice} is named twice")));
        }
        Self::start(endpoint, source, addresses.into_iter().map(Meeting::Dial).collect())
    }

    /// Listens on `address`, and sends to the first `count` receivers that dial it, each as soon as
    /// it comes. One that comes again under the same [name](super::Receiver::name) is turned away.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future binds nothing.
    pub async fn listen(
        endpoint: &Endpoint,
        source: Source,
        address: impl ToAddress,
        count: usize,
    ) -> Result<Self> {
        check_count(count)?;
        let listener = endpoint.listen_service(address, SERVICE).await?;
        let local_addr = Some(listener.local_addr());
        let diallers = Diallers::new(listener, endpoint.config().liveness_timeout);
        let diallers = Arc::new(Mutex::new(diallers));
        let meetings = (0..count).map(|_| Meeting::Accept(diallers.clone())).collect();
        Ok(Self { local_addr, ..Self::start(endpoint, source, meetings)? })
    }

    /// The address that it listens on, unless it dials.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addr
    }

    /// How far all receivers together have got.
    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    /// Waits for the next receiver to succeed or fail. `None` once all have.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no outcome.
    pub async fn next_outcome(&mut self) -> Option<Outcome> {
        let remaining = self.remaining.checked_sub(1)?;
        let outcome = self.outcomes.recv().await.unwrap_or_else(|| Outcome {
            receiver: String::new(),
            result: Err(Error::new(ErrorKind::Closed, "the runtime of this transfer has ended")),
        });
        self.remaining = remaining;
        if remaining == 0 {
            // That tells the receivers that nobody is left to pass blocks to.
            self.tasks.abort_all();
        }
        Some(outcome)
    }

    /// Waits for all outcomes that have not been taken. It fails with the first failure among them,
    /// but only once the others are done.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future ends the transfer. Receivers keep what they have, for another try.
    pub async fn finish(mut self) -> Result<Vec<Summary>> {
        let mut results = Vec::new();
        while let Some(outcome) = self.next_outcome().await {
            results.push(outcome.result);
        }
        let failed = results.iter().filter(|result| result.is_err()).count();
        results.into_iter().collect::<Result<_>>().map_err(|error| match self.count {
            1 => error,
            count => error.note(&format!("{failed} of {count} receivers failed")),
        })
    }

    fn start(endpoint: &Endpoint, source: Source, meetings: Vec<Meeting>) -> Result<Self> {
        let count = meetings.len();
        let shared = Arc::new(Shared::new(endpoint, source, count)?);
        let (report, outcomes) = mpsc::unbounded_channel();
        let service = endpoint.service_tasks();
        let mut tasks = JoinSet::new();
        let hashing = hashing::run(shared.clone(), service.clone());
        tasks.spawn_on(service.track(hashing), service.network_runtime());
        for (number, meeting) in meetings.into_iter().enumerate() {
            let task = serve(endpoint.clone(), shared.clone(), number, meeting, report.clone());
            tasks.spawn_on(service.track(task), service.network_runtime());
        }
        let progress = shared.progress.clone();
        Ok(Self { outcomes, count, remaining: count, progress, local_addr: None, tasks })
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("progress", &self.progress).finish_non_exhaustive()
    }
}

fn check_count(count: usize) -> Result<()> {
    if (1..=MAX_RECEIVERS).contains(&count) {
        return Ok(());
    }
    Err(Error::invalid(format!("a transfer has 1 to {MAX_RECEIVERS} receivers, not {count}")))
}

/// The task of one receiver. It reports one outcome.
async fn serve(
    endpoint: Endpoint,
    shared: Arc<Shared>,
    number: usize,
    meeting: Meeting,
    report: mpsc::UnboundedSender<Outcome>,
) {
    let (meet, address) = match meeting {
        Meeting::Dial(address) => (Either::Left(dial(&endpoint, address.clone())), Some(address)),
        Meeting::Accept(diallers) => {
            (Either::Right(async move { diallers.lock().await.next().await }), None)
        }
    };
    let mut receiver = address.as_ref().map(Address::to_string).unwrap_or_default();
    let mut relaying = None;
    let work = async {
        let pipe = shared.unless_failed(meet).await?;
        receiver = pipe.peer().to_string();
        let mut session = session::Session::new(shared.clone(), number, pipe, address.as_ref());
        match (session.run().await, &address) {
            (Ok(summary), _) => {
                relaying = Some(session);
                Ok(summary)
            }
            (Err(error), Some(address)) if is_first_release(&error) => {
                first_release::send(&endpoint, &shared, number, address).await
            }
            (Err(error), Some(_)) if lacks_service(&error) => {
                Err(error.context("it is no receiver of transfers"))
            }
            (Err(error), _) => Err(error),
        }
    };
    let result = work.await;
    shared.note_held(number, u64::MAX);
    let _ = report.send(Outcome { receiver, result });
    if let Some(session) = relaying {
        session.until_closed().await;
    }
}

async fn dial(endpoint: &Endpoint, address: Address) -> Result<Pipe> {
    endpoint.connect_service(address, SERVICE).await
}

fn lacks_service(error: &Error) -> bool {
    error.kind() == ErrorKind::NotFound && error.message().contains(SERVICE)
}

/// A server that lacks a service lists those that it has.
fn is_first_release(error: &Error) -> bool {
    lacks_service(error) && error.message().contains(FIRST_RELEASE_SERVICE)
}
