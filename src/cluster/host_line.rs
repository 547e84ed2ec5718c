//! One line of a host file, whose form is told by its columns.

use std::{net::Ipv6Addr, ops::RangeInclusive};

use super::Address;
use crate::{Error, Result};

/// Room for the longest host name and its columns. It also bounds what an error quotes.
const MAX_LINE: usize = 512;
/// The settings with which MPI and DeepSpeed count a host's workers.
const WORKER_COUNTS: &[&str] = &["slots", "max_slots", "max-slots", "cpu", "count"];

/// What a line lists: one address for each of `ports`.
pub(super) struct Line {
    pub(super) role: Role,
    pub(super) id: Option<usize>,
    /// Canonical, as [`Address::host`] gives it.
    pub(super) host: String,
    pub(super) ports: RangeInclusive<u16>,
}

pub(super) enum Role {
    Server,
    Client,
}

impl Line {
    /// Gives `None` for a blank line or a comment.
    pub(super) fn parse(text: &str) -> Result<Option<Self>> {
        let text = text.split_once('#').map_or(text, |(before, _)| before);
        // Joining files with `cat` leaves byte order marks at the start of later lines too.
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.len() > MAX_LINE {
            return Err(Error::invalid(format!(
                "over {MAX_LINE} bytes long; put each host on its own line"
            )));
        }
        if text.contains([',', ';']) {
            return Err(Error::invalid(format!(
                "{text:?} has a comma or semicolon; put each host on its own line, spaces between \
                 columns, and # before a comment"
            )));
        }
        let columns: Vec<_> = text.split_whitespace().collect();
        let (role, id, (first, count)) = match columns[..] {
            [] => return Ok(None),
            [host, ..] if text.contains('=') && !host.contains('=') => {
                check_settings(&text[host.len()..])?;
                (Role::Server, None, (address(without_login(host))?, 1))
            }
            [host] => (Role::Server, None, (address(without_login(host))?, 1)),
            [id, host] if is_number(id) => (Role::Server, Some(id), (address(host)?, 1)),
            [id, host, port] if is_number(id) => (Role::Server, Some(id), (join(host, port)?, 1)),
            // A host may be called "server", but then a number follows it.
            [word, host, ref rest @ ..] if role(word).is_some() && !is_number(host) => {
                let role = role(word).expect("the guard has found it");
                match *rest {
                    [id] if has_port(host) => (role, Some(id), (address(host)?, 1)),
                    [port, id] => (role, Some(id), (join(host, port)?, 1)),
                    _ => {
                        return Err(Error::invalid(format!(
                            "{text:?} needs both a port and an id, as in {word} node1:30050 0"
                        )));
                    }
                }
            }
            [host, port] => (Role::Server, None, (join(host, port)?, 1)),
            [host, port, count] => {
                (Role::Server, None, (join(host, port)?, small("count", count)?))
            }
            _ => {
                return Err(Error::invalid(format!(
                    "{text:?} has too many columns; write HOST, HOST PORT, HOST PORT COUNT or \
                     ID HOST PORT, with # before a comment"
                )));
            }
        };
        let port = small("port", &first.port().to_string())?;
        let last = port.checked_add(count - 1).ok_or_else(|| {
            Error::invalid(format!(
                "{count} servers from port {port} go past port 65535; start lower"
            ))
        })?;
        let id = id.map(parse_id).transpose()?;
        Ok(Some(Self { role, id, host: first.host().to_owned(), ports: port..=last }))
    }
}

fn role(word: &str) -> Option<Role> {
    match &*word.to_ascii_lowercase() {
        "server" => Some(Role::Server),
        "client" => Some(Role::Client),
        _ => None,
    }
}

/// Reads a column that may or may not end in a port.
fn address(column: &str) -> Result<Address> {
    check_not_range(column)?;
    if column.parse::<Ipv6Addr>().is_err() {
        return column.parse();
    }
    match column.rsplit_once(':') {
        Some((host, port)) if is_number(port) && host.parse::<Ipv6Addr>().is_ok() => {
            Err(Error::invalid(format!(
                "{column:?} is ambiguous; write [{column}] for a host, or [{host}]:{port} for a \
                 host and port"
            )))
        }
        _ => Address::new(column, Address::DEFAULT_PORT),
    }
}

fn join(host: &str, port: &str) -> Result<Address> {
    check_not_range(host)?;
    if has_port(host) {
        return Err(Error::invalid(format!(
            "{port:?} is ambiguous after {host:?}, which has a port already; write HOST PORT COUNT \
             for several servers, or ID HOST PORT for an id"
        )));
    }
    Address::new(host, small("port", port)?)
}

fn has_port(column: &str) -> bool {
    column.contains("]:") || column.matches(':').count() == 1
}

/// Open MPI's `user@host` says whom ssh logs in as, which is no part of the address.
fn without_login(column: &str) -> &str {
    column.split_once('@').filter(|(user, _)| !user.contains('/')).map_or(column, |(_, host)| host)
}

fn check_not_range(column: &str) -> Result<()> {
    if column.contains('[') && !column.contains(':') && !column.starts_with('[') {
        return Err(Error::invalid(format!(
            "{column:?} looks like a range of hosts; expand it with `scontrol show hostnames`"
        )));
    }
    Ok(())
}

/// Checks what follows the host in `node1 slots=8 max_slots = 16`.
fn check_settings(text: &str) -> Result<()> {
    let spaced = text.replace('=', " = ").to_ascii_lowercase();
    for setting in spaced.split_whitespace().collect::<Vec<_>>().chunks(3) {
        let fix = match *setting {
            [key, "=", value] if WORKER_COUNTS.contains(&key) && is_number(value) => continue,
            ["port", "=", _] => "port= is ambiguous, as Open MPI means ssh's port; write HOST:PORT",
            _ => "write HOST slots=N or HOST:PORT slots=N, and optionally max_slots=N",
        };
        return Err(Error::invalid(format!("cannot read {:?}: {fix}", text.trim())));
    }
    Ok(())
}

fn small(what: &str, column: &str) -> Result<u16> {
    column.parse().ok().filter(|&n| n > 0 && is_number(column)).ok_or_else(|| {
        Error::invalid(format!("the {what} must be a number from 1 to 65535, not {column:?}"))
    })
}

fn parse_id(column: &str) -> Result<usize> {
    column.parse().ok().filter(|_| is_number(column)).ok_or_else(|| {
        Error::invalid(format!("the id must be a number that counts from 0, not {column:?}"))
    })
}

fn is_number(column: &str) -> bool {
    !column.is_empty() && column.bytes().all(|byte| byte.is_ascii_digit())
}
