//! Carries out one member's plan, a chunk at a time.

use std::collections::VecDeque;

use super::{
    codec::{self, decode, encode, pack, rounding_loss, unpack},
    feedback::{Feedback, Residuals},
    flattened::{Chunk, EXACT_CHUNK_BYTES, LARGE_CHUNK_BYTES},
    floats::narrow,
    memory::{Destination, Source},
    plan::{Intake, Output, Plan},
    progress::Progress,
    reduce::{ReduceOp, reduce, reduce_f32},
};
use crate::{Encoding, Error, Result, Tensor, TensorMut, TensorSpec};

/// An owner stops combining while results of this many bytes wait for one member. A small
/// one counts as a whole chunk.
const MAX_WAITING_BYTES: usize = 32 << 20;

/// What happens to the elements on their way.
#[derive(Clone)]
pub(in crate::group) struct Treatment {
    pub(in crate::group) reduction: Option<ReduceOp>,
    pub(in crate::group) encoding: Encoding,
    pub(in crate::group) feedback: Option<Feedback>,
    /// True if results go to a copy, since the input may be needed for another attempt.
    pub(in crate::group) keeps_input: bool,
}

/// A chunk that a member has sent to its owner.
pub(in crate::group) struct Part {
    pub(in crate::group) payload: Tensor,
    /// The credit that its sender has spent on it.
    pub(in crate::group) cost: u64,
}

/// The plan's ranges shrink from the front as their chunks are dealt with.
pub(in crate::group) struct Exchange {
    me: usize,
    plan: Plan,
    treatment: Treatment,
    source: Source,
    /// Present once it is [open](Self::open), if this member has any output.
    destination: Option<Destination>,
    residuals: Option<Residuals>,
    /// The results that wait to be sent to each member, with the number of elements in each.
    results: Vec<VecDeque<(Tensor, usize)>>,
    waiting_bytes: Vec<usize>,
    /// The intake whose turn is next.
    turn: usize,
    progress: Progress,
}

/// What an exchange leaves, to be used if the operation counts.
#[derive(Default)]
pub(in crate::group) struct Finished {
    /// The new contents of the input's tensors, unless they were written in place.
    pub(in crate::group) staged: Vec<TensorMut>,
    pub(in crate::group) wrote_in_place: bool,
    pub(in crate::group) received: Vec<Tensor>,
    pub(in crate::group) residuals: Option<Box<Residuals>>,
}

impl Part {
    /// Takes the first `count` elements out of an exact part.
    fn split_off_front(&mut self, count: usize) -> Result<Tensor> {
        let len = self.payload.len();
        if self.payload.shape() != [len] || count >= len {
            return Err(Error::protocol(format!(
                "a part is {}, which is not due",
                self.payload.spec()
            )));
        }
        let front = self.payload.rows(0..count)?;
        self.payload = self.payload.rows(count..len)?;
        Ok(front)
    }
}

impl Exchange {
    /// It can send parts at once, and changes nothing until it is [open](Self::open).
    pub(in crate::group) fn new(
        me: usize,
        plan: Plan,
        source: Source,
        treatment: Treatment,
    ) -> Result<Self> {
        let residuals =
            treatment.feedback.as_ref().map(|kept| kept.begin(&source.flattened)).transpose()?;
        let results = vec![VecDeque::new(); plan.sends.len()];
        let progress = Progress::new(&plan);
        Ok(Self {
            progress,
            waiting_bytes: vec![0; results.len()],
            me,
            plan,
            treatment,
            source,
            destination: None,
            residuals,
            results,
            turn: 0,
        })
    }

    /// Makes room for the output, now that all members are known to have made the same call.
    /// `announced` has the tensors that each member's call says it sends here.
    pub(in crate::group) fn open(&mut self, announced: &[Vec<TensorSpec>]) -> Result<()> {
        if self.destination.is_some() {
            return Ok(());
        }
        self.destination = match &self.plan.output {
            Output::None => None,
            Output::InPlace if !self.treatment.keeps_input => self.source.in_place(),
            Output::InPlace => Some(Destination::allocate(self.source.flattened.specs().into())?),
            Output::New(specs) => Some(Destination::allocate(specs.clone())?),
            Output::Announced => {
                let destination = Destination::allocate(announced.concat())?;
                let mut first = 0;
                for (source, specs) in announced.iter().enumerate() {
                    let elements = destination.flattened.elements_of(first..first + specs.len());
                    self.plan.intakes.push(Intake::from_one(source, elements));
                    first += specs.len();
                }
                Some(destination)
            }
        };
        Ok(())
    }

