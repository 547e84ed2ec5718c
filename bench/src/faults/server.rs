//! A server process at its default settings.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use futures::StreamExt;
use tensorduct::{ClusterKey, Config, Credentials, Endpoint, Message, Pipe, Tensor};

use crate::helper::{self, Helper};

/// The service whose pipes are accepted and never read. The default service echoes.
pub const UNREAD: &str = "unread";

/// Killed when dropped.
pub struct Server {
    process: Helper,
    address: String,
    credentials: Credentials,
}

impl Server {
    pub fn start() -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let key = scratch.path().join("cluster.key");
        ClusterKey::generate()?.save(&key)?;
        let mut process =
            Helper::start(Command::new(std::env::current_exe()?).arg("fault-server").arg(&key))?;
        Ok(Self {
            address: process.line()?,
            credentials: Credentials::from_key_file(&key)?,
            process,
        })
    }

    /// A pipe to `service`, on a connection of its own.
    pub async fn connect(&self, service: &str, config: Config) -> Result<Pipe> {
        self.open(&self.client(config)?, service).await
    }

    pub fn client(&self, config: Config) -> Result<Endpoint> {
        Ok(Endpoint::with_config(self.credentials.clone(), config)?)
    }

    pub async fn open(&self, client: &Endpoint, service: &str) -> Result<Pipe> {
        Ok(client.connect_service(&self.address, service).await?)
    }

    /// A `field` of its status in `/proc`, in MiB.
    pub fn memory(&self, field: &str) -> Result<u64> {
        Ok(helper::memory(self.process.id(), "status", field)? >> 20)
    }
}

/// Has `words` copies of `number` echoed on `pipe`.
pub async fn echo(pipe: &mut Pipe, number: u32, words: usize) -> Result<()> {
    let message = Message::new().with_tensor("x", Tensor::from(vec![number; words]));
    pipe.send(message.clone()).await?;
    ensure!(pipe.recv().await? == Some(message), "client {number} got another echo");
    Ok(())
}

/// The process's own work.
#[tokio::main(flavor = "current_thread")]
pub async fn serve(key: &Path) -> Result<()> {
    helper::exit_with_parent();
    let endpoint = Endpoint::new(Credentials::from_key_file(key)?)?;
    let mut echoed = endpoint.listen("127.0.0.1:0").await?;
    let mut unread = endpoint.listen_service(echoed.local_addr(), UNREAD).await?;
    println!("{}", echoed.local_addr());
    let mut kept = Vec::new();
    loop {
        tokio::select! {
            pipe = unread.accept() => kept.push(pipe?),
            pipe = echoed.accept() => {
                let (send, recv) = pipe?.split();
                tokio::spawn(recv.forward(send));
            }
        }
    }
}
