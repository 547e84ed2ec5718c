//! Hosts and ports, as people write them.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    str::FromStr,
};

use rustls::pki_types::DnsName;

use crate::{Error, Result};

/// An IPv4 address, IPv6 address or host name, with a UDP port.
///
/// Parsing never touches the network: a name is resolved when it is used.
///
/// ```
/// use tensorduct::Address;
///
/// let address: Address = "trainer-0.example".parse()?;
/// assert_eq!(address.port(), Address::DEFAULT_PORT);
/// assert_eq!(Address::new("::1", 4000)?.to_string(), "[::1]:4000");
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    /// Canonical, so that two spellings of one host compare equal.
    host: String,
    port: u16,
    literal: Option<SocketAddr>,
    server_name: String,
}

impl Address {
    /// The port of an address that names none.
    pub const DEFAULT_PORT: u16 = 30050;

    /// Joins a host and a port. An IPv6 host may come with or without brackets.
    pub fn new(host: &str, port: u16) -> Result<Self> {
        Self::from_parts(host, port).map_err(|why| {
            Error::invalid(format!("invalid host {host:?}: {why}")).without_secrets()
        })
    }

    /// The host: a name in lower case, or an IP address without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The UDP port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Sets the DNS name, IP address or URI that the server's certificate must carry, when that is
    /// not the host. A cluster key proves no name, so under one this has no effect.
    ///
    /// ```
    /// # use tensorduct::Address;
    /// let address = Address::new("10.0.0.7", 30050)?.expect_name("trainer-0.example")?;
    /// assert_eq!(address.host(), "10.0.0.7");
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn expect_name(mut self, name: impl AsRef<str>) -> Result<Self> {
        let name = name.as_ref();
        if let Some(uri) = crate::uri::canonical(name) {
            self.server_name = uri;
            return Ok(self);
        }
        self.server_name = Self::from_parts(name, self.port)
            .map_err(|why| {
                Error::invalid(format!("invalid certificate name {name:?}: {why}"))
                    .without_secrets()
            })?
            .server_name;
        Ok(self)
    }

    /// The name to verify the server against: a URI, or else a valid rustls `ServerName`.
    pub(crate) fn server_name(&self) -> &str {
        &self.server_name
    }

    /// The socket address, unless the host is a name that needs resolving.
    pub(crate) fn socket_addr(&self) -> Option<SocketAddr> {
        self.literal
    }

    /// One of the addresses that the host resolves to, where the same name is expected.
    #[cfg(feature = "rpc")]
    pub(crate) fn resolved_to(&self, addr: SocketAddr) -> Self {
        Self { server_name: self.server_name.clone(), ..addr.into() }
    }

    fn from_parts(host: &str, port: u16) -> Result<Self, &'static str> {
        check_characters(host)?;
        if let Some(inner) = host.strip_prefix('[') {
            return ipv6(inner.strip_suffix(']').ok_or("the closing bracket is missing")?, port);
        }
        match host.matches(':').count() {
            0 => {}
            1 => return Err("give the host alone, without a port"),
            _ => return ipv6(host, port),
        }
        if let Ok(ip) = host.parse::<Ipv4Addr>() {
            return Ok(SocketAddr::from((ip, port)).into());
        }
        check_name(host)?;
        let host = host.to_ascii_lowercase();
        // A final dot matters to the resolver, but certificates never carry one.
        let server_name = host.trim_end_matches('.').to_owned();
        Ok(Self { host, port, literal: None, server_name })
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        check_characters(text)?;
        if !text.starts_with('[') && text.matches(':').count() > 1 {
            return Err("write host:port, with an IPv6 address in brackets, as in [::1]:30050");
        }
        match text.rsplit_once(':') {
            Some((host, port)) if !text.starts_with('[') || host.ends_with(']') => {
                let port = decimal(port).ok_or("the port must be a number from 0 to 65535")?;
                Self::from_parts(host, port)
            }
            _ if text.contains(']') && !text.ends_with(']') => {
                Err("only a colon and a port may follow the closing bracket")
            }
            _ => Self::from_parts(text, Self::DEFAULT_PORT),
        }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).map_err(|why| {
            Error::invalid(format!("invalid address {text:?}: {why}")).without_secrets()
        })
    }
}

