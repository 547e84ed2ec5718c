//! What a KV server does for each call.

use std::sync::Arc;

use tokio::sync::OwnedRwLockReadGuard;

use super::{
    column::Column,
    config::Access,
    heavy::{cost, heavy},
    keys::ABSENT,
    pull::{gather, locate},
    sessions,
    shard::Shard,
    snapshots::Snapshots,
    state::State,
};
use crate::{
    Error, ErrorKind, Result, Tensor,
    barrier::Arrival,
    kv::{
        protocol::{
            Addressed, Barrier, Busy, Commit, Contains, CountRows, Create, Delete, DeleteSnapshot,
            Describe, Finish, ListIds, ListSnapshots, Pass, Pull, ReadManifest, ReadSettings,
            Restore, Save, ShardInfo, Share, Shutdown, TableRef, WriteShards, check_batch,
        },
        snapshot::Format,
    },
    rpc::{Context, Inputs, Outputs, Router},
    sync::{blocking, bounded},
    telemetry::catalog::KV_ROWS,
};

/// How many slots one call for a keyed table's ids looks at.
const SLOTS_IN_A_LISTING: usize = 1 << 18;

pub(super) fn router(state: Arc<State>) -> Router<State> {
    let requests = state.request_memory.clone();
    let replies = state.row_memory.clone();
    Router::sharing(state)
        .queue_within(requests, replies)
        // Calls wait for memory, so none is refused for its size. Each client holds one open.
        .max_bytes(u64::MAX)
        .max_calls(1 << 16)
        .streaming(sessions::serve)
        .streaming(restore)
        .method(create)
        .method(describe)
        .method(pull)
        .method(contains)
        .method(list_ids)
        .method(count_rows)
        .method(|context, call: Addressed<ReadSettings>| async move {
            let (shard, _) = read(&context, call, |request| &request.table).await?;
            Ok(shard.settings.clone())
        })
        .method(barrier)
        .method(share)
        .method(|context, call: Addressed<Delete>| async move {
            let name = call.request.table.name.clone();
            let delete = admit(&context, call, Access::Admin, Some(&name)).await?;
            context.state().tables.delete(delete).await;
            Ok(())
        })
        .method(|context, call: Addressed<Busy>| async move {
            admit(&context, call, Access::Read, None).await?;
            let State { request_memory, row_memory, tables, .. } = &**context.state();
            Ok(request_memory.has_waiters() || row_memory.has_waiters() || tables.is_saving())
        })
        .method(|context, call: Addressed<Save>| {
            on_snapshots(context, call, |all, Save { name, stage }| all.do_stage(&name, stage))
        })
        .method(|context, call: Addressed<WriteShards>| {
            on_snapshots(context, call, |all, WriteShards { name, version, tables }| {
                all.write(&name, version, Format::CHECKSUMMED, &tables)
            })
        })
        .method(|context, call: Addressed<Commit>| {
            on_snapshots(context, call, |all, Commit { name, manifest, sources }| {
                all.keep_common(&name, manifest.version, &sources);
                all.commit(&name, manifest)
            })
        })
        .method(|context, call: Addressed<Finish>| {
            on_snapshots(context, call, |all, Finish { name, manifest, sources }| {
                all.keep_common(&name, manifest.version, &sources);
                all.finish(&name, &manifest)
            })
        })
        .method(|context, call: Addressed<ReadManifest>| {
            on_snapshots(context, call, |all, ReadManifest { name, version }| {
                all.manifest(&name, version)
            })
        })
        .method(|context, call: Addressed<ListSnapshots>| {
            on_snapshots(context, call, |all, _| all.directory()?.list())
        })
        .method(|context, call: Addressed<DeleteSnapshot>| {
            on_snapshots(context, call, |all, DeleteSnapshot { name, version }| {
                all.delete(&name, version)
            })
        })
        .method(|context, call: Addressed<Shutdown>| async move {
            admit(&context, call, Access::Admin, None).await?;
            if !context.state().tables.config.allow_shutdown {
                return Err(Error::new(
                    ErrorKind::PermissionDenied,
                    "this server does not let clients shut it down",
                ));
            }
            context.state().asked_to_stop.cancel();
            Ok(())
        })
}

/// Checks who is calling whom, and waits for the caller's earlier pushes.
async fn admit<T>(
    context: &Context<State>,
    call: Addressed<T>,
    access: Access,
    table: Option<&str>,
) -> Result<T> {
    let state = context.state();
    state.tables.config.permit(context.peer().identity(), access, table)?;
    state.check_incarnation(call.incarnation)?;
    state.sessions.wait_for(call.client, call.after).await?;
    Ok(call.request)
}

/// Does an administrator's `work` on the snapshots, on a thread for blocking.
async fn on_snapshots<T: Send + 'static, R: Send + 'static>(
    context: Context<State>,
    call: Addressed<T>,
    work: fn(&Snapshots, T) -> Result<R>,
) -> Result<R> {
    let request = admit(&context, call, Access::Admin, None).await?;
    let snapshots = context.state().snapshots.clone();
    blocking(move || work(&snapshots, request)).await
}

