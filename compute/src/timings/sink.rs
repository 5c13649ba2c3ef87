//! Where timings go.

use std::time::Duration;

use super::timing::{Dimensions, NodeTiming};

/// What was timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Metric {
    /// From an instance's launch to its node's registration.
    Registration,
    /// From an instance's launch to its node's being ready.
    Ready,
}

impl Metric {
    /// Its name in a table or a metrics system.
    pub fn name(self) -> &'static str {
        match self {
            Self::Registration => "registration",
            Self::Ready => "ready",
        }
    }
}

/// Takes timings, for a metrics system or a [`Report`](super::Report).
#[cfg_attr(any(test, feature = "mock"), mockall::automock)]
pub trait MetricSink {
    /// Takes one node's time under one set of dimensions.
    fn record(&mut self, metric: Metric, dimensions: &Dimensions, time: Duration);
}

/// Records each time under its node's dimensions and, where the distribution is known, again under the reduced set.
pub fn publish(timings: &[NodeTiming], sink: &mut dyn MetricSink) {
    for NodeTiming { dimensions, to_registration, to_ready, .. } in timings {
        let reduced = Dimensions { os: None, os_image: None, ..dimensions.clone() };
        for (metric, time) in [(Metric::Registration, to_registration), (Metric::Ready, to_ready)] {
            let Some(time) = *time else { continue };
            sink.record(metric, dimensions, time);
            if reduced.distribution.is_some() {
                sink.record(metric, &reduced, time);
            }
        }
    }
}