impl From<SocketAddr> for Address {
    fn from(mut address: SocketAddr) -> Self {
        let server_name = address.ip().to_string();
        let mut host = server_name.clone();
        if let SocketAddr::V6(v6) = &mut address {
            // The flow label is no part of the text, so it must be no part of equality.
            v6.set_flowinfo(0);
            if v6.scope_id() != 0 {
                host = format!("{host}%{}", v6.scope_id());
            }
        }
        Self { host, port: address.port(), literal: Some(address), server_name }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.literal {
            Some(address) => address.fmt(f),
            None => f.pad(&format!("{}:{}", self.host, self.port)),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("Address");
        tuple.field(&format_args!("{self}"));
        if self.server_name != self.host {
            tuple.field(&format_args!("expecting {}", self.server_name));
        }
        tuple.finish()
    }
}

/// What can stand for an [`Address`]: text, a [`SocketAddr`], or a reference to either. Sealed.
///
/// ```
/// use tensorduct::ToAddress;
///
/// assert_eq!("[::1]:4000".to_address()?.port(), 4000);
/// # Ok::<(), tensorduct::Error>(())
/// ```
pub trait ToAddress: sealed::Sealed {
    /// Converts, without touching the network.
    fn to_address(&self) -> Result<Address>;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for str {}
    impl Sealed for String {}
    impl Sealed for std::net::SocketAddr {}
    impl Sealed for super::Address {}
    impl<T: Sealed + ?Sized> Sealed for &T {}
}

impl ToAddress for str {
    fn to_address(&self) -> Result<Address> {
        self.parse()
    }
}

impl ToAddress for String {
    fn to_address(&self) -> Result<Address> {
        self.parse()
    }
}

impl ToAddress for SocketAddr {
    fn to_address(&self) -> Result<Address> {
        Ok((*self).into())
    }
}

impl ToAddress for Address {
    fn to_address(&self) -> Result<Address> {
        Ok(self.clone())
    }
}

impl<T: ToAddress + ?Sized> ToAddress for &T {
    fn to_address(&self) -> Result<Address> {
        T::to_address(self)
    }
}

fn check_characters(text: &str) -> Result<(), &'static str> {
    if text.is_empty() {
        Err("the host is missing; write it as in localhost:30050 or 0.0.0.0:30050")
    } else if text.contains(['/', '@']) {
        Err("write host:port, not a URL or a path")
    } else if text.contains(char::is_whitespace) {
        Err("remove the spaces")
    } else {
        Ok(())
    }
}

fn check_name(name: &str) -> Result<(), &'static str> {
    let numeric = |label: &str| !label.is_empty() && label.bytes().all(|b| b.is_ascii_digit());
    let labels: Vec<&str> = name.trim_end_matches('.').split('.').collect();
    match labels[..] {
        [only] if numeric(only) => Err("a number alone is no host; write it as in localhost:30050"),
        // The resolver would read 10.1 as 10.0.0.1, and 010.0.0.1 as 8.0.0.1.
        [.., last] if numeric(last) => Err(BAD_IPV4),
        [a, b, c, d]
            if [a, b, c].into_iter().all(numeric)
                && (d.len() == 1 || d.contains(|c: char| c.is_ascii_digit())) =>
        {
            Err(BAD_IPV4)
        }
        _ if DnsName::try_from(name).is_ok() => Ok(()),
        _ => Err("a host name is up to 253 ASCII letters, digits, hyphens and underscores, in \
                  dotted parts of 1 to 63 that neither start nor end with a hyphen"),
    }
}

