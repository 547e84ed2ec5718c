//! Real processes under a seeded schedule of kills, freezes, restarts and partitions.
//!
//! There are two of each role. The first of each is never killed, so that its memory, tasks and
//! descriptors can be watched for the whole run. All traffic but the group's crosses a `relay` on
//! loopback.

mod group;
mod ledger;
mod plan;
mod relay;
pub mod roles;
mod transfers;
mod waits;

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rustix::process::{Pid, Signal, kill_process};
use tensorduct::graph::{Graph, StoreServer, StoreSpec};
use tensorduct::{ClusterKey, Credentials, Endpoint, kv};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use ledger::Ledger;
use plan::{Kind, Plan};
use relay::Relay;
use waits::{LONGEST_FAULT, Report};

/// Long enough for every role to recover from the last fault.
const CALM: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// Seeds the schedule of faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// How long the faults go on
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = clap::value_parser!(u64).range(10..=86_400))]
    seconds: u64,
    /// A Python that has this package and NumPy. Without it, there are no Python processes
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

struct Node {
    plan: Plan,
    python: Option<PathBuf>,
    child: Option<Child>,
    /// Where it listens, once it has started, behind the relay that others use.
    server: Option<(SocketAddr, Relay)>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: &Options) -> Result<()> {
    let (scratch, rng) = (tempfile::tempdir()?, &mut StdRng::seed_from_u64(options.seed));
    let (key, store) = (scratch.path().join("cluster.key"), format!("soak-{}", std::process::id()));
    ClusterKey::generate()?.save(&key)?;
    let ends =
        [(); 2].map(|()| Vec::from_iter((0..200_000).map(|_| rng.random_range(0..roles::NODES))));
    let _store = StoreServer::publish(StoreSpec::new(
        &store,
        Graph::from_edges(roles::NODES as usize, &ends[0], &ends[1])?,
        2,
    ))
    .await?;

    let ledger = Arc::new(Mutex::new(Ledger::default()));
    let mut plan = Plan {
        kind: Kind::Server,
        rank: 0,
        life: 0,
        key,
        store,
        began: SystemTime::now(),
        cells: 2000 * (options.seconds as usize + 120),
        listen: ([127, 0, 0, 1], 0).into(),
        servers: Vec::new(),
        trainers: Vec::new(),
        mirrors: Vec::new(),
        members: free_addresses(if options.python.is_some() { 4 } else { 2 })?,
        scratch: scratch.path().to_owned(),
    };
    let mut kinds = vec![Kind::Member];
    kinds.extend([
        Kind::Server,
        Kind::Trainer,
        Kind::Sampler,
        Kind::Caller,
        Kind::Mirror,
        Kind::Publisher,
    ]);
    if options.python.is_some() {
        kinds.push(Kind::Python);
    }
    let mut nodes = Vec::new();
    for kind in kinds {
        let mut fronts = Vec::new();
        for rank in 0..2 {
            let listen = match kind {
                Kind::Member => plan.members[rank as usize],
                Kind::Python => plan.members[2 + rank as usize],
                _ => plan.listen,
            };
            let plan = Plan { kind, rank, listen, ..plan.clone() };
            let mut node = Node { plan, python: options.python.clone(), child: None, server: None };
            node.start(&ledger).await?;
            fronts.extend(node.server.as_ref().map(|(_, relay)| relay.front));
            nodes.push(node);
        }
        match kind {
            Kind::Server => plan.servers = fronts,
            Kind::Trainer => plan.trainers = fronts,
            Kind::Mirror => plan.mirrors = fronts,
            _ => {}
        }
    }

    let start = async {
        while !ledger.lock().expect("no reader panics").end_start() {
            sleep(CALM / 100).await;
        }
    };
    if timeout(CALM * 6, start).await.is_err() {
        ledger.lock().expect("no reader panics").print_history();
        bail!("the group did not meet");
    }
    sleep(CALM).await;
    let (mut faults, end) =
        (BTreeMap::<_, u32>::new(), Instant::now() + Duration::from_secs(options.seconds));
    // Drawn alike whatever happens, so that a seed always gives the same schedule.
    while Instant::now() < end {
        let place = rng.random_range(0..nodes.len());
        let node = &mut nodes[place];
        let [length, pause] = [100..LONGEST_FAULT.as_millis() as u64, 200..2500]
            .map(|millis| Duration::from_millis(rng.random_range(millis)));
        let fault = match (rng.random_range(0..3), &node.server) {
            (0, _) if node.plan.rank == 1 => {
                node.audit(&ledger).await?;
                node.child.take().context("it runs")?.kill().await?;
                sleep(length / 2).await;
                node.plan.life += 1;
                node.start(&ledger).await?;
                "kills and restarts"
            }
            (0 | 1, Some((_, relay))) => {
                relay.cut(
                    [[true, true], [true, false], [false, true]][length.as_millis() as usize % 3],
                );
                sleep(length).await;
                relay.cut([false; 2]);
                "partitions"
            }
            _ => {
                node.signal(Signal::STOP)?;
                sleep(length).await;
                node.signal(Signal::CONT)?;
                "freezes"
            }
        };
        ledger
            .lock()
            .expect("no reader panics")
            .note(format!("end of {length:?} of {fault} for {}", node.plan.name()));
        *faults.entry(fault).or_default() += 1;
        sleep(pause).await;
        for node in &mut nodes {
            if let Some(status) = node.child.as_mut().context("it runs")?.try_wait()? {
                bail!("{} ended by itself ({status})", node.plan.name());
            }
        }
    }
    sleep(CALM).await;
    for node in &nodes {
        node.audit(&ledger).await?;
    }
    println!("Seed {}, {} s: {faults:?}\n", options.seed, options.seconds);
    ledger.lock().expect("no reader panics").conclude(CALM / 3)
}

