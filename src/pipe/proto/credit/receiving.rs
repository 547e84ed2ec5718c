//! The credit that this end gives its peer.

use std::sync::Arc;

use super::{
    account::{Account, excess_of},
    usage::{MemoryUsage, OutsideCredit},
};
use crate::{Error, Result, wire::RESERVE};

#[derive(Debug)]
pub(in crate::pipe::proto) struct ReceiveCredit {
    budget: u64,
    /// The excess of all pipes.
    used: u64,
    terms: Terms,
    demand: Demand,
    outside: OutsideCredit,
    /// Whether the budget has gone back to the endpoint, so that `used` is outside it too.
    disconnected: bool,
}

/// What the endpoint's budget offers a connection: a notice's fields for the receiver.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(crate) granted: u64,
    pub(crate) target: u64,
    pub(crate) heard: u64,
}

/// What a sender has said: a notice's fields for the sender.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Demand {
    pub(crate) returned: u64,
    pub(crate) wanted: u64,
}

/// What a queued message is counted as.
#[derive(Debug, Clone, Copy)]
pub(in crate::pipe::proto) enum Charge {
    Credit(u64),
    /// A message that asks uses no credit, but its descriptor takes this much memory.
    Descriptor(u64),
}

impl ReceiveCredit {
    /// `budget` is the one in our hello.
    pub(in crate::pipe::proto) fn new(budget: u64, endpoint: Arc<MemoryUsage>) -> Self {
        Self {
            budget,
            used: 0,
            terms: Terms { granted: 0, target: budget, heard: 0 },
            demand: Demand::default(),
            outside: OutsideCredit::new(endpoint),
            disconnected: false,
        }
    }

    /// Counts a message that has arrived on the pipe with `account`, unless there is no room.
    pub(in crate::pipe::proto) fn charge(
        &mut self,
        account: &mut Account,
        charge: Charge,
    ) -> Result<()> {
        let (cost, outside) = match charge {
            Charge::Credit(cost) => (cost, cost.min(RESERVE.saturating_sub(account.used))),
            Charge::Descriptor(bytes) => (0, bytes),
        };
        let total = account.used.saturating_add(cost);
        let more_excess = excess_of(total) - account.excess();
        if more_excess > self.budget - self.used {
            return Err(Error::protocol(format!("a message of {cost} bytes overdraws its credit")));
        }
        self.outside.try_add(outside)?;
        self.used += more_excess;
        account.used = total;
        Ok(())
    }

    /// Stops counting a message.
    pub(in crate::pipe::proto) fn release(&mut self, account: &mut Account, charge: Charge) {
        let cost = match charge {
            Charge::Credit(cost) => cost,
            Charge::Descriptor(bytes) => return self.outside.remove(bytes),
        };
        let excess = account.excess().min(cost);
        account.used -= cost;
        self.used -= excess;
        self.outside.remove(if self.disconnected { cost } else { cost - excess });
    }

    /// Takes in what the endpoint's budget now offers this connection.
    pub(in crate::pipe::proto) fn set_terms(&mut self, terms: Terms) {
        self.budget += terms.granted.wrapping_sub(self.terms.granted);
        self.terms = terms;
    }

    pub(in crate::pipe::proto) fn terms(&self) -> Terms {
        self.terms
    }

    /// Takes in the sender's notice. It cannot give back credit that its messages here still use.
    pub(in crate::pipe::proto) fn set_demand(&mut self, demand: Demand) -> Result<()> {
        let returned = demand.returned.wrapping_sub(self.demand.returned);
        let free = self.budget - self.used;
        if returned > free {
            let text = format!("a notice returns {returned} bytes of credit, of {free} unused");
            return Err(Error::protocol(text));
        }
        self.budget -= returned;
        self.demand = demand;
        Ok(())
    }

    /// The connection has ended. Its unread messages go on counting against the endpoint.
    pub(in crate::pipe::proto) fn disconnect(&mut self) {
        if !self.disconnected {
            self.disconnected = true;
            self.outside.add(self.used);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    fn credit(budget: u64, endpoint: &Arc<MemoryUsage>) -> (ReceiveCredit, Account) {
        (ReceiveCredit::new(budget, endpoint.clone()), Account::default())
    }

    #[test]
    fn the_reserve_needs_no_budget_and_one_more_byte_does() {
        let (mut credit, mut account) = credit(0, &Arc::default());
        credit.charge(&mut account, Charge::Credit(RESERVE)).unwrap();
        let error = credit.charge(&mut account, Charge::Credit(1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol);
    }

    #[test]
    fn credit_that_is_in_use_cannot_be_returned() {
        let (mut credit, mut account) = credit(100, &Arc::default());
        credit.charge(&mut account, Charge::Credit(RESERVE + 60)).unwrap();
        assert!(credit.set_demand(Demand { returned: 41, wanted: 0 }).is_err());
        credit.set_demand(Demand { returned: 40, wanted: 0 }).unwrap();
        assert!(credit.charge(&mut account, Charge::Credit(1)).is_err());
    }

    #[test]
    fn unread_messages_count_against_the_endpoint_after_their_connection_has_ended() {
        let endpoint = Arc::default();
        let (mut credit, mut account) = credit(1 << 20, &endpoint);
        for _ in 0..2 {
            credit.charge(&mut account, Charge::Credit(100_000)).unwrap();
        }
        assert_eq!(endpoint.outside_credit(), RESERVE);
        credit.disconnect();
        assert_eq!(endpoint.outside_credit(), 200_000);
        credit.release(&mut account, Charge::Credit(100_000));
        assert_eq!(endpoint.outside_credit(), 100_000);
        drop(credit);
        assert_eq!(endpoint.outside_credit(), 0);
    }

    #[test]
    fn a_full_endpoint_refuses_the_session_that_filled_it_and_serves_another() {
        let endpoint = Arc::new(MemoryUsage::new(1 << 20));
        let (mut greedy, mut account) = credit(0, &endpoint);
        for _ in 0..65 {
            greedy.charge(&mut account, Charge::Descriptor(1 << 20)).unwrap();
        }
        let error = greedy.charge(&mut account, Charge::Descriptor(1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Overloaded);
        let (mut modest, mut account) = credit(0, &endpoint);
        modest.charge(&mut account, Charge::Credit(RESERVE)).unwrap();
    }
}
