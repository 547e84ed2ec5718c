//! How a busy task lets others run between its turns.

use std::{future::poll_fn, task::Poll};

use tokio::{runtime::Handle, task::yield_now};

/// On a runtime with several threads, every yield wakes one that is idle, only for it to find no
/// work. Other tasks have other threads there, so a task yields after this many turns, which take
/// about a millisecond.
const TURNS_WITH_THREADS: u32 = 4;

/// With news on so many pipes in one turn, more of the application's tasks are about to write. One
/// caller alone has news on two: the end of its last call, and its next.
const MANY_PIPES: usize = 4;

/// It bounds how many writes a burst affects after it is over.
const MOST_PIPES: usize = 64;

pub(super) struct Yielding {
    has_threads: bool,
    turns: u32,
}

/// What a turn's frames have given to the application.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivered {
    Nothing,
    /// A task that waited on its pipe is woken.
    ToReader,
    /// The task that accepts it may pass it on to another.
    NewPipe,
}

/// Decides when a connection leaves its output to its next turn, so that the application's tasks run
/// first. A task that was just given a message often answers at once, and then the answer, the receipt
/// and the acknowledgement share one packet.
pub(super) struct Deferral {
    has_threads: bool,
    /// The most pipes that had news in one turn, up to `MOST_PIPES`, less one for each write since.
    recent_pipes: usize,
    /// What the last turn waits for, if it has left its output.
    pause: Option<Pause>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pause {
    /// Until a task writes, or this thread has nothing else to run.
    UntilWoken,
    /// Until it has been through the runtime's queue this many times.
    InQueue(u8),
}

impl Yielding {
    pub(super) fn new(runtime: &Handle) -> Self {
        Self { has_threads: has_threads(runtime), turns: 0 }
    }

    /// For a task that has another turn due at once.
    pub(super) async fn after_turn(&mut self) {
        self.turns += 1;
        if !self.has_threads || self.turns >= TURNS_WITH_THREADS {
            self.turns = 0;
            // Unlike waking ourselves, this lets the runtime look at its sockets first.
            yield_now().await;
        }
    }

    /// As `after_turn`, for a task whose turn may have left its output.
    pub(super) async fn after_turn_with(&mut self, deferral: &Deferral) {
        let Some(pause) = deferral.pause else { return self.after_turn().await };
        self.turns = 0;
        match pause {
            Pause::UntilWoken => yield_now().await,
            Pause::InQueue(mut times) => {
                poll_fn(|cx| {
                    let Some(left) = times.checked_sub(1) else { return Poll::Ready(()) };
                    times = left;
                    cx.waker().wake_by_ref();
                    Poll::Pending
                })
                .await;
            }
        }
    }
}

impl Deferral {
    pub(super) fn new(runtime: &Handle) -> Self {
        Self { has_threads: has_threads(runtime), recent_pipes: 0, pause: None }
    }

    /// Whether a turn that had news on so many `pipes` leaves its output. Two in a row never do.
    pub(super) fn defers(&mut self, pipes: usize, delivered: Delivered) -> bool {
        self.recent_pipes = self.recent_pipes.max(pipes).min(MOST_PIPES);
        // With threads, a task that is woken runs next. So each write would get a packet of its own.
        let is_crowded = self.has_threads && self.recent_pipes >= MANY_PIPES;
        self.pause = match delivered {
            _ if self.pause.is_some() => None,
            Delivered::Nothing if !is_crowded => None,
            _ if self.has_threads && !is_crowded => Some(Pause::UntilWoken),
            Delivered::NewPipe => Some(Pause::InQueue(2)),
            _ => Some(Pause::InQueue(1)),
        };
        if self.pause.is_none() {
            self.recent_pipes = self.recent_pipes.saturating_sub(1);
        }
        self.pause.is_some()
    }

    /// Whether a task that writes during this pause must wake the connection's.
    pub(super) fn wants_waking(&self) -> bool {
        self.pause == Some(Pause::UntilWoken)
    }
}

fn has_threads(runtime: &Handle) -> bool {
    runtime.metrics().num_workers() > 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pauses(has_threads: bool, turns: &[(usize, Delivered)]) -> Vec<Option<Pause>> {
        let mut deferral = Deferral { has_threads, recent_pipes: 0, pause: None };
        let pause = |&(pipes, delivered)| {
            deferral.defers(pipes, delivered);
            deferral.pause
        };
        turns.iter().map(pause).collect()
    }

    #[test]
    fn output_never_waits_for_two_turns_in_a_row() {
        for has_threads in [false, true] {
            let pauses = pauses(has_threads, &[(100, Delivered::NewPipe); 4]);
            assert_eq!(pauses, [Some(Pause::InQueue(2)), None].repeat(2));
        }
    }

    #[test]
    fn with_threads_writes_are_gathered_only_while_many_pipes_have_news() {
        let mut turns = vec![(1000, Delivered::ToReader)];
        turns.extend([(0, Delivered::Nothing); 130]);
        turns.push((2, Delivered::NewPipe));
        let pauses = pauses(true, &turns);
        assert_eq!(pauses[..4], [Some(Pause::InQueue(1)), None].repeat(2));
        assert_eq!(pauses[129..], [None, None, Some(Pause::UntilWoken)]);
    }
}
