//! The roles that feed the trainers.

use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use tensorduct::{
    DType, Endpoint,
    graph::{Domain, Sampler, Sender, Store, StoreServer, StoreSpec},
    kv::{Client, Init, Rule, Server, ServerConfig, TableSpec},
};

use crate::{
    Args, Result, STARTUP,
    data::{Data, MASKS, members},
};

pub(crate) const FEATURES: &str = "sage.features";
pub(crate) const WEIGHTS: [&str; 2] = ["sage.layer0", "sage.layer1"];

const HIDDEN: usize = 64;
const BATCH: usize = 64;
const FANOUTS: [usize; 2] = [10, 10];
const LEARNING_RATE: f64 = 0.01;

pub(crate) async fn kv(endpoint: &Endpoint, args: &Args) -> Result {
    let server = Server::serve(endpoint, &args.listen, ServerConfig::new(args.workers)).await?;
    println!("listening on {}", server.local_addr());
    tokio::signal::ctrl_c().await?;
    Ok(server.shutdown().await?)
}

/// The graph is published last, so whoever has a subgraph finds the tables too.
pub(crate) async fn store(endpoint: &Endpoint, args: &Args) -> Result {
    let data = args.data.as_deref().map_or_else(|| Data::generate(args.seed), Data::load)?;
    let widths = [data.features.shape()[1], HIDDEN, data.classes()?];

    let kv = Client::connect_unranked(endpoint, &args.kv).await?;
    for table in kv.tables().await? {
        // What an earlier run left on these servers.
        if table.name() == FEATURES || WEIGHTS.contains(&table.name()) {
            kv.delete(table.name()).await?;
        }
    }
    kv.create(TableSpec::from_tensor(FEATURES, data.features)).await?;
    for (layer, name) in WEIGHTS.into_iter().enumerate() {
        let (inputs, outputs) = (widths[layer], widths[layer + 1]);
        // Glorot's bound, with the gain for ReLU.
        let high = (12.0 / (inputs + outputs) as f64).sqrt();
        let init =
            Init::Uniform { low: -high, high, seed: args.seed.rotate_left(1) ^ layer as u64 };
        let spec = TableSpec::new(name, DType::F32, &[2 * inputs + 1, outputs]);
        kv.create(spec.init(init).rule(Rule::adam(LEARNING_RATE))).await?;
    }
    kv.close().await?;

    let mut spec = StoreSpec::new(&args.store, data.graph, args.workers).with_feature(
        Domain::Node,
        "label",
        data.labels,
    );
    for (name, mask) in MASKS.into_iter().zip(data.masks) {
        spec = spec.with_feature(Domain::Node, name, mask);
    }
    Ok(StoreServer::publish(spec).await?.wait().await?)
}

/// Epoch 0 carries the validation set and then the test set to trainer 0. Training starts at 1.
pub(crate) async fn sampler(endpoint: &Endpoint, args: &Args) -> Result {
    let mut sender = Sender::connect(endpoint, args.rank, (0..).zip(&args.trainers)).await?;
    let store = Store::attach(&args.store, STARTUP).await?;
    let labels = store.feature(Domain::Node, "label").await?;
    let nodes = async |mask| members(&store.feature(Domain::Node, mask).await?.to_tensor()?);
    let cut = |sampler: &mut Sampler, seeds: &[i64]| -> Result<_> {
        Ok(sampler.sample(seeds)?.with_feature("label", labels.read_rows(seeds)?))
    };

    if args.rank == 0 {
        let mut whole = Sampler::new(store.graph(), &[Sampler::ALL; 2], 0).keep_nodes(true);
        for mask in &MASKS[1..] {
            sender.send(0, &cut(&mut whole, &nodes(mask).await?)?).await?;
        }
    }
    sender.end_epoch().await?;

    let seed = args.seed.rotate_left(32) ^ u64::from(args.rank);
    let mut sampler = Sampler::new(store.graph(), &FANOUTS, seed).keep_nodes(true);
    // Every sampler shuffles alike, and takes its turn at the batches.
    let (mut order, mut rng) = (nodes(MASKS[0]).await?, StdRng::seed_from_u64(args.seed));
    for _ in 0..args.epochs {
        order.shuffle(&mut rng);
        for (turn, seeds) in
            order.chunks(BATCH).skip(args.rank as usize).step_by(args.workers as usize).enumerate()
        {
            let trainer = (args.rank + turn as u32) % args.trainers.len() as u32;
            sender.send(trainer, &cut(&mut sampler, seeds)?).await?;
        }
        sender.end_epoch().await?;
    }
    Ok(sender.close().await?)
}