async fn create(context: Context<State>, call: Addressed<Create>) -> Result<(ShardInfo, bool)> {
    let name = call.request.definition.name.clone();
    let create = admit(&context, call, Access::Admin, Some(&name)).await?;
    let (entry, new) = context.state().tables.create(create).await?;
    Ok((entry.describe(), new))
}

async fn describe(context: Context<State>, call: Addressed<Describe>) -> Result<Vec<ShardInfo>> {
    let name = call.request.name.clone();
    admit(&context, call, Access::Read, name.as_deref()).await?;
    let (tables, who) = (&context.state().tables, context.peer().identity());
    let mut shards = tables.describe(name.as_deref());
    shards.retain(|shard| {
        tables.config.permit(who, Access::Read, Some(&shard.definition.name)).is_ok()
    });
    Ok(shards)
}

async fn pull(context: Context<State>, call: Addressed<Pull>) -> Result<Tensor> {
    let name = call.request.table.name.clone();
    let Pull { table, rows, encoding, peek } =
        admit(&context, call, Access::Read, Some(&name)).await?;
    // A client can read any encoding in place of one that this version lacks.
    let encoding = crate::Encoding::from_code(encoding).unwrap_or_default();
    let tables = &context.state().tables;
    let bytes = check_batch(&tables.get(&table)?.spec, rows.len())?;
    context.reserve_reply(bytes as u64).await;
    // Those who may only read get the same values, and use up no memory.
    let may_write = || tables.config.permit(context.peer().identity(), Access::Write, Some(&name));
    let entry = tables.get(&table)?;
    let makes = entry.info.definition.is_keyed() && !peek && may_write().is_ok();
    let count = rows.len() as u64;
    let gathered = gather(locate(&entry, rows, makes).await?, encoding).await?;
    KV_ROWS.with(&[("operation", "pull")]).add(count);
    Ok(gathered)
}

/// Admits a call that reads one table, and returns that table's shard.
async fn read<T>(
    context: &Context<State>,
    call: Addressed<T>,
    table_of: fn(&T) -> &TableRef,
) -> Result<(OwnedRwLockReadGuard<Shard>, T)> {
    let table = table_of(&call.request).clone();
    let request = admit(context, call, Access::Read, Some(&table.name)).await?;
    let shard = context.state().tables.get(&table)?.shard.clone();
    Ok((shard.read_owned().await, request))
}

async fn contains(context: Context<State>, call: Addressed<Contains>) -> Result<Tensor> {
    let (shard, Contains { ids, .. }) = read(&context, call, |request| &request.table).await?;
    heavy(cost(ids.len(), 0), move || {
        let slots = shard.keys()?.find(ids.as_slice()?);
        Ok(Vec::from_iter(slots.into_iter().map(|slot| slot != ABSENT)).into())
    })
    .await
}

async fn list_ids(
    context: Context<State>,
    call: Addressed<ListIds>,
) -> Result<(Tensor, Option<usize>)> {
    let (shard, ListIds { from, .. }) = read(&context, call, |request| &request.table).await?;
    let keys = shard.keys()?;
    let end = from.saturating_add(SLOTS_IN_A_LISTING).min(keys.len());
    let ids = Vec::from_iter(keys.live(from..end, keys.now()).map(|slot| keys.id(slot)));
    Ok((ids.into(), (end < keys.len()).then_some(end)))
}

async fn count_rows(context: Context<State>, call: Addressed<CountRows>) -> Result<u64> {
    let (shard, _) = read(&context, call, |request| &request.table).await?;
    heavy(shard.keys()?.len() * size_of::<i64>(), move || Ok(shard.keys()?.num_rows() as u64)).await
}

async fn barrier(context: Context<State>, call: Addressed<Barrier>) -> Result<()> {
    let (state, client) = (context.state(), call.client);
    let Barrier { ranks, timeout, fault, number } =
        admit(&context, call, Access::Write, None).await?;
    let rank = state.sessions.rank_of(client)?;
    let arrival = Arrival { rank, among: ranks, number, timeout: bounded(timeout), fault };
    state.sessions.members.arrive(arrival).await
}

async fn share(context: Context<State>, call: Addressed<Share>) -> Result<Pass> {
    let (state, name) = (context.state(), call.request.table.name.clone());
    state.tables.config.permit(context.peer().identity(), Access::Read, Some(&name))?;
    let Share { table } = admit(&context, call, Access::Write, Some(&name)).await?;
    match state.tables.get(&table)?.shard.read().await.values() {
        Column::Shared(segment) => state.sharing.issue(segment.clone()),
        _ => Err(Error::invalid(format!("table {name:?} was not created as shared"))),
    }
}

async fn restore(
    context: Context<State>,
    call: Addressed<Restore>,
    mut inputs: Inputs<()>,
    outputs: Outputs<()>,
) -> Result<()> {
    let state = context.state().clone();
    let load = |all: &Snapshots, Restore { name, manifest, rows }| all.load(&name, manifest, rows);
    let loaded = on_snapshots(context, call, load).await?;
    outputs.send(()).await?;
    if inputs.recv().await?.is_some() {
        let _turn = state.tables.building.lock().await;
        state.snapshots.install(loaded);
    }
    Ok(())
}
