//! `tensorduct group`, as real processes.

use rustix::process::Signal;
use tensorduct::{Config, Credentials, Endpoint};

use super::{
    process::{PATIENCE, Process, Sandbox},
    *,
};

fn start_rank(sandbox: &Sandbox, rank: u32, size: u32, line: &str) -> Process {
    let mut command = sandbox.command(&format!("group bench {line}"));
    Process::start(command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string()))
}

/// A loopback address whose port was free just now.
fn free_address() -> SocketAddr {
    std::net::UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

fn endpoint(sandbox: &Sandbox, config: Config) -> Endpoint {
    let credentials = Credentials::from_key_file(sandbox.path("cluster.key")).unwrap();
    Endpoint::with_config(credentials, config).unwrap()
}

#[tokio::test]
async fn bench_times_each_operation_and_only_rank_0_prints() {
    let sandbox = Sandbox::new();
    for (op, flags) in [
        ("all-reduce", ""),
        ("all-reduce", "--encoding int8 --elastic"),
        ("broadcast", ""),
        ("all-gather", "--encoding bf16"),
        ("reduce-scatter", ""),
    ] {
        let line = format!(
            "--meet {} --op {op} --bytes 1000001 --rounds 3 --json {flags}",
            free_address()
        );
        let ranks = [2, 1, 0].map(|rank| start_rank(&sandbox, rank, 3, &line).wait());
        let outcomes = join_all(ranks).await;
        let json = outcomes[2].json();
        assert!(json["op"] == op && json["ranks"] == 3 && json["p50_us"].as_f64().unwrap() > 0.0);
        outcomes[..2].iter().for_each(|other| other.succeeds(&[]));
        assert!(outcomes[..2].iter().all(|other| other.stdout.is_empty()));
    }
}

#[tokio::test]
async fn bench_says_what_is_wrong_in_one_line() {
    let (sandbox, meet) = (Sandbox::new(), free_address());
    let alone = start_rank(&sandbox, 0, 2, &format!("--meet {meet} --timeout 0.3"));
    alone.wait().await.fails(&["without rank 1"]);
    let ranks = [0, 1].map(|rank| {
        start_rank(&sandbox, rank, 2, &format!("--meet {meet} --bytes {}", 4 + 4 * rank)).wait()
    });
    join_all(ranks).await.iter().for_each(|outcome| outcome.fails(&["f32[1]", "f32[2]"]));
}

#[tokio::test]
async fn a_killed_process_fails_a_fixed_group_by_name() {
    let (sandbox, meet) = (Sandbox::new(), free_address());
    let line = format!("--meet {meet} --bytes 4");
    let [first, second] = [0, 1].map(|rank| start_rank(&sandbox, rank, 3, &line));
    let endpoint = endpoint(&sandbox, Config::default());
    let group =
        Group::join(&endpoint, "127.0.0.1:0", [meet], GroupConfig::new(3).rank(2)).await.unwrap();
    group.barrier().await.unwrap();
    second.signal(Signal::KILL);
    first.wait().await.fails(&["rank 1 (127.0.0.1:"]);
    fails(group.recv(None, 0).await, ErrorKind::PeerLost, &["rank 1"]);
}

#[tokio::test]
async fn members_meet_at_a_witness_and_go_on_while_it_is_frozen() {
    let sandbox = Sandbox::new();
    let (witness, meet) = sandbox.serve("group witness --name job").await;
    let endpoint = endpoint(&sandbox, Config::default().liveness_timeout(ms(2000)));
    let config = GroupConfig::new(2).elastic(true).name("job");
    let join = || Group::join(&endpoint, "127.0.0.1:0", [&meet], config.clone());
    let groups: [_; 2] = tokio::try_join!(join(), join()).unwrap().into();
    witness.signal(Signal::STOP);
    let start = Instant::now();
    while start.elapsed() < ms(3000) {
        goes_on(&groups, &[0, 1]).await;
    }
    witness.signal(Signal::CONT);
    goes_on(&groups, &[0, 1]).await;
    timeout(PATIENCE, join_all(groups.iter().map(Group::leave))).await.unwrap();
    witness.signal(Signal::TERM);
    witness.wait().await.succeeds(&[]);
}
