//! A flow is the messages that one sender sends to one receiver. This is the record of them all.

use std::cell::RefCell;

use tensorduct::Message;

use super::world::World;

/// Within a pipe's reserve, past it, and striped.
pub(super) const LENGTHS: [usize; 8] = [0, 10, 10, 1000, 20_000, 40_000, 70_000, 280_000];

#[derive(Default)]
pub(super) struct Flows(RefCell<Vec<Flow>>);

struct Flow {
    /// The length of each message that is to be sent.
    lengths: Vec<usize>,
    /// How many `send` has accepted, and how many the receiver has taken.
    committed: usize,
    taken: usize,
    finished: bool,
}

impl Flows {
    /// Plans a flow of at least one message, and returns its number.
    pub(super) fn plan(&self, world: &World) -> usize {
        let lengths = (0..=world.below(10)).map(|_| world.pick(&LENGTHS)).collect();
        let mut flows = self.0.borrow_mut();
        flows.push(Flow { lengths, committed: 0, taken: 0, finished: false });
        flows.len() - 1
    }

    /// The first message of `flow` that is not committed, if there is one.
    pub(super) fn next_message(&self, world: &World, flow: usize) -> Option<Message> {
        let Flow { lengths, committed, .. } = &self.0.borrow()[flow];
        let tensor = world.tensor(*committed as u8, *lengths.get(*committed)?);
        Some(Message::new().with_metadata(format!("{flow} {committed}")).with_tensor("x", tensor))
    }

    /// The length of the message that comes `ahead` places after the next to be taken.
    pub(super) fn length_ahead(&self, flow: usize, ahead: usize) -> Option<usize> {
        let Flow { lengths, taken, .. } = &self.0.borrow()[flow];
        lengths.get(taken + ahead).copied()
    }

    pub(super) fn note_committed(&self, flow: usize) {
        self.0.borrow_mut()[flow].committed += 1;
    }

    pub(super) fn note_finished(&self, flow: usize) {
        self.0.borrow_mut()[flow].finished = true;
    }

    /// Checks that `message` is whole, was committed, and is the next of its flow. Returns the flow.
    pub(super) fn take(&self, message: &Message) -> usize {
        let (flow, number) = str::from_utf8(message.metadata()).unwrap().split_once(' ').unwrap();
        let (flow, number): (usize, usize) = (flow.parse().unwrap(), number.parse().unwrap());
        let Flow { lengths, committed, taken, .. } = &mut self.0.borrow_mut()[flow];
        assert!(number < *committed, "a send that was cancelled or failed has arrived");
        assert_eq!(number, *taken, "a message is lost or repeated");
        let bytes = message.tensor("x").unwrap().as_bytes().unwrap();
        assert!(*bytes == vec![number as u8; lengths[number]], "a message has changed");
        *taken += 1;
        flow
    }

    /// Checks a sender's belief that all it has committed was taken.
    pub(super) fn assert_delivered(&self, flow: usize) {
        let Flow { committed, taken, .. } = self.0.borrow()[flow];
        assert_eq!(taken, committed, "a flush or a close succeeded, and messages were lost");
    }

    /// Checks a receiver's belief that the flow has ended cleanly. `None` if it took nothing.
    pub(super) fn assert_ended(&self, flow: Option<usize>) {
        let flow = flow.expect("a clean end came with no message");
        let Flow { lengths, taken, finished, .. } = &self.0.borrow()[flow];
        assert!(*finished && *taken == lengths.len(), "a clean end came too soon");
    }

    pub(super) fn assert_all_ended(&self) {
        for flow in 0..self.0.borrow().len() {
            self.assert_ended(Some(flow));
        }
    }
}
