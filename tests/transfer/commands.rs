//! `send` and `recv`, as real processes.

use std::os::unix::fs::PermissionsExt;

use process::{PATIENCE, Process};
use rustix::process::Signal;
use serde_json::Value;
use tokio::{net::UdpSocket, time::timeout};

use super::*;

const LEN: usize = 24 * MB;

/// A sandbox with the folder `model`, and an older version of it at `copy`.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    write_model(&sandbox.path("model"), random(1, LEN), "new");
    write_model(&sandbox.path("copy"), random(2, 100), "old");
    sandbox
}

/// Starts `send` and `recv`, and cuts the path between them once a part of `model` is on the
/// receiver's disk, so that the transfer cannot finish before the test acts.
async fn part_of_a_transfer(sandbox: &Sandbox) -> (Process, Process) {
    let (receiver, address) = sandbox.serve("recv --out copy --liveness 3").await;
    let server = address.parse().unwrap();
    let relay = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let sender =
        sandbox.start(&format!("send model --lanes 1 --to {}", relay.local_addr().unwrap()));
    let (mut packet, mut client, mut crossed) = (vec![0; 1 << 16], server, 0);
    while crossed < LEN * 3 / 4 {
        let (len, from) = timeout(PATIENCE, relay.recv_from(&mut packet)).await.unwrap().unwrap();
        if from != server {
            (client, crossed) = (from, crossed + len);
        }
        relay.send_to(&packet[..len], if from == server { client } else { server }).await.unwrap();
    }
    let staged = sandbox.path(".copy.tensorduct/new/model.safetensors");
    while !fs::metadata(&staged).is_ok_and(|file| file.len() > 4 * MB as u64) {
        tokio::time::sleep(ms(5)).await;
    }
    (sender, receiver)
}

/// Asserts that `copy` is still `before`, and that another try finishes with what is left.
async fn assert_resumes(sandbox: &Sandbox, before: BTreeMap<PathBuf, Option<String>>) {
    assert_eq!(listing(&sandbox.path("copy")), before);
    let (receiver, address) = sandbox.serve("recv --out copy").await;
    let report = sandbox.run(&format!("send model --to {address} --json")).await.json();
    assert_eq!(listing(&sandbox.path("copy")), listing(&sandbox.path("model")));
    assert!(report["bytes_reused"].as_u64().unwrap() > MB as u64, "{report}");
    receiver.wait().await.succeeds(&["received 2 files", "crossed", "reused"]);
}

#[tokio::test]
async fn a_transfer_resumes_after_either_end_is_killed() {
    for kills_sender in [true, false] {
        let sandbox = sandbox();
        let before = listing(&sandbox.path("copy"));
        let (sender, receiver) = part_of_a_transfer(&sandbox).await;
        let (killed, other) = if kills_sender { (sender, receiver) } else { (receiver, sender) };
        killed.signal(Signal::KILL);
        other.wait().await.fails(&["127.0.0.1"]);
        assert_resumes(&sandbox, before).await;
    }
}

#[tokio::test]
async fn an_interrupted_transfer_is_a_failure_at_both_ends_and_resumes() {
    let sandbox = sandbox();
    let before = listing(&sandbox.path("copy"));
    let (sender, receiver) = part_of_a_transfer(&sandbox).await;
    sender.signal(Signal::INT);
    receiver.signal(Signal::TERM);
    sender.wait().await.fails(&["interrupted"]);
    receiver.wait().await.fails(&["interrupted"]);
    assert_resumes(&sandbox, before).await;
}

#[tokio::test]
async fn a_receiver_that_runs_out_of_room_keeps_its_old_version_and_the_others_finish() {
    let sandbox = sandbox();
    let before = listing(&sandbox.path("copy"));
    let (full, first) = sandbox.serve_after("ulimit -f 20000", "recv --out copy").await;
    let (good, second) = sandbox.serve("recv --out a").await;
    let third = sandbox.serve("recv --out b --json").await;
    let sent = sandbox
        .run(&format!("send model --json --to {first} --to {second} --to {}", third.1))
        .await;
    assert!(!sent.status.success() && sent.stderr.contains("1 of 3 receivers failed"), "{sent:?}");
    for line in sent.stdout.lines() {
        let line: Value = serde_json::from_str(line).unwrap();
        assert_eq!(line["error"].is_string(), line["receiver"] == first, "{line}");
    }
    assert_eq!(sent.stdout.lines().count(), 3);
    full.wait().await.fails(&["copy/model.safetensors", "too large"]);
    good.wait().await.succeeds(&["received"]);
    assert_eq!(third.0.wait().await.json()["files"], 2);
    for name in ["a", "b"] {
        assert_eq!(listing(&sandbox.path(name)), listing(&sandbox.path("model")));
    }
    assert_resumes(&sandbox, before).await;
}

