//! Three senders each send a flow to one receiver queue.

use std::time::Duration;

use futures::future::join_all;
use tensorduct::{
    Endpoint, ErrorKind,
    queue::{Event, Receiver, Sender},
};
use tokio::{sync::SetOnce, time::sleep};

use super::{
    flow::Flows,
    world::{World, address},
};

const SENDERS: usize = 3;

pub(super) async fn play(world: &World) {
    let flows = &Flows::default();
    let senders_done = &SetOnce::new();
    let receiver = world.run_on(1, async |endpoint| {
        let listen = async || Receiver::listen(&endpoint, address(1), SENDERS as u32).await;
        let Some(receiver) = world.bind(listen).await else { return };
        tokio::select! {
            biased;
            _ = senders_done.wait() => {}
            () = receive(world, flows, receiver) => {}
        }
    });
    let senders = async {
        let sender = |rank: u8| {
            world.run_on(2 + rank, async move |endpoint| {
                send(world, flows, endpoint, rank.into()).await;
            })
        };
        join_all((0..SENDERS as u8).map(sender)).await;
        senders_done.set(()).unwrap();
    };
    tokio::join!(biased; receiver, senders);
    if !world.harsh {
        flows.assert_all_ended();
    }
}

/// Goes on after every sender has ended, since one may start again. It gives up only if some
/// sender never joins.
async fn receive(world: &World, flows: &Flows, mut receiver: Receiver) {
    // The flow that each rank is in the middle of.
    let mut current = [None; SENDERS];
    loop {
        world.dawdle().await;
        let Some(event) = world.maybe_cancel(receiver.recv()).await else { continue };
        if let Some(rank) = event.as_ref().err().and_then(|error| error.rank()) {
            current[rank as usize] = None;
        }
        if event.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            world.judge(event);
            return;
        }
        match world.judge(event).flatten() {
            Some(Event::Message { sender, message, .. }) => {
                let flow = flows.take(&message);
                let before = current[sender as usize].replace(flow);
                assert!(before.is_none_or(|before| before == flow), "a sender ended in silence");
            }
            Some(Event::Finished { sender, .. }) => {
                flows.assert_ended(current[sender as usize].take());
            }
            _ => sleep(Duration::from_secs(1)).await,
        }
    }
}

/// `None` if it stopped early.
async fn send(world: &World, flows: &Flows, endpoint: Endpoint, rank: u32) -> Option<()> {
    world.dawdle().await;
    let sender = world.judge(Sender::connect(&endpoint, rank, [(0, address(1))]).await)?;
    let flow = flows.plan(world);
    while let Some(message) = flows.next_message(world, flow) {
        world.dawdle().await;
        if let Some(sent) = world.maybe_cancel(sender.send(0, message)).await {
            world.judge(sent)?;
            flows.note_committed(flow);
        }
    }
    flows.note_finished(flow);
    world.judge(sender.close().await)?;
    flows.assert_delivered(flow);
    Some(())
}
