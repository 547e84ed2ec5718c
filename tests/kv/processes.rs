//! A server and a client in separate processes, sharing a table in memory.

use std::{env, process::Stdio};

use tensorduct::{ClusterKey, Credentials};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    time::timeout,
};

use super::*;

/// Set to a key file, it makes this test the server.
const SERVER_KEY: &str = "TENSORDUCT_TEST_KV_SERVER_KEY";
const THIS_TEST: &str = "processes::a_client_process_pushes_pulls_and_shares_memory";

#[tokio::test]
async fn a_client_process_pushes_pulls_and_shares_memory() {
    let role = async {
        match env::var(SERVER_KEY) {
            Ok(key) => serve(&key).await,
            Err(_) => drive().await,
        }
    };
    timeout(ms(120_000), role).await.expect("the scenario hangs");
}

async fn serve(key: &str) {
    let endpoint = Endpoint::new(Credentials::from_key_file(key).unwrap()).unwrap();
    let config = ServerConfig::new(1).allow_shutdown(true);
    let server = Server::serve(&endpoint, "127.0.0.1:0", config).await.unwrap();
    let spec = column("server_embed", 5).init(Init::Constant(2.0)).shared(true);
    let memory = server.create(spec).await.unwrap().unwrap();
    println!("listening on {}", server.local_addr());
    server.shutdown_requested().await;
    assert_eq!(values(&memory.to_tensor().unwrap()), [4.0, 4.0, 14.0, 4.0, 24.0]);
    server.shutdown().await.unwrap();
    endpoint.shutdown().await;
}

async fn drive() {
    let directory = tempfile::tempdir().unwrap();
    let key = directory.path().join("cluster.key");
    ClusterKey::generate().unwrap().save(&key).unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([THIS_TEST, "--exact", "--nocapture"]).env(SERVER_KEY, &key);
    let mut server = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let address = loop {
        let line = lines.next_line().await.unwrap().expect("the server prints its address");
        if let Some((_, address)) = line.split_once("listening on ") {
            break address.to_owned();
        }
    };

    let endpoint = Endpoint::new(Credentials::from_key_file(&key).unwrap()).unwrap();
    let kv = Client::connect(&endpoint, 0, [address]).await.unwrap();
    let embed_0 = kv.create(TableSpec::new("embed_0", DType::F32, &[5, 3])).await.unwrap();
    let uniform = Init::Uniform { low: 0.0, high: 0.0, seed: 0 };
    let embed_1 = kv.create(column("embed_1", 5).init(uniform)).await.unwrap();
    let shared = kv.table("server_embed").await.unwrap();
    assert_eq!(all(&shared).await, [2.0; 5]);

    let wide = |rows: &[f32]| rows.iter().flat_map(|&value| [value; 3]).collect::<Vec<_>>();
    let (ids, update) = ([0, 2, 4], [0.0, 1.0, 2.0]);
    for _ in 0..5 {
        embed_0.push(&ids, &Tensor::from_vec(&[3, 3], wide(&update)).unwrap()).await.unwrap();
        embed_1.push(&ids, &floats(&update)).await.unwrap();
        shared.push(&ids, &floats(&update)).await.unwrap();
    }
    kv.barrier().await.unwrap();
    let (sums, shared_sums) = ([0.0, 0.0, 5.0, 0.0, 10.0], [2.0, 2.0, 7.0, 2.0, 12.0]);
    assert_eq!(all(&embed_0).await, wide(&sums));
    assert_eq!(all(&embed_1).await, sums);
    assert_eq!(all(&shared).await, shared_sums);

    let every = [0, 1, 2, 3, 4];
    let pulls = [
        embed_0.pull(&every),
        embed_1.pull(&every),
        shared.pull(&every),
        embed_0.pull(&[4, 2]),
        shared.pull(&[2]),
    ];
    let pulled = futures::future::try_join_all(pulls).await.unwrap();
    let expected = [wide(&sums), sums.into(), shared_sums.into(), wide(&[10.0, 5.0]), vec![7.0]];
    assert_eq!(pulled.iter().map(values).collect::<Vec<_>>(), expected);

    let (memory, doubled) = (shared.attach(0).await.unwrap(), [4.0, 4.0, 14.0, 4.0, 24.0]);
    memory.add_rows(&every, &floats(&shared_sums)).unwrap();
    assert_eq!(values(&shared.pull(&every).await.unwrap()), doubled);
    fails(embed_1.attach(0).await, ErrorKind::InvalidInput, &["embed_1", "shared"]);

    kv.shutdown_servers().await.unwrap();
    assert!(server.wait().await.unwrap().success());
    assert_eq!(values(&memory.to_tensor().unwrap()), doubled);
}
