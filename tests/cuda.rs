//! Tensors in GPU memory, on a test device whose copies finish late and out of order. Its thread
//! runs in real time, so these use real sockets.
#![cfg(all(feature = "cuda", feature = "sim"))]

pub mod common;

use std::time::Duration;

use common::{Cluster, fails, ms};
use futures::FutureExt;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use tensorduct::{
    Config, DType, Encoding, ErrorKind, Message, Pipe, Tensor, TensorMut,
    cuda::{Device, Kernel, Simulator},
};
use tokio::time::{sleep, timeout};

/// How long something is watched to see that it does not happen.
const A_WHILE: Duration = Duration::from_millis(100);

const LARGE: usize = 11_000_003;

struct Gpu {
    device: Device,
    simulator: Simulator,
}

impl Gpu {
    fn new() -> Self {
        let (device, simulator) = Simulator::start(1);
        Self { device, simulator }
    }

    fn buffer_for(&self, tensor: &Tensor) -> TensorMut {
        TensorMut::zeros_on(&self.device, tensor.dtype(), tensor.shape()).unwrap()
    }

    fn holding(&self, tensor: &Tensor) -> TensorMut {
        let buffer = self.buffer_for(tensor);
        self.simulator.write(buffer.device_address().unwrap(), tensor.as_bytes().unwrap());
        buffer
    }

    /// Starts a kernel that uses `tensor`.
    fn keep_busy(&self, tensor: &mut TensorMut) -> Kernel {
        let stream = self.device.new_stream().unwrap();
        let kernel = self.simulator.launch(&stream);
        tensor.order_after(&stream).unwrap();
        kernel
    }

    /// Whether the GPU's memory at `address` is `expected` now.
    fn has(&self, address: Option<u64>, expected: &Tensor) -> bool {
        self.simulator.read(address.unwrap(), expected.byte_len()) == expected.as_bytes().unwrap()
    }

    async fn assert_all_freed(&self) {
        until(|| self.simulator.allocations() == 0).await;
        assert_eq!((self.simulator.copies_in_flight(), self.simulator.stray_copies()), (0, 0));
    }
}

async fn until(is_so: impl Fn() -> bool) {
    let wait = async {
        while !is_so() {
            sleep(ms(1)).await;
        }
    };
    timeout(ms(60_000), wait).await.unwrap();
}

fn random(len: usize) -> Tensor {
    let mut bytes = vec![0; len];
    SmallRng::seed_from_u64(len as u64).fill_bytes(&mut bytes);
    bytes.into()
}

fn floats(len: usize, factor: f32) -> Tensor {
    Vec::from_iter((0..len).map(|index| (index % 1000) as f32 * factor)).into()
}

fn one(tensor: impl Into<Tensor>) -> Message {
    Message::new().with_tensor("x", tensor.into())
}

async fn pipes(cluster: &Cluster, config: Config) -> (Pipe, Pipe) {
    let mut listener = cluster.endpoint(1).listen(cluster.any_port(1)).await.unwrap();
    let near = cluster.endpoint_with(2, config).connect(listener.local_addr()).await.unwrap();
    (near, listener.accept().await.unwrap())
}

async fn next(pipe: &mut Pipe) -> Tensor {
    pipe.recv().await.unwrap().unwrap().into_tensors().next().unwrap().1
}

#[tokio::test]
async fn a_tensor_on_a_gpu_gives_no_host_bytes_and_is_copied_every_way() {
    let (gpu, values) = (Gpu::new(), floats(700_000, 1.0));
    let mut buffer = values.copy_into(gpu.buffer_for(&values)).await.unwrap();
    fails(buffer.as_bytes_mut(), ErrorKind::InvalidInput, &["CUDA", "cuda:0"]);
    let first = buffer.freeze();
    fails(first.as_slice::<f32>(), ErrorKind::InvalidInput, &["CUDA"]);
    fails(first.to_bytes(), ErrorKind::InvalidInput, &["CUDA"]);
    assert!(first == first.clone() && first != values);

    let second = first.copy_into(gpu.buffer_for(&values)).await.unwrap().freeze();
    assert!(
        second.rows(5..600_000).unwrap().to_host().await.unwrap()
            == values.rows(5..600_000).unwrap()
    );
    fails(first.copy_into(gpu.buffer_for(&random(1))).await, ErrorKind::InvalidInput, &["u8[1]"]);
    fails(
        TensorMut::zeros_on(&gpu.device, DType::U8, &[1 << 31]),
        ErrorKind::OutOfMemory,
        &["CUDA"],
    );

    assert!(first.clone().try_into_mut().is_err());
    drop((first.try_into_mut().unwrap(), second));
    gpu.assert_all_freed().await;
}

