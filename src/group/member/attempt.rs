//! One try at one collective operation, in one view.

use std::collections::VecDeque;

use super::{credit::Credit, lineup::Lineup, state::choose_holders};
use crate::{
    Encoding, Error, ErrorKind, Result, Role, Tensor,
    group::{
        agreement::name_ranks,
        data::{Exchange, Finished, Part, Plan, Treatment},
        request::Collective,
        signature::{Call, Described, Kind, compare},
    },
};

/// An operation whose input is no larger is not charged credit, and passes larger ones.
pub(super) const SMALL_BYTES: usize = 64 << 10;

/// It may exist before this member has called, to hold what the others send.
pub(super) struct Attempt {
    pub(super) stage: Stage,
    /// These three are by place.
    calls: Vec<Option<Call>>,
    parts: Vec<VecDeque<Part>>,
    uncharged_bytes: Vec<usize>,
    /// Present once this member has called, and knows the shares.
    pub(super) exchange: Option<Exchange>,
}

/// ```text
///  Calling ─ all calls agree ─▶ Moving ─ all is sent and received ─▶ Over
///     │ │                         ▲                                   ▲
///     │ └─ a sync ─▶ Admitting ───┘ nobody is left to admit           │
///     └─ they differ ─────────────────────────────────────────────────┘
/// ```
pub(super) enum Stage {
    /// Parts are sent already, but nothing is written until the calls are known to agree.
    Calling,
    /// With the places of those whose state newcomers get.
    Admitting(Vec<usize>),
    Moving,
    Over(Result<Finished>),
}

/// What the steps of an attempt need to know.
pub(super) struct Context<'a> {
    pub(super) op: u64,
    pub(super) request: &'a Collective,
    pub(super) lineup: &'a Lineup,
    pub(super) is_elastic: bool,
}

impl Attempt {
    pub(super) fn new(members: usize) -> Self {
        Self {
            stage: Stage::Calling,
            calls: vec![None; members],
            parts: std::iter::repeat_with(VecDeque::new).take(members).collect(),
            uncharged_bytes: vec![0; members],
            exchange: None,
        }
    }

    pub(super) fn take_call(&mut self, from: usize, call: Call) -> Result<()> {
        if !matches!(self.stage, Stage::Calling) || self.calls[from].is_some() {
            return Err(Error::protocol("it has called one operation twice"));
        }
        self.calls[from] = Some(call);
        Ok(())
    }

    pub(super) fn take_part(&mut self, from: usize, part: Part) -> Result<()> {
        if part.cost == 0 {
            self.uncharged_bytes[from] += part.payload.byte_len().max(1);
            // A scale for every element makes int8 larger than what it encodes.
            if self.uncharged_bytes[from] > 4 * SMALL_BYTES {
                return Err(Error::protocol("it sends large parts without credit"));
            }
        }
        self.parts[from].push_back(part);
        Ok(())
    }

    pub(super) fn take_result(&mut self, from: usize, payload: Tensor) -> Result<()> {
        let exchange = self.exchange.as_mut().filter(|exchange| exchange.awaits_results(from));
        let exchange =
            exchange.ok_or_else(|| Error::protocol("it sends a result that is not due"))?;
        // Its owner has seen all calls agree, even if one has yet to arrive here.
        exchange.open(&[])?;
        exchange.take_result(from, payload)
    }

    /// The places of those whose calls have not come.
    pub(super) fn missing(&self) -> impl Iterator<Item = usize> {
        let calls = if matches!(self.stage, Stage::Calling) { &self.calls[..] } else { &[] };
        calls.iter().enumerate().filter(|(_, call)| call.is_none()).map(|(place, _)| place)
    }

    /// Each member's rate, once all have called.
    pub(super) fn rates(&self) -> Option<Vec<u64>> {
        self.calls.iter().map(|call| Some(call.as_ref()?.rate)).collect()
    }

    /// Makes the exchange, unless that needs `rates` and there are none yet.
    pub(super) fn plan(&mut self, context: &Context<'_>, rates: Option<&[u64]>) -> Result<()> {
        if self.exchange.is_none()
            && let Some(plan) = context.plan(rates)
        {
            self.exchange = Some(context.exchange(plan)?);
        }
        Ok(())
    }

    /// Goes on from `Calling`, now that all have called and it is [planned](Self::plan).
    pub(super) fn compare_calls(&mut self, context: &Context<'_>) -> Result<()> {
        let Context { op, request, lineup, .. } = *context;
        let calls: Vec<_> = self.calls.iter_mut().filter_map(Option::take).collect();
        let verdict = compare(op, &lineup.ranks, &calls).and_then(|()| context.check_root());
        self.stage = match verdict {
            Err(error) => Stage::Over(Err(error)),
            Ok(()) if request.signature.kind == Kind::Sync => {
                let holders = choose_holders(op, lineup, &calls);
                holders.map_or_else(|error| Stage::Over(Err(error)), Stage::Admitting)
            }
            Ok(()) => {
                let specs =
                    |call: &Call| Described::specs(&call.announced, call.signature.encoding);
                let announced = calls.iter().map(specs).collect::<Result<Vec<_>>>()?;
                self.exchange.as_mut().expect("it is planned").open(&announced)?;
                Stage::Moving
            }
        };
        Ok(())
    }

