//! A member of the soak's elastic group. `python/soak_role.py` takes the same steps.

use anyhow::Result;
use tensorduct::group::{Group, GroupConfig, ReduceOp};
use tensorduct::{Endpoint, TensorMut};
use tokio::time::sleep;

use super::plan::Plan;
use super::waits::{LIMIT, LONGEST_FAULT, Report, TICK, say, wait};

/// Enough for several chunks.
const ELEMENTS: usize = 50_000;

pub async fn take_part(endpoint: &Endpoint, plan: &Plan) -> Result<()> {
    let timeout = LONGEST_FAULT * 4;
    // A member without a quorum waits three liveness timeouts after the one that shows it.
    let deadline = timeout + LIMIT * 4;
    let config = GroupConfig::new(plan.members.len() as u32).elastic(true);
    let config = config.timeout(timeout).join_timeout(timeout);
    // The sum of all that was ever reduced. `sync_checked` fails if the members differ in it.
    let mut total = TensorMut::from_vec(&[1], vec![0_i64])?;
    loop {
        let join = Group::join(endpoint, plan.listen, &plan.members, config.clone());
        let Ok(group) = wait("group connect", timeout, join).await else { continue };
        while group.is_open() {
            sleep(TICK).await;
            let sync = group.sync_checked([("total", &mut total)]);
            let (Ok(_), Some(rank)) = (wait("sync", deadline, sync).await, group.rank()) else {
                continue;
            };
            let mut bits = TensorMut::from_vec(&[ELEMENTS], vec![1_i64 << rank; ELEMENTS])?;
            let reduce = group.all_reduce(&mut bits, ReduceOp::Sum);
            let Ok(outcome) = wait("all-reduce", deadline, reduce).await else { continue };
            let expected: i64 = outcome.contributors().iter().map(|rank| 1 << rank).sum();
            if bits.as_mut_slice::<i64>()?.iter().any(|&sum| sum != expected) {
                say(&Report::Fault("an all-reduce is not the sum of its contributors".into()));
            }
            total.as_mut_slice::<i64>()?[0] += expected;
        }
    }
}
