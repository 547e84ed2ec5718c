//! One version that a sender offers, and the task that takes it.

use std::{fmt, net::SocketAddr, path::Path, sync::Arc};

use tokio::sync::oneshot;
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

use super::{
    first_release, peers,
    session::{Session, Terms},
    version::Version,
};
use crate::{
    Endpoint, Error, ErrorKind, Message, Peer, RecvHalf, Result, SendHalf, Tensor,
    safetensors::Header,
    sync::blocking,
    transfer::{
        format::{Counts, Kind, Manifest, Packet},
        store::{Contents, DiskStaging, MemoryStaging, Staging},
        summary::{Progress, Summary},
    },
    wire::Reason,
};

/// How far the sender may be ahead of a slow disk. It fills 10 Gbit/s with a round trip of 100 ms.
const WINDOW: u64 = 160 << 20;

/// A version that a sender offers. None of its blocks has been sent yet. Dropping it refuses it.
pub struct Incoming {
    pub(super) home: Home,
    pub(super) send: SendHalf,
    pub(super) recv: RecvHalf,
    pub(super) manifest: Arc<Manifest>,
    pub(super) protocol: Protocol,
    pub(super) progress: Progress,
}

/// What an [`Incoming`] has of its receiver.
#[derive(Clone)]
pub(super) struct Home {
    pub(super) endpoint: Endpoint,
    /// Where the receiver listens, if it does.
    pub(super) local_addr: Option<SocketAddr>,
    /// The transfers' tasks. Those that are done stay to pass blocks on, until `closed`.
    pub(super) tasks: TaskTracker,
    pub(super) closed: CancellationToken,
}

pub(super) enum Protocol {
    Blocks(Terms),
    FirstRelease(Header),
}

impl Incoming {
    /// Who offers it.
    pub fn sender(&self) -> &Peer {
        self.send.peer()
    }

    /// Whether it is named tensors, for [`into_tensors`](Self::into_tensors). If not, it is a file or
    /// a folder, for [`save`](Self::save).
    pub fn is_tensors(&self) -> bool {
        self.manifest.kind() == Kind::Tensors
    }

    /// How many files or tensors it has.
    pub fn items(&self) -> u64 {
        self.manifest.items()
    }

    /// The size of all of them.
    pub fn bytes(&self) -> u64 {
        self.manifest.byte_len()
    }

    /// How far it has got, once it is being taken.
    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    /// Declines it. The sender gets [`Refused`](ErrorKind::Refused), with `reason`.
    pub fn refuse(self, reason: &str) {
        self.abort(&Error::new(ErrorKind::Refused, reason));
    }

    /// Puts the file or the folder at `path`, whole or not at all. Success means on disk.
    ///
    /// What is at `path` is reused where it matches, and passes its owner and mode on. Files in a
    /// folder that no transfer put there are kept. A `path` that cannot be replaced fails before any
    /// block is sent.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future ends the transfer, unless the version is being put in place already. What
    /// has come stays in a hidden directory beside `path`, from which the next try resumes.
    pub async fn save(self, path: impl AsRef<Path>) -> Result<Summary> {
        let path = path.as_ref().to_owned();
        let prepare = move |manifest: Arc<Manifest>| match manifest.kind() {
            Kind::Tensors => Err(Error::invalid("it takes files, and is sent tensors in memory")),
            _ => DiskStaging::new(&path, manifest),
        };
        Ok(self.take(prepare, DiskStaging::commit).await?.1)
    }

    /// Takes named tensors into memory. `held` are those of an earlier version, or none.
    ///
    /// They are only read, so a server can go on using them. A tensor that has not changed is
    /// returned as a clone of the held one, and the others are new.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future ends the transfer, and nothing of it is kept.
    pub async fn into_tensors(
        self,
        held: impl IntoIterator<Item = (String, Tensor)>,
    ) -> Result<(Vec<(String, Tensor)>, Summary)> {
        let held = Contents::of_tensors(held);
        let prepare = move |manifest: Arc<Manifest>| match manifest.kind() {
            Kind::Tensors => Ok((MemoryStaging::new(manifest)?, held)),
            kind => Err(Error::invalid(format!(
                "it takes tensors in memory, and is sent {}",
                kind.noun()
            ))),
        };
        self.take(prepare, MemoryStaging::commit).await
    }

    /// Tells the sender why the transfer ends.
    pub(super) fn abort(&self, error: &Error) {
        abort(&self.send, error);
    }

    async fn take<S: Staging + 'static, T: Send + 'static>(
        self,
        prepare: impl FnOnce(Arc<Manifest>) -> Result<(S, Contents)> + Send + 'static,
        commit: fn(&S) -> Result<T>,
    ) -> Result<(T, Summary)> {
        let (reply, result) = oneshot::channel();
        let Home { endpoint, tasks, .. } = self.home.clone();
        endpoint.service_tasks().spawn(tasks.track_future(self.run(prepare, commit, reply)));
        let ended = |_| Error::new(ErrorKind::Closed, "the runtime of this transfer has ended");
        result.await.map_err(ended)?
    }

