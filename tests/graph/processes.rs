//! The graph store across processes.

use std::{env, fs, process::Stdio};

use rustix::{
    io::{FdFlags, fcntl_setfd},
    process::{PidfdFlags, PidfdGetfdFlags, Signal, getpid, pidfd_getfd, pidfd_open},
};
use tensorduct::safetensors;
use tokio::process::Command;

use super::{
    process::{Process, Sandbox},
    store::attach,
    *,
};

/// Set to a store's name, it makes a test one of that store's workers.
const WORKER_OF: &str = "TENSORDUCT_TEST_WORKER_OF";

fn start_worker(test: &str, store: &str) -> Process {
    let mut command = Command::new(env::current_exe().unwrap());
    Process::start(command.args([&format!("processes::{test}"), "--exact"]).env(WORKER_OF, store))
}

fn counting(rows: usize) -> Tensor {
    Tensor::from_vec(&[rows, 10], (0..rows * 10).map(|value| value as f32).collect()).unwrap()
}

#[tokio::test]
async fn two_workers_share_a_graph_and_its_features() {
    let graph = random_graph(5, 100, 1000);
    let Ok(name) = env::var(WORKER_OF) else {
        let name = unique("three");
        let spec = StoreSpec::new(&name, graph, 2)
            .with_feature(Domain::Node, "feat", counting(100))
            .with_feature(Domain::Edge, "feat", counting(1000));
        let server = StoreServer::publish(spec).await.unwrap();
        let [first, second] =
            [(); 2].map(|()| start_worker("two_workers_share_a_graph_and_its_features", &name));
        let (first, second) = tokio::join!(first.wait(), second.wait());
        first.succeeds(&["1 passed"]);
        second.succeeds(&["1 passed"]);
        return server.wait().await.unwrap();
    };

    let store = attach(&name).await;
    assert_eq!(store.graph().edges(), graph.edges());
    let mut created = Vec::new();
    for (domain, value) in [(Domain::Node, 1.0_f32), (Domain::Edge, 2.0)] {
        let feat = store.feature(domain, "feat").await.unwrap();
        assert_eq!(feat.read_rows(&[0]).unwrap(), counting(1));
        let test4 = store.create_zeros(domain, "test4", DType::F32, &[10]).await.unwrap();
        if store.rank() == 0 {
            test4.write_rows(&[0], &Tensor::from_vec(&[1, 10], vec![value; 10]).unwrap()).unwrap();
        }
        created.push((test4, value));
    }
    store.barrier().await.unwrap();
    for (test4, value) in created {
        assert_eq!(floats(&test4.read_rows(&[0, 1]).unwrap()), [[value; 10], [0.0; 10]].concat());
    }
}

#[tokio::test]
async fn a_worker_that_dies_fails_the_barrier_and_lets_the_server_end() {
    if let Ok(name) = env::var(WORKER_OF) {
        let store = attach(&name).await;
        store.barrier().await.unwrap();
        return tokio::time::sleep(process::PATIENCE).await;
    }
    let name = unique("dies");
    let server = StoreServer::publish(StoreSpec::new(&name, small_graph(), 2)).await.unwrap();
    let store = attach(&name).await;
    let worker =
        start_worker("a_worker_that_dies_fails_the_barrier_and_lets_the_server_end", &name);
    store.barrier().await.unwrap();
    worker.signal(Signal::KILL);
    assert_eq!(fails(store.barrier().await, ErrorKind::PeerLost, &[]).rank(), Some(1));
    drop(store);
    fails(server.wait().await, ErrorKind::PeerLost, &["died: 1"]);
}

