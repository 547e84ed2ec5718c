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

/// Finds `rows`, and counts them as used. If `makes` is set, a keyed table makes those that are absent.
pub(super) async fn locate(entry: &Entry, rows: Selection, makes: bool) -> Result<Found> {
    let count = rows.len();
    let search = match entry.info.definition.is_keyed() {
        true => cost(count, 0),
        false => count.saturating_mul(size_of::<i64>()),
    };
    let shard = entry.shard.clone().read_owned().await;
    let wanted = rows.clone();
    let (shard, located) = heavy(search, move || {
        let located = shard.locate(wanted)?;
        shard.note_use(&located);
        Ok((shard, located))
    })
    .await?;
    if !(makes && located.has_absent_rows()) {
        return Ok((shard, located));
    }
    drop(shard);
    let mut shard = entry.lock_to_change().await;
    heavy(cost(count, located.spec.byte_len()).saturating_add(shard.search_cost()), move || {
        let located = shard.locate_or_make(rows)?;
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
