//! The first bytes of a connection and of a pipe.

use std::fmt;

use bytes::{BufMut, Bytes, BytesMut};
use compact_str::CompactString;

use super::{Cursor, Invitation, Limits, VERSION};
use crate::{Error, Result};

const HELLO_MAGIC: [u8; 4] = *b"TDCH";
const MARKER_MAGIC: [u8; 4] = *b"TDCP";

/// What each end of a connection says first: what it accepts, and how much.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hello {
    /// Optional features that the speaker understands. Unknown bits are ignored.
    pub capabilities: u64,
    /// The largest message that the speaker accepts.
    pub limits: Limits,
    /// The credit that all pipes share for sending to the speaker.
    pub budget: u64,
    /// With [`CREDIT_NOTICES`](Self::CREDIT_NOTICES), how far notices may raise `budget`.
    pub largest_budget: Option<u64>,
    /// With [`LONG_PATHS`](Self::LONG_PATHS), how far they may raise it to fill a long, fast path.
    pub long_path_budget: Option<u64>,
    /// With [`SAME_HOST`](Self::SAME_HOST) from a client, where it waits for shared memory.
    pub invitation: Option<Invitation>,
    /// How many pipes the other end may have open.
    pub pipes: u32,
    /// The size of the speaker's socket buffer for receiving, or 0 if unknown.
    pub socket_buffer: u32,
    /// From a server, the secret by which lanes join this connection. From a client, zeros, or
    /// the secret of the connection that this one joins as a lane.
    pub token: [u8; 16],
}

impl Hello {
    /// The longest hello that a later version may send.
    pub const MAX_BYTES: usize = 1024;

    /// The capability of sending and reading [`CreditNotice`](super::CreditNotice)s.
    pub const CREDIT_NOTICES: u64 = 1;

    /// The speaker gives more credit on a long, fast path.
    pub const LONG_PATHS: u64 = 2;

    /// A client offers to take stripes through shared memory, or a server has sent it that memory.
    pub const SAME_HOST: u64 = 4;

    /// A server takes lanes that a client opens by itself, or this connection is such a lane.
    pub const AUTOMATIC_LANES: u64 = 8;

    /// No other connection fills the speaker's socket buffer.
    pub const OWN_SOCKET: u64 = 16;

    /// The speaker knows the dtypes that are [only carried](crate::DType::is_only_carried).
    pub const CARRIED_DTYPES: u64 = 32;

    /// The speaker tells a client that asks how its services are.
    pub const HEALTH: u64 = 64;

    /// The speaker reads the headers of calls and replies.
    pub const HEADERS: u64 = 128;

    /// The speaker connects again when a server asks, with a [`Notice::Renew`](super::Notice::Renew).
    pub const RENEWAL: u64 = 256;

    /// A hello with no capabilities, no token and an unknown socket buffer.
    pub fn new(limits: Limits, budget: u64, pipes: u32) -> Self {
        Self {
            capabilities: 0,
            limits,
            budget,
            largest_budget: None,
            long_path_budget: None,
            invitation: None,
            pipes,
            socket_buffer: 0,
            token: [0; 16],
        }
    }

    /// Whether the speaker has `capability`.
    pub fn has(&self, capability: u64) -> bool {
        self.capabilities & capability != 0
    }

    /// The whole contents of the hello's stream.
    pub fn encode(&self) -> Bytes {
        let mut out = BytesMut::new();
        out.put_slice(&HELLO_MAGIC);
        out.put_u16_le(VERSION);
        out.put_u64_le(self.capabilities);
        out.put_u64_le(self.limits.message_bytes);
        out.put_u32_le(self.limits.tensors);
        out.put_u32_le(self.limits.metadata_bytes);
        out.put_u64_le(self.budget);
        out.put_u32_le(self.pipes);
        out.put_u32_le(self.socket_buffer);
        out.put_slice(&self.token);
        let mut extension = Vec::new();
        for budget in [self.largest_budget, self.long_path_budget].into_iter().flatten() {
            extension.put_u64_le(budget);
        }
        if let Some(invitation) = &self.invitation {
            invitation.encode(&mut extension);
        }
        out.put_u16_le(extension.len() as u16);
        out.put_slice(&extension);
        out.freeze()
    }

