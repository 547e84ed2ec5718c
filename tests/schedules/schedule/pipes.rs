//! Two clients open pipes to one server, and each pipe carries a flow each way.

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use tensorduct::{DType, Endpoint, Pipe, RecvHalf, SendHalf, TensorMut};
use tokio::sync::SetOnce;

use super::{
    flow::Flows,
    world::{World, address},
};

pub(super) async fn play(world: &World) {
    let flows = &Flows::default();
    let clients_done = &SetOnce::new();
    let server =
        world.run_on(1, async |endpoint| serve(world, flows, endpoint, clients_done).await);
    let clients = async {
        let client = |host| world.run_on(host, async |endpoint| dial(world, flows, endpoint).await);
        join_all([2, 3].map(client)).await;
        clients_done.set(()).unwrap();
    };
    tokio::join!(biased; server, clients);
    if !world.harsh {
        flows.assert_all_ended();
    }
}

async fn serve(world: &World, flows: &Flows, endpoint: Endpoint, clients_done: &SetOnce<()>) {
    let Some(mut listener) = world.bind(async || endpoint.listen(address(1)).await).await else {
        return;
    };
    let mut pipes = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(()) = pipes.next() => {}
            _ = clients_done.wait() => break,
            pipe = listener.accept() => match world.judge(pipe) {
                Some(pipe) => pipes.push(converse(world, flows, pipe)),
                None => break,
            },
        }
    }
    drop(listener);
    pipes.count().await;
}

/// Opens a few pipes, some at once and some after others.
async fn dial(world: &World, flows: &Flows, endpoint: Endpoint) {
    let one_pipe = async |_| {
        world.dawdle().await;
        if let Some(pipe) = world.judge(endpoint.connect(address(1)).await) {
            converse(world, flows, pipe).await;
        }
    };
    for _ in 0..=world.below(2) {
        join_all((0..=world.below(2)).map(&one_pipe)).await;
    }
}

async fn converse(world: &World, flows: &Flows, pipe: Pipe) {
    let (send, recv) = pipe.split();
    tokio::join!(biased; send_flow(world, flows, send), receive_flow(world, flows, recv));
}

/// `None` if it stopped early.
async fn send_flow(world: &World, flows: &Flows, mut pipe: SendHalf) -> Option<()> {
    let flow = flows.plan(world);
    while let Some(message) = flows.next_message(world, flow) {
        world.dawdle().await;
        if world.harsh && world.one_in(50) {
            if world.one_in(2) {
                pipe.abort("the schedule says so");
            }
            return None;
        }
        if let Some(sent) = world.maybe_cancel(pipe.send(message)).await {
            world.judge(sent)?;
            flows.note_committed(flow);
        }
        if world.one_in(6)
            && let Some(flushed) = world.maybe_cancel(pipe.flush()).await
        {
            world.judge(flushed)?;
            flows.assert_delivered(flow);
        }
    }
    flows.note_finished(flow);
    world.judge(pipe.close().await)?;
    flows.assert_delivered(flow);
    Some(())
}

/// `None` if it stopped early.
async fn receive_flow(world: &World, flows: &Flows, mut pipe: RecvHalf) -> Option<()> {
    let mut flow = None;
    loop {
        world.dawdle().await;
        if world.harsh && world.one_in(100) {
            return None;
        }
        while world.one_in(2)
            && let Some(len) = flow.and_then(|flow| flows.length_ahead(flow, pipe.num_posted()))
        {
            pipe.post(vec![TensorMut::zeros(DType::U8, &[len]).unwrap()]);
        }
        let next = async {
            if !world.one_in(4) {
                return pipe.recv().await;
            }
            match pipe.recv_offer().await? {
                Some(offer) => offer.accept().await.map(Some),
                None => Ok(None),
            }
        };
        let Some(next) = world.maybe_cancel(next).await else { continue };
        let Some(message) = world.judge(next)? else { break };
        flow = Some(flows.take(&message));
    }
    flows.assert_ended(flow);
    Some(())
}
