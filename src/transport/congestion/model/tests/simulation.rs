//! Flows that send packets through one bottleneck, in simulated time.
//!
//! The senders do what quinn does, as far as the model can tell. They pace at 1.25 × window ÷ round
//! trip, hear of every second packet or after 2 ms, and find a packet lost when a later one is
//! acknowledged. After a silence they send one packet beyond the window.

use std::{collections::VecDeque, time::Duration};

use super::{Acks, Model};

pub(super) const PACKET: u64 = 1452;
pub(super) const INITIAL_WINDOW: u64 = 32 * PACKET;

const STEP: Duration = Duration::from_micros(200);
const MAX_ACK_DELAY: Duration = Duration::from_millis(2);
const MAX_BURST: f64 = 10.0 * PACKET as f64;

#[derive(Debug, Clone, Copy)]
pub(super) struct Link {
    pub(super) mbit: f64,
    pub(super) round_trip: Duration,
    /// A packet that would wait longer than this is dropped.
    pub(super) queue: Duration,
    /// The share of packets that are lost at random, before the queue.
    pub(super) loss: f64,
}

impl Link {
    /// A link that loses nothing, and whose queue holds one round trip.
    pub(super) fn new(mbit: f64, round_trip: Duration) -> Self {
        Self { mbit, round_trip, queue: round_trip, loss: 0.0 }
    }

    fn bytes_per_second(&self) -> f64 {
        self.mbit * 125_000.0
    }
}

pub(super) struct Simulation {
    pub(super) link: Link,
    /// The flow under test.
    pub(super) flow: Flow<Model>,
    pub(super) rival: Option<Flow<Tcp>>,
    /// Further flows that the model steers.
    siblings: Vec<Flow<Model>>,
    pub(super) now: Duration,
    /// When the bottleneck will have sent all that is in its queue.
    drained: Duration,
    random: u64,
    /// Packets, since `run` was last called.
    offered: u32,
    dropped: u32,
}

/// What the flow under test did during one call of `run`.
#[derive(Debug)]
pub(super) struct Report {
    /// What it delivered, as a share of the link's rate.
    pub(super) share: f64,
    /// The share of all flows' packets that the queue dropped.
    pub(super) dropped: f64,
    pub(super) mean_queue: Duration,
    pub(super) least_window: u64,
    pub(super) largest_window: u64,
}

enum Fate {
    Arrives { ack_time: Duration },
    Lost,
}

impl Simulation {
    pub(super) fn new(link: Link) -> Self {
        Self {
            link,
            flow: Flow::new(Model::new(INITIAL_WINDOW, PACKET)),
            rival: None,
            siblings: Vec::new(),
            now: Duration::ZERO,
            drained: Duration::ZERO,
            random: 1,
            offered: 0,
            dropped: 0,
        }
    }

    pub(super) fn add_sibling(&mut self) {
        self.siblings.push(Flow::new(Model::new(INITIAL_WINDOW, PACKET)));
    }

    pub(super) fn end_siblings(&mut self) {
        self.siblings.clear();
    }

    pub(super) fn window(&self) -> u64 {
        self.flow.controller.window()
    }

    pub(super) fn run(&mut self, time: Duration) -> Report {
        let mut acked = 0;
        self.offered = 0;
        self.dropped = 0;
        let mut total_queue = Duration::ZERO;
        let mut least_window = u64::MAX;
        let mut largest_window = 0;
        let steps = time.div_duration_f64(STEP).round() as u32;
        for _ in 0..steps {
            self.now += STEP;
            acked += self.flow.receive(self.now);
            for _ in 0..self.flow.packets_to_send(self.now) {
                let fate = self.transmit();
                self.flow.record_sent(self.now, fate);
            }
            self.step_others();
            total_queue += self.drained.saturating_sub(self.now);
            least_window = least_window.min(self.window());
            largest_window = largest_window.max(self.window());
        }
        Report {
            share: acked as f64 / (self.link.bytes_per_second() * time.as_secs_f64()),
            dropped: f64::from(self.dropped) / f64::from(self.offered.max(1)),
            mean_queue: total_queue / steps,
            least_window,
            largest_window,
        }
    }

    fn step_others(&mut self) {
        let mut rival = self.rival.take();
        rival.iter_mut().for_each(|rival| self.step(rival));
        self.rival = rival;
        let mut siblings = std::mem::take(&mut self.siblings);
        siblings.iter_mut().for_each(|sibling| self.step(sibling));
        self.siblings = siblings;
    }

    fn step(&mut self, flow: &mut Flow<impl Controller>) {
        flow.receive(self.now);
        for _ in 0..flow.packets_to_send(self.now) {
            flow.record_sent(self.now, self.transmit());
        }
    }

    fn transmit(&mut self) -> Fate {
        self.offered += 1;
        if self.next_random() < self.link.loss {
            return Fate::Lost;
        }
        if self.drained > self.now + self.link.queue {
            self.dropped += 1;
            return Fate::Lost;
        }
        let packet_time = Duration::from_secs_f64(PACKET as f64 / self.link.bytes_per_second());
        self.drained = self.drained.max(self.now) + packet_time;
        Fate::Arrives { ack_time: self.drained + self.link.round_trip }
    }