#[tokio::test]
async fn a_copy_that_is_cancelled_behind_a_kernel_lets_go_of_its_buffer_at_once() {
    let (gpu, values) = (Gpu::new(), random(3_000_000));
    let mut buffer = gpu.buffer_for(&values);
    let _stuck = gpu.keep_busy(&mut buffer);
    assert!(values.copy_into(buffer).now_or_never().is_none());
    assert_eq!(gpu.simulator.allocations(), 0);
}

#[tokio::test]
async fn messages_of_any_size_go_between_gpus_and_hosts_on_every_path() {
    let gpu = Gpu::new();
    let paths = [(Cluster::udp(), 1), (Cluster::udp(), 4), (Cluster::loopback(), 1)];
    for (cluster, lanes) in paths {
        let (mut near, mut far) = pipes(&cluster, Config::default().lanes(lanes)).await;
        for len in [0, 1, 70_000, 1 << 20, LARGE] {
            let values = random(len);
            near.send(one(gpu.holding(&values))).await.unwrap();
            assert!(next(&mut far).await == values);
            for source in [values.clone(), gpu.holding(&values).freeze()] {
                far.post(vec![gpu.buffer_for(&values)]);
                near.send(one(source)).await.unwrap();
                let arrived = next(&mut far).await;
                assert!(gpu.has(arrived.device_address(), &values), "{len}");
                arrived.try_into_mut().unwrap();
            }
        }
    }
    gpu.assert_all_freed().await;
    assert_eq!(gpu.simulator.pinned_bytes(), 32 << 20);
}

#[tokio::test]
async fn one_message_mixes_memories_and_encodings_and_ends_as_it_would_between_hosts() {
    let gpu = Gpu::new();
    let (mut near, mut far) = pipes(&Cluster::udp(), Config::default()).await;
    let encodings = [Encoding::Exact, Encoding::Int8, Encoding::F16];
    let values = Vec::from_iter((0..12).map(|index| floats(1 + index * 77_777, 0.37)));
    let message = |on_gpu: fn(usize) -> bool| -> Message {
        let tensor = |(index, values): (usize, &Tensor)| {
            let tensor = if on_gpu(index) { gpu.holding(values).freeze() } else { values.clone() };
            ("", tensor.with_encoding(encodings[index % 3]).unwrap())
        };
        values.iter().enumerate().map(tensor).collect()
    };
    near.send(message(|_| false)).await.unwrap();
    let expected = far.recv().await.unwrap().unwrap();

    let buffer = |(index, values): (usize, &Tensor)| match index % 4 {
        0 => TensorMut::zeros(DType::F32, values.shape()).unwrap(),
        _ => gpu.buffer_for(values),
    };
    far.post(values.iter().enumerate().map(buffer).collect());
    near.send(message(|index| index % 2 == 0)).await.unwrap();
    let arrived = far.recv().await.unwrap().unwrap();
    for ((_, arrived), (_, expected)) in arrived.tensors().zip(expected.tensors()) {
        assert!(arrived.to_host().await.unwrap() == *expected);
    }
}

#[tokio::test]
async fn a_send_waits_for_its_kernel_and_holds_up_no_other_pipe() {
    let (gpu, values) = (Gpu::new(), random(LARGE));
    let (mut near, mut far) = pipes(&Cluster::udp(), Config::default()).await;
    let mut source = gpu.buffer_for(&values);
    let (kernel, address) = (gpu.keep_busy(&mut source), source.device_address().unwrap());
    near.send(one(source.freeze().track().0)).await.unwrap();
    near.send(one(random(1))).await.unwrap();

    let (mut other_near, mut other_far) = pipes(&Cluster::udp(), Config::default()).await;
    other_near.send(one(gpu.holding(&values))).await.unwrap();
    assert!(next(&mut other_far).await == values);
    assert!(far.recv().now_or_never().is_none());

    gpu.simulator.write(address, values.as_bytes().unwrap());
    drop(kernel);
    assert!(next(&mut far).await == values);
    assert!(next(&mut far).await == random(1));
}

