//! The flags that name a store's servers.

use std::path::PathBuf;

use tensorduct::{Address, Hosts, Result, kv::Client};

use crate::common::{Node, as_client};

/// The servers of a store. A command adds its other ways to the group `place`, of which one is needed.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("place").required(true))]
pub(crate) struct Store {
    /// The servers, in the order of their ids
    #[arg(long, value_name = "ADDR,...", value_delimiter = ',', group = "place")]
    connect: Vec<Address>,
    /// A host file that lists the servers
    #[arg(long, value_name = "FILE", group = "place")]
    hosts: Option<PathBuf>,
    #[command(flatten)]
    node: Node,
}

impl Store {
    pub(super) async fn with<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let hosts = self.hosts.as_ref().map(Hosts::load).transpose()?;
        let listed = hosts.as_ref().map_or(&self.connect[..], Hosts::servers);
        let servers =
            listed.iter().map(|address| self.node.server(address)).collect::<Result<Vec<_>>>()?;
        let endpoint = self.node.endpoint()?;
        as_client(&endpoint, async {
            let kv = Client::connect_unranked(&endpoint, servers).await?;
            let done = work(&kv).await?;
            kv.close().await?;
            Ok(done)
        })
        .await
    }
}