const BAD_IPV4: &str = "an IPv4 address is four numbers from 0 to 255 without leading zeros, and \
                        a colon comes before the port";

fn ipv6(text: &str, port: u16) -> Result<Address, &'static str> {
    let (ip, scope) = text.split_once('%').unwrap_or((text, "0"));
    let ip: Ipv6Addr = ip.parse().map_err(|_| match ip.parse::<IpAddr>() {
        Ok(_) => "brackets are for IPv6 addresses only",
        Err(_) => "this is not an IPv6 address",
    })?;
    let scope = decimal(scope).ok_or("the scope must be the interface's number, as in %2")?;
    Ok(SocketAddr::V6(SocketAddrV6::new(ip, port, 0, scope)).into())
}

/// Parses digits alone; `parse` would take a sign too.
fn decimal<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};
    use rustls::pki_types::ServerName;

    use super::*;

    #[test]
    fn every_form_has_one_spelling() {
        for (text, shown, server_name, literal) in [
            ("10.0.0.1", "10.0.0.1:30050", "10.0.0.1", true),
            ("0.0.0.0:0", "0.0.0.0:0", "0.0.0.0", true),
            ("[0::1]", "[::1]:30050", "::1", true),
            ("[FE80::1%2]:65535", "[fe80::1%2]:65535", "fe80::1", true),
            ("Node.Example.:7", "node.example.:7", "node.example", false),
            ("_job_worker_1", "_job_worker_1:30050", "_job_worker_1", false),
            ("10.0.0.1.example", "10.0.0.1.example:30050", "10.0.0.1.example", false),
        ] {
            let address = text.to_address().unwrap();
            assert_eq!(address.to_string(), shown);
            assert_eq!(address.server_name(), server_name);
            assert_eq!(address.socket_addr().is_some(), literal);
            assert_eq!(Address::new(address.host(), address.port()).unwrap(), address);
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, hint) in [
            ("", "host is missing"),
            (":80", "host is missing"),
            ("30050", "number alone"),
            ("quic://node:1", "not a URL"),
            ("node :1", "spaces"),
            ("node:", "port must"),
            ("node:+1", "port must"),
            ("node:65536", "port must"),
            ("10.0.0.256", "IPv4"),
            ("10.1", "IPv4"),
            ("010.0.0.1", "IPv4"),
            ("10.0.0.1O", "IPv4"),
            ("10.0.0.1.30050", "IPv4"),
            ("::1", "in brackets"),
            ("[::1", "bracket is missing"),
            ("[::1]80", "may follow"),
            ("[10.0.0.1]:1", "IPv6 addresses only"),
            ("[fe80::1%eth0]", "interface's number"),
            ("a..b", "host name"),
            ("nœud", "ASCII"),
        ] {
            let error = text.parse::<Address>().unwrap_err().to_string();
            assert!(error.contains(hint), "{error}");
        }
    }

    #[test]
    fn the_expected_name_changes_only_what_is_verified() {
        let plain = Address::new("10.0.0.1", 1).unwrap();
        let named = plain.clone().expect_name("Node.example").unwrap();
        assert_eq!(named.server_name(), "node.example");
        assert_eq!(named.socket_addr(), plain.socket_addr());
        assert!(plain.expect_name("node:1").is_err());
    }

    #[test]
    fn whatever_parses_round_trips_and_suits_rustls() {
        let pieces = ["a", "B", "1", "0", ".", ":", "::", "[", "]", "%", "_", "-", "é", "1.2.3."];
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..50_000 {
            let text: String = (0..rng.random_range(0..8))
                .map(|_| pieces[rng.random_range(0..pieces.len())])
                .collect();
            if let Ok(address) = text.to_address() {
                assert!(ServerName::try_from(address.server_name()).is_ok(), "{text}");
                assert_eq!(address.to_string().to_address().unwrap(), address);
            }
        }
    }
}