#[tokio::test]
async fn the_command_serves_files_and_leaves_nothing_when_killed() {
    let (sandbox, name) = (Sandbox::new(), unique("killed"));
    fs::write(sandbox.path("edges.csv"), "src,dst\n0,1\n2,1\n").unwrap();
    for (file, rows) in [("nodes", 4), ("weights", 2)] {
        safetensors::save(sandbox.path(file), &[("feat", counting(rows))], &<_>::default())
            .unwrap();
    }
    let line = format!(
        "graph serve --name {name} --edges edges.csv --workers 1 --node-features nodes --edge-features weights"
    );
    let files = sandbox.files();
    let mut orphans = Vec::new();
    for _ in 0..20 {
        let server = sandbox.start(&line);
        let store = attach(&name).await;
        let feat = store.feature(Domain::Node, "feat").await.unwrap();
        server.signal(Signal::KILL);
        server.wait().await;
        orphans.push((store, feat));
    }
    for (store, feat) in orphans {
        assert_eq!(store.graph(), &Graph::from_edges(4, &[0, 2], &[1, 1]).unwrap());
        assert_eq!(feat.to_tensor().unwrap(), counting(4));
        fails(store.barrier().await, ErrorKind::PeerLost, &[&name]);
    }
    // A segment has no name anywhere, so only a mapping or a socket could outlive its users.
    assert!(!fs::read_to_string("/proc/net/unix").unwrap().contains(&name));
    assert_eq!(sandbox.files(), files);

    let server = sandbox.start(&line);
    assert_eq!(attach(&name).await.features().await.unwrap().len(), 2);
    let served = server.wait().await;
    assert!(served.status.success() && served.stdout == format!("listening on {name}\n"));
    assert!(served.stderr.starts_with("4 nodes and 2 edges, read as text"), "{served:?}");
    sandbox.run(&format!("{line} --nodes 9")).await.fails(&["\"feat\"", "9"]);
}

#[tokio::test]
async fn a_dead_workers_child_does_not_keep_the_barrier_waiting() {
    if let Ok(name) = env::var(WORKER_OF) {
        let store = attach(&name).await;
        // The child inherits a copy of each socket, as after a fork. It ends when the test does.
        let is_socket = |fd: &i32| {
            let target = fs::read_link(format!("/proc/self/fd/{fd}"));
            target.is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
        };
        let this = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
        let copies: Vec<_> = (3..256)
            .filter(is_socket)
            .map(|fd| pidfd_getfd(&this, fd, PidfdGetfdFlags::empty()).unwrap())
            .collect();
        copies.iter().for_each(|copy| fcntl_setfd(copy, FdFlags::empty()).unwrap());
        let mut child = Command::new("tail");
        child.arg(format!("--pid={}", std::os::unix::process::parent_id()));
        child.args(["-f", "/dev/null"]).stdout(Stdio::null()).stderr(Stdio::null());
        let _child = child.spawn().unwrap();
        store.barrier().await.unwrap();
        return tokio::time::sleep(process::PATIENCE).await;
    }
    let name = unique("forks");
    let _server = StoreServer::publish(StoreSpec::new(&name, small_graph(), 2)).await.unwrap();
    let store = attach(&name).await;
    let worker = start_worker("a_dead_workers_child_does_not_keep_the_barrier_waiting", &name);
    store.barrier().await.unwrap();
    worker.signal(Signal::KILL);
    let outcome = store.barrier_within(process::PATIENCE).await;
    assert_eq!(fails(outcome, ErrorKind::PeerLost, &[]).rank(), Some(1));
}

#[tokio::test]
async fn info_shows_how_a_file_is_read_and_its_errors_name_flags() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("rows.csv"), "4,4,1,2,3\n2,1,3,3,0\n").unwrap();
    fs::write(sandbox.path("named.txt"), "made in 2020\nw a b\n9 0 1\n").unwrap();
    let info = async |line: &str| sandbox.run(&format!("graph info --edges {line}")).await;
    info("rows.csv").await.fails(&["--row-per-end", "--columns"]);
    info("rows.csv --row-per-end").await.succeeds(&["5 nodes and 5 edges", "edge 0: 4 -> 2"]);
    info("rows.csv --columns 0").await.fails(&["--columns takes two"]);
    let counts = info("named.txt --skip-lines 1 --columns a,b --undirected --json").await.json();
    assert_eq!((&counts["nodes"], &counts["edges"]), (&2.into(), &2.into()));
}

#[tokio::test]
async fn edges_that_outgrow_the_address_space_are_an_error() {
    let sandbox = Sandbox::new();
    let setup = "ulimit -v 200000 && mkfifo edges && { yes 3,1 >edges 2>/dev/null & }";
    let outcome = sandbox.start_after(setup, "graph info --edges edges").wait().await;
    outcome.fails(&["not enough memory"]);
}