    /// Reads the whole contents of a hello's stream.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut cursor = Cursor::new(bytes, "hello");
        check_start(&mut cursor, HELLO_MAGIC, "hello")?;
        let mut hello = Self {
            capabilities: cursor.u64()?,
            limits: Limits {
                message_bytes: cursor.u64()?,
                tensors: cursor.u32()?,
                metadata_bytes: cursor.u32()?,
            },
            budget: cursor.u64()?,
            largest_budget: None,
            long_path_budget: None,
            invitation: None,
            pipes: cursor.u32()?,
            socket_buffer: cursor.u32()?,
            token: cursor.array()?,
        };
        // Whatever follows the known fields of the extension is a later version's.
        let mut extension = Cursor::new(cursor.short_bytes()?, "hello");
        if hello.has(Self::CREDIT_NOTICES) {
            hello.largest_budget = extension.u64().ok();
        }
        if hello.has(Self::LONG_PATHS) {
            hello.long_path_budget = extension.u64().ok();
        }
        if hello.has(Self::SAME_HOST) {
            hello.invitation = Invitation::decode(&mut extension).ok();
        }
        cursor.end()?;
        Ok(hello)
    }
}

// The token and the invitation are secrets.
impl fmt::Debug for Hello {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hello")
            .field("capabilities", &self.capabilities)
            .field("limits", &self.limits)
            .field("budget", &self.budget)
            .field("largest_budget", &self.largest_budget)
            .field("long_path_budget", &self.long_path_budget)
            .field("pipes", &self.pipes)
            .field("socket_buffer", &self.socket_buffer)
            .finish_non_exhaustive()
    }
}

/// The handshake marker that opens a pipe: magic, version and the name of a service.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Marker {
    service: CompactString,
}

impl Marker {
    /// The length without the name. The last of these bytes is the name's length.
    pub(super) const HEAD: usize = 7;

    /// A marker for `service`, a name of at most 255 bytes.
    pub fn new(service: &str) -> Result<Self> {
        if service.len() > u8::MAX.into() {
            let len = service.len();
            return Err(Error::invalid(format!("a service name has {len} bytes; at most 255 fit")));
        }
        Ok(Self { service: service.into() })
    }

    /// The service that the pipe is for.
    pub fn service(&self) -> &str {
        &self.service
    }

    pub(super) fn encode(&self, out: &mut BytesMut) {
        out.put_slice(&MARKER_MAGIC);
        out.put_u16_le(VERSION);
        out.put_u8(self.service.len() as u8);
        out.put_slice(self.service.as_bytes());
    }

    /// The whole length of the marker that starts with `head`.
    pub(super) fn measure(head: &[u8]) -> Result<usize> {
        let mut cursor = Cursor::new(head, "marker");
        check_start(&mut cursor, MARKER_MAGIC, "marker")?;
        Ok(Self::HEAD + usize::from(cursor.u8()?))
    }

    /// `bytes` has the length that `measure` gave.
    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let service = str::from_utf8(&bytes[Self::HEAD..]);
        Self::new(service.map_err(|_| Error::protocol("the service's name is not UTF-8"))?)
    }
}

fn check_start(cursor: &mut Cursor<'_>, magic: [u8; 4], what: &str) -> Result<()> {
    let found = cursor.array::<4>()?;
    if found != magic {
        let (found, magic) = (found.escape_ascii(), magic.escape_ascii());
        return Err(Error::protocol(format!(
            "wrong {what}: it starts \"{found}\", not \"{magic}\""
        )));
    }
    match cursor.u16()? {
        VERSION => Ok(()),
        other => Err(Error::protocol(format!(
            "the {what} is of protocol version {other}, but its reader speaks version {VERSION}; \
             upgrade the older end"
        ))),
    }
}
