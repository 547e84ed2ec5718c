//! `tensorduct send`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use serde_json::json;
use tensorduct::{
    Address, Endpoint, Error, ErrorKind, Result,
    transfer::{Outcome, Sender, Source},
};

use super::report::{self, with_bar};
use crate::common::{Node, interrupted, say};

/// Long enough for the goodbyes to leave. After a success, nobody needs one that is lost.
const GOODBYE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("receiver").required(true))]
pub(crate) struct Args {
    /// A file or a folder
    path: PathBuf,
    /// Where a `recv` listens; give it once for each receiver
    #[arg(long, value_name = "ADDR", group = "receiver")]
    to: Vec<Address>,
    /// Wait here for `recv --from`, instead of dialling
    #[arg(long, value_name = "ADDR", group = "receiver")]
    listen: Option<Address>,
    /// With --listen, how many receivers to wait for [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "to")]
    receivers: Option<usize>,
    /// An earlier version; receivers that hold it are sent only the values that differ
    #[arg(long, value_name = "OLD")]
    base: Option<PathBuf>,
    /// Print each outcome as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    node: Node,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let endpoint = args.node.endpoint()?;
    let result = tokio::select! {
        biased;
        () = interrupted()? => {
            let text = "interrupted; receivers keep what they have, so the next try resumes";
            Err(Error::new(ErrorKind::Aborted, text))
        }
        result = send(&args, &endpoint) => result,
    };
    match result {
        Ok(()) => drop(tokio::time::timeout(GOODBYE, endpoint.shutdown()).await),
        Err(_) => endpoint.shutdown().await,
    }
    result
}

async fn send(args: &Args, endpoint: &Endpoint) -> Result<()> {
    let began = Instant::now();
    let mut source = Source::open(&args.path).await?;
    if let Some(base) = &args.base {
        source = source.with_base(Source::open(base).await?)?;
    }
    let count = args.receivers.unwrap_or(args.to.len().max(1));
    let mut sender = match &args.listen {
        Some(address) => Sender::listen(endpoint, source, address, count).await?,
        None => {
            let addresses = args.to.iter().map(|address| args.node.server(address));
            Sender::dial_all(endpoint, source, addresses.collect::<Result<Vec<_>>>()?)?
        }
    };
    if let Some(addr) = sender.local_addr() {
        say(format!("listening on {addr}"))?;
    }

    let mut failures = Vec::new();
    while let Some(Outcome { receiver, result, .. }) =
        with_bar(sender.progress(), sender.next_outcome()).await
    {
        let time = began.elapsed();
        match result {
            Ok(summary) if args.json => {
                let mut line = report::json(&summary, time);
                line["receiver"] = receiver.into();
                say(line)?;
            }
            Ok(summary) => {
                let contents = report::contents(&args.path, &summary);
                say(format!("sent {contents} to {receiver}: {}", report::traffic(&summary, time)))?;
            }
            Err(error) if count == 1 => return Err(error),
            Err(error) => {
                let text = error.without_secrets().to_string();
                match args.json {
                    true => say(json!({ "receiver": receiver, "error": text }))?,
                    false => say(format!("failed to send: {text}"))?,
                }
                failures.push(text);
            }
        }
    }
    let Some(first) = failures.first() else { return Ok(()) };
    let text = format!("{} of {count} receivers failed, the first with: {first}", failures.len());
    Err(Error::new(ErrorKind::Aborted, text))
}
