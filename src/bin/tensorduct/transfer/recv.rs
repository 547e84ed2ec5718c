//! `tensorduct recv`.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    pin::{Pin, pin},
    process::Stdio,
    time::{Duration, Instant},
};

use futures::{FutureExt, future::FusedFuture};
use tensorduct::{
    Address, Error, ErrorKind, Result,
    transfer::{Incoming, Receiver, check_destination},
};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

use super::report::{self, with_bar};
use crate::{
    common::{Node, Serving, interrupted, invalid, say},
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

/// The order to stop. It comes once, and is remembered.
type Stop<'a> = Pin<&'a mut dyn FusedFuture<Output = ()>>;

pub(crate) async fn run(args: Args) -> Result<()> {
    // Catching it makes the write fail instead, as on a full disk.
    let _caught = signal(SignalKind::from_raw(FILE_TOO_LARGE))?;
    args.exec.as_deref().map_or(Ok(()), check_program)?;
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
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
            let receiver =
                Receiver::dial(&endpoint, from)?.name(format!("{} {out:?}", host.trim()));
            (receiver, interrupted()?.right_future())
        }
    };
    let mut receiver = receiver
        .max_bytes(args.max_bytes.unwrap_or(u64::MAX))
        .max_items(args.max_files.unwrap_or(u64::MAX))
        .relay(!args.no_relay);
    let result = receive(&args, &out, &mut receiver, pin!(stop.fuse())).await;
    receiver.close().await;
    endpoint.shutdown().await;
    result
}

async fn receive(
    args: &Args,
    out: &Path,
    receiver: &mut Receiver,
    mut stop: Stop<'_>,
) -> Result<()> {
    let mut is_in_place = false;
    loop {
        let incoming = tokio::select! {
            biased;
            () = &mut stop => break,
            incoming = next_offer(args, receiver) => incoming?,
        };
        let saved = save(args, out, incoming, stop.as_mut()).await;
        is_in_place = saved.is_ok();
        let result = match (saved, &args.exec) {
            (Ok(()), Some(program)) => execute(program, out).await,
            (saved, _) => saved,
        };
        if !args.keep || stop.is_terminated() {
            return result;
        }
        result.unwrap_or_else(tell);
    }
    if is_in_place { Ok(()) } else { Err(interruption("before a version was in place")) }
}

async fn next_offer(args: &Args, receiver: &mut Receiver) -> Result<Incoming> {
    let mut has_told = false;
    loop {
        match receiver.accept().await {
            Err(error) if args.keep && error.kind() == ErrorKind::Unreachable => {
                // A sender listens only while it has a version.
                if !std::mem::replace(&mut has_told, true) {
                    log::tell(format!("waiting for a sender: {}", error.without_secrets()));
                }
            }
            Err(error) if args.keep && error.kind() != ErrorKind::Authentication => {
                tell(error);
                tokio::time::sleep(PAUSE).await;
            }
            result => return result,
        }
    }
}

async fn save(args: &Args, out: &Path, incoming: Incoming, stop: Stop<'_>) -> Result<()> {
    let began = Instant::now();
    let sender = incoming.sender().to_string();
    let progress = incoming.progress();
    let mut saving = pin!(with_bar(progress.clone(), incoming.save(&args.out)));
    let summary = tokio::select! {
        biased;
        summary = &mut saving => summary?,
        // A version that is whole may be on its way into place, and that must not go unreported.
        () = stop => match progress.done() == progress.total() {
            true => saving.await?,
            false => return Err(interruption("before a version was whole; the next try resumes it")),
        },
    };
    let time = began.elapsed();
    if args.json {
        let mut line = report::json(&summary, time);
        line["sender"] = sender.into();
        return say(line);
    }
    let contents = report::contents(out, &summary);
    say(format!("received {contents} into {:?}: {}", args.out, report::traffic(&summary, time)))
}

/// Fails now, and not once a version has come, if there is no such program.
fn check_program(program: &OsStr) -> Result<()> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_found = match program.as_encoded_bytes().contains(&b'/') {
        true => Path::new(program).is_file(),
        false => std::env::split_paths(&path).any(|directory| directory.join(program).is_file()),
    };
    if is_found {
        return Ok(());
    }
    Err(invalid(format!(
        "there is no program {program:?}; --exec takes one program, with no arguments"
    )))
}

async fn execute(program: &OsStr, out: &Path) -> Result<()> {
    let mut command = Command::new(program);
    let failure = tokio::select! {
        biased;
        () = interrupted()? => "is left running, after a signal".to_owned(),
        status = command.arg(out).stdin(Stdio::null()).status() => match status {
            Ok(status) if status.success() => return Ok(()),
            Ok(status) => format!("ended with {status}"),
            Err(error) => format!("cannot be run: {error}"),
        },
    };
    Err(Error::new(ErrorKind::Io, format!("the version is in place, but {program:?} {failure}")))
}

fn interruption(when: &str) -> Error {
    Error::new(ErrorKind::Aborted, format!("interrupted {when}"))
}

fn tell(error: Error) {
    log::tell(format!("error: {}", error.without_secrets()));
}
