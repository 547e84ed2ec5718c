//! What the commands share: credentials, output and signals.

use std::{
    fmt::Display,
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    time::Duration,
};

use tensorduct::{
    Address, Carrier, Config, Congestion, Credentials, Endpoint, Error, ErrorKind, Result,
};
use tokio::io::AsyncReadExt;

const KEY_VARIABLE: &str = "TENSORDUCT_KEY_FILE";

/// How this node proves who it is, and how long it waits.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Node {
    /// The cluster key from `keygen` [default: $TENSORDUCT_KEY_FILE]
    #[arg(long, value_name = "FILE", conflicts_with = "cert")]
    pub(crate) key: Option<PathBuf>,
    /// This node's PEM certificate chain, instead of a cluster key
    #[arg(long, value_name = "FILE", requires_all = ["cert_key", "ca"])]
    cert: Option<PathBuf>,
    /// The PEM private key of --cert
    #[arg(long, value_name = "FILE", requires = "cert")]
    cert_key: Option<PathBuf>,
    /// The PEM certificates of the authorities to trust
    #[arg(long, value_name = "FILE", requires = "cert")]
    ca: Option<PathBuf>,
    /// A file of certificate revocation lists; may be repeated
    #[arg(long, value_name = "FILE", requires = "cert")]
    crl: Vec<PathBuf>,
    /// Disconnect a peer as soon as its key or CA is removed from the files
    #[arg(long)]
    disconnect_untrusted: bool,
    /// The name or URI that the server's certificate must have, if not the address's
    #[arg(long, value_name = "NAME", requires = "cert")]
    server_name: Option<String>,
    /// How long to keep trying to connect [default: 30, or 5 for ping]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub(crate) timeout: Option<Duration>,
    /// How long a peer may be silent before it counts as dead [default: 20]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    liveness: Option<Duration>,
    /// The size to ask for the socket's buffers [default: 4194304]
    #[arg(long, value_name = "BYTES")]
    pub(crate) socket_buffer: Option<u64>,
    /// How many connections a client makes to each server, 1 to 64 [default: as many as help]
    #[arg(long, value_name = "N")]
    lanes: Option<usize>,
    /// Send under Cubic, instead of the default congestion control
    #[arg(long)]
    pub(crate) cubic: bool,
    /// Use the network even for a peer on this host
    #[arg(long)]
    pub(crate) no_shared_memory: bool,
    /// As a server, also accept clients over TCP, on the same port number
    #[arg(long)]
    pub(crate) tcp: bool,
    /// As a client, use only udp or only tcp [default: UDP, or TCP if that gets no answer]
    #[arg(long, value_name = "CARRIER")]
    pub(crate) connect_over: Option<Carrier>,
}

/// How a server listens.
#[derive(clap::Args)]
pub(crate) struct Serving {
    /// The address to listen on, such as 0.0.0.0:30050; port 0 picks one
    #[arg(long, value_name = "ADDR")]
    pub(crate) listen: Address,
    /// Also stop when standard input closes, so that a parent's death ends this process
    #[arg(long, hide = true)]
    pub(crate) until_eof: bool,
}

impl Node {
    /// The defaults, but with everything going over the network.
    pub(crate) fn without_shared_memory() -> Self {
        Self { no_shared_memory: true, ..Self::default() }
    }

    pub(crate) fn endpoint(&self) -> Result<Endpoint> {
        Endpoint::with_config(self.credentials()?, self.config())
    }

    pub(crate) fn config(&self) -> Config {
        let mut config = Config::default()
            .shared_memory(!self.no_shared_memory)
            .accept_tcp(self.tcp)
            .disconnect_untrusted(self.disconnect_untrusted);
        if let Some(carrier) = self.connect_over {
            config = config.connect_over(carrier);
        }
        if let Some(timeout) = self.timeout {
            config = config.connect_timeout(timeout);
        }
        if let Some(timeout) = self.liveness {
            config = config.liveness_timeout(timeout);
        }
        if let Some(bytes) = self.socket_buffer {
            config = config.socket_buffer(bytes);
        }
        if let Some(count) = self.lanes {
            config = config.lanes(count);
        }
        if self.cubic {
            config = config.congestion(Congestion::Cubic);
        }
        config
    }

    pub(crate) fn credentials(&self) -> Result<Credentials> {
        if let (Some(cert), Some(key), Some(ca)) = (&self.cert, &self.cert_key, &self.ca) {
            let credentials = Credentials::from_pem_files(cert, key, ca)?;
            return self.crl.iter().try_fold(credentials, Credentials::with_crl_file);
        }
        let variable = std::env::var_os(KEY_VARIABLE).filter(|path| !path.is_empty());
        Credentials::from_key_file(self.key.clone().or(variable.map(PathBuf::from)).ok_or_else(|| {
            invalid(format!(
                "no credentials: run `tensorduct keygen FILE`, copy the file to every node, and \
                 pass --key FILE or set {KEY_VARIABLE}"
            ))
        })?)
    }

    /// `address`, with the name that its certificate must have.
    pub(crate) fn server(&self, address: &Address) -> Result<Address> {
        match &self.server_name {
            Some(name) => address.clone().expect_name(name),
            None => Ok(address.clone()),
        }
    }
}

impl Serving {
    /// Says that the server is ready, and returns a future for the order to stop.
    pub(crate) fn announce(&self, addr: SocketAddr) -> Result<impl Future<Output = ()> + use<>> {
        // Signals are caught before anyone can know that there is something to signal.
        let (signal, until_eof) = (interrupted()?, self.until_eof);
        say(format!("listening on {addr}"))?;
        let eof = async {
            let mut stdin = tokio::io::stdin();
            while stdin.read(&mut [0; 64]).await.is_ok_and(|len| len > 0) {}
        };
        Ok(async move {
            tokio::select! {
                () = signal => {}
                () = eof, if until_eof => {}
            }
        })
    }
}

/// Resolves on SIGINT or SIGTERM.
#[cfg(unix)]
pub(crate) fn interrupted() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
pub(crate) fn interrupted() -> Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}

/// Runs a client's `work` until it ends or a signal comes, and then says goodbye to its peers.
pub(crate) async fn as_client<T>(
    endpoint: &Endpoint,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let result = tokio::select! {
        result = work => result,
        () = interrupted()? => Err(Error::new(ErrorKind::Aborted, "interrupted before it was done")),
    };
    endpoint.shutdown().await;
    result
}

/// Prints a line. A reader that has gone, such as `head`, is no failure.
pub(crate) fn say(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Runs work that blocks off the runtime's thread.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}

pub(crate) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|value| Duration::try_from_secs_f64(value).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "give a number of seconds above 0".into())
}
