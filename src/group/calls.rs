//! A member's operations, and the checks of their arguments.

use tokio::sync::oneshot;

use super::{
    data::{ReduceOp, Source, can_encode},
    handle::{Group, check_rank},
    loan::Loan,
    operation::{Operation, Purpose},
    protocol::check_room,
    request::{Caller, Collective, Receive, Reply, Request, Roster, Send},
    signature::{Described, Kind, Signature},
    tensors::{Tensors, TensorsMut},
};
use crate::{Encoding, Error, Result, Tensor, TensorMut};

/// Collective operations. [`Operation`] says what dropping one does.
impl Group {
    /// Replaces each element of `tensors` by its reduction over all members.
    ///
    /// Members' values are combined in rank order, so all get the same bits. With no lossy encoding,
    /// the same inputs at the same ranks give the same bits in every run.
    pub fn all_reduce<'a>(&self, tensors: impl TensorsMut<'a>, op: ReduceOp) -> Operation<'a> {
        self.in_place(Kind::AllReduce(op), tensors.into_vec())
    }

    /// As [`all_reduce`](Self::all_reduce), but only the tensors of the rank `root` change.
    pub fn reduce<'a>(
        &self,
        tensors: impl TensorsMut<'a>,
        op: ReduceOp,
        root: u32,
    ) -> Operation<'a> {
        self.in_place(Kind::Reduce(op, root), tensors.into_vec())
    }

    /// Fills every member's `tensors` with those of the rank `root`, which sends just one copy. With
    /// a lossy encoding, the root's are rounded too.
    pub fn broadcast<'a>(&self, tensors: impl TensorsMut<'a>, root: u32) -> Operation<'a> {
        self.in_place(Kind::Broadcast(root), tensors.into_vec())
    }

    /// Gives every member the `tensors` of all, as the [outcome's](super::Outcome::tensors). They
    /// have the same dtypes and shapes on all members.
    pub fn all_gather(&self, tensors: impl Tensors) -> Operation<'static> {
        self.reading(Kind::AllGather, tensors.into_vec())
    }

    /// As [`all_gather`](Self::all_gather), but only the rank `root` gets them.
    pub fn gather(&self, tensors: impl Tensors, root: u32) -> Operation<'static> {
        self.reading(Kind::Gather(root), tensors.into_vec())
    }

    /// Gives each member its part of the `parts` of the rank `root`. The other members pass none.
    ///
    /// `parts` has a tensor for each of [`ranks`](Self::ranks), or as many in a row for each. Their
    /// shapes may differ. The part for a member that is lost meanwhile goes nowhere.
    pub fn scatter(&self, parts: impl Tensors, root: u32) -> Operation<'static> {
        self.reading(Kind::Scatter(root), parts.into_vec())
    }

    /// Gives each member the reduction of the parts that all have for it. `parts` is as for
    /// [`scatter`](Self::scatter), and has the same dtypes and shapes on all members.
    pub fn reduce_scatter(&self, parts: impl Tensors, op: ReduceOp) -> Operation<'static> {
        self.reading(Kind::ReduceScatter(op), parts.into_vec())
    }

    /// Gives each member the parts that all have for it. `parts` is as for
    /// [`scatter`](Self::scatter). It has the same dtypes on all members, in any shapes.
    pub fn all_to_all(&self, parts: impl Tensors) -> Operation<'static> {
        self.reading(Kind::AllToAll, parts.into_vec())
    }

    /// Waits until all members have called it.
    pub fn barrier(&self) -> Operation<'static> {
        self.reading(Kind::Barrier, Vec::new())
    }

    /// Admits the processes that wait to join an elastic group, and fills their `state` with that of
    /// the members. With no newcomer it takes a round trip, and moves nothing.
    ///
    /// `state` has the same names, dtypes and shapes on all, in any order, and a newcomer with others is
    /// refused. Founders are given nothing, so they must start alike. A sync starts once earlier
    /// operations are over, and later ones wait for it. It also waits while the group is below its
    /// [minimum size](super::GroupConfig::min_size). If a newcomer's first sync fails, it is out.
    pub fn sync<'a>(
        &self,
        state: impl IntoIterator<Item = (impl AsRef<str>, &'a mut TensorMut)>,
    ) -> Operation<'a> {
        self.sync_state(named(state), false)
    }

    /// As [`sync`](Self::sync), and compares hashes of the members' states. If they differ, all get
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) with the ranks, and nobody is admitted.
    pub fn sync_checked<'a>(
        &self,
        state: impl IntoIterator<Item = (impl AsRef<str>, &'a mut TensorMut)>,
    ) -> Operation<'a> {
        self.sync_state(named(state), true)
    }
}