/// The members of a group must know each other's addresses before they start. The ports are below those
/// that Linux picks for clients, so that no other role takes one while its member is not running.
fn free_addresses(count: usize) -> Result<Vec<SocketAddr>> {
    let candidates = (rand::random_range(20_000..30_000)..32_768)
        .map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let free = Vec::from_iter(candidates.filter(|at| UdpSocket::bind(at).is_ok()).take(count));
    ensure!(free.len() == count, "there are no {count} free UDP ports on loopback");
    Ok(free)
}

impl Node {
    async fn start(&mut self, ledger: &Arc<Mutex<Ledger>>) -> Result<()> {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("python/soak_role.py");
        let (program, role) = match (self.plan.kind, &self.python) {
            (Kind::Python, Some(python)) => (python.clone(), script),
            _ => (std::env::current_exe()?, "soak-role".into()),
        };
        let mut command = Command::new(program);
        command
            .arg(role)
            .arg(serde_json::to_string(&self.plan)?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let child = self.child.insert(command.kill_on_drop(true).spawn()?);
        let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        if matches!(self.plan.kind, Kind::Server | Kind::Trainer | Kind::Mirror) {
            let line = timeout(CALM, lines.next_line()).await??;
            self.plan.listen =
                line.with_context(|| format!("{} did not start", self.plan.name()))?.parse()?;
            if self.server.is_none() {
                self.server = Some((self.plan.listen, Relay::start(self.plan.listen).await?));
            }
        }
        let (ledger, plan) = (ledger.clone(), self.plan.clone());
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                // A kill can cut the last line short.
                if let Ok(report) = serde_json::from_str::<Report>(&line) {
                    ledger.lock().expect("no reader panics").record(&plan, report);
                }
            }
        });
        Ok(())
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        let id = self.child.as_ref().and_then(Child::id).context("it runs")?;
        Ok(kill_process(Pid::from_raw(id.try_into()?).context("a child has an id")?, signal)?)
    }

    /// Holds a server's table against every outcome that was reported before it is read.
    async fn audit(&self, ledger: &Mutex<Ledger>) -> Result<()> {
        let (Kind::Server, Some((address, _))) = (self.plan.kind, &self.server) else {
            return Ok(());
        };
        let adds =
            ledger.lock().expect("no reader panics").take_adds(self.plan.rank, self.plan.life);
        let endpoint = Endpoint::new(Credentials::from_key_file(&self.plan.key)?)?;
        let table = kv::Client::connect_unranked(&endpoint, [address])
            .await?
            .table(roles::ADDS)
            .await?
            .peek(&Vec::from_iter(0..self.plan.cells as i64))
            .await?;
        let cells = table.as_slice::<u8>()?;
        ensure!(cells.iter().all(|&cell| cell <= 1), "{} applied an add twice", self.plan.name());
        for (cell, applied) in adds {
            let (found, name) = (cells[cell], self.plan.name());
            ensure!(
                found == u8::from(applied),
                "{name} has {found} in cell {cell}, whose add was reported as applied: {applied}"
            );
        }
        Ok(())
    }
}
