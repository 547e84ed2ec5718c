//! Host files: the servers and clients of a cluster, in id order.

use std::{collections::HashMap, fs::File, io::Read, path::Path, str::FromStr};

use super::{
    Address,
    host_line::{Line, Role},
};
use crate::{Error, ErrorKind, Result, secrets::CLUSTER_KEY_PREFIX, text};

/// Far more than any cluster has, yet a line with a wrong count costs only tens of megabytes.
const MAX_ADDRESSES: usize = 65_536;
/// Leaves 256 bytes for each address, and stops a checkpoint given by mistake from being read.
const MAX_BYTES: usize = 16 << 20;

/// The addresses in a host file, as written for DGL, Open MPI or DeepSpeed.
///
/// | Line | Meaning |
/// |---|---|
/// | `10.0.0.1` | One server, on [`Address::DEFAULT_PORT`] |
/// | `10.0.0.1 40000`, `node1:40000`, `[::1]:40000` | Host and port |
/// | `10.0.0.1 30050 4` | Four servers, on ports 30050 to 30053 |
/// | `2 10.0.0.1 40002` | Server 2 |
/// | `server 10.0.0.1:50051 0`, `client 10.0.0.2:50061 0` | Ids count within each role |
/// | `node1 slots=8` | One server: slots count workers |
///
/// `#` starts a comment. No name is resolved. A file with no server, a repeated address, a gap in
/// the ids or a line that could mean two things is refused, and the error names the line.
///
/// ```
/// use tensorduct::Hosts;
///
/// let hosts: Hosts = "node1 30050 2\nnode2 slots=8".parse()?;
/// let servers: Vec<_> = hosts.servers().iter().map(|server| server.to_string()).collect();
/// assert_eq!(servers, ["node1:30050", "node1:30051", "node2:30050"]);
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hosts {
    servers: Vec<Address>,
    clients: Vec<Address>,
}

impl Hosts {
    /// Reads a file of up to 16 MiB and 65,536 addresses, in UTF-8 or marked UTF-16.
    ///
    /// ```no_run
    /// let hosts = tensorduct::Hosts::load("ip_config.txt")?;
    /// println!("server 0 is at {}", hosts.servers()[0]);
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::io(format!("cannot read the host file {path:?}"), error))?;
        Self::from_bytes(&bytes).map_err(|error| error.context(format!("host file {path:?}")))
    }

    /// The servers in id order; never empty.
    pub fn servers(&self) -> &[Address] {
        &self.servers
    }

    /// The addresses on `client` lines, in id order. Most files have none.
    pub fn clients(&self) -> &[Address] {
        &self.clients
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        check_size(bytes.len())?;
        text::decode(bytes)?.parse()
    }
}

impl FromStr for Hosts {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        check_size(text.len())?;
        let is_key = |line: &str| {
            line.trim_start().starts_with(CLUSTER_KEY_PREFIX)
                || line.trim_start().starts_with("-----BEGIN")
        };
        if text.lines().any(is_key) {
            return Err(Error::invalid(
                "this holds a key or a certificate, and not a list of hosts",
            ));
        }
        let mut listing = Listing::default();
        for (line, text) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            listing
                .add(line, text)
                .map_err(|error| error.context(format!("line {line}")).without_secrets())?;
        }
        if listing.servers.is_empty() {
            return Err(Error::invalid("no server is listed; add a line such as node1:30050"));
        }
        Ok(Self {
            servers: in_id_order("server", listing.servers)?,
            clients: in_id_order("client", listing.clients)?,
        })
    }
}

/// The lines read so far.
#[derive(Default)]
struct Listing {
    servers: Vec<Entry>,
    clients: Vec<Entry>,
    /// The line of each host and port.
    seen: HashMap<(String, u16), usize>,
}

struct Entry {
    line: usize,
    id: Option<usize>,
    address: Address,
}

impl Listing {
    fn add(&mut self, line: usize, text: &str) -> Result<()> {
        let Some(Line { role, id, host, ports }) = Line::parse(text)? else { return Ok(()) };
        if self.seen.len() + ports.len() > MAX_ADDRESSES {
            let why = format!("a host file holds at most {MAX_ADDRESSES} addresses; list fewer");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        for port in ports {
            let address = Address::new(&host, port)?;
            let key = (host.trim_end_matches('.').to_owned(), port);
            if let Some(first) = self.seen.insert(key, line) {
                return Err(Error::invalid(format!(
                    "{address} is already on line {first}; list it once, or give it another port"
                )));
            }
            let entries = match role {
                Role::Server => &mut self.servers,
                Role::Client => &mut self.clients,
            };
            entries.push(Entry { line, id, address });
        }
        Ok(())
    }
}

fn in_id_order(role: &str, mut entries: Vec<Entry>) -> Result<Vec<Address>> {
    // Lines with and without ids can mix only while the ids agree with the order of the file.
    if let Some(plain) = entries.iter().find(|entry| entry.id.is_none()) {
        let moved = entries.iter().enumerate().find(|(at, e)| e.id.is_some_and(|id| id != *at));
        if let Some((at, Entry { line, .. })) = moved {
            return Err(Error::invalid(format!(
                "line {line}: ambiguous order: this is {role} {at} by position but not by its id, \
                 and line {} has no id; give an id to every {role} or to none",
                plain.line
            )));
        }
    } else {
        entries.sort_by_key(|entry| entry.id);
        for (at, &Entry { line, id, .. }) in entries.iter().enumerate() {
            let why = match id.unwrap_or(at) {
                id if id < at => format!("{role} {id} is already on line {}", entries[id].line),
                id if id > at => format!("there is a {role} {id} but no {role} {at}"),
                _ => continue,
            };
            return Err(Error::invalid(format!(
                "line {line}: {why}; number the {role}s from 0, without gaps or repeats"
            )));
        }
    }
    Ok(entries.into_iter().map(|entry| entry.address).collect())
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        let why = format!("over the limit of {} MiB; check that it lists hosts", MAX_BYTES >> 20);
        return Err(Error::new(ErrorKind::TooLarge, why));
    }
    Ok(())
}