/// Messages between two members. They are apart from the order of the collective operations.
impl Group {
    /// Sends `tensors` to the rank `to`, for a [`recv`](Self::recv) with the same `tag`.
    ///
    /// Success means that they have arrived whole. Up to 8 MiB from one member may wait there for
    /// their `recv`. More leaves only once that is called, or fails at the timeout.
    pub fn send(&self, tensors: impl Tensors, to: u32, tag: u64) -> Operation<'static> {
        let tensors = tensors.into_vec();
        let verdict = check_unmarked(&tensors);
        let (loan, source) = Loan::reading(tensors);
        let verdict = verdict.and(loan.mirrors.check());
        self.message(Some(to), Purpose::Ordinary, loan, |caller| {
            verdict?;
            self.check_elements(&describe(&source), None)?;
            Ok(Request::Send(Send { to, tag, source, encoding: self.encoding, caller }))
        })
    }

    /// Receives the next message with `tag` from the rank `from`, or with `None` from any. One
    /// member's messages with one tag come in the order in which it sent them.
    pub fn recv(&self, from: impl Into<Option<u32>>, tag: u64) -> Operation<'static> {
        let from = from.into();
        let request = |caller| Ok(Request::Receive(Receive { from, tag, caller }));
        self.message(from, Purpose::Receive(tag), Loan::default(), request)
    }
}

