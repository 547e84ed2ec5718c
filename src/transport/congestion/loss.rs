//! Tells the random loss of a bad link from the loss that congestion causes.
//!
//! Packets are counted over two spans. The short one, about a window, shows a burst of heavy loss
//! at once. The long one, about ten round trips, shows loss that is milder but lasts.
//!
//! `model` says what "chosen by trial" and "in simulation" mean for a constant.

/// The highest share of loss that is taken to be the link's own.
///
/// `docs/wan.md` promises to work with 3% of random loss, and this leaves a margin of one point.
/// Congestion that drops less than this goes unnoticed here, so it should be no larger.
const TOLERATED: f64 = 0.04;

/// The short count is not halved until it holds this many acknowledged packets.
///
/// At the tolerated share, 256 packets include about 10 losses, give or take 3. A share that was
/// computed from fewer would be mostly noise.
const MIN_SAMPLE_PACKETS: f64 = 256.0;

/// Loss is heavy when it exceeds the tolerated count by this many standard deviations.
///
/// Random losses are close to a Poisson count, whose standard deviation is the square root of its
/// mean. A large count exceeds its mean by three of them about once in 700 tries.
const HEAVY_DEVIATIONS: f64 = 3.0;

/// Heavy loss must also exceed that limit by this many packets.
///
/// The rule of three deviations fails for small counts. Without this, one lost packet would be
/// heavy loss if it were the first to be counted: 1 > 0.04 + 3 × √0.04.
const HEAVY_EXTRA_PACKETS: f64 = 2.0;

/// The weight of the newest short count in the usual share of loss.
///
/// Chosen by trial. With more, the window follows the noise of each count. With less, it is slow to
/// make up for a link's loss.
const USUAL_WEIGHT: f64 = 0.5;

/// About how many round trips the long count covers.
///
/// Chosen by trial. Over fewer, one overflow of a queue looks like lasting loss. Over more, an
/// overload is seen later: in simulation the queue drops 2.1% of six flows' packets, but 2.5% with
/// 30.
const LASTING_ROUNDS: f64 = 10.0;

#[derive(Debug, Clone, Default)]
pub(super) struct Loss {
    short: Count,
    long: Count,
    usual_share: f64,
}

/// Numbers of packets. They are fractions because old packets fade out of them.
#[derive(Debug, Clone, Default)]
struct Count {
    acked: f64,
    lost: f64,
}

impl Loss {
    /// `window` is in packets too. `rounds` is the time since the last call, in round trips.
    pub(super) fn record_acked(&mut self, packets: f64, window: f64, rounds: f64) {
        self.long.scale((1.0 - rounds / LASTING_ROUNDS).max(0.0));
        self.long.acked += packets;

        self.short.acked += packets;
        if self.short.acked >= window.max(MIN_SAMPLE_PACKETS) {
            let share = self.short.share_lost().min(TOLERATED);
            self.usual_share += (share - self.usual_share) * USUAL_WEIGHT;
            // The count is halved and not cleared, so that enough packets remain to judge by.
            self.short.scale(0.5);
        }
    }

    /// Returns the share of recent packets that were lost, if the loss is heavy: too much for a bad
    /// link to cause by chance. The short count then starts again.
    pub(super) fn record_lost(&mut self, packets: f64) -> Option<f64> {
        self.long.lost += packets;
        self.short.lost += packets;

        let tolerated = self.short.total() * TOLERATED;
        let limit = tolerated + HEAVY_DEVIATIONS * tolerated.sqrt() + HEAVY_EXTRA_PACKETS;
        if self.short.lost > limit {
            let share = self.short.share_lost();
            self.short = Count::default();
            Some(share)
        } else {
            None
        }
    }

    /// The share of packets that the link usually loses. It never exceeds the tolerated share.
    pub(super) fn usual_share(&self) -> f64 {
        self.usual_share
    }

    /// The share of packets lost over the long count, whatever the cause.
    pub(super) fn lasting_share(&self) -> f64 {
        self.long.lost / self.long.total().max(1.0)
    }

    /// True if the lasting share is no more than a bad link may cause.
    pub(super) fn is_random(&self) -> bool {
        self.lasting_share() <= TOLERATED
    }

    /// Leaves all loss so far out of the lasting share.
    pub(super) fn clear_lasting(&mut self) {
        self.long.lost = 0.0;
    }
}

impl Count {
    fn total(&self) -> f64 {
        self.acked + self.lost
    }

    fn share_lost(&self) -> f64 {
        self.lost / self.total()
    }

    fn scale(&mut self, factor: f64) {
        self.acked *= factor;
        self.lost *= factor;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: u32 = 500;

    /// Loses `percent` of the packets of some round trips. Returns how often that was heavy loss.
    fn lose(loss: &mut Loss, percent: u32, rounds: u32) -> usize {
        let mut heavy = 0;
        for packet in 0..rounds * WINDOW {
            if packet % 100 < 100 - percent {
                loss.record_acked(1.0, WINDOW.into(), 1.0 / f64::from(WINDOW));
            } else if loss.record_lost(1.0).is_some() {
                heavy += 1;
            }
        }
        heavy
    }

    #[test]
    fn three_percent_is_random_and_becomes_the_usual_share() {
        let mut loss = Loss::default();
        assert_eq!(lose(&mut loss, 3, 20), 0);
        assert!(loss.is_random());
        assert!((0.025..0.035).contains(&loss.usual_share()), "{loss:?}");
    }

    #[test]
    fn five_percent_is_never_heavy_but_is_not_random_either() {
        let mut loss = Loss::default();
        assert_eq!(lose(&mut loss, 5, 20), 0);
        assert!(!loss.is_random());
        assert!(loss.usual_share() <= 0.04, "{loss:?}");
    }

    #[test]
    fn a_burst_of_over_eight_percent_is_heavy_and_is_reported_once() {
        let mut loss = Loss::default();
        loss.record_acked(250.0, WINDOW.into(), 1.0);
        assert_eq!(loss.record_lost(22.0), None);
        assert_eq!(loss.record_lost(1.0), Some(23.0 / 273.0));
        assert_eq!(loss.record_lost(1.0), None);
    }

    #[test]
    fn two_lost_packets_are_never_heavy() {
        assert_eq!(Loss::default().record_lost(2.0), None);
    }

    #[test]
    fn lasting_loss_fades_and_can_be_cleared() {
        let mut loss = Loss::default();
        lose(&mut loss, 10, 30);
        assert!((0.09..0.11).contains(&loss.lasting_share()), "{loss:?}");
        lose(&mut loss, 0, 10);
        assert!((0.03..0.04).contains(&loss.lasting_share()), "{loss:?}");
        loss.clear_lasting();
        assert_eq!(loss.lasting_share(), 0.0);
    }
}
