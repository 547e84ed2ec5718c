//! Workers push gradients to a sharded table, meet at a barrier, and pull the result.
//!
//! With no arguments, it runs two servers and two workers in this process. Under torchrun, srun
//! or mpirun, `kv KEY_FILE HOST_FILE` is one worker, for servers that `tensorduct kv serve` runs.

use tensorduct::kv::{Client, Rule, Server, ServerConfig, TableSpec};
use tensorduct::{Address, ClusterKey, Credentials, DType, Endpoint, Hosts, Rank, Result, Tensor};

async fn worker(credentials: Credentials, servers: &[Address], rank: u32) -> Result<()> {
    let endpoint = Endpoint::new(credentials)?;
    let kv = Client::connect(&endpoint, rank, servers).await?;
    // Every worker may create the table. The first makes it, and the rest open it.
    let embed =
        kv.create(TableSpec::new("embed", DType::F32, &[1000, 4]).rule(Rule::sgd(0.5))).await?;

    let ids = [3, 999];
    embed.push(&ids, &Tensor::from_vec(&[2, 4], vec![1.0f32; 8])?).await?;
    kv.barrier().await?;
    println!("worker {rank} sees {:?}", embed.pull(&ids).await?.as_slice::<f32>()?);

    kv.close().await?;
    endpoint.shutdown().await;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    if let [key, hosts] = &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        let (credentials, hosts) = (Credentials::from_key_file(key)?, Hosts::load(hosts)?);
        return worker(credentials, hosts.servers(), Rank::from_env()?.rank()).await;
    }
    let credentials = Credentials::from_key(ClusterKey::generate()?);
    let endpoint = Endpoint::new(credentials.clone())?;
    let serve = || Server::serve(&endpoint, "127.0.0.1:0", ServerConfig::new(2));
    let servers = [serve().await?, serve().await?];
    let addresses = servers.each_ref().map(|server| server.local_addr().into());
    tokio::try_join!(
        worker(credentials.clone(), &addresses, 0),
        worker(credentials, &addresses, 1)
    )?;
    Ok(())
}