    async fn run<S: Staging + 'static, T: Send + 'static>(
        mut self,
        prepare: impl FnOnce(Arc<Manifest>) -> Result<(S, Contents)> + Send + 'static,
        commit: fn(&S) -> Result<T>,
        mut reply: oneshot::Sender<Result<(T, Summary)>>,
    ) {
        let tasks = self.home.endpoint.service_tasks();
        let mut serving = None;
        let gathered = tokio::select! {
            biased;
            () = reply.closed() => Err(Error::new(ErrorKind::Aborted, "it was interrupted")),
            error = tasks.stopping() => Err(error),
            gathered = self.gather(prepare, &mut serving) => gathered,
        };
        // Tensors go to the caller, who may write them.
        if self.is_tensors() {
            serving = None;
        }
        let committed = async {
            let (staging, counts) = gathered?;
            Ok((blocking(move || commit(&staging)).await?, counts))
        };
        let (value, counts) = match committed.await {
            Ok(committed) => committed,
            Err(error) => {
                self.abort(&error);
                // The next try must find the destination unlocked.
                if let Some(serving) = serving {
                    serving.abort();
                    let _ = serving.await;
                }
                return drop(reply.send(Err(error)));
            }
        };

        // The version is in place, whether or not the sender lives to hear so.
        let done = match self.protocol {
            Protocol::Blocks(_) => Packet::Done(counts).encode(),
            Protocol::FirstRelease(_) => Message::new(),
        };
        let _ = self.send.send(done).await;
        let _ = reply.send(Ok((value, Summary::new(&self.manifest, counts))));
        let until_the_sender_ends = async {
            while let Ok(Some(_)) = self.recv.recv().await {}
            if matches!(self.protocol, Protocol::FirstRelease(_)) {
                let _ = self.send.flush().await;
            }
        };
        tokio::select! {
            () = until_the_sender_ends => {}
            () = self.home.closed.cancelled() => {}
            _ = tasks.stopping() => {}
        }
        self.send.finish();
    }

    /// Stages the whole version. `serving` gets the task that passes blocks on.
    async fn gather<S: Staging + 'static>(
        &mut self,
        prepare: impl FnOnce(Arc<Manifest>) -> Result<(S, Contents)> + Send + 'static,
        serving: &mut Option<AbortOnDropHandle<()>>,
    ) -> Result<(Arc<S>, Counts)> {
        let manifest = self.manifest.clone();
        let (staging, version) = blocking(move || {
            let (staging, held) = prepare(manifest.clone())?;
            let staging = Arc::new(staging);
            Ok((staging.clone(), Arc::new(Version::new(manifest, staging, held))))
        })
        .await?;
        let _close = CloseOnDrop(&version);
        self.recv.set_window(WINDOW);
        let terms = match &self.protocol {
            Protocol::Blocks(terms) => *terms,
            Protocol::FirstRelease(header) => {
                let gather =
                    first_release::gather(header, &mut self.recv, staging.clone(), &self.progress);
                return Ok((staging.clone(), gather.await?));
            }
        };

        let endpoint = self.home.endpoint.clone();
        let mut port = None;
        if terms.relays {
            match endpoint.listen_service(self.relay_addr(), &terms.token.service()).await {
                Ok(listener) => {
                    port = Some(listener.local_addr().port());
                    let serve = peers::serve(listener, version.clone(), terms.token);
                    *serving = Some(AbortOnDropHandle::new(endpoint.service_tasks().spawn(serve)));
                }
                Err(error) => tracing::info!(%error, "cannot pass blocks on to other receivers"),
            }
        }
        self.send.send(Packet::Accepted { port }.encode()).await?;
        let session = Session::new(endpoint, version.clone(), terms, self.progress.clone());
        Ok((staging, session.run(&mut self.send, &mut self.recv).await?))
    }

    /// A receiver that dials takes any free port, of the kind of address that its sender has.
    fn relay_addr(&self) -> SocketAddr {
        self.home.local_addr.unwrap_or_else(|| {
            let sender = self.sender().addr().ip();
            match sender {
                _ if sender.is_loopback() => (sender, 0).into(),
                std::net::IpAddr::V4(_) => (std::net::Ipv4Addr::UNSPECIFIED, 0).into(),
                std::net::IpAddr::V6(_) => (std::net::Ipv6Addr::UNSPECIFIED, 0).into(),
            }
        })
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Incoming({} items, {} bytes, from {})",
            self.items(),
            self.bytes(),
            self.sender()
        )
    }
}

/// Ends the pipe with `error`. Its kind crosses only if it says that the offer was judged.
pub(super) fn abort(send: &SendHalf, error: &Error) {
    let kind = match error.kind() {
        kind @ (ErrorKind::TooLarge | ErrorKind::OutOfMemory | ErrorKind::Protocol) => kind,
        ErrorKind::Io | ErrorKind::Aborted | ErrorKind::Closed => ErrorKind::Aborted,
        _ => ErrorKind::Refused,
    };
    send.abort_with(Reason::new(kind, &format!("the receiver gave up: {}", error.message())));
}

struct CloseOnDrop<'a>(&'a Version);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}