    /// The next part for the member `to`.
    pub(in crate::group) fn next_part(
        &mut self,
        to: usize,
        shares_memory: bool,
    ) -> Result<Option<Tensor>> {
        self.cut_part(to, if shares_memory { LARGE_CHUNK_BYTES } else { EXACT_CHUNK_BYTES })
    }

    fn cut_part(&mut self, to: usize, bytes: usize) -> Result<Option<Tensor>> {
        let encoding = self.treatment.encoding;
        let unsent = &mut self.plan.sends[to];
        let Some(chunk) = self.source.flattened.first_chunk_within(unsent, encoding, bytes) else {
            return Ok(None);
        };
        unsent.start = chunk.elements.end;
        self.progress.note_chunk(to, chunk.elements.len());
        pack(&self.source, &chunk, encoding, self.residuals.as_mut()).map(Some)
    }

    pub(in crate::group) fn next_result(&mut self, to: usize) -> Option<Tensor> {
        let (result, elements) = self.results[to].pop_front()?;
        self.waiting_bytes[to] -= result.byte_len().max(EXACT_CHUNK_BYTES);
        self.progress.note_chunk(to, elements);
        Some(result)
    }

    /// Whether there is a chunk for the member `to`, but another that waits only for its link is
    /// further behind. `takes_parts` says which members may be sent parts now.
    pub(in crate::group) fn is_ahead(
        &self,
        to: usize,
        takes_parts: impl Fn(usize) -> bool,
    ) -> bool {
        let has_chunk = |member: usize| {
            !self.results[member].is_empty()
                || (!self.plan.sends[member].is_empty() && takes_parts(member))
        };
        let mut others = (0..self.results.len()).filter(|&other| other != self.me);
        has_chunk(to) && others.any(|other| has_chunk(other) && self.progress.is_ahead(to, other))
    }

    /// Whether the member `from` has results yet to send here.
    pub(in crate::group) fn awaits_results(&self, from: usize) -> bool {
        !self.plan.results[from].is_empty()
    }

    /// The exchange must be open.
    pub(in crate::group) fn take_result(&mut self, from: usize, payload: Tensor) -> Result<()> {
        let encoding = self.treatment.encoding;
        let due = &self.plan.results[from];
        let chunk = self.source.flattened.first_chunk_within(due, encoding, payload.byte_len());
        let chunk = chunk.ok_or_else(|| Error::protocol("a result is not due"))?;
        self.write(&chunk, &unpack(payload, &chunk, encoding)?)?;
        self.plan.results[from].start = chunk.elements.end;
        Ok(())
    }

    /// Combines one chunk, if all of its parts are in `parts`, which has a queue for each member.
    /// `on_taken` hears who sent each part that is used, and its cost. The exchange must be open.
    pub(in crate::group) fn combine_one(
        &mut self,
        parts: &mut [VecDeque<Part>],
        mut on_taken: impl FnMut(usize, u64),
    ) -> Result<bool> {
        let count = self.plan.intakes.len();
        let mut turns = (0..count).map(|step| (self.turn + step) % count);
        let ready = turns.find_map(|index| Some((index, self.ready_chunk(index, parts)?)));
        let Some((index, chunk)) = ready else { return Ok(false) };
        self.turn = index + 1;
        self.plan.intakes[index].elements.start = chunk.elements.end;

        let bytes = chunk.elements.len() * chunk.dtype.size();
        let mut payloads = Vec::new();
        for source in self.plan.intakes[index].sources.clone() {
            let payload = if source == self.me {
                let own = self.cut_part(source, bytes)?;
                own.expect("a member's own part is as long as its intake")
            } else if let Some(part) = parts[source].front_mut()
                && self.treatment.encoding == Encoding::Exact
                && part.payload.byte_len() > bytes
            {
                part.split_off_front(chunk.elements.len())?
            } else {
                let part = parts[source].pop_front().expect("the chunk is ready");
                on_taken(source, part.cost);
                part.payload
            };
            codec::check(&payload, &chunk, self.treatment.encoding)?;
            payloads.push(payload);
        }
        self.combine(index, &chunk, payloads)?;
        Ok(true)
    }

