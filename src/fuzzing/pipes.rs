//! Properties of the pipe protocol, with two honest ends.

use std::task::Poll;

use arbitrary::{Result, Unstructured};

use crate::{
    Error, ErrorKind,
    pipe::harness::{Application, CLIENT, Network, SERVER},
    wire::Reason,
};

/// Empty; within a pipe's reserve; past it; striped; in three stripes.
const LENGTHS: [usize; 6] = [0, 100, 20_000, 40_000, 70_000, 300_000];
const BUDGETS: [u64; 4] = [0, 100_000, 700_000, 2 << 20];

const MAX_PIPES: usize = 4;
const MAX_STEPS: usize = 400;

struct Pipe {
    id: u64,
    ends: [Application; 2],
    /// Whether each end has called `finish`.
    finished: [bool; 2],
    /// Whether something was done that excuses the loss of each end's messages.
    broken: [bool; 2],
}

struct Run {
    network: Network,
    pipes: Vec<Pipe>,
}

/// In any order of calls and arrivals, messages come whole, in order and once; no success is false,
/// no wake-up is lost and no end blames the other. Then all that was sent can still be read, and
/// nothing is left behind.
pub(super) fn two_ends(data: &[u8]) {
    let mut input = Unstructured::new(data);
    let budget = *input.choose(&BUDGETS).unwrap();
    let network = Network::new(budget, input.arbitrary().unwrap());
    let mut run = Run { network, pipes: Vec::new() };
    run.open();
    for _ in 0..MAX_STEPS {
        if input.is_empty() || run.step(&mut input).is_err() {
            break;
        }
    }
    run.read_the_rest();
    for end in run.pipes.iter_mut().flat_map(|pipe| &mut pipe.ends) {
        end.drop_sender(&mut run.network);
        end.drop_receiver(&mut run.network);
    }
    run.network.settle();
    run.network.assert_empty();
}

impl Run {
    fn open(&mut self) {
        if self.pipes.len() < MAX_PIPES
            && let Some(id) = self.network.open()
        {
            let ends = [Application::new(CLIENT, id), Application::new(SERVER, id)];
            self.pipes.push(Pipe { id, ends, finished: [false; 2], broken: [false; 2] });
        }
    }

    fn step(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let action = input.arbitrary::<u8>()?;
        let side = input.int_in_range(CLIENT..=SERVER)?;
        let index = input.choose_index(self.pipes.len())?;
        let (network, pipe) = (&mut self.network, &mut self.pipes[index]);
        let stripes = network.stripes_on_the_way(side);
        match action {
            0..40 => _ = network.write(side),
            40..85 => _ = network.deliver_frame(side, pipe.id),
            85..110 if stripes > 0 => {
                _ = network.deliver_stripe(side, input.choose_index(stripes)?)
            }
            110..114 if stripes > 0 => network.hand_back(side, input.choose_index(stripes)?),
            114..124 => _ = network.deliver_notice(side),
            124..127 => network.lend(side, *input.choose(&BUDGETS)?),
            127..130 => network.age_credit(side),
            130..136 => _ = network.settle(),
            136..190 if pipe.ends[side].can_send() => pipe.act_as_sender(network, side, input)?,
            190..250 if pipe.ends[side].can_receive() => {
                pipe.act_as_receiver(network, side, input)?;
            }
            250..255 => self.open(),
            255 => self.end_connection(side, input.int_in_range(0..=3)?),
            _ => {}
        }
        Ok(())
    }

    fn end_connection(&mut self, side: usize, how: u8) {
        let error = Error::new(ErrorKind::PeerLost, "the connection has ended");
        match how {
            0 => self.network.with(side, |table| table.shut_down(&error)),
            1 => {
                self.network.with(side, |table| table.disconnect(&error));
                self.network.with(1 - side, |table| table.disconnect(&error));
            }
            _ => return,
        }
        for pipe in &mut self.pipes {
            pipe.broken = [true; 2];
        }
    }

    /// Finishes every pipe, and reads each to its end. No reader or closer may be left waiting.
    fn read_the_rest(&mut self) {
        let network = &mut self.network;
        for pipe in &mut self.pipes {
            for side in [CLIENT, SERVER] {
                if pipe.ends[side].can_send() {
                    pipe.finish(network, side);
                }
            }
        }
        // One pipe at a time, since a reader that has paused must not hold up another.
        for pipe in &mut self.pipes {
            for side in [CLIENT, SERVER] {
                while pipe.ends[side].can_receive() {
                    match pipe.recv(network, side) {
                        Poll::Ready(true) => {}
                        Poll::Ready(false) => break,
                        Poll::Pending => assert!(network.settle(), "`recv` waits for ever"),
                    }
                }
                network.settle();
                if pipe.ends[1 - side].can_send() {
                    assert!(pipe.flush(network, 1 - side, true), "`close` waits for ever");
                }
            }
        }
    }
}

