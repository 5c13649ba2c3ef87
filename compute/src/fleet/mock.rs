//! A small account behind the mocks, on which a real [`Fleet`] runs in a unit test.

use std::ops::Deref;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::api::ObjectMeta;
use parking_lot::Mutex;
use provider_core::cloud::CloudError;
use provider_core::{Architecture, BoxError, InstanceId, VirtualNode};
use tokio_util::task::AbortOnDropHandle;
use vm_agent_proto::v1::Description;

use crate::agent::{MockAgent, MockAgents};
use crate::class::{InstanceClass, InstanceClassSpec};
use crate::ec2::{ImageVolumes, Instance, InstanceFilter, InstanceState, InstanceType, LaunchRequest, MockEc2};
use crate::fleet::{Fleet, FleetParts, FleetSettings, MockCluster, PodRecord};

/// An account with one node, one default class and one instance type, whose instances boot at once. It outlasts the
/// fleets that are started on it, as EC2 outlasts a controller.
#[derive(Clone, Default)]
pub struct MockAccount {
    instances: Arc<Mutex<Vec<Instance>>>,
    pods: Arc<Mutex<Vec<PodRecord>>>,
}

/// A [`Fleet`] that runs until this is dropped.
pub struct RunningFleet {
    fleet: Fleet,
    _task: AbortOnDropHandle<()>,
}

impl Deref for RunningFleet {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

impl MockAccount {
    /// Makes a pod on the account's node. Its UID is its name.
    pub fn create_pod(&self, name: &str) -> Arc<Pod> {
        let [name, uid, namespace] = [name, name, "default"].map(|text| Some(text.to_owned()));
        let spec = Some(PodSpec { node_name: Some("node".into()), ..PodSpec::default() });
        let pod = Pod { metadata: ObjectMeta { name, uid, namespace, ..ObjectMeta::default() }, spec, status: None };
        self.pods.lock().extend(PodRecord::of(&pod));
        Arc::new(pod)
    }

    /// Has a pod's status name its instance, as the kubelet would.
    pub fn record(&self, pod: &Pod, instance: &InstanceId) {
        let mut pods = self.pods.lock();
        let found = pods.iter_mut().filter(|record| Some(record.uid.as_str()) == pod.metadata.uid.as_deref());
        found.for_each(|record| record.instance = Some(instance.clone()));
    }

    /// Every instance that was launched, terminated ones too.
    pub fn instances(&self) -> Vec<Instance> {
        self.instances.lock().clone()
    }

    /// Starts a fleet. Expectations that are already set on `ec2`, such as a failure, come before the account's own.
    ///
    /// # Errors
    /// If the fleet refuses the account's settings.
    pub fn start_fleet(&self, mut ec2: MockEc2) -> Result<RunningFleet, BoxError> {
        self.answer(&mut ec2)?;
        let class = InstanceClass::new("default", InstanceClassSpec::new(Architecture::Amd64, "ami-1".parse()?, ["*"]));
        let (mut cluster, pods) = (MockCluster::new(), self.pods.clone());
        cluster
            .expect_watch_classes()
            .return_once(|| futures::stream::iter([Ok([("default".into(), Ok(class))].into())]).boxed());
        cluster.expect_write_class_status().returning(|_, _| Ok(()));
        cluster.expect_list_pods().returning(move |_| Ok(pods.lock().clone()));
        let mut agents = MockAgents::new();
        agents.expect_bootstrap().returning(|_, _| Ok(Description::default()));
        agents.expect_agent().returning(|_, _| {
            let mut agent = MockAgent::new();
            agent.expect_claim().returning(|_| Ok(()));
            Arc::new(agent)
        });
        let mut node = VirtualNode::new("node");
        node.subnets = vec!["subnet-1".parse()?];
        let parts = FleetParts::new(Arc::new(ec2), Arc::new(agents), Arc::new(cluster), "CA");
        let fleet = Fleet::new(FleetSettings::new("mock", vec![node]), parts)?;
        let running = fleet.clone();
        Ok(RunningFleet { fleet, _task: AbortOnDropHandle::new(tokio::spawn(async move { running.run().await })) })
    }

    fn answer(&self, ec2: &mut MockEc2) -> Result<(), BoxError> {
        let group: provider_core::SecurityGroupId = "sg-1".parse()?;
        ec2.expect_describe_instance_types().returning(|_| Ok(vec![InstanceType::new("m5.large", 2, 8192)].into()));
        ec2.expect_describe_subnets().returning(|_| Ok(Vec::new()));
        ec2.expect_describe_image_volumes().returning(|_| Ok(ImageVolumes::default()));
        ec2.expect_describe_hosts().returning(|_| Ok(Vec::new().into()));
        let account = self.clone();
        let groups = vec![group.clone()];
        ec2.expect_run_instances().returning(move |request| {
            let launched = (0..request.count).map(|_| account.launch(request, &groups));
            launched
                .collect::<Result<_, _>>()
                .map_err(|error| CloudError::unanswered("RunInstances", error.to_string()))
        });
        ec2.expect_describe_default_group().returning(move |_| Ok(group.clone()));
        let account = self.clone();
        ec2.expect_describe_instances().returning(move |filter, _| {
            let mut all = account.instances();
            all.retain(|it| !matches!(filter, InstanceFilter::Ids(ids) if !ids.contains(&it.id)));
            Ok(all.into())
        });
        let account = self.clone();
        ec2.expect_create_tags().returning(move |ids, tags| account.edit(ids, |it| it.tags.extend(tags.clone())));
        let account = self.clone();
        ec2.expect_terminate_instances()
            .returning(move |ids| account.edit(ids, |it| it.state = InstanceState::Terminated));
        Ok(())
    }

    fn launch(&self, request: &LaunchRequest, groups: &[provider_core::SecurityGroupId]) -> Result<Instance, BoxError> {
        let mut all = self.instances.lock();
        let number = u32::try_from(all.len())? + 1;
        let instance = Instance {
            instance_type: request.instance_type.clone(),
            subnet: Some(request.subnet.clone()),
            ip: Some(std::net::Ipv4Addr::from(0x0a00_0000 + number).into()),
            groups: groups.to_vec(),
            tags: request.tags.clone(),
            client_token: request.client_token.clone(),
            ..Instance::new(format!("i-{number}").parse()?, InstanceState::Running)
        };
        all.push(instance.clone());
        Ok(instance)
    }

    fn edit(&self, ids: &[impl ToString], change: impl Fn(&mut Instance)) -> Result<(), CloudError> {
        let is_named = |it: &&mut Instance| ids.iter().any(|id| id.to_string() == it.id.as_str());
        self.instances.lock().iter_mut().filter(is_named).for_each(change);
        Ok(())
    }
}
