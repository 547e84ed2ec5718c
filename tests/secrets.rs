//! No error of the command prints a key, wherever a slip puts one.
#![cfg(feature = "cli")]

pub mod process;

use std::fs;

use process::{Process, Sandbox};

/// `KEY` stands for the slip.
const LINES: [&str; 12] = [
    "KEY",
    "hosts KEY",
    "ping KEY",
    "ping 127.0.0.1:1 KEY",
    "ping 127.0.0.1:1 --key KEY",
    "ping 127.0.0.1:1 --key=KEY",
    "ping 127.0.0.1:1 --cert node.pem --ca node.pem --cert-key KEY",
    "ping 127.0.0.1:1 --cert node.pem --ca node.pem --cert-key=KEY",
    "send KEY --to 127.0.0.1:1",
    "kv serve --listen 127.0.0.1:0 --clients KEY",
    "kv list --hosts KEY",
    "graph info --edges KEY",
];

const READERS: [&str; 3] =
    ["hosts KEY", "graph info --edges KEY", "send KEY --to 127.0.0.1:1 --timeout 0.1"];

/// A fixed key of 32 bytes, since a random one would be taken for a word once in 3,000 runs.
const BASE64: &str = "n4bQgYhMfWWaL+qgxVrQFaO/TxsrC4Is0V1sFbDwCgg=";

async fn assert_hidden(sandbox: &Sandbox, line: &str, slip: &str, secret: &str) {
    let mut command = sandbox.command("");
    command.args(line.split(' ').map(|word| word.replace("KEY", slip)));
    let outcome = Process::start(&mut command).wait().await;
    outcome.fails(&[]);
    for part in secret.as_bytes().windows(12) {
        let part = str::from_utf8(part).unwrap();
        assert!(!outcome.stderr.contains(part), "`{line}` printed {}", outcome.stderr);
    }
}

#[tokio::test]
async fn neither_a_key_given_as_an_argument_nor_a_key_file_given_as_another_is_printed() {
    let sandbox = Sandbox::new();
    let node = rcgen::generate_simple_self_signed(["node".to_owned()]).unwrap();
    fs::write(sandbox.path("node.pem"), node.cert.pem()).unwrap();
    let pem = node.signing_key.serialize_pem();
    let body: String = pem.lines().filter(|line| !line.starts_with("-----")).collect();
    let file = fs::read_to_string(sandbox.path("cluster.key")).unwrap();
    let key = file.lines().find(|line| line.starts_with("tensorduct-key")).unwrap();
    let hex = key.split('-').nth(3).unwrap();

    for (slip, secret) in [(key, hex), (hex, hex), (BASE64, BASE64), (&pem, &body)] {
        for line in LINES {
            assert_hidden(&sandbox, line, slip.trim_end(), secret).await;
        }
        fs::write(sandbox.path("mistaken"), slip).unwrap();
        for line in READERS {
            assert_hidden(&sandbox, line, "mistaken", secret).await;
        }
    }
}
