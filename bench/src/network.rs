//! Where the two processes of a run live.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// A place for a server and a client. Dropping it removes whatever was made for it.
pub struct Network {
    /// The command that the server runs behind, such as `ip netns exec NAME`.
    pub server_prefix: Vec<String>,
    pub client_prefix: Vec<String>,
    pub listen: SocketAddr,
    /// The link's MTU, for contenders that are tuned by hand.
    pub mtu: u16,
    _guard: Box<dyn Send>,
}

impl Network {
    pub fn loopback() -> Result<Self> {
        Ok(Self {
            server_prefix: Vec::new(),
            client_prefix: Vec::new(),
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            mtu: u16::MAX,
            _guard: Box::new(()),
        })
    }

    /// Two new network namespaces, joined by a veth pair and to nothing else.
    pub fn veth(mtu: u16) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "making network namespaces needs root");
        let (server, client) = (Namespace::new("server")?, Namespace::new("client")?);
        ip(&format!(
            "link add wire netns {} type veth peer name wire netns {}",
            server.0, client.0
        ))?;
        let (server_ip, client_ip) = (Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2));
        for (Namespace(name), address) in [(&server, server_ip), (&client, client_ip)] {
            ip(&format!("-n {name} address add {address}/24 dev wire"))?;
            ip(&format!("-n {name} link set wire mtu {mtu} up"))?;
        }
        Ok(Self {
            server_prefix: server.prefix(),
            client_prefix: client.prefix(),
            listen: (server_ip, 0).into(),
            mtu,
            _guard: Box::new((server, client)),
        })
    }
}

struct Namespace(String);

impl Namespace {
    fn new(side: &str) -> Result<Self> {
        let name = format!("tensorduct-bench-{}-{side}", std::process::id());
        ip(&format!("netns add {name}"))?;
        Ok(Self(name))
    }

    fn prefix(&self) -> Vec<String> {
        ["ip", "netns", "exec", &self.0].map(String::from).into()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if let Err(error) = ip(&format!("netns delete {}", self.0)) {
            eprintln!("{error:#}");
        }
    }
}

fn ip(args: &str) -> Result<()> {
    let output = Command::new("ip").args(args.split(' ')).output();
    let output = output.context("cannot run `ip`; install iproute2")?;
    let reason = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`ip {args}` failed: {}", reason.trim());
    Ok(())
}
