//! Streaming calls.

use std::sync::atomic::Ordering::SeqCst;

use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tensorduct::{
    Error, ErrorKind, Tensor,
    rpc::{CallError, Context, Inputs, Outputs, StreamingMethod},
};
use tokio::time::{sleep, timeout};

use crate::{
    Rig, Running, State,
    common::{Cluster, ms},
    not_run, unknown,
};

#[derive(Serialize, Deserialize)]
enum Flow {
    Echo,
    Count(u32),
    Total,
    FailAfterOne,
}

impl StreamingMethod for Flow {
    const NAME: &str = "flow";
    type Input = Tensor;
    type Output = Tensor;
    type Error = Error;
}

async fn flow(
    context: Context<State>,
    flow: Flow,
    mut inputs: Inputs<Tensor>,
    outputs: Outputs<Tensor>,
) -> Result<(), Error> {
    let running = Running(State::clone(context.state()));
    match flow {
        Flow::Echo => {
            while let Some(input) = inputs.recv().await? {
                outputs.send(input).await?;
            }
        }
        Flow::Count(count) => {
            for n in 0..count {
                outputs.send(vec![n; 25_000].into()).await?;
                running.0.0[0].fetch_add(1, SeqCst);
            }
        }
        Flow::Total => {
            let total =
                inputs.try_fold(0, |sum, input| async move { Ok(sum + input.len() as u64) });
            outputs.send(vec![total.await?].into()).await?;
        }
        Flow::FailAfterOne => {
            outputs.send(vec![1u8].into()).await?;
            return Err(Error::new(ErrorKind::NotFound, "no more"));
        }
    }
    Ok(())
}

async fn rig(seed: u64) -> Rig {
    Rig::new(&Cluster::simulated(seed, 0.01), |router| router.streaming(flow)).await
}

#[tokio::test(start_paused = true)]
async fn streams_run_in_either_or_both_directions() {
    let rig = rig(1).await;
    let items: Vec<Tensor> = (0..40).map(|n| vec![n as u8; n * 10_000].into()).collect();
    for (flow, expected) in
        [(Flow::Echo, items.clone()), (Flow::Total, vec![vec![7_800_000u64].into()])]
    {
        let (mut sender, receiver) = rig.client.stream(flow).await.unwrap();
        let sending = async {
            for item in &items {
                sender.send(item.clone()).await.unwrap();
            }
            sender.finish();
        };
        assert!(tokio::join!(sending, receiver.try_collect::<Vec<_>>()).1.unwrap() == expected);
    }
    let (_, receiver) = rig.client.stream(Flow::Count(30)).await.unwrap();
    assert_eq!(receiver.map(Result::unwrap).count().await, 30);
}

#[tokio::test(start_paused = true)]
async fn a_paused_caller_holds_the_handler_back_and_dropping_it_cancels() {
    let rig = rig(2).await;
    let (_, receiver) = rig.client.stream(Flow::Count(u32::MAX)).await.unwrap();
    sleep(ms(10_000)).await;
    assert!(matches!(rig.counts.get(), [10..200, _, 0]), "{:?}", rig.counts.get());
    drop(receiver);
    sleep(ms(200)).await;
    assert_eq!(rig.counts.get()[2], 1);
}

#[tokio::test(start_paused = true)]
async fn an_error_follows_the_outputs_and_an_unfinished_input_is_not_an_end() {
    let rig = rig(3).await;
    let (_, mut receiver) = rig.client.stream(Flow::FailAfterOne).await.unwrap();
    assert!(receiver.recv().await.unwrap().is_some());
    assert!(
        matches!(receiver.recv().await, Err(CallError::Application(e)) if e.kind() == ErrorKind::NotFound)
    );

    let (_, mut receiver) = rig.client.stream(Flow::Total).await.unwrap();
    assert!(
        matches!(receiver.recv().await, Err(CallError::Application(e)) if e.kind() == ErrorKind::Aborted)
    );

    let plain = Rig::new(&Cluster::simulated(4, 0.0), |router| router).await;
    let (_sender, mut receiver) = plain.client.stream(Flow::Echo).await.unwrap();
    not_run(receiver.recv().await, ErrorKind::NotFound, &["flow"]);
}

#[tokio::test(start_paused = true)]
async fn a_stream_has_a_deadline_unless_it_opts_out() {
    let rig = rig(5).await;
    let (_sender, mut receiver) = rig.client.stream(Flow::Echo).await.unwrap();
    unknown(receiver.recv().await, ErrorKind::TimedOut, &["deadline"]);

    let (mut sender, mut receiver) = rig.client.stream_without_deadline(Flow::Echo).await.unwrap();
    assert!(timeout(ms(600_000), receiver.recv()).await.is_err());
    sender.send(vec![1u8].into()).await.unwrap();
    assert!(receiver.recv().await.unwrap().is_some());
}
