//! Two clients call one server, which counts how often each call has run.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tensorduct::{
    Endpoint, Error, Tensor,
    rpc::{CallError, Client, Context, Inputs, Method, Outputs, Router, StreamingMethod},
};
use tokio::{sync::SetOnce, time::sleep};

use super::{
    flow::LENGTHS,
    world::{World, address},
};

/// How many times the handler has started, by call.
type Runs = Mutex<BTreeMap<usize, u32>>;

/// How many times each call may have run, going by what its caller was told.
type Claims = RefCell<Vec<RangeInclusive<u32>>>;

/// Works for a while, and returns its tensor.
#[derive(Serialize, Deserialize)]
struct Work<const IDEMPOTENT: bool> {
    call: usize,
    time: Duration,
    tensor: Tensor,
}

impl<const IDEMPOTENT: bool> Method for Work<IDEMPOTENT> {
    const NAME: &str = if IDEMPOTENT { "again" } else { "once" };
    const IDEMPOTENT: bool = IDEMPOTENT;
    type Reply = Tensor;
    type Error = Error;
}

/// Returns each input.
#[derive(Serialize, Deserialize)]
struct Echo;

impl StreamingMethod for Echo {
    const NAME: &str = "echo";
    type Input = Tensor;
    type Output = Tensor;
    type Error = Error;
}

pub(super) async fn play(world: &World) {
    let runs = Arc::new(Runs::default());
    let claims = &Claims::default();
    let clients_done = &SetOnce::new();
    let server = world.run_on(1, async |endpoint| {
        let serve = async || {
            let router = Router::new(runs.clone()).method(work::<true>).method(work::<false>);
            router.streaming(echo).serve(&endpoint, address(1)).await
        };
        let Some(server) = world.bind(serve).await else { return };
        clients_done.wait().await;
        // It may report calls that it cut short, whose callers have gone.
        let _ = server.shutdown().await;
    });
    let clients = async {
        let client =
            |host| world.run_on(host, async |endpoint| call(world, claims, endpoint).await);
        join_all([2, 3].map(client)).await;
        clients_done.set(()).unwrap();
    };
    tokio::join!(biased; server, clients);
    for (call, claim) in claims.borrow().iter().enumerate() {
        let count = runs.lock().unwrap().get(&call).copied().unwrap_or(0);
        assert!(claim.contains(&count), "call {call} ran {count} times, not {claim:?}");
    }
}

async fn work<const IDEMPOTENT: bool>(
    context: Context<Arc<Runs>>,
    request: Work<IDEMPOTENT>,
) -> Result<Tensor, Error> {
    *context.state().lock().unwrap().entry(request.call).or_default() += 1;
    sleep(request.time).await;
    Ok(request.tensor)
}

async fn echo(
    _: Context<Arc<Runs>>,
    _: Echo,
    mut inputs: Inputs<Tensor>,
    outputs: Outputs<Tensor>,
) -> Result<(), Error> {
    while let Some(input) = inputs.recv().await? {
        outputs.send(input).await?;
    }
    Ok(())
}

/// Makes calls of every shape, from several tasks at once.
async fn call(world: &World, claims: &Claims, endpoint: Endpoint) {
    let client = Client::new(&endpoint, address(1)).unwrap();
    let caller = async |_| {
        for _ in 0..=world.below(6) {
            world.dawdle().await;
            let patient = !world.harsh || world.one_in(2);
            let limit = if patient { Duration::from_secs(600) } else { world.time_up_to(30_000) };
            let client = client.with_timeout(limit);
            match world.below(6) {
                0 => _ = stream(world, &client).await,
                1 | 2 => call_once::<true>(world, claims, &client).await,
                _ => call_once::<false>(world, claims, &client).await,
            }
        }
    };
    join_all((0..=world.below(3)).map(&caller)).await;
}

async fn call_once<const IDEMPOTENT: bool>(world: &World, claims: &Claims, client: &Client) {
    let most = if IDEMPOTENT { u32::MAX } else { 1 };
    let call = claims.borrow().len();
    claims.borrow_mut().push(0..=most);
    let tensor = world.tensor(call as u8, world.pick(&LENGTHS));
    let request = Work::<IDEMPOTENT> { call, time: world.time_up_to(2000), tensor: tensor.clone() };
    let calling = async {
        if world.one_in(4) {
            return client.notify(request).await;
        }
        assert!(client.call(request).await? == tensor, "a reply has changed");
        Ok(())
    };
    let Some(result) = world.maybe_cancel(calling).await else { return };
    match result {
        Ok(()) => claims.borrow_mut()[call] = 1..=most,
        Err(CallError::NotRun(_)) => claims.borrow_mut()[call] = 0..=0,
        Err(_) => {}
    }
    world.judge(result);
}

/// `None` if it stopped early.
async fn stream(world: &World, client: &Client) -> Option<()> {
    let inputs: Vec<_> =
        (0..world.below(5)).map(|value| world.tensor(value as u8, world.pick(&LENGTHS))).collect();
    let (mut sender, mut receiver) = world.judge(client.stream(Echo).await)?;
    let sending = async {
        for input in &inputs {
            world.dawdle().await;
            world.judge(sender.send(input.clone()).await)?;
        }
        sender.finish();
        Some(())
    };
    let receiving = async {
        let mut expected = inputs.iter();
        loop {
            let Some(output) = world.maybe_cancel(receiver.recv()).await else { continue };
            let output = world.judge(output)?;
            assert!(output.as_ref() == expected.next(), "an echo is lost, repeated or changed");
            output?;
        }
    };
    let (sent, _): (_, Option<()>) = tokio::join!(biased; sending, receiving);
    sent
}
