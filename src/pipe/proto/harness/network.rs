//! The two pipe tables, and the frames, stripes and notices on their way between them.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use crate::{
    Limits,
    pipe::proto::{ConnectionState, Destination, MemoryUsage, PipeState, PipeTable, Stripe, Terms},
    wire::{CreditNotice, Decoder, Frame, Hello, Marker},
};

pub(crate) const CLIENT: usize = 0;
pub(crate) const SERVER: usize = 1;

/// The most credit that either end says that it will ever give.
const LARGEST_BUDGET: u64 = 2 << 20;

/// Its methods take the `side` that acts, [`CLIENT`] or [`SERVER`].
pub(crate) struct Network {
    ends: [End; 2],
    /// How many pipes the server has heard of.
    accepted: u64,
}

struct End {
    table: PipeTable,
    usage: Arc<MemoryUsage>,
    /// Whether a real driver would have been woken since it last wrote. If not, it writes nothing.
    driver_is_awake: bool,
    /// What this end has sent and the other has not read. `None` ends a pipe's stream.
    frames: BTreeMap<u64, VecDeque<Option<Frame>>>,
    stripes: Vec<Stripe>,
    notice: Option<CreditNotice>,
    /// The credit in its hello, the most that its endpoint lends now, and what that has offered.
    first_budget: u64,
    lendable: u64,
    terms: Terms,
    peer_notice: CreditNotice,
}

impl Network {
    /// Each end starts by giving `budget` of credit, which only `notices` can change.
    pub(crate) fn new(budget: u64, notices: bool) -> Self {
        let mut hello = Hello::new(Limits::default(), budget, 1024);
        if notices {
            hello.capabilities = Hello::CREDIT_NOTICES;
            hello.largest_budget = Some(LARGEST_BUDGET);
        }
        let end = || {
            let usage = Arc::new(MemoryUsage::new(u64::MAX));
            let mut connection = ConnectionState::new(budget, usage.clone(), &hello);
            // The smaller stripes.
            connection.expect_lanes(true);
            End {
                table: PipeTable::new(connection),
                usage,
                driver_is_awake: false,
                frames: BTreeMap::new(),
                stripes: Vec::new(),
                notice: None,
                first_budget: budget,
                lendable: LARGEST_BUDGET,
                terms: Terms { granted: 0, target: budget, heard: 0 },
                peer_notice: CreditNotice::default(),
            }
        };
        Self { ends: [end(), end()], accepted: 0 }
    }

    /// Works on one end's table, and then carries out the effects, as a session does.
    pub(crate) fn with<T>(&mut self, side: usize, work: impl FnOnce(&mut PipeTable) -> T) -> T {
        let end = &mut self.ends[side];
        let result = work(&mut end.table);
        let effects = std::mem::take(&mut end.table.connection.effects);
        end.driver_is_awake |= effects.wake_driver;
        effects.run();
        result
    }

    /// Changes a pipe that has a handle at `side`.
    pub(crate) fn change<T>(
        &mut self,
        side: usize,
        id: u64,
        change: impl FnOnce(&mut PipeState, &mut ConnectionState) -> T,
    ) -> T {
        self.with(side, |table| table.change(id, change)).expect("a pipe outlives its handles")
    }

    /// Opens a pipe, with its handles at both ends. Its marker is not put on the way.
    pub(crate) fn open(&mut self) -> Option<u64> {
        if self.ends[SERVER].table.is_disconnected() {
            return None;
        }
        let marker = Marker::new("").unwrap();
        let id = self.with(CLIENT, |table| table.open(&marker))?;
        self.with(CLIENT, |table| table.take_frames(id, &mut VecDeque::new()));
        self.with(SERVER, |table| {
            assert_eq!(table.accept(), id);
            assert!(table.add_handles(id));
        });
        self.accepted = id + 1;
        Some(id)
    }

    /// Gives a driver that is awake its turn to write. Returns whether it was awake.
    pub(crate) fn write(&mut self, side: usize) -> bool {
        if !std::mem::take(&mut self.ends[side].driver_is_awake) {
            return false;
        }
        let mut ids = Vec::new();
        self.with(side, |table| table.pipes_with_frames(&mut ids));
        for id in ids {
            let mut chunks = VecDeque::new();
            let Some(last) = self.with(side, |table| table.take_frames(id, &mut chunks)) else {
                continue;
            };
            let stream = self.ends[side].frames.entry(id).or_default();
            let mut decoder = Decoder::new(Limits::default());
            for mut chunk in chunks {
                while let Some(frame) = decoder.frame(&mut chunk).unwrap() {
                    stream.push_back(Some(frame));
                }
            }
            if last && stream.back() != Some(&None) {
                stream.push_back(None);
            }
        }
        while let Some(stripe) = self.with(side, PipeTable::take_stripe) {
            self.ends[side].stripes.push(stripe);
        }
        let end = &mut self.ends[side];
        end.notice = end.table.connection.take_notice().or(end.notice);
        true
    }

    /// The frames of pipe `id` that `side` has written and the other end has not read.
    #[cfg(test)]
    pub(crate) fn frames_on_the_way(&self, side: usize, id: u64) -> Vec<&Frame> {
        self.ends[side].frames.get(&id).into_iter().flatten().flatten().collect()
    }

