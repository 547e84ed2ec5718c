//! An open table: splitting requests among its shards, and putting the answers back in order.

use std::{ops::Range, sync::Arc};

use futures::future::try_join_all;

use super::{Ack, Client};
use crate::{
    DType, Encoding, Error, ErrorKind, Result, SharedTensor, Tensor, TensorMut, TensorSpec,
    kv::{
        Expiry, Rule, WeightDecay,
        buckets::bucket,
        protocol::{Pull, Push, Selection, ShardInfo, Share, TableRef, Update, check_batch},
        spec::Definition,
    },
    shm::Channel,
};

/// A whole table is pulled in pieces of this size, so that no server copies all of its shard.
const PIECE_BYTES: usize = 64 << 20;

/// A handle to a table, cheap to clone. The [module](crate::kv) has an example.
///
/// It belongs to the table as it was when opened. After a delete or a restore, open it again.
#[derive(Debug, Clone)]
pub struct Table {
    pub(super) client: Client,
    pub(super) layout: Arc<Layout>,
    pushes: Encoding,
    pulls: Encoding,
}

#[derive(Debug)]
pub(super) struct Layout {
    pub(super) definition: Definition,
    spec: TensorSpec,
    /// Those that have rows, in the order of their rows.
    pub(super) shards: Vec<Shard>,
}

#[derive(Debug)]
pub(super) struct Shard {
    pub(super) server: usize,
    pub(super) rows: Range<usize>,
    pub(super) table: TableRef,
}

/// The ids that one shard holds. `places` has their positions among the caller's, unless the shard
/// holds them all.
pub(super) struct Part<'a> {
    pub(super) shard: &'a Shard,
    pub(super) ids: Tensor,
    pub(super) places: Option<Vec<usize>>,
}

impl Part<'_> {
    pub(super) fn has_ids(&self) -> bool {
        !self.ids.is_empty()
    }
}

impl Table {
    /// From what each server that knows the table says of it.
    pub(super) fn new(client: &Client, mut found: Vec<(usize, ShardInfo)>) -> Result<Self> {
        let definition = found[0].1.definition.clone();
        let spec = definition.check()?;
        if found.iter().any(|(_, info)| info.definition != definition) {
            return Err(Error::invalid(format!(
                "the servers disagree about what table {:?} is",
                definition.name
            )));
        }
        // Saves that overlap end at different times on each server, so those alone prove nothing.
        let origins: Vec<_> = found.iter().filter_map(|(_, info)| info.origin).collect();
        if origins.iter().any(|origin| origin.restored)
            && origins.iter().any(|origin| origin.fingerprint != origins[0].fingerprint)
        {
            return Err(Error::invalid(format!(
                "the servers hold table {:?} from different saves; restore one on all of them",
                definition.name
            )));
        }
        found.retain(|(_, info)| !info.rows.is_empty());
        found.sort_by_key(|(_, info)| info.rows.start);
        definition.check_tiling(found.iter().map(|(_, info)| &info.rows)).map_err(|error| {
            let why = "it is still being created, a server has restarted empty, or the list of servers is wrong";
            Error::new(ErrorKind::NotFound, format!("{error}: {why}"))
        })?;
        let shards = found.into_iter().map(|(server, info)| Shard {
            server,
            rows: info.rows,
            table: TableRef { name: info.definition.name, generation: info.generation },
        });
        Ok(Self {
            client: client.clone(),
            layout: Arc::new(Layout { shards: shards.collect(), definition, spec }),
            pushes: Encoding::Exact,
            pulls: Encoding::Exact,
        })
    }

    /// Makes this handle's pushes travel in a lossy `encoding`. Fails unless the table is `f32`.
    pub fn with_push_encoding(self, encoding: Encoding) -> Result<Self> {
        Ok(Self {
            pushes: encoding.check(self.dtype()).map_err(|error| self.about(error))?,
            ..self
        })
    }

    /// Makes this handle's pulls travel in a lossy `encoding`. Fails unless the table is `f32`.
    pub fn with_pull_encoding(self, encoding: Encoding) -> Result<Self> {
        Ok(Self { pulls: encoding.check(self.dtype()).map_err(|error| self.about(error))?, ..self })
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.layout.definition.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.layout.spec.dtype()
    }

    /// Its shape, rows first. A keyed table has 0 there; see [`num_rows`](Self::num_rows).
    pub fn shape(&self) -> &[usize] {
        self.layout.spec.shape()
    }

    /// What a push does, as the table was created. [`optimizer_settings`](Self::optimizer_settings)
    /// has an optimizer's present numbers.
    pub fn rule(&self) -> &Rule {
        &self.layout.definition.rule
    }

    /// The weight decay that the table was created with.
    pub fn weight_decay(&self) -> WeightDecay {
        self.layout.definition.weight_decay
    }

    /// Whether it takes any 64-bit id, as one made by [`TableSpec::keyed`](crate::kv::TableSpec::keyed).
    pub fn is_keyed(&self) -> bool {
        self.layout.definition.is_keyed()
    }

