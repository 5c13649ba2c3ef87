//! Tells one dead instance from an outage on the controller's side.

use std::time::Duration;

use tokio::time::Instant;

/// One period in which an agent cannot be reached.
pub(super) struct Unreachable {
    began: Instant,
    /// Since when it has been unreachable while the others were not.
    alone_since: Instant,
    was_shared: bool,
}

impl Unreachable {
    pub fn beginning(now: Instant) -> Self {
        Self { began: now, alone_since: now, was_shared: false }
    }

    pub fn length(&self, now: Instant) -> Duration {
        now - self.began
    }

    /// Nothing so far counts as this agent's fault.
    pub fn reset_alone(&mut self, now: Instant) {
        self.alone_since = now;
    }

    /// For how long this agent alone has been unreachable. `unreachable` includes it.
    pub fn length_alone(&mut self, now: Instant, unreachable: i64, answering: i64) -> Duration {
        let all = unreachable + answering;
        let widespread = (unreachable >= 2 && unreachable * 2 >= all) || (unreachable >= 5 && unreachable * 10 >= all);
        // That the others' pods have since been deleted does not show that the fault is over.
        if widespread || (self.was_shared && answering == 0) {
            self.was_shared = true;
            self.alone_since = now;
        }
        now - self.alone_since
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The minutes alone after one reading of (unreachable, answering) a minute.
    fn minutes_alone(readings: &[(i64, i64)]) -> u64 {
        let start = Instant::now();
        let mut outage = Unreachable::beginning(start);
        let at = |minute: u64| start + Duration::from_secs(60 * minute);
        let lengths = (1..)
            .zip(readings)
            .map(|(minute, &(unreachable, answering))| outage.length_alone(at(minute), unreachable, answering));
        lengths.fold(0, |_, length| length.as_secs() / 60)
    }

    #[test]
    fn a_lone_outage_counts() {
        assert_eq!(minutes_alone(&[(1, 0), (1, 0)]), 2);
        assert_eq!(minutes_alone(&[(2, 20), (5, 100)]), 2);
    }

    #[test]
    fn a_shared_outage_does_not() {
        assert_eq!(minutes_alone(&[(2, 0), (2, 2)]), 0);
        assert_eq!(minutes_alone(&[(30, 70)]), 0);
        assert_eq!(minutes_alone(&[(3, 0), (1, 0), (1, 0)]), 0);
    }

    #[test]
    fn the_count_begins_again_when_the_others_return() {
        assert_eq!(minutes_alone(&[(3, 0), (3, 0), (3, 0), (1, 2)]), 1);
    }
}
