//! What goes wrong with the network.

use std::{io, time::Duration};

use tokio::time::sleep;

use super::world::{HOSTS, PORT, World, ip};

/// The longest outage that every connection must survive, and one that none does, in milliseconds.
const SHORT_OUTAGE: u32 = 15_000;
const LONG_OUTAGE: u32 = 45_000;

/// In a mild schedule, the time that connections get to recover from one fault before the next.
const RECOVERY: Duration = Duration::from_secs(5);

pub(super) async fn play(world: &World) {
    for _ in 0..world.below(6) {
        sleep(world.time_up_to(8000)).await;
        strike(world).await;
        if !world.harsh {
            sleep(RECOVERY).await;
        }
    }
}

async fn strike(world: &World) {
    let network = &world.network;
    let host = ip(1 + world.below(HOSTS.into()) as u8);
    let longest = if world.harsh { LONG_OUTAGE } else { SHORT_OUTAGE };
    let outage = match world.one_in(2) {
        true => world.time_up_to(longest),
        false => Duration::from_millis(world.below(longest as usize) as u64),
    };
    let sockets = network.sockets();
    let clients: Vec<_> = sockets.iter().copied().filter(|addr| addr.port() != PORT).collect();
    match world.below(10) {
        0..4 => {
            network.set_dark(host, true);
            sleep(outage).await;
            network.set_dark(host, false);
        }
        4 => {
            network.set_send_error(host, Some(io::ErrorKind::NetworkUnreachable));
            sleep(outage).await;
            network.set_send_error(host, None);
        }
        5 => network.set_marks_dropped(host, true),
        6 if !clients.is_empty() => network.rebind(world.pick(&clients)),
        7 if !clients.is_empty() => {
            network.report_closed(world.pick(&sockets), world.pick(&sockets));
        }
        8 if !clients.is_empty() && world.harsh => network.darken_port(world.pick(&clients)),
        _ => world.change_link(),
    }
}