    /// Delivers the next of the frames that `side` wrote for pipe `id`, if there is one.
    pub(crate) fn deliver_frame(&mut self, side: usize, id: u64) -> bool {
        let Some(next) = self.ends[side].frames.get_mut(&id).and_then(VecDeque::pop_front) else {
            return false;
        };
        self.receive(1 - side, |table| {
            table.change(id, |pipe, connection| match next {
                Some(frame) => pipe.on_frame(frame, connection),
                None => pipe.on_stream_end(connection),
            });
        });
        true
    }

    /// How many of the stripes of `side` are on their way.
    pub(crate) fn stripes_on_the_way(&self, side: usize) -> usize {
        self.ends[side].stripes.len()
    }

    /// Delivers the `nth` of those, unless it has to wait for its descriptor.
    pub(crate) fn deliver_stripe(&mut self, side: usize, nth: usize) -> bool {
        let stripe = self.ends[side].stripes[nth].clone();
        let header = stripe.header;
        let assembly = match self.with(1 - side, |table| table.locate_stripe(&header)) {
            Destination::NotYetKnown => return false,
            Destination::Gone => None,
            Destination::Here(assembly) => Some(assembly),
            Destination::Prepare(plan) => {
                Some(plan.carry_out(std::task::Waker::noop()).unwrap().into())
            }
        };
        self.ends[side].stripes.remove(nth);
        let Some(assembly) = assembly else { return true };
        let mut reader = assembly.reader(header.index).unwrap();
        assembly.write(&mut reader, 0, &stripe.cut().unwrap().concat()).unwrap();
        assembly.end(reader).unwrap();
        self.receive(1 - side, |table| {
            table.change(header.pipe, |pipe, connection| {
                pipe.install(header.message, &assembly);
                if assembly.is_complete() {
                    pipe.on_whole(connection);
                }
            });
        });
        true
    }

    /// Hands the `nth` stripe back as a stalled lane does, which leaves it on its way as well.
    pub(crate) fn hand_back(&mut self, side: usize, nth: usize) {
        let stripe = self.ends[side].stripes[nth].clone();
        self.with(side, |table| table.return_stripes(vec![stripe]));
    }

    /// Delivers the newest notice of `side`, if there is one.
    pub(crate) fn deliver_notice(&mut self, side: usize) -> bool {
        let Some(notice) = self.ends[side].notice.take() else { return false };
        self.receive(1 - side, |table| assert!(table.on_notice(notice).is_ok()));
        self.ends[1 - side].peer_notice = notice;
        self.lend(1 - side, self.ends[1 - side].lendable);
        true
    }

    /// Has the endpoint at `side` lend what the peer wants, up to `lendable`.
    pub(crate) fn lend(&mut self, side: usize, lendable: u64) {
        let end = &mut self.ends[side];
        if !end.table.connection.peer_has(Hello::CREDIT_NOTICES) {
            return;
        }
        let CreditNotice { returned, wanted, .. } = end.peer_notice;
        let held = end.first_budget + end.terms.granted - returned;
        let target = wanted.min(lendable);
        let granted = end.terms.granted + target.saturating_sub(held);
        end.lendable = lendable;
        end.terms = Terms { granted, target, heard: wanted };
        end.table.connection.set_terms(end.terms);
        end.driver_is_awake = true;
    }

    /// Has `side` age its credit, as its driver does every few seconds.
    pub(crate) fn age_credit(&mut self, side: usize) {
        self.receive(side, PipeTable::age_credit);
    }

    /// Moves everything until nothing is left to move. Returns whether anything was.
    pub(crate) fn settle(&mut self) -> bool {
        let mut rounds = 0;
        while self.round(CLIENT) | self.round(SERVER) {
            rounds += 1;
            assert!(rounds < 10_000, "the ends keep each other busy");
        }
        rounds > 0
    }

    /// Asserts that neither end keeps anything, as is right once all handles are gone.
    pub(crate) fn assert_empty(&mut self) {
        for end in &mut self.ends {
            for id in 0..self.accepted {
                assert!(end.table.change(id, |_, _| ()).is_none(), "pipe {id} is kept");
            }
            assert_eq!(end.usage.outside_credit(), 0);
            if !end.table.is_disconnected() {
                assert_eq!(end.table.connection.sending.used(), 0);
            }
        }
    }

    fn round(&mut self, side: usize) -> bool {
        let mut moved = self.write(side) | self.deliver_notice(side);
        for id in 0..self.accepted {
            while self.deliver_frame(side, id) {
                moved = true;
            }
        }
        for nth in (0..self.stripes_on_the_way(side)).rev() {
            moved |= self.deliver_stripe(side, nth);
        }
        moved
    }

    /// Works on a table in its driver's own turn. An end that is disconnected has no driver.
    fn receive(&mut self, side: usize, work: impl FnOnce(&mut PipeTable)) {
        if !self.ends[side].table.is_disconnected() {
            self.with(side, work);
            self.ends[side].driver_is_awake = true;
        }
    }
}
