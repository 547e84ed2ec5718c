//! Members train in a group. All that finish a step must have the same state, the same contributors
//! and the right sum.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::Duration,
};

use futures::future::join_all;
use tensorduct::{
    Encoding, Endpoint, ErrorKind, Result, Tensor, TensorMut,
    group::{Group, GroupConfig, Outcome, ReduceOp},
};
use tokio::time::sleep;

use super::world::{HOSTS, World, address, ip};

const STEPS: u64 = 8;

/// How often a process that is evicted joins again.
const REJOINS: usize = 3;

struct Job<'a> {
    world: &'a World,
    config: GroupConfig,
    meet: Vec<u8>,
    /// The elements of each step's sum.
    lens: Vec<usize>,
    tickets: Cell<u64>,
    /// What the first member to finish each part of a step saw, by its state then and the part.
    history: RefCell<BTreeMap<(u64, u64, &'static str), Seen>>,
}

/// The state's digest, and the contributors or the kind of the error.
type Seen = (u64, Result<Vec<u32>, ErrorKind>);

/// What a newcomer is given: which founding this is, the step, and a digest of all results so far.
struct State(TensorMut);

pub(super) async fn play(world: &World) {
    let is_elastic = !world.one_in(5);
    let has_witness = is_elastic && world.one_in(4);
    let size = HOSTS - u8::from(has_witness) - world.pick(&[0, 0, 1]);
    let mut config = GroupConfig::new(size.into()).elastic(is_elastic);
    if world.harsh {
        let timeout = Duration::from_millis(world.pick(&[1500, 100_000, 100_000]));
        config = config.timeout(timeout).join_timeout(Duration::from_secs(100));
        config = config.min_size(world.pick(&[1, 1, 2]));
    }
    let job = Job {
        world,
        config,
        meet: world.pick(&[&[1][..], &[1, 2], &[1, 2, 3, 4]]).to_vec(),
        lens: (0..STEPS).map(|_| world.pick(&[0, 1, 500, 500, 40_000])).collect(),
        tickets: Cell::new(0),
        history: RefCell::default(),
    };
    // In a harsh schedule, a spare process may come when the others have begun.
    let processes = if world.harsh { HOSTS - u8::from(has_witness) } else { size };
    let job = &job;
    let members = join_all((1..=processes).map(async |host| {
        if host > size {
            sleep(world.time_up_to(10_000)).await;
        }
        world.run_on(host, async |endpoint| job.work(&endpoint, host).await).await;
    }));
    let witness = async {
        if has_witness {
            world.run_on(HOSTS, async |endpoint| job.witness(&endpoint).await).await;
        }
    };
    tokio::join!(biased; members, witness, cut_links(world));
}

/// Splits the network, or breaks single directions of it.
async fn cut_links(world: &World) {
    if !world.harsh || world.one_in(2) {
        return;
    }
    sleep(world.time_up_to(10_000)).await;
    let sides = world.below(1 << HOSTS);
    let is_split = world.one_in(2);
    let mut cuts = Vec::new();
    for (from, to) in (1..=HOSTS).flat_map(|from| (1..=HOSTS).map(move |to| (from, to))) {
        let is_across = (sides >> (from - 1) ^ sides >> (to - 1)) & 1 == 1;
        if from != to && if is_split { is_across } else { world.one_in(8) } {
            cuts.push((ip(from), ip(to)));
        }
    }
    cuts.iter().for_each(|&(from, to)| world.network.set_cut(from, to, true));
    sleep(Duration::from_secs(world.pick(&[5, 21, 40, 150]))).await;
    cuts.iter().for_each(|&(from, to)| world.network.set_cut(from, to, false));
}