    /// When it drops a row, if it is keyed and does so.
    pub fn expiry(&self) -> Option<Expiry> {
        self.layout.definition.expiry
    }

    /// The most rows that one server holds of it, if it is keyed and has such a limit.
    pub fn max_rows_per_server(&self) -> Option<u64> {
        self.layout.definition.max_rows_per_server
    }

    /// Whether its rows are in shared memory.
    pub fn is_shared(&self) -> bool {
        self.layout.definition.shared
    }

    /// The id and rows of each server that holds some, in the order of the rows. For a keyed table,
    /// the ranges are of the 65,536 buckets that ids are hashed to.
    pub fn shards(&self) -> impl ExactSizeIterator<Item = (u32, Range<usize>)> {
        self.layout.shards.iter().map(|shard| (shard.server as u32, shard.rows.clone()))
    }

    /// Queues `rows`, one for each of `ids`, to be applied under the table's rule. It waits only
    /// while 256 MiB of this client's pushes are unanswered.
    ///
    /// An error here means that nothing was sent. Success means queued: await the [`Ack`], or
    /// [`flush`](Client::flush), to know that it was applied. Each server applies a client's pushes
    /// whole, in order and once.
    ///
    /// # Cancel safety
    ///
    /// The push is committed, to all its shards, in the poll that returns `Ok`.
    pub async fn push(&self, ids: &[i64], rows: &Tensor) -> Result<Ack> {
        let mut parts = self.split(ids)?;
        // Where pushes are the table's clock, every server must see each of them.
        if !matches!(self.layout.definition.expiry, Some(Expiry::Steps(_))) {
            parts.retain(Part::has_ids);
        }
        self.layout.spec.check_rows(ids.len(), rows).map_err(|error| self.about(error))?;
        let room = self.client.reserve(rows.byte_len() + size_of_val(ids)).await?;
        // Rows are dealt out to several shards on the host.
        let is_split = parts.iter().any(|part| part.places.is_some());
        let rows = &if is_split { rows.to_host().await? } else { rows.clone() };
        let width = self.layout.spec.row_bytes();
        let encoding = if self.pushes == Encoding::Exact { rows.encoding() } else { self.pushes };
        let push = |Part { shard, ids, places }| {
            let rows = match places {
                None => rows.clone(),
                Some(places) => {
                    let bytes = rows.as_bytes()?;
                    let mut part =
                        TensorMut::to_overwrite(self.layout.spec.with_rows(places.len())?)?;
                    for (slot, place) in part.bytes_mut().chunks_exact_mut(width).zip(places) {
                        slot.copy_from_slice(&bytes[place * width..][..width]);
                    }
                    part.freeze()
                }
            };
            let rows = rows.with_encoding(encoding)?;
            Ok((shard.server, Update::Push(Push { table: shard.table.clone(), ids, rows })))
        };
        Ok(self.client.commit(
            self.name(),
            parts.into_iter().map(push).collect::<Result<_>>()?,
            room,
        ))
    }

    /// The rows `ids`, in that order, with this client's earlier pushes applied.
    ///
    /// A keyed table makes the rows that it lacks, unless it is full or this client may only read.
    /// The values are the same either way.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes no value. A keyed table may have made the rows.
    pub async fn pull(&self, ids: &[i64]) -> Result<Tensor> {
        self.read(ids, false).await
    }

    /// As [`pull`](Self::pull), but a keyed table makes no row. An id that has none gets the values
    /// that its row would start with. It is for evaluating and serving.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes no value.
    pub async fn peek(&self, ids: &[i64]) -> Result<Tensor> {
        self.read(ids, true).await
    }

    async fn read(&self, ids: &[i64], peek: bool) -> Result<Tensor> {
        let mut parts = self.split(ids)?;
        parts.retain(Part::has_ids);
        let pulls =
            parts.iter().map(|part| self.fetch(part.shard, Selection::Ids(part.ids.clone()), peek));
        let mut pulled = try_join_all(pulls).await?;
        if let [Part { places: None, .. }] = parts[..] {
            return Ok(pulled.remove(0));
        }
        let (mut all, width) = (
            TensorMut::to_overwrite(self.layout.spec.with_rows(ids.len())?)?,
            self.layout.spec.row_bytes(),
        );
        for (part, rows) in parts.iter().zip(pulled) {
            for (place, row) in
                part.places.iter().flatten().zip(rows.as_bytes()?.chunks_exact(width))
            {
                all.bytes_mut()[place * width..][..width].copy_from_slice(row);
            }
        }
        Ok(all.freeze())
    }

    /// As [`pull`](Self::pull), into `buffer`, which may be on a GPU and is given back.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the buffer, and changes no value in the table.
    pub async fn pull_into(&self, ids: &[i64], buffer: TensorMut) -> Result<TensorMut> {
        self.pull(ids).await?.copy_into(buffer).await.map_err(|error| self.about(error))
    }