impl Group {
    fn in_place<'a>(&self, kind: Kind, tensors: Vec<&'a mut TensorMut>) -> Operation<'a> {
        let (loan, source) = Loan::new(tensors);
        self.collective(kind, describe(&source), source, loan, Ok(()), false)
    }

    fn reading(&self, kind: Kind, tensors: Vec<Tensor>) -> Operation<'static> {
        let verdict = check_unmarked(&tensors);
        let (loan, source) = Loan::reading(tensors);
        self.collective(kind, describe(&source), source, loan, verdict, false)
    }

    fn sync_state<'a>(
        &self,
        mut state: Vec<(String, &'a mut TensorMut)>,
        checks_state: bool,
    ) -> Operation<'a> {
        state.sort_by(|(first, _), (second, _)| first.cmp(second));
        let verdict = match state.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(pair) => Err(Error::invalid(format!("the state has {:?} twice", pair[0].0))),
            None => Ok(()),
        };
        let (names, tensors): (Vec<_>, Vec<_>) = state.into_iter().unzip();
        let (loan, source) = Loan::new(tensors);
        let mut described = describe(&source);
        described.iter_mut().zip(names).for_each(|(tensor, name)| tensor.0 = name);
        let exact = self.with_encoding(Encoding::Exact);
        exact.collective(Kind::Sync, described, source, loan, verdict, checks_state)
    }

    /// `verdict` is that of the checks that the caller has made.
    fn collective<'a>(
        &self,
        kind: Kind,
        mut tensors: Vec<Described>,
        source: Source,
        mut loan: Loan<'a>,
        verdict: Result<()>,
        checks_state: bool,
    ) -> Operation<'a> {
        let roster = self.roster();
        let is_lossy_sum = self.encoding != Encoding::Exact
            && matches!(kind.reduction(), Some(ReduceOp::Sum | ReduceOp::Mean));
        let feedback = self.feedback.clone().filter(|_| is_lossy_sum);
        let verdict = verdict
            .and_then(|()| loan.mirrors.check())
            .and_then(|()| self.check_elements(&tensors, kind.reduction()))
            .and_then(|()| match &roster {
                Ok(roster) => check_ranks(kind, tensors.len(), roster),
                Err(_) if kind == Kind::Sync => Ok(()),
                Err(error) => Err(error.clone()),
            })
            .and_then(|()| {
                feedback.iter().try_for_each(|kept| kept.check(source.flattened.specs()))
            });

        match kind {
            _ if verdict.is_err() && check_room(&tensors).is_err() => tensors.clear(),
            Kind::Scatter(_) => tensors.clear(),
            Kind::AllToAll => tensors.iter_mut().for_each(|tensor| tensor.2.clear()),
            _ => {}
        }
        let ranks = roster.as_ref().ok().filter(|_| kind.has_part_for_each());
        let ranks = ranks.map(|roster| roster.ranks.clone()).unwrap_or_default();
        let encoding = if kind == Kind::Barrier { Encoding::Exact } else { self.encoding };
        let signature = Signature { kind, encoding, tensors, ranks };
        let (caller, reply) = self.caller();
        let mut call =
            Collective { signature, problem: None, checks_state, source, feedback, caller };
        let Err(error) = verdict else {
            self.membership.request_after(loan.mirrors.download(), Request::Collective(call));
            let purpose = if roster.is_ok() { Purpose::Ordinary } else { Purpose::FirstSync };
            return Operation::new(&self.membership, kind.label(), reply, loan, purpose);
        };

        // The others' calls may be valid, so this one takes its turn, and they learn why it failed.
        call.spoil(&error);
        drop((loan, reply));
        if roster.is_ok() {
            self.membership.request(Request::Collective(call));
        }
        Operation::failed(&self.membership, kind.label(), error)
    }

    fn message(
        &self,
        other: Option<u32>,
        purpose: Purpose,
        mut loan: Loan<'static>,
        request: impl FnOnce(Caller) -> Result<Request>,
    ) -> Operation<'static> {
        let (caller, reply) = self.caller();
        let request = self.roster().and_then(|roster| match other {
            Some(rank) if rank == roster.rank => {
                Err(Error::invalid(format!("rank {rank} is this member's own")))
            }
            // What a lost member of an elastic group had sent can still be received.
            Some(rank) if !self.membership.config.is_elastic => {
                check_rank(&roster, rank).and_then(|()| request(caller))
            }
            _ => request(caller),
        });
        let label = if matches!(purpose, Purpose::Receive(_)) { "recv" } else { "send" };
        match request {
            Ok(request) => self.membership.request_after(loan.mirrors.download(), request),
            Err(error) => return Operation::failed(&self.membership, label, error),
        }
        Operation::new(&self.membership, label, reply, loan, purpose)
    }

    fn caller(&self) -> (Caller, oneshot::Receiver<Reply>) {
        let (reply, receiver) = oneshot::channel();
        (Caller { timeout: self.timeout, reply }, receiver)
    }

    fn check_elements(&self, tensors: &[Described], reduction: Option<ReduceOp>) -> Result<()> {
        check_room(tensors)?;
        tensors.iter().try_for_each(|&Described(_, dtype, _)| {
            can_encode(self.encoding, dtype)?;
            reduction.map_or(Ok(()), |op| op.check(dtype))
        })
    }
}

fn named<'a>(
    state: impl IntoIterator<Item = (impl AsRef<str>, &'a mut TensorMut)>,
) -> Vec<(String, &'a mut TensorMut)> {
    state.into_iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor)).collect()
}

fn describe(source: &Source) -> Vec<Described> {
    source.flattened.specs().iter().map(Described::unnamed).collect()
}

fn check_unmarked(tensors: &[Tensor]) -> Result<()> {
    if tensors.iter().all(|tensor| tensor.encoding() == Encoding::Exact) {
        return Ok(());
    }
    Err(Error::invalid("a group takes its encoding from Group::with_encoding, not from a tensor"))
}

/// Checks the root, and that `count` tensors make a part for each member if they must.
fn check_ranks(kind: Kind, count: usize, roster: &Roster) -> Result<()> {
    kind.root().map_or(Ok(()), |root| check_rank(roster, root))?;
    let size = roster.ranks.len();
    match kind {
        Kind::Scatter(root) if root != roster.rank && count > 0 => {
            Err(Error::invalid(format!("only rank {root} passes tensors to {kind}")))
        }
        Kind::Scatter(root) if root != roster.rank => Ok(()),
        _ if kind.has_part_for_each() && !count.is_multiple_of(size) => {
            Err(Error::invalid(format!(
                "{kind} needs as many tensors for each of the {size} members, but has {count} in all"
            )))
        }
        _ => Ok(()),
    }
}