    /// Whether it cannot go on without sending to `member`, or hearing more from it than `queued`.
    pub(in crate::group) fn needs(&self, member: usize, queued: &VecDeque<Part>) -> bool {
        let mut unfinished = self.plan.intakes.iter().filter(|intake| !intake.elements.is_empty());
        !self.plan.sends[member].is_empty()
            || !self.results[member].is_empty()
            || self.awaits_results(member)
            || (queued.is_empty() && unfinished.any(|intake| intake.sources.contains(&member)))
    }

    /// Whether the output is whole and everything has been sent. The exchange must be open.
    pub(in crate::group) fn is_done(&self) -> bool {
        let owned = self.plan.intakes.iter().map(|intake| &intake.elements);
        let mut ranges = owned.chain(&self.plan.sends).chain(&self.plan.results);
        ranges.all(|range| range.is_empty()) && self.results.iter().all(VecDeque::is_empty)
    }

    pub(in crate::group) fn finish(self) -> Finished {
        let mut finished =
            Finished { residuals: self.residuals.map(Box::new), ..Finished::default() };
        let Some(destination) = self.destination else { return finished };
        match self.plan.output {
            Output::InPlace if !self.treatment.keeps_input => finished.wrote_in_place = true,
            Output::InPlace => finished.staged = destination.take_tensors(),
            _ => finished.received.extend(destination.take_tensors().into_iter().map(Tensor::from)),
        }
        finished
    }

    fn ready_chunk(&self, intake: usize, parts: &[VecDeque<Part>]) -> Option<Chunk> {
        let Intake { elements, sources, sinks } = &self.plan.intakes[intake];
        let has_parts = sources.iter().all(|&from| from == self.me || !parts[from].is_empty());
        let has_room = sinks.iter().all(|&sink| self.waiting_bytes[sink] < MAX_WAITING_BYTES);
        if !has_parts || !has_room {
            return None;
        }
        let flattened =
            self.destination.as_ref().map_or(&self.source.flattened, |to| &to.flattened);
        // Senders cut exact parts to suit their links, so the shortest sets the chunk.
        let first_parts = sources.iter().filter_map(|&from| parts[from].front());
        let bytes = first_parts.map(|part| part.payload.byte_len()).min();
        let bytes = bytes.unwrap_or(EXACT_CHUNK_BYTES);
        let chunk = flattened.first_chunk_within(elements, self.treatment.encoding, bytes)?;
        (!self.would_overwrite_unsent(&chunk)).then_some(chunk)
    }

    /// Where every member owns everything, an element is sent to all of them and then replaced.
    fn would_overwrite_unsent(&self, chunk: &Chunk) -> bool {
        let in_place = matches!(self.plan.output, Output::InPlace) && !self.treatment.keeps_input;
        let mut unsent = self.plan.sends.iter().enumerate().filter(|&(to, _)| to != self.me);
        in_place && unsent.any(|(_, unsent)| unsent.contains(&(chunk.elements.end - 1)))
    }

    fn combine(&mut self, intake: usize, chunk: &Chunk, mut payloads: Vec<Tensor>) -> Result<()> {
        let encoding = self.treatment.encoding;
        let result = match self.treatment.reduction {
            None => payloads.swap_remove(0),
            Some(op) if encoding == Encoding::Exact => reduce(op, &payloads)?,
            Some(op) => {
                let len = chunk.elements.len();
                let decoded = |payload| decode(encoding, payload, len).map(Tensor::from);
                let totals = reduce_f32(op, &mut payloads.iter().map(decoded))?;
                if self.plan.intakes[intake].sinks.is_empty() {
                    return self.write(chunk, &narrow(totals, chunk.dtype));
                }
                let result = encode(encoding, &totals);
                if let Some(residuals) = &mut self.residuals {
                    let scale = if op == ReduceOp::Mean { payloads.len() as f32 } else { 1.0 };
                    let lost = rounding_loss(encoding, &totals, &result)?;
                    residuals.add(chunk.elements.clone(), &lost, scale)?;
                }
                result
            }
        };
        for &sink in &self.plan.intakes[intake].sinks {
            self.results[sink].push_back((result.clone(), chunk.elements.len()));
            self.waiting_bytes[sink] += result.byte_len().max(EXACT_CHUNK_BYTES);
        }
        // The owner reads the same bytes as it sends, so all end with the same bits.
        self.write(chunk, &unpack(result, chunk, encoding)?)
    }

    fn write(&self, chunk: &Chunk, values: &Tensor) -> Result<()> {
        self.destination.as_ref().map_or(Ok(()), |destination| destination.write(chunk, values))
    }
}
