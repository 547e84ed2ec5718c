//! What a KV server does for each call.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Access, State, column::Column, heavy, sessions, snapshots::Snapshot};
use crate::{
    Error, ErrorKind, Result, Tensor,
    kv::protocol::{
        Addressed, Barrier, Create, Delete, Describe, Pass, Pull, ReadManifest, Restore, Save,
        ShardInfo, Share, Shutdown,
    },
    rpc::{Context, Inputs, Outputs, Router},
    sync::blocking,
};

pub(super) fn router(state: Arc<State>) -> Router<State> {
    Router::sharing(state)
        // A whole shard may arrive in one call, and each client holds a call open.
        .max_bytes(64 << 30)
        .max_calls(1 << 16)
        .streaming(sessions::serve)
        .streaming(restore)
        .method(create)
        .method(describe)
        .method(pull)
        .method(barrier)
        .method(share)
        .method(|context, call: Addressed<Delete>| async move {
            let name = call.request.table.name.clone();
            let delete = admit(&context, call, Access::Admin, Some(&name)).await?;
            context.state().tables.delete(delete).await;
            Ok(())
        })
        .method(|context, call: Addressed<Save>| async move {
            let Save { name, stage } = admit(&context, call, Access::Admin, None).await?;
            let tables = context.state().tables.clone();
            blocking(move || Snapshot::named(&tables, &name)?.save(&tables, stage)).await
        })
        .method(|context, call: Addressed<ReadManifest>| async move {
            let ReadManifest { name } = admit(&context, call, Access::Admin, None).await?;
            let snapshot = Snapshot::named(&context.state().tables, &name)?;
            blocking(move || snapshot.manifest()).await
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
    let Pull { table, rows, encoding } = admit(&context, call, Access::Read, Some(&name)).await?;
    // A client can read any encoding in place of one that this version lacks.
    let encoding = crate::Encoding::from_code(encoding).unwrap_or_default();
    let shard = context.state().tables.get(&table)?.shard.clone().read_owned().await;
    let bytes = rows.len().saturating_mul(shard.values().spec().row_bytes());
    heavy(bytes, move || shard.pull(&rows)).await?.with_encoding(encoding)
}

async fn barrier(context: Context<State>, call: Addressed<Barrier>) -> Result<()> {
    let (state, client) = (context.state(), call.client);
    let Barrier { ranks, timeout, fault } = admit(&context, call, Access::Write, None).await?;
    state.sessions.members.arrive(state.sessions.rank_of(client)?, ranks, timeout, fault).await
}

async fn share(context: Context<State>, call: Addressed<Share>) -> Result<Pass> {
    let (state, name) = (context.state(), call.request.table.name.clone());
    state.tables.config.permit(context.peer().identity(), Access::Read, Some(&name))?;
    let Share { table } = admit(&context, call, Access::Write, Some(&name)).await?;
    match state.tables.get(&table)?.shard.read().await.values() {
        Column::Shared(segment) => state.sharing.issue(segment.clone()),
        Column::Private(_) => {
            Err(Error::invalid(format!("table {name:?} was not created as shared")))
        }
    }
}

async fn restore(
    context: Context<State>,
    call: Addressed<Restore>,
    mut inputs: Inputs<()>,
    outputs: Outputs<()>,
) -> Result<()> {
    let Restore { name, manifest, rows } = admit(&context, call, Access::Admin, None).await?;
    let tables = &context.state().tables;
    let (snapshot, owned) = (Snapshot::named(tables, &name)?, tables.clone());
    let loaded = blocking(move || snapshot.load(&owned, &manifest, rows)).await?;
    outputs.send(()).await?;
    if inputs.recv().await?.is_some() {
        let _turn = tables.building.lock().await;
        loaded.iter().for_each(|entry| entry.complete.store(true, Relaxed));
        tables.insert(loaded);
    }
    Ok(())
}