impl Job<'_> {
    async fn witness(&self, endpoint: &Endpoint) {
        let meet = self.meet.iter().map(|&host| address(host));
        let serving = Group::witness(endpoint, address(HOSTS), meet, self.config.clone());
        // It cannot know of a group that was over before it came.
        if let Ok(result) = tokio::time::timeout(Duration::from_secs(400), serving).await {
            self.world.judge(result);
        }
    }

    async fn work(&self, endpoint: &Endpoint, host: u8) {
        for _ in 0..=REJOINS {
            let meet = self.meet.iter().map(|&host| address(host));
            let joined = Group::join(endpoint, address(host), meet, self.config.clone()).await;
            let Some(group) = self.world.judge(joined) else { return };
            let result = self.train(&group).await;
            let is_evicted = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Evicted);
            self.world.judge(result);
            if !is_evicted {
                return group.leave().await;
            }
        }
    }

    async fn train(&self, group: &Group) -> Result<()> {
        self.tickets.set(self.tickets.get() + 1);
        let mut state = State(TensorMut::from_vec(&[3], vec![self.tickets.get(), 0, 0])?);
        if group.rank().is_some() {
            group.all_reduce(&mut state.0, ReduceOp::Max).await?;
        }
        let lossy = group.with_encoding(Encoding::Int8);
        while state.step() < STEPS {
            let synced = match state.step() % 2 {
                0 => group.sync([("state", &mut state.0)]).await,
                _ => group.sync_checked([("state", &mut state.0)]).await,
            };
            self.record(group, &mut state, "sync", synced)?;
            let (rank, step) = (group.rank().expect("it has synced"), state.step());
            self.world.dawdle().await;

            let len = self.lens[step as usize];
            let mut total = TensorMut::from_vec(&[len], Vec::from_iter(input(rank, step, len)))?;
            let mut rounded = TensorMut::from_vec(&[2], vec![rank as f32, 0.3])?;
            let sum = group.all_reduce(&mut total, ReduceOp::Sum);
            let gather = group.all_gather(Tensor::from(vec![rank]));
            let mean = lossy.all_reduce(&mut rounded, ReduceOp::Mean);
            let (sum, gather, mean) =
                tokio::join!(biased; sum, self.world.maybe_cancel(gather), mean);
            if let Some(Ok(gathered)) = &gather {
                let ranks =
                    gathered.tensors().iter().map(|rank| rank.as_slice::<u32>().unwrap()[0]);
                assert!(ranks.eq(gathered.contributors().iter().copied()), "{gathered:?}");
            }
            let contributors = sum.as_ref().map_or(&[rank][..], Outcome::contributors).to_vec();
            let is_defined =
                sum.is_ok() || sum.as_ref().is_err_and(|error| error.kind() == ErrorKind::Evicted);
            assert!(!is_defined || is_sum(&mut total, &contributors, step), "the sum is wrong");
            self.record(group, &mut state, "sum", sum)?;
            if mean.is_ok() {
                state.mix(rounded.as_mut_slice::<f32>()?[0].to_bits().into());
            }
            self.record(group, &mut state, "mean", mean)?;
            state.words()[1] += 1;
            if self.world.harsh && self.world.one_in(30) {
                break;
            }
        }
        Ok(())
    }

    /// Compares an outcome with the other members', and passes on any error that ends the training.
    fn record(
        &self,
        group: &Group,
        state: &mut State,
        part: &'static str,
        outcome: Result<Outcome>,
    ) -> Result<()> {
        // An elastic group skips an operation that times out.
        let outcome = match outcome {
            Ok(outcome) => Ok(outcome.contributors().to_vec()),
            Err(error) if error.kind() == ErrorKind::TimedOut && group.is_open() => {
                assert!(self.world.harsh, "{error:?}");
                Err(error.kind())
            }
            Err(error) => {
                assert_ne!(error.kind(), ErrorKind::InvalidInput, "{error:?}");
                return Err(error);
            }
        };
        let [founding, step, digest] = *state.words();
        let seen = (digest, outcome);
        let mut history = self.history.borrow_mut();
        assert_eq!(
            *history.entry((founding, step, part)).or_insert(seen.clone()),
            seen,
            "{part} {step}"
        );
        seen.1.into_iter().flatten().for_each(|rank| state.mix(rank.into()));
        Ok(())
    }
}

impl State {
    fn words(&mut self) -> &mut [u64; 3] {
        self.0.as_mut_slice().unwrap().try_into().unwrap()
    }

    fn step(&mut self) -> u64 {
        self.words()[1]
    }

    fn mix(&mut self, value: u64) {
        let digest = &mut self.words()[2];
        *digest = (*digest ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
    }
}

fn input(rank: u32, step: u64, len: usize) -> impl Iterator<Item = u32> {
    (0..len as u32).map(move |index| (index + 1 + step as u32) << (4 * rank))
}

fn is_sum(total: &mut TensorMut, ranks: &[u32], step: u64) -> bool {
    let mut rest = total.as_mut_slice::<u32>().unwrap().to_vec();
    for &rank in ranks {
        let own = input(rank, step, rest.len());
        rest.iter_mut().zip(own).for_each(|(rest, own)| *rest = rest.wrapping_sub(own));
    }
    rest.iter().all(|&rest| rest == 0)
}