    /// Goes on from `Admitting`.
    pub(super) fn copy_state(&mut self, context: &Context<'_>) -> Result<()> {
        let Stage::Admitting(holders) = &self.stage else { return Ok(()) };
        let Context { op, request, lineup, .. } = *context;
        let state = &request.source.flattened;
        let plan = Plan::copy_state(lineup.me, lineup.len(), holders, &lineup.newcomers(op), state);
        self.exchange.insert(context.exchange(plan)?).open(&[])?;
        self.stage = Stage::Moving;
        Ok(())
    }

    /// Combines up to `budget` chunks, and takes them off it. Returns whether anything changed.
    pub(super) fn advance(&mut self, credit: &mut Credit, budget: &mut usize) -> Result<bool> {
        let mut changed = false;
        if let (Stage::Moving, Some(exchange)) = (&self.stage, &mut self.exchange) {
            while *budget > 0
                && exchange
                    .combine_one(&mut self.parts, |from, cost| credit.note_used(from, cost))?
            {
                *budget -= 1;
                changed = true;
            }
            if let Some(exchange) = self.exchange.take_if(|exchange| exchange.is_done()) {
                self.stage = Stage::Over(Ok(exchange.finish()));
                changed = true;
            }
        }
        if matches!(self.stage, Stage::Over(_)) {
            self.exchange = None;
            self.discard_parts(credit);
        }
        Ok(changed)
    }

    pub(super) fn discard_parts(&mut self, credit: &mut Credit) {
        for (from, parts) in self.parts.iter_mut().enumerate() {
            parts.drain(..).for_each(|part| credit.note_used(from, part.cost));
        }
    }

    /// Whether it can never finish if the member at `place` says and takes nothing more.
    pub(super) fn needs(&self, place: usize) -> bool {
        match (&self.stage, &self.exchange) {
            (Stage::Calling, _) => self.calls[place].is_none(),
            (Stage::Moving, Some(exchange)) => exchange.needs(place, &self.parts[place]),
            _ => false,
        }
    }
}

impl Context<'_> {
    /// This member's call, as the member at `to` gets it.
    pub(super) fn call_for(&self, to: usize, rate: u64, state_hash: Option<[u64; 2]>) -> Call {
        let Collective { signature, problem, checks_state, source, .. } = self.request;
        let specs = source.flattened.specs();
        let announced = match signature.kind {
            Kind::ReduceScatter(_) => &[],
            _ => &specs[signature.tensors_for(self.lineup.ranks[to], specs.len())],
        };
        Call {
            signature: signature.clone(),
            problem: problem.clone(),
            announced: announced.iter().map(Described::unnamed).collect(),
            rate,
            checks_state: *checks_state,
            state_hash,
        }
    }

    /// `None` if the plan depends on what is not known yet.
    fn plan(&self, rates: Option<&[u64]>) -> Option<Plan> {
        let Collective { signature, problem, source, .. } = self.request;
        let input = &*source.flattened;
        let me = self.lineup.me;
        let count = self.lineup.len();
        let root = signature.kind.root().and_then(|root| self.lineup.place_of_rank(root));
        let tensors = || {
            let ranks = self.lineup.ranks.iter();
            Vec::from_iter(ranks.map(|&rank| signature.tensors_for(rank, input.specs().len())))
        };
        Some(match (signature.kind, root) {
            _ if problem.is_some() => Plan::nothing(count),
            (Kind::Sync, _) => return None,
            (Kind::AllReduce(_), _) if Plan::has_shares(count, input) => {
                Plan::all_reduce(me, rates?, input)
            }
            (Kind::AllReduce(_), _) => Plan::all_reduce(me, &vec![0; count], input),
            (Kind::Reduce(..), Some(root)) => Plan::reduce(me, count, root, input),
            (Kind::Broadcast(_), Some(root)) => {
                Plan::broadcast(me, count, root, signature.encoding != Encoding::Exact, input)
            }
            (Kind::ReduceScatter(_), _) => Plan::reduce_scatter(me, &tensors(), input),
            (Kind::AllGather | Kind::AllToAll, _)
            | (Kind::Gather(_) | Kind::Scatter(_), Some(_)) => Plan::deliver(&tensors(), input),
            (Kind::Barrier, _) | (_, None) => Plan::nothing(count),
        })
    }

    fn exchange(&self, plan: Plan) -> Result<Exchange> {
        let Collective { signature, source, feedback, .. } = self.request;
        let treatment = Treatment {
            reduction: signature.kind.reduction(),
            encoding: signature.encoding,
            feedback: feedback.clone(),
            keeps_input: self.is_elastic,
        };
        Exchange::new(self.lineup.me, plan, source.clone(), treatment)
    }

    fn check_root(&self) -> Result<()> {
        let kind = self.request.signature.kind;
        let Some(root) = kind.root().filter(|&root| self.lineup.place_of_rank(root).is_none())
        else {
            return Ok(());
        };
        let members = name_ranks(self.lineup.ranks.iter().copied());
        let text = format!("{kind} has lost its root; the group goes on with {members}");
        Err(Error::new(ErrorKind::PeerLost, text).about(Role::Member, root))
    }
}
