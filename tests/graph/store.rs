//! The graph store, with its server and workers in one process.

use super::*;

pub(super) async fn attach(name: &str) -> Store {
    Store::attach(name, ms(120_000)).await.unwrap()
}

async fn publish(name: &str, workers: u32) -> tensorduct::Result<StoreServer> {
    StoreServer::publish(StoreSpec::new(name, small_graph(), workers)).await
}

#[tokio::test]
async fn an_early_worker_waits_and_a_second_job_fails() {
    let name = &unique("early");
    fails(Store::attach(name, ms(30)).await, ErrorKind::TimedOut, &[name, "not published"]);
    let late = async {
        tokio::time::sleep(ms(50)).await;
        publish(name, 1).await.unwrap()
    };
    let (store, server) = tokio::join!(attach(name), late);
    assert_eq!(store.graph(), &small_graph());
    fails(publish(name, 1).await, ErrorKind::AlreadyExists, &[name, "taken"]);
    fails(Store::attach(name, ms(120_000)).await, ErrorKind::Overloaded, &["all of its 1 workers"]);
    drop(store);
    server.wait().await.unwrap();
    publish(name, 1).await.unwrap();
}

#[tokio::test]
async fn a_late_creator_wipes_nothing() {
    let name = &unique("late");
    let _server = publish(name, 2).await.unwrap();
    let (first, second) = (attach(name).await, attach(name).await);
    let values = Tensor::from(vec![1.0_f32; 6]);
    let mine = first.create_from(Domain::Node, "h", values).await.unwrap();
    let zeros = second.create_zeros(Domain::Node, "h", DType::F32, &[]).await.unwrap();
    let twos = second.create_from(Domain::Node, "h", vec![2.0_f32; 6].into()).await.unwrap();
    twos.write_rows(&[5], &vec![3.0_f32].into()).unwrap();
    for view in [mine, zeros, twos] {
        assert_eq!(floats(&view.to_tensor().unwrap()), [1.0, 1.0, 1.0, 1.0, 1.0, 3.0]);
    }
    fails(
        second.create_zeros(Domain::Node, "h", DType::F32, &[2]).await,
        ErrorKind::AlreadyExists,
        &["\"h\""],
    );
    fails(second.feature(Domain::Edge, "h").await, ErrorKind::NotFound, &["\"h\""]);
    fails(
        second.create_from(Domain::Edge, "h", vec![0_u8; 6].into()).await,
        ErrorKind::InvalidInput,
        &["7"],
    );
    assert_eq!(first.features().await.unwrap(), [(Domain::Node, "h".into())]);
}

#[tokio::test]
async fn workers_that_race_to_create_share_one_feature() {
    let name = &unique("race");
    let _server = publish(name, 2).await.unwrap();
    let create = async || {
        let store = attach(name).await;
        let feature = store.create_zeros(Domain::Edge, "w", DType::F32, &[]).await.unwrap();
        feature.write_rows(&[store.rank().into()], &vec![1.0_f32].into()).unwrap();
        store.barrier().await.unwrap();
        assert_eq!(floats(&feature.read_rows(&[0, 1, 2]).unwrap()), [1.0, 1.0, 0.0]);
    };
    tokio::join!(create(), create());
}

#[tokio::test]
async fn a_feature_that_memory_cannot_back_is_an_error() {
    let name = &unique("huge");
    let _server = publish(name, 1).await.unwrap();
    let store = attach(name).await;
    let huge = store.create_zeros(Domain::Node, "h", DType::U8, &[1 << 42]).await;
    fails(huge, ErrorKind::OutOfMemory, &[&(6_u64 << 42).to_string()]);
    assert_eq!(store.features().await.unwrap(), []);
}

#[tokio::test]
async fn a_barrier_that_timed_out_fails_for_a_late_worker_too() {
    let name = &unique("barrier");
    let _server = publish(name, 2).await.unwrap();
    let first = attach(name).await;
    fails(first.barrier_within(ms(20)).await, ErrorKind::TimedOut, &["missing: 1"]);
    let second = attach(name).await;
    fails(second.barrier().await, ErrorKind::TimedOut, &["missing: 1"]);
    tokio::try_join!(first.barrier(), second.barrier()).unwrap();
    drop(second);
    assert_eq!(first.barrier().await.unwrap_err().rank(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_name_that_is_about_to_be_freed_is_waited_for() {
    let name = &unique("freed");
    let old = publish(name, 1).await.unwrap();
    let free = async {
        tokio::time::sleep(ms(300)).await;
        drop(old);
    };
    let (new, ()) = tokio::join!(publish(name, 1), free);
    let _new = new.unwrap();
    fails(publish(name, 1).await, ErrorKind::AlreadyExists, &[name, "taken"]);
}

#[test]
fn a_worker_that_gives_up_before_its_answer_takes_no_rank() {
    let name = &unique("impatient");
    let runtime = |is_paused| {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().start_paused(is_paused).build().unwrap()
    };
    // The server answers only while its runtime is driven.
    let serving = runtime(false);
    let server = serving.block_on(publish(name, 2)).unwrap();
    let unanswered = runtime(true).block_on(Store::attach(name, ms(1000)));
    fails(unanswered, ErrorKind::TimedOut, &[name]);

    serving.block_on(async {
        let stores = [attach(name).await, attach(name).await];
        assert_eq!(stores.each_ref().map(Store::rank), [0, 1]);
        drop(stores);
        server.wait().await.unwrap();
    });
}