impl Pipe {
    fn act_as_sender(
        &mut self,
        network: &mut Network,
        side: usize,
        input: &mut Unstructured<'_>,
    ) -> Result<()> {
        match input.int_in_range(0..=39)? {
            0 => self.finish(network, side),
            1 => self.ends[side].drop_sender(network),
            2 => {
                let reason = Reason::new(ErrorKind::Aborted, "");
                self.ends[side].change(network, |pipe, connection| pipe.abort(reason, connection));
                self.broken = [true; 2];
            }
            3..10 => _ = self.flush(network, side, self.finished[side]),
            _ => {
                if let Poll::Ready(Err(error)) =
                    self.ends[side].send(network, *input.choose(&LENGTHS)?)
                {
                    assert!(self.finished[side] || self.broken[side], "{error}");
                }
            }
        }
        Ok(())
    }

    fn act_as_receiver(
        &mut self,
        network: &mut Network,
        side: usize,
        input: &mut Unstructured<'_>,
    ) -> Result<()> {
        let [client, server] = &mut self.ends;
        let (end, peer) = if side == CLIENT { (client, server) } else { (server, client) };
        match input.int_in_range(0..=39)? {
            0 => {
                end.drop_receiver(network);
                self.broken[1 - side] = true;
            }
            1..4 => end.refuse(network),
            4 => _ = end.change(network, |pipe, _| pipe.unpost()),
            5 => {
                let bytes = *input.choose(&BUDGETS)?;
                end.change(network, |pipe, _| pipe.set_window(bytes));
            }
            6..8 => {
                let ask_first = input.arbitrary()?;
                end.change(network, |pipe, _| pipe.set_ask_first(ask_first));
            }
            8..18 => {
                // The right length if its message has been sent, and otherwise a guess.
                let number = end.taken + end.change(network, |pipe, _| pipe.posted());
                end.post(network, *peer.sent.get(number).unwrap_or(input.choose(&LENGTHS)?));
            }
            _ => _ = self.recv(network, side),
        }
        Ok(())
    }

    fn finish(&mut self, network: &mut Network, side: usize) {
        self.ends[side].change(network, |pipe, _| pipe.finish());
        self.finished[side] = true;
    }

    /// Receives once, and checks the answer. Gives whether more may follow.
    fn recv(&mut self, network: &mut Network, side: usize) -> Poll<bool> {
        let number = self.ends[side].taken;
        let result = std::task::ready!(self.ends[side].recv(network));
        let sender = &self.ends[1 - side];
        let all_taken = number == sender.sent.len();
        match result {
            Ok(Some(len)) => assert_eq!(len, sender.sent[number]),
            Ok(None) => {
                assert!(all_taken && self.finished[1 - side], "a false end");
                return Poll::Ready(false);
            }
            // The message does not fit the buffers that were posted for it.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                assert!(!self.ends[side].change(network, |pipe, _| pipe.unpost()).is_empty());
            }
            Err(error) => {
                assert!(self.broken[1 - side] || (all_taken && !sender.can_send()), "{error}");
                return Poll::Ready(false);
            }
        }
        Poll::Ready(true)
    }

    /// Flushes or closes once, and checks the answer. Returns whether there was one.
    fn flush(&mut self, network: &mut Network, side: usize, with_end: bool) -> bool {
        let Poll::Ready(result) = self.ends[side].flush(network, with_end) else { return false };
        match result {
            Ok(()) => assert_eq!(self.ends[1 - side].taken, self.ends[side].sent.len()),
            Err(error) => assert!(self.broken[side] || error.kind() == ErrorKind::Refused),
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    #[test]
    fn two_ends_keep_their_promises_in_random_runs() {
        for seed in 0..1000 {
            let mut data = [0; 1200];
            SmallRng::seed_from_u64(seed).fill_bytes(&mut data);
            let passed = std::panic::catch_unwind(|| super::two_ends(&data));
            assert!(passed.is_ok(), "seed {seed}");
        }
    }
}
