//! Tells loss that a bad link causes from loss that we cause.

/// The most loss that is put down to the link. Links are expected to lose up to 3%.
const TOLERATED: f64 = 0.04;

/// The fewest packets over which a share is worth computing.
const MIN_PACKETS: f64 = 256.0;

/// Counts of recent packets.
#[derive(Debug, Clone, Default)]
pub(super) struct Loss {
    acked: f64,
    lost: f64,
    /// The usual share of loss, of what is tolerated.
    usual: f64,
    /// The same two counts over the last ten round trips or so.
    lasting: [f64; 2],
}

impl Loss {
    /// `window` is in packets too. `rounds` is how many round trips have passed since the last call.
    pub(super) fn acked(&mut self, packets: f64, window: f64, rounds: f64) {
        self.acked += packets;
        let fade = (1.0 - rounds / 10.0).max(0.0);
        self.lasting = [self.lasting[0] * fade + packets, self.lasting[1] * fade];
        if self.acked >= window.max(MIN_PACKETS) {
            self.usual += (self.share().min(TOLERATED) - self.usual) / 2.0;
            // Halving, not clearing, so that there are always enough packets to judge by.
            self.acked /= 2.0;
            self.lost /= 2.0;
        }
    }

    /// Returns the share of loss, if it is more than chance makes of the tolerated share.
    pub(super) fn lost(&mut self, packets: f64) -> Option<f64> {
        self.lasting[1] += packets;
        self.lost += packets;
        let expected = (self.acked + self.lost) * TOLERATED;
        let share = self.share();
        (self.lost > expected + 3.0 * expected.sqrt() + 2.0).then(|| {
            (self.acked, self.lost) = (0.0, 0.0);
            share
        })
    }

    pub(super) fn usual(&self) -> f64 {
        self.usual
    }

    /// Whether all loss lately is no more than a link may cause.
    pub(super) fn is_random(&self) -> bool {
        self.lasting() <= TOLERATED
    }

    /// Leaves the loss so far out of `lasting`.
    pub(super) fn forgive(&mut self) {
        self.lasting[1] = 0.0;
    }

    /// The share of all loss lately.
    pub(super) fn lasting(&self) -> f64 {
        let [acked, lost] = self.lasting;
        lost / (acked + lost).max(1.0)
    }

    fn share(&self) -> f64 {
        self.lost / (self.acked + self.lost)
    }
}