    /// The whole table, with this client's earlier pushes applied. Other pushes may fall between
    /// its pieces of 64 MiB. For a keyed table it fails: pull its [`ids`](Self::ids).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn pull_all(&self) -> Result<Tensor> {
        if self.is_keyed() {
            let text = "it is keyed, so its rows have no order; list its ids, and pull those";
            return Err(self.about(Error::invalid(text)));
        }
        let (mut all, width) =
            (TensorMut::to_overwrite(self.layout.spec.clone())?, self.layout.spec.row_bytes());
        let (mut rest, step) = (all.bytes_mut(), (PIECE_BYTES / width).max(1));
        let pulls = self.layout.shards.iter().map(|shard| {
            let out =
                rest.split_off_mut(..shard.rows.len() * width).expect("the shards tile the table");
            async move {
                for (first, out) in
                    shard.rows.clone().step_by(step).zip(out.chunks_mut(step * width))
                {
                    let rows = self
                        .fetch(shard, Selection::Range(first..first + out.len() / width), false)
                        .await?;
                    out.copy_from_slice(rows.as_bytes()?);
                }
                Ok::<_, Error>(())
            }
        });
        try_join_all(pulls.collect::<Vec<_>>()).await?;
        Ok(all.freeze())
    }

    /// How many times a server has been pushed a NaN or an infinity for this table, since it was
    /// created or restored. They are looked for if its rule is an optimizer, or if it
    /// [refuses them](crate::kv::TableSpec::refuse_non_finite).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn non_finite_pushes(&self) -> Result<u64> {
        let shards = self.client.find(self.name()).await?;
        Ok(shards.iter().map(|(_, info)| info.non_finite).sum())
    }

    /// Maps the rows that `server` holds of a shared table, numbered from its first. The server
    /// must run on this host, as this user. The memory stays valid after the server has gone.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn attach(&self, server: u32) -> Result<SharedTensor> {
        let shard = self.layout.shards.iter().find(|shard| shard.server == server as usize);
        let shard = shard.ok_or_else(|| {
            self.about(Error::invalid(format!("server {server} holds none of its rows")))
        })?;
        let link = self.client.link(shard.server);
        let timeout = self.client.patience.limit();
        let pass = link.call(Share { table: shard.table.clone() }, self.client.patience).await?;
        let fetch = async {
            let channel =
                Channel::connect(&pass.door).await.map_err(|error| match error.kind() {
                    ErrorKind::NotFound => Error::new(
                        ErrorKind::NotFound,
                        "it is on another host, or in another network namespace",
                    ),
                    _ => error,
                })?;
            channel.send(&pass.token, &[]).await?;
            let fd = channel.recv::<()>().await?.and_then(|((), mut fds)| fds.pop());
            SharedTensor::attach(
                fd.ok_or_else(|| Error::protocol("it sent no memory"))?,
                self.layout.spec.with_rows(shard.rows.len())?,
            )
        };
        let late = |_| {
            Err(Error::new(ErrorKind::TimedOut, format!("it sent no memory within {timeout:?}")))
        };
        tokio::time::timeout(timeout, fetch)
            .await
            .unwrap_or_else(late)
            .map_err(|error| link.blame(error.context("cannot attach")))
    }

    async fn fetch(&self, shard: &Shard, rows: Selection, peek: bool) -> Result<Tensor> {
        let (link, count) = (self.client.link(shard.server), rows.len());
        let rows = link
            .call(
                Pull { table: shard.table.clone(), rows, encoding: self.pulls.code(), peek },
                self.client.patience,
            )
            .await?;
        self.layout
            .spec
            .check_rows(count, &rows)
            .map_err(|error| link.blame(Error::protocol(error)))?;
        Ok(rows)
    }

    /// A part for every shard, even one that holds none of `ids`.
    pub(super) fn split(&self, ids: &[i64]) -> Result<Vec<Part<'_>>> {
        let Layout { spec, shards, .. } = &*self.layout;
        let is_keyed = self.is_keyed();
        if !is_keyed {
            spec.check_ids(ids).map_err(|error| self.about(error))?;
        }
        let mut groups = vec![(Vec::new(), Vec::new()); shards.len()];
        if let [(all, _)] = &mut groups[..] {
            *all = ids.to_vec();
        } else {
            for (place, &id) in ids.iter().enumerate() {
                let row = if is_keyed { bucket(id) } else { id as usize };
                let (ids, places) =
                    &mut groups[shards.partition_point(|shard| shard.rows.end <= row)];
                ids.push(id);
                places.push(place);
            }
        }
        let part = |(shard, (part, places)): (_, (Vec<i64>, _))| {
            check_batch(spec, part.len()).map_err(|error| self.about(error))?;
            Ok(Part { shard, places: (part.len() < ids.len()).then_some(places), ids: part.into() })
        };
        shards.iter().zip(groups).map(part).collect()
    }

    pub(super) fn about(&self, error: Error) -> Error {
        error.context(format!("table {:?}", self.name()))
    }
}