#[tokio::test]
async fn a_buffer_is_written_only_after_its_kernel_even_if_the_message_came_first() {
    let gpu = Gpu::new();
    for (len, posts_first) in [(100, true), (LARGE, true), (100, false), (3_000_000, false)] {
        let (mut near, mut far) = pipes(&Cluster::udp(), Config::default()).await;
        let values = random(len);
        let mut buffer = gpu.buffer_for(&values);
        let (kernel, address) = (gpu.keep_busy(&mut buffer), buffer.device_address());
        near.send(one(values.clone())).await.unwrap();
        if !posts_first {
            until(|| far.stats().bytes_received() > len as u64).await;
        }
        far.post(vec![buffer]);
        timeout(A_WHILE, far.recv()).await.unwrap_err();
        assert!(gpu.has(address, &Tensor::zeros(DType::U8, &[len]).unwrap()));
        drop(kernel);
        assert_eq!(
            next(&mut far).await.device_address().filter(|_| gpu.has(address, &values)),
            address
        );
    }
}

#[tokio::test]
async fn a_message_that_has_landed_on_a_gpu_can_be_accepted_into_other_buffers() {
    let (gpu, values) = (Gpu::new(), random(3_000_000));
    let (mut near, mut far) = pipes(&Cluster::udp(), Config::default()).await;
    for second in [gpu.buffer_for(&values), TensorMut::zeros(DType::U8, values.shape()).unwrap()] {
        let first = gpu.buffer_for(&values);
        let (first_address, second_address) = (first.device_address(), second.device_address());
        far.post(vec![first]);
        near.send(one(values.clone())).await.unwrap();
        until(|| gpu.has(first_address, &values)).await;
        let message =
            far.recv_offer().await.unwrap().unwrap().accept_into(vec![second]).await.unwrap();
        let arrived = message.tensor("x").unwrap();
        assert_eq!(arrived.device_address(), second_address);
        assert!(arrived.to_host().await.unwrap() == values);
    }
}

#[tokio::test]
async fn memory_outlives_its_copies_after_an_abort_and_the_error_waits_for_them() {
    let (sending, receiving, values) = (Gpu::new(), Gpu::new(), random(LARGE));
    let (mut near, mut far) = pipes(&Cluster::udp(), Config::default()).await;
    receiving.simulator.set_paused(true);
    far.post(vec![receiving.buffer_for(&values)]);
    near.send(one(values.clone())).await.unwrap();
    until(|| receiving.simulator.copies_in_flight() > 0).await;

    sending.simulator.set_paused(true);
    let (source, mut released) = sending.holding(&values).freeze().track();
    far.send(one(source)).await.unwrap();
    until(|| sending.simulator.copies_in_flight() > 0).await;
    near.abort("no more");
    timeout(A_WHILE, far.recv()).await.unwrap_err();
    assert!((&mut released).now_or_never().is_none());
    assert_eq!([&sending, &receiving].map(|gpu| gpu.simulator.allocations()), [1, 1]);

    for gpu in [&sending, &receiving] {
        gpu.simulator.set_paused(false);
    }
    fails(far.recv().await, ErrorKind::Aborted, &["no more"]);
    released.await;
    sending.assert_all_freed().await;
    receiving.assert_all_freed().await;
}

#[tokio::test]
async fn a_copy_that_fails_is_an_error_at_both_ends() {
    let (gpu, values) = (Gpu::new(), random(2_000_000));
    gpu.simulator.set_failing(true);
    let (mut near, mut far) = pipes(&Cluster::udp(), Config::default()).await;
    far.post(vec![gpu.buffer_for(&values)]);
    near.send(one(values.clone())).await.unwrap();
    fails(far.recv().await, ErrorKind::Io, &["CUDA"]);
    assert!(near.flush().await.unwrap_err().to_string().contains("CUDA"));

    near.send(one(gpu.holding(&values))).await.unwrap();
    assert!(far.recv().await.unwrap_err().to_string().contains("CUDA"));
    fails(near.flush().await, ErrorKind::Io, &["CUDA"]);
    gpu.assert_all_freed().await;
}

