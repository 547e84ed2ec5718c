//! `hosts`: shows how a host file is read.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use tensorduct::{Hosts, Result};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The host file
    file: PathBuf,
    /// Print the servers as one line of JSON, in id order
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let hosts = Hosts::load(&args.file)?;
    match print(&hosts, args.json) {
        // A reader such as `head` has seen all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

fn print(hosts: &Hosts, json: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if json {
        let servers: Vec<_> = hosts.servers().iter().map(ToString::to_string).collect();
        return writeln!(out, "{}", serde_json::json!({ "servers": servers }));
    }
    // This is a host file too, so it converts any form into the explicit one.
    for (role, addresses) in [("server", hosts.servers()), ("client", hosts.clients())] {
        for (id, address) in addresses.iter().enumerate() {
            let note = match address.port() {
                ..1024 => "  # a privileged port; for a count of workers, write slots=N",
                _ => "",
            };
            writeln!(out, "{role} {address} {id}{note}")?;
        }
    }
    Ok(())
}