    /// A number from 0 to 1, from the high bits of a linear congruential generator.
    fn next_random(&mut self) -> f64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 32) as f64 / (1_u64 << 32) as f64
    }
}

pub(super) struct Flow<C> {
    pub(super) controller: C,
    /// The rate at which the application supplies data, or `None` if it always has more.
    pub(super) supply_mbit: Option<f64>,
    /// The bytes that the application has supplied and the flow has not sent.
    unsent: f64,
    app_limited: bool,
    /// The bytes that the pacer allows now.
    allowance: f64,
    round_trip: Duration,
    last_sent: Duration,
    /// The packets in flight that will arrive, oldest first: when each was sent, and when its
    /// acknowledgement can be back.
    arriving: VecDeque<(Duration, Duration)>,
    /// When each of the other packets in flight was sent, oldest first.
    missing: VecDeque<Duration>,
}

impl<C: Controller> Flow<C> {
    pub(super) fn new(controller: C) -> Self {
        Self {
            controller,
            supply_mbit: None,
            unsent: 0.0,
            app_limited: false,
            allowance: MAX_BURST,
            round_trip: Duration::from_millis(100),
            last_sent: Duration::ZERO,
            arriving: VecDeque::new(),
            missing: VecDeque::new(),
        }
    }

    /// Tells the controller of acknowledgements and losses. Returns the bytes acknowledged.
    fn receive(&mut self, now: Duration) -> u64 {
        let count = self.arriving.iter().take_while(|(_, ack_time)| *ack_time <= now).count();
        if count == 0 || (count == 1 && now < self.arriving[0].1 + MAX_ACK_DELAY) {
            return 0;
        }
        let (sent, _) = self.arriving[count - 1];
        self.arriving.drain(..count);
        self.round_trip = now - sent;
        let bytes = count as u64 * PACKET;
        let in_flight = self.in_flight();
        self.controller.on_acks(Acks {
            now,
            sent,
            bytes,
            received: 0,
            in_flight,
            app_limited: self.app_limited,
        });

        let lost = self.missing.iter().take_while(|&&time| time < sent).count();
        if lost > 0 {
            self.controller.on_loss(now, self.missing[lost - 1], lost as u64 * PACKET);
            self.missing.drain(..lost);
        }
        bytes
    }

    /// How many packets the window, the pacer and the application allow in this step.
    fn packets_to_send(&mut self, now: Duration) -> u64 {
        let window = self.controller.window();
        let paced = 1.25 * window as f64 * STEP.div_duration_f64(self.round_trip);
        self.allowance = (self.allowance + paced).min(MAX_BURST);
        let room = window.saturating_sub(self.in_flight());
        let mut packets = room.min(self.allowance as u64) / PACKET;

        self.app_limited = false;
        if let Some(mbit) = self.supply_mbit {
            self.unsent += mbit * 125_000.0 * STEP.as_secs_f64();
            packets = packets.min(self.unsent as u64 / PACKET);
            self.unsent -= (packets * PACKET) as f64;
            self.app_limited = self.unsent < PACKET as f64;
        }
        self.allowance -= (packets * PACKET) as f64;

        let all_are_lost = self.arriving.is_empty() && !self.missing.is_empty();
        if all_are_lost && now > self.last_sent + self.round_trip * 2 {
            return packets.max(1);
        }
        packets
    }

    fn record_sent(&mut self, now: Duration, fate: Fate) {
        self.last_sent = now;
        match fate {
            Fate::Arrives { ack_time } => self.arriving.push_back((now, ack_time)),
            Fate::Lost => self.missing.push_back(now),
        }
    }

    fn in_flight(&self) -> u64 {
        (self.arriving.len() + self.missing.len()) as u64 * PACKET
    }
}

pub(super) trait Controller {
    fn window(&self) -> u64;
    fn on_acks(&mut self, acks: Acks);
    fn on_loss(&mut self, now: Duration, sent: Duration, bytes: u64);
}

impl Controller for Model {
    fn window(&self) -> u64 {
        Model::window(self)
    }

    fn on_acks(&mut self, acks: Acks) {
        Model::on_acks(self, acks);
    }

    fn on_loss(&mut self, now: Duration, sent: Duration, bytes: u64) {
        Model::on_loss(self, now, sent, bytes);
    }
}

/// A rival that keeps the queue long, as TCP does. Its window doubles until the first loss, and
/// then grows by a packet in each round trip. A loss cuts it to 0.7.
pub(super) struct Tcp {
    window: u64,
    last_cut: Option<Duration>,
}

impl Tcp {
    pub(super) fn flow() -> Flow<Self> {
        Flow::new(Self { window: INITIAL_WINDOW, last_cut: None })
    }
}

impl Controller for Tcp {
    fn window(&self) -> u64 {
        self.window
    }

    fn on_acks(&mut self, acks: Acks) {
        self.window += match self.last_cut {
            None => acks.bytes,
            Some(_) => acks.bytes * PACKET / self.window,
        };
    }

    fn on_loss(&mut self, now: Duration, sent: Duration, _: u64) {
        if self.last_cut.is_none_or(|cut| sent > cut) {
            self.window = (self.window * 7 / 10).max(2 * PACKET);
            self.last_cut = Some(now);
        }
    }
}