#[cfg(feature = "rpc")]
#[tokio::test]
async fn a_call_takes_gpu_tensors_and_fills_gpu_buffers() {
    use tensorduct::rpc::{CallError, Client, Method, Router};

    #[derive(serde::Serialize, serde::Deserialize)]
    struct Echo<const IDEMPOTENT: bool>(Tensor, String);

    impl<const IDEMPOTENT: bool> Method for Echo<IDEMPOTENT> {
        const NAME: &str = "echo";
        const IDEMPOTENT: bool = IDEMPOTENT;
        type Reply = (Tensor, String);
        type Error = String;
    }

    let (gpu, cluster, values) = (Gpu::new(), Cluster::udp(), random(3_000_000));
    let router = Router::new(()).method(|_, Echo::<false>(tensor, text)| async move {
        if text == "fail" { Err(text) } else { Ok((tensor, text)) }
    });
    let server = router.serve(&cluster.endpoint(1), cluster.any_port(1)).await.unwrap();
    let client = Client::new(&cluster.endpoint(2), server.local_addr()).unwrap();
    let source = gpu.holding(&values).freeze();
    let buffers = || vec![gpu.buffer_for(&values)];
    // A long body travels as one more tensor.
    for text in [String::new(), "x".repeat(10_000)] {
        let once = client.call_into(Echo::<false>(source.clone(), text.clone()), buffers()).await;
        let safe = client.call_into(Echo::<true>(source.clone(), text.clone()), buffers()).await;
        for (tensor, echoed) in [once.unwrap(), safe.unwrap()] {
            assert!(gpu.has(tensor.device_address(), &values) && echoed == text);
        }
    }
    let failed = client.call_into(Echo::<false>(random(1), "fail".into()), buffers()).await;
    assert!(matches!(failed, Err(CallError::Application(_))));
    let misfit = client.call_into(Echo::<false>(random(1), String::new()), buffers()).await;
    assert!(
        matches!(misfit, Err(CallError::Unknown(error)) if error.to_string().contains("u8[1]"))
    );
}

#[cfg(feature = "kv")]
#[tokio::test]
async fn a_table_takes_rows_from_a_gpu_and_pulls_into_one() {
    use tensorduct::kv::{Client, Server, ServerConfig, TableSpec};

    let (gpu, cluster) = (Gpu::new(), Cluster::udp());
    let values = floats(600_000, 1.0).reshape(&[6000, 100]).unwrap();
    let ids = Vec::from_iter((0..6000).rev());
    for count in [1, 2] {
        let mut servers = Vec::new();
        for _ in 0..count {
            let endpoint = cluster.endpoint(1);
            servers.push(
                Server::serve(&endpoint, cluster.any_port(1), ServerConfig::new(1)).await.unwrap(),
            );
        }
        let addresses = servers.iter().map(Server::local_addr);
        let client = Client::connect(&cluster.endpoint(2), 0, addresses).await.unwrap();
        let table = client.create(TableSpec::new("t", DType::F32, values.shape())).await.unwrap();
        table.push(&ids, &gpu.holding(&values).freeze()).await.unwrap();
        let pulled = table.pull_into(&ids, gpu.buffer_for(&values)).await.unwrap();
        assert!(gpu.has(pulled.device_address(), &values));
    }
}

#[cfg(feature = "group")]
mod groups {
    use tensorduct::group::{Group, GroupConfig, ReduceOp};

    use super::*;

    const LEN: usize = 700_001;

    async fn pair(is_elastic: bool) -> (Group, Group) {
        let cluster = Cluster::udp();
        let (first, second) = (cluster.endpoint(1), cluster.endpoint(2));
        let listener = first.listen(cluster.any_port(1)).await.unwrap();
        let meet = listener.local_addr();
        let config = |rank| GroupConfig::new(2).rank(rank).elastic(is_elastic);
        let first = Group::join(&first, meet, [meet], config(0));
        tokio::try_join!(first, Group::join(&second, cluster.any_port(2), [meet], config(1)))
            .unwrap()
    }

    #[tokio::test]
    async fn operations_wait_for_their_kernels_and_keep_their_order() {
        for is_elastic in [false, true] {
            let (gpu, (first, second)) = (Gpu::new(), pair(is_elastic).await);
            let mut on_gpu = gpu.buffer_for(&floats(LEN, 0.0));
            let (kernel, address) = (gpu.keep_busy(&mut on_gpu), on_gpu.device_address());
            let [mut small, mut their_small] =
                [1.0, 2.0].map(|it| floats(9, it).try_into_mut().unwrap());
            let mut theirs = floats(LEN, 2.0).try_into_mut().unwrap();
            let ours = first.all_reduce([&mut small, &mut on_gpu], ReduceOp::Sum);
            let gathered = first.all_gather([gpu.holding(&floats(LEN, 5.0)).freeze(), random(3)]);
            let other = async {
                second.all_reduce([&mut their_small, &mut theirs], ReduceOp::Sum).await?;
                second.all_gather([floats(LEN, 6.0), random(3)]).await
            };
            sleep(A_WHILE).await;
            gpu.simulator.write(address.unwrap(), floats(LEN, 1.0).as_bytes().unwrap());
            drop(kernel);

            let (_, _, outcome) = tokio::try_join!(ours, gathered, other).unwrap();
            assert!(gpu.has(on_gpu.device_address(), &floats(LEN, 3.0)));
            assert!(theirs.freeze() == floats(LEN, 3.0) && small.freeze() == floats(9, 3.0));
            assert!(outcome.tensors()[..2] == [floats(LEN, 5.0), random(3)]);
        }
    }

