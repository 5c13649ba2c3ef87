//! Look-ups about single nodes, merged so that calls grow with pages and not with nodes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use provider_core::cloud::{Batcher, CloudError};
use provider_core::node::{InstanceDetails, InstanceSource, ResourceError, Subnet};
use provider_core::{EniId, InstanceId, SubnetId};

use super::tags;
use crate::ec2::{Instance, InstanceType, Interface, InterfaceApi, action};

const MAX_FILTER_VALUES: usize = 200;
const MAX_TYPES: usize = 100;
const PAUSE: Duration = Duration::from_millis(100);
/// No pod waits for a reconciliation, so many nodes can share each call.
const BACKGROUND_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct DescribeBatcher {
    ec2: Arc<dyn InterfaceApi>,
    instances: Batcher<InstanceId, Instance>,
    types: Batcher<String, InstanceType>,
    subnets: Batcher<SubnetId, Subnet>,
    interfaces: Batcher<InstanceId, Vec<Interface>>,
    background_interfaces: Batcher<InstanceId, Vec<Interface>>,
    interfaces_by_id: Batcher<EniId, Interface>,
}

impl DescribeBatcher {
    pub(super) fn new(ec2: Arc<dyn InterfaceApi>) -> Self {
        Self {
            ec2,
            instances: Batcher::new(action::DESCRIBE_INSTANCES, MAX_FILTER_VALUES, PAUSE),
            types: Batcher::new(action::DESCRIBE_TYPES, MAX_TYPES, PAUSE),
            subnets: Batcher::new(action::DESCRIBE_SUBNETS, MAX_FILTER_VALUES, PAUSE),
            interfaces: Batcher::new(action::DESCRIBE_INTERFACES, MAX_FILTER_VALUES, PAUSE),
            background_interfaces: Batcher::new(action::DESCRIBE_INTERFACES, MAX_FILTER_VALUES, BACKGROUND_PAUSE),
            interfaces_by_id: Batcher::new(action::DESCRIBE_INTERFACES, MAX_FILTER_VALUES, PAUSE),
        }
    }

    pub(super) async fn run(&self) {
        let ec2 = &self.ec2;
        tokio::join!(
            self.instances.run(|ids| async move { Ok(by(ec2.instances(&ids).await?, |it| &it.id)) }),
            self.types.run(|names| async move { Ok(by(ec2.instance_types(&names).await?, |it| &it.name)) }),
            self.subnets.run(|ids| async move { Ok(by(ec2.subnets(&ids).await?, |it| &it.id)) }),
            self.interfaces.run(|ids| self.list_interfaces(ids)),
            self.background_interfaces.run(|ids| self.list_interfaces(ids)),
            self.interfaces_by_id.run(|ids| async move { Ok(by(ec2.interfaces(&ids).await?, |it| &it.id)) }),
        );
    }

    /// `None` if it has ended.
    pub(super) async fn find_instance(&self, id: &InstanceId) -> Result<Option<Instance>, CloudError> {
        self.instances.request(id.clone()).await
    }

    pub(super) async fn require_instance(&self, id: &InstanceId) -> Result<Instance, CloudError> {
        self.find_instance(id)
            .await?
            .ok_or_else(|| missing(action::DESCRIBE_INSTANCES, "InvalidInstanceID.NotFound", id.as_str()))
    }

    /// The interfaces that are tagged for an instance, by any controller.
    pub(super) async fn interfaces(&self, id: &InstanceId) -> Result<Vec<Interface>, CloudError> {
        Ok(self.interfaces.request(id.clone()).await?.unwrap_or_default())
    }

    /// The same, after a longer wait for other requests to share the call.
    pub(super) async fn background_interfaces(&self, id: &InstanceId) -> Result<Vec<Interface>, CloudError> {
        Ok(self.background_interfaces.request(id.clone()).await?.unwrap_or_default())
    }

    /// Those of these interfaces that exist, whatever their tags.
    pub(super) async fn find_interfaces(&self, ids: Vec<EniId>) -> Result<Vec<Interface>, CloudError> {
        let found = futures::future::try_join_all(ids.into_iter().map(|id| self.interfaces_by_id.request(id))).await?;
        Ok(found.into_iter().flatten().collect())
    }

    async fn list_interfaces(&self, ids: Vec<InstanceId>) -> Result<BTreeMap<InstanceId, Vec<Interface>>, CloudError> {
        let ids: Vec<_> = ids.iter().map(ToString::to_string).collect();
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for interface in self.ec2.interfaces_tagged(tags::INSTANCE, &ids).await? {
            if let Some(instance) = tags::instance_of(&interface) {
                found.entry(instance).or_default().push(interface);
            }
        }
        Ok(found)
    }
}

fn by<K: Ord + Clone, V>(items: Vec<V>, key: impl Fn(&V) -> &K) -> BTreeMap<K, V> {
    items.into_iter().map(|item| (key(&item).clone(), item)).collect()
}

fn missing(action: &'static str, code: &str, name: &str) -> CloudError {
    CloudError::new(action, code, format!("{name} does not exist"))
}

#[async_trait]
impl InstanceSource for DescribeBatcher {
    async fn instance(&self, id: &InstanceId) -> Result<InstanceDetails, ResourceError> {
        let Instance { id, instance_type, platform, subnet, groups, device_indexes, .. } =
            self.require_instance(id).await?;
        let sized = self.types.request(instance_type.clone()).await?;
        let sized = sized.ok_or_else(|| missing(action::DESCRIBE_TYPES, "InvalidInstanceType", &instance_type))?;
        let mut details = InstanceDetails::new(id, instance_type, subnet);
        (details.platform, details.groups, details.device_indexes) = (platform, groups, device_indexes);
        (details.is_nitro, details.max_interfaces) = (sized.is_nitro, sized.max_interfaces);
        Ok(details)
    }

    async fn subnet(&self, id: &SubnetId) -> Result<Subnet, ResourceError> {
        let subnet = self.subnets.request(id.clone()).await?;
        Ok(subnet.ok_or_else(|| missing(action::DESCRIBE_SUBNETS, "InvalidSubnetID.NotFound", id.as_str()))?)
    }
}
