//! Where the two processes of a run live.

use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

/// A place for a server and a client. Dropping it removes whatever was made for it.
pub struct Network {
    /// The command that the server runs behind, such as `ip netns exec NAME`.
    pub server_prefix: Vec<String>,
    pub client_prefix: Vec<String>,
    pub listen: SocketAddr,
    /// The link's MTU, for contenders that are tuned by hand.
    pub mtu: u16,
    link: Option<Emulator>,
    _guard: Box<dyn Send>,
}

impl Network {
    pub fn loopback() -> Result<Self> {
        Ok(Self {
            server_prefix: Vec::new(),
            client_prefix: Vec::new(),
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            mtu: u16::MAX,
            link: None,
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
            link: None,
            _guard: Box::new((server, client)),
        })
    }

    /// Two new network namespaces, joined by `wan/wan`'s `profile`. `tcp` is their congestion control.
    pub fn wan(profile: &str, tcp: &str) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "making network namespaces needs root");
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/wan/wan"));
        command.args([profile, "sh", "-c", r#"echo "$ON_A,$ON_B,$IP_B"; cat"#]).env("WAN_TCP", tcp);
        command.env("WAN_SEED", rand::random::<u16>().to_string());
        let mut link = Emulator(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?,
        );
        let mut line = String::new();
        BufReader::new(link.0.stdout.as_mut().expect("it is piped")).read_line(&mut line)?;
        let [client, server, ip] = line.trim_end().split(',').collect::<Vec<_>>()[..] else {
            bail!("the link did not start: {}", link.stop()?.trim());
        };
        let words = |prefix: &str| prefix.split(' ').map(String::from).collect();
        Ok(Self {
            server_prefix: words(server),
            client_prefix: words(client),
            listen: (ip.parse::<Ipv4Addr>()?, 0).into(),
            mtu: 1500,
            link: Some(link),
            _guard: Box::new(()),
        })
    }

    /// The same network, on which no UDP packet leaves the server.
    pub fn without_udp(self) -> Result<Self> {
        let server = self.server_prefix.last().context("the server has no namespace")?;
        ip(&format!("-n {server} rule add ipproto udp blackhole"))?;
        Ok(self)
    }

    /// The share of packets that an emulated link dropped at its queue, in the worse direction.
    pub fn finish(self) -> Result<Option<f64>> {
        let Some(mut link) = self.link else { return Ok(None) };
        let share = |line: &str| {
            let counts: Vec<f64> = line.split(' ').filter_map(|word| word.parse().ok()).collect();
            let [offered, _lost, dropped] = counts[..] else { return None };
            Some(dropped / offered)
        };
        Ok(link.stop()?.lines().filter_map(share).reduce(f64::max))
    }
}

/// `wan/wan`, which cleans up once its standard input closes.
struct Emulator(Child);

impl Emulator {
    /// Returns what it wrote to standard error.
    fn stop(&mut self) -> Result<String> {
        self.0.wait()?;
        let mut text = String::new();
        self.0.stderr.as_mut().expect("it is piped").read_to_string(&mut text)?;
        Ok(text)
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            eprintln!("{error:#}");
        }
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
