//! The highest rate of the last few busy round trips.

/// A rate is remembered for one to two times this many round trips.
const ROUNDS: f64 = 3.0;

#[derive(Debug, Clone, Default)]
pub(super) struct Peak {
    /// Of the last whole period, and of this one.
    rates: [f64; 2],
    age: f64,
}

impl Peak {
    /// `rounds` is how many round trips have passed since the last call, if the flow was busy in
    /// them. So a flow that has little to send forgets nothing.
    pub(super) fn record(&mut self, rate: f64, rounds: f64) {
        self.age += rounds.min(1.0);
        if self.age >= ROUNDS {
            *self = Self { rates: [self.rates[1], 0.0], age: 0.0 };
        }
        self.rates[1] = self.rates[1].max(rate);
    }

    /// Bytes a second.
    pub(super) fn rate(&self) -> f64 {
        self.rates[0].max(self.rates[1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_outlives_a_stall_and_a_lull_and_follows_a_lasting_fall() {
        let mut peak = Peak::default();
        peak.record(100.0, 1.0);
        (0..2).for_each(|_| peak.record(10.0, 1.0));
        (0..1000).for_each(|_| peak.record(1.0, 0.0));
        assert_eq!(peak.rate(), 100.0);
        (0..4).for_each(|_| peak.record(50.0, 1.0));
        assert_eq!(peak.rate(), 50.0);
    }
}
