//! `tensorduct group`: times collective operations, or serves as a witness.

mod bench;
mod values;

use tensorduct::{
    Address, Result,
    group::{Group, GroupConfig},
};

use crate::common::{Node, Serving};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Time a collective operation; run it once for each rank, under any launcher
    Bench(bench::Args),
    /// Vote on who is a member of an elastic group, and hold no data
    Witness(WitnessArgs),
}

#[derive(clap::Args)]
pub(crate) struct WitnessArgs {
    #[command(flatten)]
    serving: Serving,
    /// The address of a member; repeat it for more. None is needed if the members meet here
    #[arg(long, value_name = "HOST:PORT")]
    meet: Vec<Address>,
    /// The group's name
    #[arg(long, default_value = "", hide_default_value = true)]
    name: String,
    #[command(flatten)]
    node: Node,
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Bench(args) => bench::run(args).await,
        Command::Witness(args) => witness(args).await,
    }
}

async fn witness(WitnessArgs { serving, meet, name, node }: WitnessArgs) -> Result<()> {
    let endpoint = node.endpoint()?;
    let meet = meet.iter().map(|address| node.server(address)).collect::<Result<Vec<_>>>()?;
    // It binds the port, so that its address can be printed before anyone has come.
    let port = endpoint.listen_service(&serving.listen, "tensorduct.witness").await?;
    let stop = serving.announce(port.local_addr())?;
    let result = tokio::select! {
        result = Group::witness(&endpoint, port.local_addr(), meet, GroupConfig::new(1).name(name)) => result,
        () = stop => Ok(()),
    };
    endpoint.shutdown().await;
    result
}
