//! Gathering the rows of a pull.

use tokio::{sync::OwnedRwLockReadGuard, task::spawn_blocking};

use super::{
    heavy::{HEAVY_BYTES, cost, heavy},
    shard::Shard,
};
use crate::{Encoding, Result, Tensor, kv::protocol::Selection};

/// The size of one piece of a large reply. A connection's task that finds it missing writes it itself.
const PIECE_BYTES: usize = HEAVY_BYTES / 4;

/// Narrower rows cost far more to find than to send, so a stripe of them would keep that task long.
const NARROWEST_ROW: usize = 64;

/// The rows as they are now. A large reply starts to leave while a thread for blocking gathers the
/// rest. That goes at the pace of memory and not of the client, and no push comes in between.
pub(super) async fn gather(
    shard: OwnedRwLockReadGuard<Shard>,
    rows: Selection,
    encoding: Encoding,
) -> Result<Tensor> {
    let width = shard.values().spec().row_bytes();
    let bytes = width.saturating_mul(rows.len());
    // An encoding reads its tensor as one slice.
    if bytes <= HEAVY_BYTES
        || !(NARROWEST_ROW..=PIECE_BYTES).contains(&width)
        || encoding != Encoding::Exact
    {
        let whole = heavy(cost(rows.len(), bytes), move || shard.pull(&rows));
        return whole.await?.with_encoding(encoding);
    }
    let start = move || {
        let spec = shard.check_pull(&rows)?;
        let write = move |places, out: &mut [u8]| shard.pull_part(&rows, places, out);
        Tensor::gradual(spec, PIECE_BYTES / width, write)
    };
    let (tensor, write_all) = heavy(bytes / width * size_of::<i64>(), start).await?;
    spawn_blocking(write_all);
    Ok(tensor)
}
