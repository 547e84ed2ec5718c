//! A member's handle: joining, leaving, settings and subgroups.

use std::{collections::BTreeSet, fmt, net::SocketAddr, sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::{
    agreement::name_ranks,
    config::GroupConfig,
    data::Feedback,
    membership::{Membership, Part},
    net::{Command, Subgroup},
    request::{Ending, Request, Roster, not_admitted},
};
use crate::{Address, Encoding, Endpoint, Error, ErrorKind, Result, ToAddress, sync::bounded};

/// One process's place in a group. See the [module](super) for an example.
///
/// All members must call the same collective operations in the same order. Every call counts, even
/// one that fails or is dropped. If the members' calls differ, each gets
/// [`InvalidInput`](ErrorKind::InvalidInput), no tensor changes, and the group goes on.
///
/// Clones are the same member. When the last is dropped, it leaves in the background. Call
/// [`leave`](Self::leave) before the process exits, since the others may still need what it sent.
#[derive(Clone)]
pub struct Group {
    pub(super) membership: Arc<Membership>,
    pub(super) encoding: Encoding,
    pub(super) feedback: Option<Feedback>,
    pub(super) timeout: Duration,
}

impl Group {
    /// Listens on `listen`, and meets the other processes through the addresses in `meet`.
    ///
    /// Any one process of the group serves to find the rest, and all may pass the same list, with
    /// their own address in it. Each pair of processes needs one that can dial the other.
    ///
    /// It returns once the group is founded. If an elastic group is running already, it returns once
    /// this process can reach all members, and its first operation must then be [`sync`](Self::sync).
    /// The same holds if it is founded anew, by processes that an earlier group has evicted.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves in the background.
    pub async fn join(
        endpoint: &Endpoint,
        listen: impl ToAddress,
        meet: impl IntoIterator<Item: ToAddress>,
        config: GroupConfig,
    ) -> Result<Self> {
        Self::join_as(endpoint, listen.to_address()?, addresses(meet)?, config, Part::Member).await
    }

    /// Serves an elastic group as a *witness*, which votes on who is a member and holds no data. Of
    /// `config`, which may be the members' own, only the name matters.
    /// With one at a third site, a group of two survives the loss of either.
    ///
    /// It waits for the group for as long as it takes, and joins again whenever it is left out. It
    /// returns once all members have left.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves in the background.
    pub async fn witness(
        endpoint: &Endpoint,
        listen: impl ToAddress,
        meet: impl IntoIterator<Item: ToAddress>,
        config: GroupConfig,
    ) -> Result<()> {
        let mut listen = listen.to_address()?;
        let meet = addresses(meet)?;
        let config = GroupConfig::new(1)
            .elastic(true)
            .may_found(false)
            .name(config.name)
            .join_timeout(Duration::MAX);
        loop {
            let joined =
                Membership::join(endpoint, &listen, meet.clone(), config.clone(), Part::Witness);
            let ending = match joined.await {
                Ok(membership) => {
                    listen = membership.local_addr.into();
                    membership.status.finished.cancelled().await;
                    membership.status.ending()
                }
                Err(ending) => ending,
            };
            match ending {
                Ending::Failed(error) if error.kind() == ErrorKind::Evicted => {
                    tracing::warn!(%error, "the witness joins again");
                }
                Ending::Failed(error) => return Err(error),
                Ending::Left | Ending::GroupEnded => return Ok(()),
            }
        }
    }

    /// This member's rank, which it keeps for as long as it is in the group. A newcomer has none
    /// until its first [`sync`](Self::sync) has returned.
    pub fn rank(&self) -> Option<u32> {
        self.membership.roster().map(|roster| roster.rank)
    }

    /// The members' ranks in rising order, as of the last collective operation that has returned
    /// here. So all members see the same at the same point of a program, unless one has dropped that
    /// call or made an invalid one. In an elastic group, a lost member
    /// leaves a gap until a newcomer fills it.
    pub fn ranks(&self) -> Vec<u32> {
        self.membership.roster().map(|roster| roster.ranks).unwrap_or_default()
    }

    /// How many [ranks](Self::ranks) there are.
    pub fn size(&self) -> usize {
        self.ranks().len()
    }

    /// False once this process has left, has been evicted, or the group has failed. After an error,
    /// true means that only that operation has failed.
    pub fn is_open(&self) -> bool {
        !self.membership.status.has_ended()
    }

    /// The address that this member listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.membership.local_addr
    }

    /// The same member, whose operations send `f32`, `f16` and `bf16` tensors in `encoding`, and
    /// refuse others. All members still end with the same bits. A `sync` is always exact.
    pub fn with_encoding(&self, encoding: Encoding) -> Self {
        Self { encoding, ..self.clone() }
    }

    /// The same member, whose sums and means in a lossy encoding use and update `feedback`.
    /// Operations that share one run one at a time.
    pub fn with_feedback(&self, feedback: &Feedback) -> Self {
        Self { feedback: Some(feedback.clone()), ..self.clone() }
    }

    /// The same member, whose operations have another [timeout](GroupConfig::timeout).
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: bounded(timeout), ..self.clone() }
    }

    /// Makes a fixed group of the members in `ranks`, whose ranks in it are their places in that
    /// list. They call this with the same list, and no others do. It needs no new connection, and
    /// lasts whether or not this group does. It has the timeout of this group's config, and no encoding.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves the subgroup, so the other members' calls fail.
    pub async fn subgroup(&self, ranks: &[u32]) -> Result<Self> {
        let roster = self.roster()?;
        ranks.iter().try_for_each(|&rank| check_rank(&roster, rank))?;
        let is_distinct = BTreeSet::from_iter(ranks).len() == ranks.len();
        let place = ranks.iter().position(|&rank| rank == roster.rank).filter(|_| is_distinct);
        let place = place.ok_or_else(|| {
            Error::invalid(format!(
                "the ranks of a subgroup must differ, and include this member's {}, but they are {ranks:?}",
                roster.rank
            ))
        })?;

        let Membership { endpoint, config, local_addr, status, .. } = &*self.membership;
        let (reply, prepared) = oneshot::channel();
        self.membership.command(Command::Subgroup(ranks.to_vec(), reply));
        let Subgroup { name, meet, lost } =
            prepared.await.map_err(|_| status.ending().error())??;
        let config = GroupConfig::new(ranks.len() as u32)
            .rank(place as u32)
            .name(name)
            .timeout(config.timeout)
            .join_timeout(self.timeout);
        let joined =
            Self::join_as(endpoint, (*local_addr).into(), meet, config, Part::OfSubgroup(lost));
        joined.await.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => error.context(format!(
                "not all of the ranks {ranks:?} called subgroup with that list, in that order"
            )),
            _ => error,
        })
    }

    /// Finishes the operations in flight, leaves the group, and waits until the other members have
    /// all that this one sent, or are gone. Later calls on any clone fail, and so does a `recv` whose
    /// message has not been sent. A dropped operation that others have yet to call is abandoned.
    ///
    /// An elastic group goes on without this member. In a fixed one, operations that need it fail.
    ///
    /// # Cancel safety
    ///
    /// Once polled, it leaves in the background.
    pub async fn leave(&self) {
        self.membership.request(Request::Leave);
        self.membership.status.finished.cancelled().await;
    }

    pub(super) fn roster(&self) -> Result<Roster> {
        let ended = || self.membership.status.has_ended().then(|| self.membership.status.ending());
        self.membership.roster().ok_or_else(|| ended().map_or_else(not_admitted, |end| end.error()))
    }

    async fn join_as(
        endpoint: &Endpoint,
        listen: Address,
        meet: Vec<Address>,
        config: GroupConfig,
        part: Part,
    ) -> Result<Self> {
        let timeout = config.timeout;
        let joined = Membership::join(endpoint, &listen, meet, config, part).await;
        let membership = Arc::new(joined.map_err(|ending| ending.error())?);
        Ok(Self { membership, encoding: Encoding::Exact, feedback: None, timeout })
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("ranks", &self.ranks())
            .field("encoding", &self.encoding)
            .finish_non_exhaustive()
    }
}

pub(super) fn check_rank(roster: &Roster, rank: u32) -> Result<()> {
    if roster.ranks.contains(&rank) {
        return Ok(());
    }
    let members = name_ranks(roster.ranks.iter().copied());
    Err(Error::invalid(format!("the group has no rank {rank}; it has {members}")))
}

fn addresses(meet: impl IntoIterator<Item: ToAddress>) -> Result<Vec<Address>> {
    meet.into_iter().map(|address| address.to_address()).collect()
}
