//! The one error type of the crate.

use std::{borrow::Cow, error::Error as StdError, fmt, io, panic::AssertUnwindSafe, sync::Arc};

use crate::secrets;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and with which peer.
///
/// Match on [`kind`](Self::kind); show the rest to people. The text is always one line, with
/// control characters escaped, so it is safe to log even when it quotes a peer.
///
/// The text includes the cause. If that was another error, such as an [`io::Error`], then
/// [`source`](StdError::source) gives it, for a program to look into. Sources do not cross the
/// network.
///
/// ```
/// use tensorduct::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::Refused, "no room\nfor more");
/// assert_eq!(error.kind(), ErrorKind::Refused);
/// assert_eq!(error.to_string(), r"no room\nfor more");
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    peer: Option<String>,
    rank: Option<u32>,
    role: Option<Role>,
    message: String,
    /// It is never changed, so no panic can leave it half done.
    source: Option<Arc<AssertUnwindSafe<Box<dyn StdError + Send + Sync>>>>,
}

/// The class of an [`Error`]: whose fault it was, and whether trying again can help.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The caller passed a bad value or a malformed file. Nothing changed, unless it is about the
    /// reply to a call, as `CallError` tells.
    InvalidInput,
    /// A value is over a limit, ours or the peer's. Nothing was sent or changed, unless it is the
    /// reply to a call, as `CallError` tells.
    TooLarge,
    /// The named tensor, service or file does not exist.
    NotFound,
    /// The name is taken.
    AlreadyExists,
    /// The system could not provide the memory.
    OutOfMemory,
    /// The system refused a local operation.
    Io,
    /// Another socket holds the port.
    AddressInUse,
    /// The address to listen on belongs to no interface of this host.
    AddressNotLocal,
    /// One end did not accept the other's credentials. Trying again does not help.
    Authentication,
    /// No connection could be made before the deadline. Nothing was sent.
    Unreachable,
    /// A deadline passed.
    TimedOut,
    /// The peer died, restarted or fell silent. What was in flight may or may not have arrived.
    PeerLost,
    /// One end shut down or stopped receiving, on purpose.
    Closed,
    /// One end aborted the pipe, or dropped it without finishing it.
    Aborted,
    /// The peer's application declined the connection, pipe or message.
    Refused,
    /// The caller's identity does not allow this. Nothing changed.
    PermissionDenied,
    /// The peer has no room for more work, and did not start this. Try again later.
    Overloaded,
    /// The peer broke the protocol, or speaks another version of it.
    Protocol,
    /// This process is out of an elastic group, which may have gone on without it. Join again.
    Evicted,
}

/// What kind of peer [`Error::rank`] numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// A queue's sender, by its rank.
    Sender,
    /// A queue's receiver, by its id.
    Receiver,
    /// A KV server, by its id.
    Server,
    /// A member of a group or of a barrier, by its rank. A barrier's is a KV client or a graph
    /// store's worker.
    Member,
}

#[cfg(any(feature = "graph", feature = "group", feature = "rpc"))]
impl ErrorKind {
    const ALL: &[Self] = &[
        Self::InvalidInput,
        Self::TooLarge,
        Self::NotFound,
        Self::AlreadyExists,
        Self::OutOfMemory,
        Self::Io,
        Self::AddressInUse,
        Self::AddressNotLocal,
        Self::Authentication,
        Self::Unreachable,
        Self::TimedOut,
        Self::PeerLost,
        Self::Closed,
        Self::Aborted,
        Self::Refused,
        Self::PermissionDenied,
        Self::Overloaded,
        Self::Protocol,
        Self::Evicted,
    ];
}

impl Error {
    /// Makes an error. Control characters in `message` are escaped.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = printable(&message.to_string()).into_owned();
        Self(Arc::new(Details { kind, peer: None, rank: None, role: None, message, source: None }))
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The peer that this error concerns, if any.
    pub fn peer(&self) -> Option<&str> {
        self.0.peer.as_deref()
    }

    /// The rank or id of the peer that this error concerns, if any. [`role`](Self::role) says what
    /// kind of peer that is.
    pub fn rank(&self) -> Option<u32> {
        self.0.rank
    }

    /// What [`rank`](Self::rank) numbers, which tells server 0 from the worker of rank 0. An error
    /// that your own RPC handler returns keeps its rank across the network, but not its role.
    pub fn role(&self) -> Option<Role> {
        self.0.role
    }

