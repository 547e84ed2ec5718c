//! The end that takes versions.

mod first_release;
mod incoming;
mod peers;
mod session;
mod version;

use std::{
    fmt,
    future::poll_fn,
    net::SocketAddr,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

pub use incoming::Incoming;
use incoming::{Home, Protocol, abort};
use session::Terms;
use tokio::time::{sleep, timeout};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

use super::{
    format::{FIRST_RELEASE_SERVICE, Manifest, Packet, SERVICE},
    store::Workspace,
    summary::Progress,
};
use crate::{
    Address, Endpoint, Error, ErrorKind, Listener, Message, Pipe, RecvHalf, Result, SendHalf,
    ToAddress, retry::is_lasting, sync::blocking, wire::Reason,
};

/// How long a receiver that is closing stays for other receivers, which are as a rule nearly done.
const LINGER: Duration = Duration::from_secs(2);

/// The pause before a receiver asks a sender again for a later version.
const ASK_AGAIN: Duration = Duration::from_millis(500);

/// Takes versions from senders, one after another. [The module](super) has an example.
pub struct Receiver {
    home: Home,
    meeting: Meeting,
    max_items: u64,
    max_bytes: u64,
    relays: bool,
    /// The wait for the next offer, which outlasts a dropped `accept`. It may find none.
    greeting: Option<AbortOnDropHandle<Result<Option<Incoming>>>>,
}

enum Meeting {
    Listen {
        listener: Listener,
        first_release: Listener,
    },
    Dial {
        address: Address,
        name: String,
        /// Once a sender has, it is no failure to find one that has nothing more.
        has_offered: bool,
    },
}

/// Fails if no version could be put at `path`, so that a receiver can say so before a sender comes.
/// It also finishes the replacement of a folder that a crash has cut short.
///
/// # Cancel safety
///
/// Once polled, it goes on in the background.
pub async fn check_destination(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref().to_owned();
    blocking(move || Workspace::open(&path)?.inspect().map(drop)).await
}

impl Receiver {
    /// Listens on `address` for senders, and for other receivers of the same transfer.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future binds nothing.
    pub async fn listen(endpoint: &Endpoint, address: impl ToAddress) -> Result<Self> {
        let listener = endpoint.listen_service(address, SERVICE).await?;
        let addr = listener.local_addr();
        let first_release = endpoint.listen_service(addr, FIRST_RELEASE_SERVICE).await?;
        Ok(Self::new(endpoint, Some(addr), Meeting::Listen { listener, first_release }))
    }

    /// Takes versions from the [`Sender`](super::Sender)s that listen at `address`, one after
    /// another. Each [`accept`](Self::accept) dials.
    ///
    /// If a sender has other receivers, this one listens for them on a free port meanwhile.
    pub fn dial(endpoint: &Endpoint, address: impl ToAddress) -> Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let name = format!("{:x}", endpoint.random_id(("receiver", COUNT.fetch_add(1, Relaxed)))?);
        let meeting = Meeting::Dial { address: address.to_address()?, name, has_offered: false };
        Ok(Self::new(endpoint, None, meeting))
    }

    /// Sets what tells this receiver, if it dials, from others at its IP address. A sender counts a name
    /// once, so a program that restarts under its old name takes no other's place. By default it is random.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        if let Meeting::Dial { name: ours, .. } = &mut self.meeting {
            *ours = name.into();
        }
        self
    }

    /// Refuses a version of more than `count` files or tensors. None has over a million.
    #[must_use]
    pub fn max_items(mut self, count: u64) -> Self {
        self.max_items = count;
        self
    }

    /// Refuses a version of more than `bytes`. None has over 16 TiB.
    #[must_use]
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.max_bytes = bytes;
        self
    }

    /// Sets whether it exchanges blocks with the other receivers of a transfer, as it does by default.
    #[must_use]
    pub fn relay(mut self, relays: bool) -> Self {
        self.relays = relays;
        self
    }

    /// The address that it listens on, unless it dials.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.home.local_addr
    }

    /// Waits for the next offer. Senders that come meanwhile wait their turn.
    ///
    /// It fails if an offer is malformed or over a limit, of which the sender is told too. One that
    /// dials fails with [`Unreachable`](ErrorKind::Unreachable) if no sender is there within the
    /// connect timeout. After any error but [`Closed`](ErrorKind::Closed), it can be called again.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no offer.
    pub async fn accept(&mut self) -> Result<Incoming> {
        loop {
            if self.greeting.is_none() {
                self.greeting = Some(self.start_greeting().await?);
            }
            let greeted = self.greeting.as_mut().expect("it was just set").await;
            self.greeting = None;
            let ended = |_| Error::new(ErrorKind::Closed, "the runtime of this receiver has ended");
            let Some(mut incoming) = greeted.map_err(ended)?? else { continue };
            if let Protocol::Blocks(terms) = &mut incoming.protocol {
                terms.relays &= self.relays;
                if let Meeting::Dial { has_offered, .. } = &mut self.meeting {
                    *has_offered = true;
                }
            }
            return self.within_limits(incoming);
        }
    }

    /// Stops taking versions. It waits up to 2 s for the last sender to hear of its success, and for
    /// other receivers to fetch what they lack.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future, like dropping the receiver, only ends that wait.
    pub async fn close(self) {
        let tasks = self.home.tasks.clone();
        tasks.close();
        let wait = async move { timeout(LINGER, tasks.wait()).await };
        let _ = self.home.endpoint.service_tasks().network_runtime().spawn(wait).await;
    }

    fn new(endpoint: &Endpoint, local_addr: Option<SocketAddr>, meeting: Meeting) -> Self {
        let home = Home {
            endpoint: endpoint.clone(),
            local_addr,
            tasks: TaskTracker::new(),
            closed: CancellationToken::new(),
        };
        Self {
            home,
            meeting,
            max_items: u64::MAX,
            max_bytes: u64::MAX,
            relays: true,
            greeting: None,
        }
    }

    async fn start_greeting(&mut self) -> Result<AbortOnDropHandle<Result<Option<Incoming>>>> {
        let home = self.home.clone();
        let tasks = home.endpoint.service_tasks();
        Ok(AbortOnDropHandle::new(match &mut self.meeting {
            Meeting::Dial { address, name, has_offered } => {
                tasks.spawn(ask(home, address.clone(), name.clone(), *has_offered))
            }
            Meeting::Listen { listener, first_release } => tokio::select! {
                biased;
                pipe = listener.accept() => tasks.spawn(hear(home, pipe?, false)),
                pipe = first_release.accept() => tasks.spawn(hear(home, pipe?, true)),
            },
        }))
    }

    fn within_limits(&self, incoming: Incoming) -> Result<Incoming> {
        let sizes = [
            (incoming.items(), self.max_items, "files or tensors"),
            (incoming.bytes(), self.max_bytes, "bytes"),
        ];
        let Some((found, limit, what)) = sizes.into_iter().find(|(found, limit, _)| found > limit)
        else {
            return Ok(incoming);
        };
        let text = format!("the version has {found} {what}, over the receiver's limit of {limit}");
        let error = Error::new(ErrorKind::TooLarge, text);
        incoming.abort(&error);
        Err(error.with_peer(incoming.sender()))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.home.closed.cancel();
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("local_addr", &self.local_addr()).finish_non_exhaustive()
    }
}

