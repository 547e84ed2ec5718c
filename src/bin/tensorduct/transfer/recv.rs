//! `tensorduct recv`.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use futures::FutureExt;
use tensorduct::{
    Address, Error, ErrorKind, Result,
    transfer::{Incoming, Receiver, check_destination},
};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

use super::report::{self, Bar};
use crate::{
    common::{Node, Serving, interrupted, say},
    log,
};

/// The pause after a failure to get an offer, which may repeat at once.
const PAUSE: Duration = Duration::from_secs(1);

/// The signal for a file that is over the process's limit, which is 25 on Linux.
const FILE_TOO_LARGE: i32 = 25;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("sender").required(true))]
pub(crate) struct Args {
    /// The address to listen on for `send --to`, such as 0.0.0.0:30050; port 0 picks one
    #[arg(long, value_name = "ADDR", group = "sender")]
    listen: Option<Address>,
    /// Dial a `send --listen`, instead of listening
    #[arg(long, value_name = "ADDR", group = "sender")]
    from: Option<Address>,
    /// Where to put the file or the folder, which appears whole or not at all
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Stay, and take each later version
    #[arg(long)]
    keep: bool,
    /// Run this after each version, with the path as its one argument, and no shell
    #[arg(long, value_name = "PROGRAM")]
    exec: Option<OsString>,
    /// Refuse a version of more bytes than this
    #[arg(long, value_name = "N")]
    max_bytes: Option<u64>,
    /// Refuse a version of more files than this
    #[arg(long, value_name = "N")]
    max_files: Option<u64>,
    /// Exchange no blocks with other receivers
    #[arg(long)]
    no_relay: bool,
    /// Print one line of JSON for each version
    #[arg(long)]
    json: bool,
    /// Also stop when standard input closes, so that a parent's death ends this process
    #[arg(long, hide = true)]
    until_eof: bool,
    #[command(flatten)]
    node: Node,
}

/// How far it had got when it was told to stop.
#[derive(Clone, Copy)]
enum Stage {
    Waiting,
    Receiving,
    /// The last version that it began is in place.
    Received,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    // Catching it makes the write fail instead, as on a full disk.
    let _caught = signal(SignalKind::from_raw(FILE_TOO_LARGE))?;
    let endpoint = args.node.endpoint()?;
    check_destination(&args.out).await?;
    // A program cannot take an absolute path for an option.
    let out = std::path::absolute(&args.out)?;
    let (receiver, stop) = match (&args.listen, &args.from) {
        (Some(listen), _) => {
            let receiver = Receiver::listen(&endpoint, listen).await?;
            let serving = Serving { listen: listen.clone(), until_eof: args.until_eof };
            let stop = serving.announce(receiver.local_addr().expect("it listens"))?;
            (receiver, stop.left_future())
        }
        (None, from) => {
            let from = args.node.server(from.as_ref().expect("clap requires one of the two"))?;
            (Receiver::dial(&endpoint, from)?, interrupted()?.right_future())
        }
    };
    let mut receiver = receiver
        .max_bytes(args.max_bytes.unwrap_or(u64::MAX))
        .max_items(args.max_files.unwrap_or(u64::MAX))
        .relay(!args.no_relay);

    let mut stage = Stage::Waiting;
    let result = tokio::select! {
        biased;
        result = receive(&args, &out, &mut receiver, &mut stage) => Some(result),
        () = stop => None,
    };
    receiver.close().await;
    endpoint.shutdown().await;
    result.unwrap_or_else(|| match stage {
        Stage::Received => Ok(()),
        Stage::Waiting => Err(Error::new(ErrorKind::Aborted, "interrupted before anything came")),
        Stage::Receiving => {
            let text = "interrupted before a version was whole; the next try resumes it";
            Err(Error::new(ErrorKind::Aborted, text))
        }
    })
}

async fn receive(
    args: &Args,
    out: &Path,
    receiver: &mut Receiver,
    stage: &mut Stage,
) -> Result<()> {
    loop {
        let result = match receiver.accept().await {
            Ok(incoming) => take(args, out, incoming, stage).await,
            // A sender listens only while it has a version.
            Err(error) if args.keep && error.kind() == ErrorKind::Unreachable => continue,
            Err(error) if args.keep && error.kind() != ErrorKind::Authentication => {
                log::tell(format!("error: {}", error.without_secrets()));
                tokio::time::sleep(PAUSE).await;
                continue;
            }
            Err(error) => return Err(error),
        };
        match result {
            _ if !args.keep => return result,
            Ok(()) => {}
            Err(error) => log::tell(format!("error: {}", error.without_secrets())),
        }
    }
}

async fn take(args: &Args, out: &Path, incoming: Incoming, stage: &mut Stage) -> Result<()> {
    *stage = Stage::Receiving;
    let began = Instant::now();
    let sender = incoming.sender().to_string();
    let summary = Bar::new(incoming.progress()).during(incoming.save(&args.out)).await?;
    *stage = Stage::Received;
    let time = began.elapsed();
    if args.json {
        let mut line = report::json(&summary, time);
        line["sender"] = sender.into();
        say(line)?;
    } else {
        let contents = report::contents(out, &summary);
        say(format!(
            "received {contents} into {:?}: {}",
            args.out,
            report::traffic(&summary, time)
        ))?;
    }

    let Some(program) = &args.exec else { return Ok(()) };
    let failure = match Command::new(program).arg(out).stdin(Stdio::null()).status().await {
        Ok(status) if status.success() => return Ok(()),
        Ok(status) => format!("ended with {status}"),
        Err(error) => format!("cannot be run: {error}"),
    };
    Err(Error::new(ErrorKind::Io, format!("the version is in place, but {program:?} {failure}")))
}