    #[tokio::test]
    async fn a_dropped_operation_has_read_its_tensor_and_never_writes_to_it() {
        let (gpu, (first, second)) = (Gpu::new(), pair(false).await);
        let mut on_gpu = gpu.holding(&floats(LEN, 1.0));
        drop(first.all_reduce(&mut on_gpu, ReduceOp::Sum));
        gpu.simulator.write(on_gpu.device_address().unwrap(), floats(LEN, 9.0).as_bytes().unwrap());
        let mut theirs = floats(LEN, 2.0).try_into_mut().unwrap();
        second.all_reduce(&mut theirs, ReduceOp::Sum).await.unwrap();
        tokio::try_join!(first.barrier(), second.barrier()).unwrap();
        assert!(theirs.freeze() == floats(LEN, 3.0));
        assert!(gpu.has(on_gpu.device_address(), &floats(LEN, 9.0)));
    }

    #[tokio::test]
    async fn an_operation_behind_a_stuck_kernel_can_be_dropped_or_times_out_and_fails_for_all() {
        let (gpu, (first, second)) = (Gpu::new(), pair(false).await);
        let mut on_gpu = gpu.holding(&floats(LEN, 1.0));
        let _stuck = gpu.keep_busy(&mut on_gpu);
        drop(first.all_reduce(&mut on_gpu, ReduceOp::Sum));
        let hasty = first.with_timeout(ms(1000)).all_reduce(&mut on_gpu, ReduceOp::Sum);
        for _ in 0..2 {
            let mut theirs = floats(LEN, 2.0).try_into_mut().unwrap();
            fails(
                second.all_reduce(&mut theirs, ReduceOp::Sum).await,
                ErrorKind::InvalidInput,
                &["CUDA stream"],
            );
        }
        fails(hasty.await, ErrorKind::TimedOut, &["CUDA stream"]);
        tokio::try_join!(first.barrier(), second.barrier()).unwrap();
    }

    #[tokio::test]
    async fn a_copy_that_fails_fails_its_operation_for_all_and_the_group_goes_on() {
        let (gpu, (first, second)) = (Gpu::new(), pair(false).await);
        let source = gpu.holding(&floats(LEN, 1.0)).freeze();
        gpu.simulator.set_failing(true);
        let (ours, theirs) =
            tokio::join!(first.all_gather(source.clone()), second.all_gather(floats(LEN, 1.0)));
        fails(ours, ErrorKind::Io, &["CUDA"]);
        fails(theirs, ErrorKind::InvalidInput, &["CUDA", "rank 0"]);
        fails(first.send(source.clone(), 1, 0).await, ErrorKind::Io, &["CUDA"]);

        gpu.simulator.set_failing(false);
        let (_, received) = tokio::try_join!(first.send(source, 1, 0), second.recv(0, 0)).unwrap();
        assert!(received.tensors() == [floats(LEN, 1.0)]);
    }
}

#[tokio::test]
async fn a_real_gpu_sends_and_receives_if_there_is_one() {
    let device = match Device::open(0) {
        Ok(device) => device,
        Err(error) => {
            assert!(error.to_string().contains("CUDA"), "{error}");
            // Not `eprintln!`, whose output the harness hides.
            let notice = format!("skipped the test of a real GPU: {error}\n");
            return std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes()).unwrap();
        }
    };
    let values = random(LARGE);
    let buffer = || TensorMut::zeros_on(&device, DType::U8, values.shape()).unwrap();
    let (mut near, mut far) = pipes(&Cluster::udp(), Config::default()).await;
    let mut source = values.copy_into(buffer()).await.unwrap();
    source.order_after(&device.new_stream().unwrap()).unwrap();
    far.post(vec![buffer()]);
    near.send(one(source)).await.unwrap();
    assert!(next(&mut far).await.to_host().await.unwrap() == values);
}