    /// Hides whatever in the text looks like a cluster key or a private key: whole, as bare hex, or
    /// as base64. It is for a program that quotes its arguments, where someone may pass a key in place
    /// of a path. This crate's errors about files and addresses have been through it already.
    ///
    /// ```
    /// use tensorduct::{Error, ErrorKind};
    ///
    /// let error = Error::new(ErrorKind::InvalidInput, "no such flag: tensorduct-key-v1-5c0ffee5");
    /// assert!(!error.without_secrets().to_string().contains("5c0ffee5"));
    /// ```
    #[must_use]
    pub fn without_secrets(mut self) -> Self {
        let message = secrets::hide(&self.0.message);
        let peer = self.0.peer.as_deref().map(secrets::hide);
        if message != self.0.message || peer != self.0.peer {
            let details = Arc::make_mut(&mut self.0);
            details.message = message;
            details.peer = peer;
            // It may quote the same text.
            details.source = None;
        }
        self
    }

    /// Names the peer's `role` and rank before its address: `sender 2 (10.0.0.1:4000)`.
    pub(crate) fn with_rank(mut self, role: Role, rank: u32) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.rank = Some(rank);
        details.role = Some(role);
        let role = match role {
            Role::Sender => "sender",
            Role::Receiver => "receiver",
            Role::Server => "server",
            Role::Member => "rank",
        };
        details.peer = Some(match &details.peer {
            Some(peer) => format!("{role} {rank} ({peer})"),
            None => format!("{role} {rank}"),
        });
        self
    }

    /// The text without the peer's name.
    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    /// Names the peer, replacing any earlier name.
    pub(crate) fn with_peer(mut self, peer: impl fmt::Display) -> Self {
        Arc::make_mut(&mut self.0).peer = Some(printable(&peer.to_string()).into_owned());
        self
    }

    /// Keeps the error that caused this one. The text should say what it said already.
    pub(crate) fn with_source(
        mut self,
        source: impl Into<Box<dyn StdError + Send + Sync>>,
    ) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(AssertUnwindSafe(source.into())));
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// Puts `context` and a colon before the text.
    pub(crate) fn context(mut self, context: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{}: {}", printable(&context.to_string()), details.message);
        self
    }

    /// Puts `note` in brackets after the text.
    #[cfg(any(feature = "graph", feature = "group", feature = "rpc", feature = "transfer"))]
    pub(crate) fn note(mut self, note: &str) -> Self {
        Arc::make_mut(&mut self.0).message += &format!(" ({note})");
        self
    }

    /// Sets the role and the rank alone, for a text that names them already.
    #[cfg(any(feature = "graph", feature = "group", feature = "kv"))]
    pub(crate) fn about(mut self, role: Role, rank: u32) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.role = Some(role);
        details.rank = Some(rank);
        self
    }

    /// Takes the role and the rank of `other`, for a text that quotes it.
    #[cfg(feature = "kv")]
    pub(crate) fn about_same_as(mut self, other: &Self) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.role = other.role();
        details.rank = other.rank();
        self
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn protocol(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, message)
    }

    /// An error of `kind` that `source` caused while `doing` something, and that quotes it.
    pub(crate) fn caused(
        kind: ErrorKind,
        doing: impl fmt::Display,
        source: impl StdError + Send + Sync + 'static,
    ) -> Self {
        Self::new(kind, format_args!("{doing}: {source}")).with_source(source)
    }

    /// A system error, after what was being done: `cannot read "x": No such file`.
    pub(crate) fn io(doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        Self::from(error.into()).context(doing).without_secrets()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::AlreadyExists => ErrorKind::AlreadyExists,
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            io::ErrorKind::AddrInUse => ErrorKind::AddressInUse,
            io::ErrorKind::AddrNotAvailable => ErrorKind::AddressNotLocal,
            _ => ErrorKind::Io,
        };
        Self::new(kind, &error).with_source(error)
    }
}

/// So that a handler can return it. The kind travels by name, and an unknown one is `Refused`.
#[cfg(any(feature = "graph", feature = "group", feature = "rpc"))]
impl serde::Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (format!("{:?}", self.kind()), self.to_string(), self.rank()).serialize(serializer)
    }
}

#[cfg(any(feature = "graph", feature = "group", feature = "rpc"))]
impl<'de> serde::Deserialize<'de> for Error {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (name, text, rank) = <(String, String, Option<u32>)>::deserialize(deserializer)?;
        let kind = ErrorKind::ALL.iter().find(|kind| format!("{kind:?}") == name);
        let mut error = Self::new(*kind.unwrap_or(&ErrorKind::Refused), text);
        Arc::make_mut(&mut error.0).rank = rank;
        Ok(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(peer) = &self.0.peer {
            write!(f, "{peer}: ")?;
        }
        f.write_str(&self.0.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0.source.as_ref()?.0)
    }
}

// `main` and `unwrap` print the `Debug` form, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

/// Escapes whatever could break a line, drive a terminal or reverse the text's direction.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    let special =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(special) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if special(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    Cow::Owned(escaped)
}
