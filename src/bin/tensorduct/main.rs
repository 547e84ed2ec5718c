//! The `tensorduct` command. The Python package builds these same files as a library.

mod bench;
mod child;
mod common;
mod device;
mod echo;
mod graph;
mod group;
mod hosts;
mod keygen;
mod kv;
mod log;
mod ping;
mod replicas;
mod transfer;

use std::{ffi::OsString, process::ExitCode};

use clap::{Parser, Subcommand, error::ErrorKind as Usage};
use tensorduct::{Address, Config, Error, ErrorKind, Result};
use tokio::runtime::Builder;

/// The library's advice names its API, where a user of this command needs the flag.
const FLAGS: [(&str, &str); 6] = [
    ("Address::expect_name", "--server-name"),
    ("EdgeListOptions::columns", "--columns"),
    ("EdgeListOptions::row_per_end", "--row-per-end"),
    ("EdgeListOptions::skip_lines", "--skip-lines"),
    ("StartSnapshot::server_id", "--server-id"),
    ("StartSnapshot::servers", "--servers"),
];

/// Moves tensors between processes and datacenters over encrypted QUIC.
#[derive(Parser)]
#[command(name = "tensorduct", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log connections and their errors to standard error
    #[arg(long, short, global = true)]
    verbose: bool,
    /// How many threads move data, 1 to 1024 [default: one for every two cores, up to 8]
    #[arg(long, value_name = "N", global = true, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Serve metrics for Prometheus at http://ADDR/metrics
    #[arg(long, value_name = "ADDR", global = true)]
    metrics: Option<Address>,
}

#[derive(Subcommand)]
enum Command {
    /// Write a new cluster key, for every node to share
    Keygen(keygen::Args),
    /// Echo tensors back to whoever sends them
    Echo(echo::Args),
    /// Time the echo of a tensor
    Bench(bench::Args),
    /// Send a file or a folder to one receiver or many
    Send(transfer::send::Args),
    /// Receive a file or a folder
    Recv(transfer::recv::Args),
    /// Check the way to a server
    Ping(ping::Args),
    /// Show how a host file is read
    Hosts(hosts::Args),
    /// Run or manage a KV store
    #[command(subcommand)]
    Kv(kv::Command),
    /// Read a graph, or share it between processes
    #[command(subcommand)]
    Graph(graph::Command),
    /// Time a group's collective operations, or be its witness
    #[command(subcommand)]
    Group(group::Command),
}

/// Runs the command that this process was started with.
pub fn main() -> ExitCode {
    if succeeds(std::env::args_os()) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Runs the command with `arguments` inside another program, and returns whether it succeeded.
/// `launcher` is the program, and its first arguments, that would start the command again.
pub fn run_embedded(launcher: Vec<OsString>, arguments: Vec<OsString>) -> bool {
    let _ = child::LAUNCHER.set(launcher);
    succeeds(std::iter::once("tensorduct".into()).chain(arguments))
}

fn succeeds(arguments: impl Iterator<Item = OsString>) -> bool {
    let result = match Cli::try_parse_from(arguments) {
        Ok(cli) => run(cli),
        Err(help) if !help.use_stderr() => help.print().map_err(Error::from),
        Err(error) => Err(usage(&error)),
    };
    let Err(error) = result else { return true };
    let line = error.without_secrets().to_string();
    let line = FLAGS.iter().fold(line, |line, (api, flag)| line.replace(api, flag));
    log::tell(format!("error: {line}"));
    false
}

fn run(cli: Cli) -> Result<()> {
    let _log = log::start(cli.verbose, matches!(cli.command, Command::Kv(kv::Command::Serve(_))));
    if let Some(address) = &cli.metrics {
        log::tell(format!("metrics on http://{}/metrics", tensorduct::serve_metrics(address)?));
    }
    let threads = cli.threads.map_or_else(Config::suggested_threads, usize::from);
    let mut builder =
        if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime = builder.worker_threads(threads).enable_all().build()?;
    let result = runtime.block_on(async {
        match cli.command {
            Command::Keygen(args) => keygen::run(&args),
            Command::Echo(args) => echo::run(args).await,
            Command::Bench(args) => bench::run(args).await,
            Command::Send(args) => transfer::send::run(args).await,
            Command::Recv(args) => transfer::recv::run(args).await,
            Command::Ping(args) => ping::run(args).await,
            Command::Kv(command) => kv::run(command).await,
            Command::Graph(command) => graph::run(command).await,
            Command::Group(command) => group::run(command).await,
            Command::Hosts(args) => hosts::run(&args),
        }
    });
    // A last write to a file may finish, but a name lookup that hangs does not hold up the exit.
    runtime.shutdown_timeout(std::time::Duration::from_secs(2));
    result
}

/// Puts clap's complaint on one line.
fn usage(error: &clap::Error) -> Error {
    let text = match error.kind() {
        Usage::DisplayHelpOnMissingArgumentOrSubcommand => "a command is needed".to_owned(),
        _ => error.to_string(),
    };
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let complaint: Vec<_> = lines
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"))
        .collect();
    let complaint = complaint.join(" ");
    Error::new(
        ErrorKind::InvalidInput,
        format!("{}; see --help", complaint.trim_start_matches("error: ")),
    )
}