#[tokio::test]
async fn a_receiver_that_stays_takes_each_version_and_runs_its_program_with_no_shell() {
    let sandbox = Sandbox::new();
    write(sandbox.path("hook"), "#!/bin/sh\necho \"$# $(cat \"$1/step\")\"\n");
    fs::set_permissions(sandbox.path("hook"), PermissionsExt::from_mode(0o755)).unwrap();
    let (mut receiver, address) =
        sandbox.serve("recv --keep --out=-$(x);y --exec ./hook --max-bytes 5 --tcp").await;
    for (step, flags) in [("one", ""), ("too long", ""), ("two", "--connect-over tcp")] {
        write(sandbox.path("model/step"), step);
        let sent = sandbox.run(&format!("send model --to {address} {flags}")).await;
        if step.len() > 5 {
            sent.fails(&["limit of 5"]);
            continue;
        }
        sent.succeeds(&["sent 1 file (3 B)", &address]);
        assert!(receiver.line().await.starts_with("received 1 file"));
        assert_eq!(receiver.line().await, format!("1 {step}\n"));
    }
    // The last program may not have ended yet, and is then left running.
    receiver.signal(Signal::TERM);
    let ended = receiver.wait().await;
    assert!(ended.status.success() && ended.stderr.contains("limit of 5"), "{ended:?}");
}

#[tokio::test]
async fn a_receiver_can_dial_and_a_program_that_fails_fails_it() {
    let sandbox = sandbox();
    write_model(&sandbox.path("next"), stepped(random(1, LEN)), "next");
    let (sender, address) = sandbox.serve("send model").await;
    let received = sandbox.run(&format!("recv --from {address} --out copy --exec false")).await;
    assert!(!received.status.success() && received.stderr.contains("is in place"), "{received:?}");
    sender.wait().await.succeeds(&["sent 2 files"]);

    let (sender, address) = sandbox.serve("send next --base model").await;
    let report = sandbox.run(&format!("recv --from {address} --out copy --json")).await.json();
    assert!(report["bytes_sent"].as_u64().unwrap() < LEN as u64 / 50, "{report}");
    sender.wait().await.succeeds(&[]);
    assert_eq!(listing(&sandbox.path("copy")), listing(&sandbox.path("next")));
}

#[tokio::test]
async fn strangers_over_tcp_leave_a_receiver_the_files_that_it_needs() {
    let sandbox = sandbox();
    let (receiver, address) = sandbox.serve_after("ulimit -n 100", "recv --out copy --tcp").await;
    let mut strangers = Vec::new();
    for _ in 0..150 {
        let stranger = tokio::net::TcpStream::connect(&address).await.unwrap();
        stranger.readable().await.unwrap();
        strangers.push(stranger);
    }
    sandbox.run(&format!("send model --to {address}")).await.succeeds(&[]);
    receiver.wait().await.succeeds(&["received"]);
}

#[tokio::test]
async fn a_signal_once_every_block_has_come_does_not_hide_the_outcome() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("model")).unwrap();
    // Putting so many in place takes a while.
    (0..3000).for_each(|number| write(sandbox.path(&format!("model/{number}")), ""));
    let (receiver, address) = sandbox.serve("recv --out copy --keep --exec echo").await;
    let sender = sandbox.start(&format!("send model --to {address}"));
    while !sandbox.path(".copy.tensorduct/new/0").exists() && !sandbox.path("copy").exists() {
        tokio::time::sleep(ms(1)).await;
    }
    receiver.signal(Signal::TERM);
    receiver.wait().await.succeeds(&["received 3000 files", "/copy\n"]);
    sender.wait().await.succeeds(&[]);
}
