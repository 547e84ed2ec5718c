//! A client's stream of steps, which are applied in order and exactly once.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::{
    config::Access,
    heavy::heavy,
    ledgers::{Ledger, Open},
    state::State,
};
use crate::{
    Error, ErrorKind, Identity, Result,
    budget::Share,
    kv::protocol::{Answer, REVISION, Session, Step, Update},
    rpc::{Context, Inputs, Outputs, SMALL_BYTES},
    sync::lock,
    telemetry::catalog::KV_ROWS,
};

pub(super) async fn serve(
    context: Context<State>,
    session: Session,
    mut inputs: Inputs<Step>,
    outputs: Outputs<Answer>,
) -> Result<()> {
    let state = context.state();
    let who = context.peer().identity();
    let Session { client, rank, incarnation, settled } = session;
    let access = if rank.is_some() { Access::Write } else { Access::Read };
    state.tables.config.permit(who, access, None)?;
    incarnation.map_or(Ok(()), |incarnation| state.check_incarnation(incarnation))?;
    let membership = match rank {
        Some(rank) => Some(state.sessions.claim(rank, client, inputs.watch()).await?),
        None => None,
    };
    let Open(ledger) = &state.sessions.open(client, incarnation.is_some());
    let remembered = lock(&ledger.standing).remembered;
    lock(&ledger.standing).rank = rank;
    {
        let _turn = ledger.failures.lock().await;
        ledger.applied.set(settled.max(ledger.applied.get()));
    }
    outputs
        .send(Answer::Welcome { incarnation: state.incarnation, remembered, revision: REVISION })
        .await?;

    // The next step arrives while this one is applied.
    let (arrived, mut steps) = mpsc::channel(1);
    let receiving = async {
        while let Ok(place) = arrived.reserve().await {
            let next = next_step(state, &mut inputs).await;
            let was_last = !matches!(next, Ok((Some(_), _)));
            place.send(next);
            if was_last {
                break;
            }
        }
        std::future::pending().await
    };
    let applying = async {
        loop {
            let (step, room) = tokio::select! {
                biased;
                () = state.closing.cancelled() => return Err(Error::new(ErrorKind::Closed, "the KV server has shut down")),
                Some(next) = steps.recv() => next?,
            };
            let Some(step) = step else { return Ok(()) };
            lock(&ledger.standing).remembered = true;
            let number = step.number;
            let error = apply(state, who, ledger, step, room).await?;
            outputs.send(Answer::Done { number, error }).await?;
        }
    };
    tokio::select! { biased; never = receiving => never, result = applying => result? }
    state.sessions.close(client);
    if let Some(membership) = membership {
        membership.leave();
    }
    Ok(())
}

/// Receives the next step once there is memory for it.
async fn next_step(
    state: &State,
    inputs: &mut Inputs<Step>,
) -> Result<(Option<Step>, Option<Share>)> {
    let size = inputs.next_size().await?;
    let room = if size > SMALL_BYTES { Some(state.row_memory.take(size).await) } else { None };
    Ok((inputs.recv().await?, room))
}

/// Returns the step's own failure, or an error if the stream cannot go on. `room` is held until the
/// push has been dropped.
async fn apply(
    state: &State,
    who: &Identity,
    ledger: &Arc<Ledger>,
    step: Step,
    room: Option<Share>,
) -> Result<Option<Error>> {
    let Step { number, settled, .. } = step;
    let update = step.into_update()?;
    let mut failures = ledger.failures.clone().lock_owned().await;
    // The client has heard of these.
    while failures.first_key_value().is_some_and(|(&first, _)| first <= settled) {
        failures.pop_first();
    }
    let last = ledger.applied.get();
    if number <= last {
        return Ok(failures.get(&number).cloned());
    }
    if number != last + 1 {
        return Err(Error::protocol(format!("step {number} follows step {last}")));
    }
    let find = |update: &Update| {
        state.tables.config.permit(who, Access::Write, Some(&update.table().name))?;
        state.tables.get(update.table())
    };
    let (cost, target) = match update.map(|update| find(&update).map(|entry| (entry, update))) {
        Some(Ok((entry, update))) => {
            let shard = entry.lock_to_change().await;
            (
                entry.cost_of(&update).saturating_add(shard.search_cost()),
                Ok(Some((entry, shard, update))),
            )
        }
        Some(Err(error)) => (0, Err(error)),
        None => (0, Ok(None)),
    };
    // Applying and recording are one piece of work, which a cancelled stream cannot split.
    let ledger = ledger.clone();
    heavy(cost, move || {
        let result = target.and_then(|target| {
            let Some((entry, mut shard, update)) = target else { return Ok(()) };
            let push = match update {
                Update::Push(push) => push,
                Update::Change(change) => return shard.change(change.setting),
            };
            entry.check_finite(&push.rows)?;
            shard.push(&push.ids, &push.rows)?;
            KV_ROWS.with(&[("operation", "push")]).add(push.ids.len() as u64);
            Ok(())
        });
        drop(room);
        if let Err(error) = &result {
            failures.insert(number, error.clone());
        }
        ledger.applied.set(number);
        Ok(result.err())
    })
    .await
}
