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

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use provider_core::InstanceId;
use provider_core::cloud::{CloudError, Gate};
use provider_core::cluster::{BadProviderIds, instance_ids, ready_condition};

pub use self::report::Report;
#[cfg(any(test, feature = "mock"))]
pub use self::sink::MockMetricSink;
pub use self::sink::{Dimensions, Metric, MetricSink, publish};
use crate::ec2::Ec2Client;
use crate::ec2::{Ec2, Instance};

/// One node's times. Both are `None` if EC2 no longer knows its instance.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeTiming {
    /// The node's name.
    pub node: String,
    /// Its instance.
    pub instance: InstanceId,
    /// What kind of node it is.
    pub dimensions: Dimensions,
    /// From the launch to the creation of the Node; `None` if the instance has been started again since.
    pub to_registration: Option<Duration>,
    /// From the launch to when the node last became ready, which is all that Kubernetes keeps; `None` if it is not.
    pub to_ready: Option<Duration>,
}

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

/// Times each node. It asks EC2 about 200 instances a call, with pacing and retries.
pub async fn measure(nodes: &[Node], ec2: Arc<dyn Ec2>) -> Result<Vec<NodeTiming>, TimingError> {
    let ids = instance_ids(nodes).map_err(TimingError::ProviderIds)?;
    let instances = Ec2Client::new(ec2, Gate::default()).instances_by_id(&ids).await.map_err(TimingError::Describe)?;
    Ok(nodes.iter().zip(&ids).map(|(node, id)| time(node, id, instances.get(id))).collect())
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
