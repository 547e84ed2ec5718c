//! The `tensorduct` command.

mod bench;
mod child;
mod common;
mod echo;
mod graph;
mod group;
mod hosts;
mod keygen;
mod kv;
mod log;
mod ping;
mod transfer;

use std::process::ExitCode;

use clap::{Parser, Subcommand, error::ErrorKind as Usage};
use tensorduct::{Error, ErrorKind, Result};

/// The library's advice names its API, where a user of this command needs the flag.
const FLAGS: [(&str, &str); 5] = [
    ("Address::expect_name", "--server-name"),
    ("EdgeListOptions::columns", "--columns"),
    ("EdgeListOptions::row_per_end", "--row-per-end"),
    ("EdgeListOptions::skip_lines", "--skip-lines"),
    ("StartSnapshot::server_id", "--server-id"),
];

/// Moves tensors between processes and datacenters over encrypted QUIC.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log connections and their errors to standard error
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Write a new cluster key, for every node to share
    Keygen(keygen::Args),
    /// Echo tensors back to whoever sends them
    Echo(echo::Args),
    /// Time the echo of a tensor
    Bench(bench::Args),
    /// Send a safetensors file
    Send(transfer::SendArgs),
    /// Receive one safetensors file
    Recv(transfer::RecvArgs),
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

fn main() -> ExitCode {
    let result = match Cli::try_parse() {
        Ok(cli) => run(cli),
        Err(help) if !help.use_stderr() => help.print().map_err(Error::from),
        Err(error) => Err(usage(&error)),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let line = error.without_secrets().to_string();
            let line = FLAGS.iter().fold(line, |line, (api, flag)| line.replace(api, flag));
            log::tell(format!("error: {line}"));
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    // Other commands say what matters themselves, but a KV server has only its log.
    let is_kv_server = matches!(cli.command, Command::Kv(kv::Command::Serve(_)));
    let _log = (cli.verbose || is_kv_server).then(|| log::start(cli.verbose));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        match cli.command {
            Command::Keygen(args) => keygen::run(&args),
            Command::Echo(args) => echo::run(args).await,
            Command::Bench(args) => bench::run(args).await,
            Command::Send(args) => transfer::send(args).await,
            Command::Recv(args) => transfer::recv(args).await,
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