/// Dials a sender. One that has offered its version already, or is leaving, offers nothing.
async fn ask(
    home: Home,
    address: Address,
    name: String,
    has_offered: bool,
) -> Result<Option<Incoming>> {
    let (mut send, mut recv) = home.endpoint.connect_service(&address, SERVICE).await?.split();
    let first = async {
        send.send(Packet::Hello { name }.encode()).await?;
        recv.recv().await?.ok_or_else(|| Error::protocol("it offers nothing").with_peer(&address))
    };
    match first.await {
        Ok(first) => read_offer(home, send, recv, first, false).await,
        Err(error) if !has_offered || is_lasting(&error) => Err(error),
        Err(_) => {
            sleep(ASK_AGAIN).await;
            Ok(None)
        }
    }
}

/// Waits for the offer on a sender's pipe. One that has gone, or says nothing, is passed over.
async fn hear(home: Home, pipe: Pipe, is_first_release: bool) -> Result<Option<Incoming>> {
    let (send, mut recv) = pipe.split();
    let patience = home.endpoint.config().liveness_timeout;
    if timeout(patience, poll_fn(|cx| recv.poll_head(cx, |_| ()))).await.is_err() {
        return Ok(None);
    }
    match recv.recv().await {
        Ok(Some(first)) => read_offer(home, send, recv, first, is_first_release).await,
        Ok(None) | Err(_) => Ok(None),
    }
}

async fn read_offer(
    home: Home,
    send: SendHalf,
    recv: RecvHalf,
    first: Message,
    is_first_release: bool,
) -> Result<Option<Incoming>> {
    let read = blocking(move || {
        if is_first_release {
            let (manifest, header) = first_release::read_offer(&first)?;
            return Ok(Some((manifest, Protocol::FirstRelease(header))));
        }
        match Packet::decode(first)? {
            (Packet::Offer { token, has_base, has_peers }, manifest) => {
                let terms = Terms { token, has_base, relays: has_peers };
                Ok(Some((Manifest::decode(&manifest)?, Protocol::Blocks(terms))))
            }
            (Packet::Hello { .. }, _) => Ok(None),
            (other, _) => Err(other.out_of_place()),
        }
    });
    let read = read.await.inspect_err(|error| abort(&send, error));
    let Some((manifest, protocol)) = read.map_err(|error| error.with_peer(send.peer()))? else {
        let text = "it is a receiver too, and waits for a sender";
        send.abort_with(Reason::new(ErrorKind::Refused, text));
        return Ok(None);
    };
    let progress = Progress::new(manifest.byte_len());
    Ok(Some(Incoming { home, send, recv, manifest: Arc::new(manifest), protocol, progress }))
}
