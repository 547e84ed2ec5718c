//! Finding and gathering the rows of a pull.

use tokio::{sync::OwnedRwLockReadGuard, task::spawn_blocking};

use super::{
    heavy::{HEAVY_BYTES, cost, heavy},
    shard::{Located, Shard},
    tables::Entry,
};
use crate::{Encoding, Result, Tensor, kv::protocol::Selection};

/// The size of one piece of a large reply. A connection's task that finds it missing writes it itself.
const PIECE_BYTES: usize = HEAVY_BYTES / 4;

/// Narrower rows cost far more to find than to send, so a stripe of them would keep that task long.
const NARROWEST_ROW: usize = 64;

/// A shard that cannot change, and the rows that are wanted of it.
type Found = (OwnedRwLockReadGuard<Shard>, Located);

/// Finds `rows`. If `uses` is set, a keyed table makes those that are absent, and counts all as used.
pub(super) async fn locate(entry: &Entry, rows: Selection, uses: bool) -> Result<Found> {
    let definition = &entry.info.definition;
    let changes = uses && definition.is_keyed();
    let count = rows.len();
    // Without an expiry, a pull of rows that exist changes nothing, and so runs beside others.
    if !changes || definition.expiry.is_none() {
        let shard = entry.shard.clone().read_owned().await;
        let wanted = rows.clone();
        let search = if definition.is_keyed() {
            cost(count, 0)
        } else {
            count.saturating_mul(size_of::<i64>())
        };
        let (shard, located) =
            heavy(search, move || shard.locate(wanted).map(|located| (shard, located))).await?;
        if !(changes && located.has_absent_rows()) {
            return Ok((shard, located));
        }
    }
    let mut shard = entry.lock_to_change().await;
    heavy(cost(count, entry.spec.row_bytes().saturating_mul(count)), move || {
        let located = shard.locate_and_use(rows)?;
        Ok((shard.downgrade(), located))
    })
    .await
}

/// The rows as they are now. A large reply starts to leave while a thread for blocking gathers the
/// rest. That goes at the pace of memory and not of the client, and no push comes in between.
pub(super) async fn gather((shard, located): Found, encoding: Encoding) -> Result<Tensor> {
    let spec = located.spec.clone();
    let (width, bytes) = (spec.row_bytes(), spec.byte_len());
    // An encoding reads its tensor as one slice.
    if bytes <= HEAVY_BYTES
        || !(NARROWEST_ROW..=PIECE_BYTES).contains(&width)
        || encoding != Encoding::Exact
    {
        let whole = heavy(cost(spec.shape()[0], bytes), move || shard.gather(&located));
        return whole.await?.with_encoding(encoding);
    }
    let write = move |places, out: &mut [u8]| shard.gather_part(&located, places, out);
    let (tensor, write_all) = Tensor::gradual(spec, PIECE_BYTES / width, write)?;
    spawn_blocking(write_all);
    Ok(tensor)
}
