//! The highest rate of the last few busy round trips.
//!
//! `model` says what "chosen by trial" and "in simulation" mean for a constant.

/// The length of a period, in round trips. A rate is remembered for one to two periods.
///
/// Chosen by trial. If it is shorter, a stall at either end passes for a slower link. If it is
/// longer, the window stays too large after the link slows. In simulation, for 8 s after the rate
/// halves in a buffer of 1 s, the mean queue is 55 ms, but 162 ms with 10.
const PERIOD_ROUNDS: f64 = 3.0;

/// Rates are in bytes a second.
#[derive(Debug, Clone, Default)]
pub(super) struct Peak {
    last_period: f64,
    this_period: f64,
    /// How many busy round trips this period has lasted.
    age: f64,
}

impl Peak {
    /// `busy_rounds` is how many round trips have passed since the last call, or zero if the flow
    /// had too little to send in them. So a flow that has little to send forgets nothing.
    pub(super) fn record(&mut self, rate: f64, busy_rounds: f64) {
        self.age += busy_rounds.min(1.0);
        if self.age >= PERIOD_ROUNDS {
            self.last_period = self.this_period;
            self.this_period = 0.0;
            self.age = 0.0;
        }
        self.this_period = self.this_period.max(rate);
    }

    pub(super) fn rate(&self) -> f64 {
        self.last_period.max(self.this_period)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_outlives_a_stall_and_a_lull_and_follows_a_lasting_fall() {
        let mut peak = Peak::default();
        peak.record(100.0, 1.0);
        for _ in 0..2 {
            peak.record(10.0, 1.0);
        }
        for _ in 0..1000 {
            peak.record(1.0, 0.0);
        }
        assert_eq!(peak.rate(), 100.0);
        for _ in 0..4 {
            peak.record(50.0, 1.0);
        }
        assert_eq!(peak.rate(), 50.0);
    }
}
