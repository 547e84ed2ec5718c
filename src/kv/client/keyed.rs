//! Asking a table which rows it has. Only a keyed table's servers need to be asked.

use futures::future::try_join_all;

use super::{
    Table,
    table::{Part, Shard},
};
use crate::{
    Error, Result,
    kv::protocol::{Contains, CountRows, ListIds},
    sync::blocking,
};

impl Table {
    /// How many rows it has, with this client's earlier pushes applied.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn num_rows(&self) -> Result<u64> {
        if !self.is_keyed() {
            return Ok(self.shape()[0] as u64);
        }
        let counts = self.layout.shards.iter().map(|shard| {
            let count = CountRows { table: shard.table.clone() };
            self.client.link(shard.server).call(count, self.client.patience)
        });
        Ok(try_join_all(counts).await?.into_iter().fold(0, u64::saturating_add))
    }

    /// Whether each of `ids` has a row. It makes none, and counts none as used.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn contains(&self, ids: &[i64]) -> Result<Vec<bool>> {
        if !self.is_keyed() {
            let is_row = |&id: &i64| usize::try_from(id).is_ok_and(|row| row < self.shape()[0]);
            return Ok(ids.iter().map(is_row).collect());
        }
        let mut parts = self.split(ids)?;
        parts.retain(Part::has_ids);
        let answers = try_join_all(parts.iter().map(|part| self.contains_part(part))).await?;
        let mut all = vec![false; ids.len()];
        for (part, found) in parts.iter().zip(answers) {
            let Some(places) = &part.places else { return Ok(found) };
            for (&place, found) in places.iter().zip(found) {
                all[place] = found;
            }
        }
        Ok(all)
    }

    /// The ids of all its rows, in rising order. Rows that come or go meanwhile may be among them.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn ids(&self) -> Result<Vec<i64>> {
        if !self.is_keyed() {
            return Ok((0..self.shape()[0] as i64).collect());
        }
        let listings = self.layout.shards.iter().map(|shard| self.ids_of(shard));
        let mut ids = try_join_all(listings).await?.concat();
        blocking(move || {
            ids.sort_unstable();
            // A row may have expired, and been made again further on.
            ids.dedup();
            Ok(ids)
        })
        .await
    }

    async fn contains_part(&self, Part { shard, ids, .. }: &Part<'_>) -> Result<Vec<bool>> {
        let link = self.client.link(shard.server);
        let question = Contains { table: shard.table.clone(), ids: ids.clone() };
        match link.call(question, self.client.patience).await?.as_slice::<bool>() {
            Ok(found) if found.len() == ids.len() => Ok(found.to_vec()),
            _ => Err(link.blame(Error::protocol("the server did not answer for each id"))),
        }
    }

    async fn ids_of(&self, shard: &Shard) -> Result<Vec<i64>> {
        let link = self.client.link(shard.server);
        let mut all = Vec::new();
        let mut next = Some(0);
        while let Some(from) = next {
            let listing = ListIds { table: shard.table.clone(), from };
            let ids;
            (ids, next) = link.call(listing, self.client.patience).await?;
            match ids.as_slice::<i64>() {
                Ok(ids) if next.is_none_or(|next| next > from) => all.extend_from_slice(ids),
                _ => return Err(link.blame(Error::protocol("the server did not list its ids"))),
            }
        }
        Ok(all)
    }
}
