//! Latency and errors by operation.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::time::Instant;

use super::error::ResourceError;

type Labels = [(&'static str, &'static str); 2];

/// Latency and errors by resource and operation. A provider can add its background work. Clones share the figures.
#[derive(Clone, Debug)]
pub struct OperationMetrics {
    durations: Family<Labels, Histogram, fn() -> Histogram>,
    errors: Family<Labels, Counter>,
}

impl Default for OperationMetrics {
    fn default() -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.01, 3.0, 10));
        Self { durations: Family::new_with_constructor(histogram), errors: Family::default() }
    }
}

impl OperationMetrics {
    /// Times `work`, and counts its failure. A full node is no failure.
    ///
    /// # Errors
    ///
    /// Those of `work`.
    pub async fn measure<T>(
        &self,
        resource: &'static str,
        operation: &'static str,
        work: impl Future<Output = Result<T, ResourceError>>,
    ) -> Result<T, ResourceError> {
        let (labels, start) = ([("resource", resource), ("operation", operation)], Instant::now());
        let result = work.await;
        self.durations.get_or_create(&labels).observe(start.elapsed().as_secs_f64());
        let has_failed = !matches!(result, Ok(_) | Err(ResourceError::Full));
        self.errors.get_or_create(&labels).inc_by(has_failed.into());
        result
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        let help = "How long operations on the resources of managed nodes took";
        registry.register("resource_operation_duration_seconds", help, self.durations.clone());
        let help = "Failed operations on the resources of managed nodes";
        registry.register("resource_operation_errors", help, self.errors.clone());
    }
}
