//! How long EC2 nodes took from their launch to joining the cluster, and to being ready.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use compute::ec2::SdkEc2;
//! use compute::timings::{Report, measure, publish};
//! use provider_core::cluster::NodeWaiter;
//!
//! # async fn time(client: kube::Client, ec2: aws_sdk_ec2::Client) -> Result<(), provider_core::BoxError> {
//! let nodes = NodeWaiter::new(client).until_ready(3).await?;
//! let mut report = Report::default();
//! publish(&measure(&nodes, Arc::new(SdkEc2::new(&ec2))).await?, &mut report);
//! print!("{}", report.table());
//! # Ok(())
//! # }
//! ```

mod distribution;
mod report;
mod sink;
mod timing;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use provider_core::InstanceId;
use provider_core::cloud::{CloudError, Gate};
use provider_core::cluster::{BadProviderIds, instance_ids, partition_by_instance, ready_condition};

pub use self::report::Report;
#[cfg(any(test, feature = "mock"))]
pub use self::sink::MockMetricSink;
pub use self::sink::{Metric, MetricSink, publish};
pub use self::timing::{Dimensions, NodeTiming};
use crate::ec2::{Ec2, Ec2Client, Instance};

/// Why nodes could not be timed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TimingError {
    /// Some nodes are not EC2 instances.
    #[error("not every node is an EC2 instance")]
    ProviderIds(#[source] BadProviderIds),
    /// EC2 failed.
    #[error("cannot describe the nodes' instances")]
    Describe(#[source] CloudError),
}

/// The outcome of [`measure_available`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Measurement {
    /// The times of the nodes that are EC2 instances.
    pub timings: Vec<NodeTiming>,
    /// The other nodes, such as Fargate or hybrid ones, if there are any.
    pub skipped: Option<BadProviderIds>,
}

/// Times each node, where all must be EC2 instances. [`measure_available`] skips those that are not.
///
/// # Errors
/// If any node's provider id names no EC2 instance, or if EC2 fails.
pub async fn measure(nodes: &[Node], ec2: Arc<dyn Ec2>) -> Result<Vec<NodeTiming>, TimingError> {
    instance_ids(nodes).map_err(TimingError::ProviderIds)?;
    Ok(measure_available(nodes, ec2).await?.timings)
}

/// Times each node that is an EC2 instance, and reports the others. It describes 200 instances a call, with retries.
///
/// # Errors
/// [`TimingError::Describe`] if EC2 fails.
pub async fn measure_available(nodes: &[Node], ec2: Arc<dyn Ec2>) -> Result<Measurement, TimingError> {
    let (nodes, skipped) = partition_by_instance(nodes);
    let ids: Vec<_> = nodes.iter().map(|(_, id)| id.clone()).collect();
    let instances = Ec2Client::new(ec2, Gate::default()).instances_by_id(&ids).await.map_err(TimingError::Describe)?;
    Ok(Measurement { timings: nodes.iter().map(|(node, id)| time(node, id, instances.get(id))).collect(), skipped })
}

fn time(node: &Node, id: &InstanceId, instance: Option<&Instance>) -> NodeTiming {
    let since_launch = |time: Option<&Time>| {
        // Kubernetes keeps whole seconds, so a finer launch time could seem to be the later one.
        let seconds = time?.0.as_second() - instance?.launched_at?.as_second();
        Some(Duration::from_secs(seconds.try_into().ok()?))
    };
    let system = node.status.as_ref().and_then(|status| status.node_info.clone()).unwrap_or_default();
    NodeTiming {
        node: node.name_any(),
        instance: id.clone(),
        dimensions: Dimensions {
            distribution: distribution::of(&system.os_image),
            instance_type: instance.map(|instance| instance.instance_type.clone()).unwrap_or_default(),
            architecture: system.architecture,
            os: Some(system.operating_system),
            os_image: Some(system.os_image),
        },
        to_registration: since_launch(node.metadata.creation_timestamp.as_ref()),
        to_ready: since_launch(ready_condition(node).and_then(|ready| ready.last_transition_time.as_ref())),
    }
}
