//! The fleet against mocks. What depends on how EC2 behaves over time is tested against the simulator, in `testkit`.

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use provider_core::cloud::CloudError;
use provider_core::{ComputeError, ComputeManager, InstanceId, PodUid, Presence, Progress};
use serde_json::json;
use tokio::time::Duration;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use vm_agent_proto::v1::Description;

use super::*;
use crate::agent::{AgentError, MockAgent, MockAgents};
use crate::class::{self, InstanceClass};
use crate::ec2::{ImageVolumes, Instance, InstanceFilter, InstanceState, LaunchRequest, MockEc2, Page};
use crate::tags;

const HOUR: Duration = Duration::from_hours(1);

/// A call that a test has not allowed fails it.
struct Mocks {
    ec2: MockEc2,
    agents: MockAgents,
    cluster: MockCluster,
}

impl Mocks {
    fn new() -> Self {
        let mut mocks = Self { ec2: MockEc2::new(), agents: MockAgents::new(), cluster: MockCluster::new() };
        mocks.ec2.expect_describe_instance_types().returning(|_| Ok(class::tests::types().into()));
        mocks.ec2.expect_describe_subnets().returning(|_| Ok(Vec::new()));
        mocks.ec2.expect_describe_image_volumes().returning(|_| Ok(ImageVolumes::default()));
        mocks.ec2.expect_describe_default_group().returning(|_| Ok("sg-1".parse().unwrap()));
        mocks.ec2.expect_describe_hosts().returning(|_| Ok(Vec::new().into()));
        mocks.cluster.expect_write_class_status().returning(|_, _| Ok(()));
        mocks.cluster.expect_watch_classes().returning(|| {
            let class = InstanceClass::new("default", class::tests::spec(json!({})));
            futures::stream::iter([Ok([("default".into(), Ok(class))].into())]).boxed()
        });
        mocks
    }

    fn listing(&mut self, instances: Vec<Instance>, pods: Vec<PodRecord>) {
        self.ec2.expect_describe_instances().returning(move |_, _| Ok(instances.clone().into()));
        self.cluster.expect_list_pods().returning(move |_| Ok(pods.clone()));
    }

    fn agents_claimed_by(&mut self, pod_uid: &'static str) {
        self.agents
            .expect_bootstrap()
            .returning(move |_, _| Ok(Description { pod_uid: pod_uid.into(), ..Description::default() }));
        self.agents.expect_agent().returning(|_, _| {
            let mut agent = MockAgent::new();
            agent.expect_claim().returning(|_| Ok(()));
            Arc::new(agent)
        });
    }

    fn terminations(&mut self) -> Arc<Mutex<Vec<InstanceId>>> {
        let ended = Arc::new(Mutex::new(Vec::new()));
        let record = ended.clone();
        self.ec2.expect_terminate_instances().returning(move |ids| {
            record.lock().extend_from_slice(ids);
            Ok(())
        });
        ended
    }

    async fn run(self, test: impl AsyncFnOnce(&Fleet)) -> Fleet {
        let parts = FleetParts::new(Arc::new(self.ec2), Arc::new(self.agents), Arc::new(self.cluster), "CA");
        let fleet = Fleet::new(class::tests::settings(), parts).unwrap();
        tokio::select! {
            () = fleet.run() => panic!("the fleet has stopped"),
            result = tokio::time::timeout(2 * HOUR, test(&fleet)) => result.unwrap(),
        }
        fleet
    }
}

fn pod(name: &str) -> Arc<Pod> {
    class::tests::pod(name, json!({}), json!({})).into()
}

fn id(text: &str) -> InstanceId {
    text.parse().unwrap()
}

fn record(uid: &str, instance: Option<&str>, is_finished: bool) -> PodRecord {
    PodRecord {
        uid: uid.parse().unwrap(),
        instance: instance.map(id),
        is_finished,
        namespace: String::new(),
        class: None,
        is_provisioning: false,
        has_succeeded: false,
        group: None,
    }
}

/// A running instance of the default class.
fn instance(name: &str, extra_tags: &[(&str, &str)]) -> Instance {
    let requirements = class::tests::resolved("default", json!({})).unwrap().resolve(&pod("p"), &[]).unwrap();
    let mut tags = requirements.launch_spec.owner.write(&class::tests::settings());
    tags.extend(extra_tags.iter().map(|(key, value)| (key.to_string(), value.to_string())));
    Instance {
        tags,
        instance_type: "t3.micro".into(),
        subnet: "subnet-a".parse().ok(),
        ip: "192.0.2.1".parse().ok(),
        volumes: vec!["vol-1".into()],
        groups: vec!["sg-1".parse().unwrap()],
        ..Instance::new(id(name), InstanceState::Running)
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_pod_is_launched_at_once_then_tagged_and_released() {
    let mut mocks = Mocks::new();
    mocks.listing(vec![], vec![]);
    mocks.agents_claimed_by("");
    let is_anonymous = |request: &LaunchRequest| request.count == 1 && request.tags == instance("i-1", &[]).tags;
    mocks.ec2.expect_run_instances().withf(is_anonymous).once().returning(|_| Ok(vec![instance("i-1", &[])]));
    let tagging =
        mocks.ec2.expect_create_tags().withf(|ids, tags| ids == ["vol-1", "i-1"] && tags[tags::POD_UID] == "p");
    tagging.once().returning(|_, _| Ok(()));
    let ended = mocks.terminations();
    let test = async |fleet: &Fleet| {
        let start = Instant::now();
        let instance = fleet.obtain(pod("p"), Progress::default()).await.unwrap();
        assert_eq!((&instance.id, instance.has_profile, start.elapsed()), (&id("i-1"), false, Duration::ZERO));
        sleep(Duration::from_secs(1)).await;
        assert_eq!(fleet.status().instances[0].pod.as_deref(), Some("team-a/p"));

        fleet.release(&"other".parse().unwrap(), &instance.id).await.unwrap();
        assert_eq!(*ended.lock(), []);
        for _ in 0..2 {
            fleet.release(&PodUid::of(&pod("p")).unwrap(), &instance.id).await.unwrap();
            assert_eq!(*ended.lock(), [id("i-1")]);
        }
    };
    let stopped = mocks.run(test).await;
    assert!(matches!(stopped.obtain(pod("q"), Progress::default()).await, Err(ComputeError::Stopped)));
}

#[tokio::test(start_paused = true)]
async fn an_unanswered_launch_is_repeated_exactly_even_through_throttling() {
    let mut mocks = Mocks::new();
    mocks.listing(vec![], vec![]);
    mocks.agents_claimed_by("");
    mocks.ec2.expect_create_tags().returning(|_, _| Ok(()));
    let mut requests = Vec::new();
    mocks.ec2.expect_run_instances().times(3).returning(move |request| {
        requests.push(request.clone());
        assert_eq!(*request, requests[0]);
        match requests.len() {
            1 => Err(CloudError::unanswered("RunInstances", "connection reset")),
            2 => Err(CloudError::new("RunInstances", "RequestLimitExceeded", "")),
            _ => Ok(vec![instance("i-1", &[])]),
        }
    });
    mocks.run(async |fleet| drop(fleet.obtain(pod("p"), Progress::default()).await.unwrap())).await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_launched_or_ended_on_a_listing_that_broke_off() {
    for pods_fail in [false, true] {
        let mut mocks = Mocks::new();
        mocks.ec2.expect_describe_instances().returning(move |_, token| match token {
            None => Ok(Page { items: vec![instance("i-1", &[(tags::POD_UID, "gone")])], next: Some("2".into()) }),
            Some(_) if pods_fail => Ok(Vec::new().into()),
            Some(_) => Err(CloudError::new("DescribeInstances", "InternalError", "")),
        });
        mocks.cluster.expect_list_pods().returning(|_| Err("connection refused".into()));
        let test = async |fleet: &Fleet| {
            let waiting = fleet.clone();
            let _waiting =
                AbortOnDropHandle::new(tokio::spawn(
                    async move { waiting.obtain(pod("p"), Progress::default()).await },
                ));
            sleep(HOUR).await;
            assert_eq!(
                fleet.status().pending[0].reason,
                if pods_fail { "PodsUnavailable" } else { "CloudUnavailable" }
            );
            assert!(fleet.find(pod("q"), &id("i-1"), false).await.is_err());
        };
        mocks.run(test).await;
    }
}

#[tokio::test(start_paused = true)]
async fn garbage_collection_terminates_what_no_live_pod_names_and_nothing_else() {
    let mut mocks = Mocks::new();
    let instances = vec![
        instance("i-untagged", &[]),
        instance("i-mistagged", &[(tags::POD_UID, "gone")]),
        instance("i-gone", &[(tags::POD_UID, "gone")]),
        instance("i-finished", &[(tags::POD_UID, "finished")]),
        instance("i-loser", &[(tags::POD_UID, "a")]),
        instance("i-theirs", &[(tags::NODE, "another-release")]),
        instance("i-later", &[(tags::VERSION, "2")]),
    ];
    let pods = vec![
        record("a", Some("i-untagged"), false),
        record("b", Some("i-mistagged"), false),
        record("finished", Some("i-finished"), true),
    ];
    mocks.listing(instances, pods);
    mocks.agents.expect_bootstrap().returning(|_, _| Err(AgentError::Unreachable("no route".into())));
    let ended = mocks.terminations();
    let test = async |fleet: &Fleet| {
        sleep(Duration::from_secs(30)).await;
        assert_eq!(*ended.lock(), [id("i-gone")]);
        for foreign in ["i-theirs", "i-later", "i-untagged"] {
            assert!(matches!(fleet.find(pod("thief"), &id(foreign), true).await, Err(ComputeError::Unverified(_))));
            let _ = fleet.release(&"thief".parse().unwrap(), &id(foreign)).await;
        }
        sleep(HOUR).await;
        assert_eq!(*ended.lock(), ["i-gone", "i-finished", "i-loser"].map(id));
    };
    mocks.run(test).await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_from_before_a_crash_is_picked_up_but_only_for_the_right_launch_spec() {
    for (spec_hash, expected) in [(None, "i-old"), (Some((tags::SHAPE, "another")), "i-new")] {
        let mut mocks = Mocks::new();
        mocks.listing(vec![instance("i-old", spec_hash.as_slice())], vec![record("p", None, false)]);
        let fresh = mocks.agents.expect_bootstrap().withf(|id, _| id.as_str() == "i-new");
        fresh.returning(|_, _| Ok(Description::default()));
        mocks.agents_claimed_by("p");
        mocks.ec2.expect_create_tags().returning(|_, _| Ok(()));
        let launches = mocks.ec2.expect_run_instances().times(spec_hash.iter().count());
        launches.returning(|_| Ok(vec![instance("i-new", &[])]));
        let obtain = async |fleet: &Fleet| fleet.obtain(pod("p"), Progress::default()).await.unwrap().id;
        mocks
            .run(async |fleet| assert_eq!([obtain(fleet).await, obtain(fleet).await], [id(expected), id(expected)]))
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_ec2_does_not_list_is_uncertain_until_it_would_be_visible() {
    let mut mocks = Mocks::new();
    mocks.cluster.expect_list_pods().returning(|_| Ok(Vec::new()));
    mocks.ec2.expect_describe_instances().returning(|filter, _| {
        let ending = Instance { state: InstanceState::ShuttingDown, ..instance("i-ending", &[]) };
        Ok(Vec::from_iter((*filter == InstanceFilter::Ids(vec![id("i-ending")])).then_some(ending)).into())
    });
    let test = async |fleet: &Fleet| {
        let uid = "p".parse().unwrap();
        fleet.release(&uid, &id("i-ending")).await.unwrap();
        assert_eq!(fleet.find(pod("p"), &id("i-ending"), false).await.unwrap(), Presence::Uncertain);
        assert_eq!(fleet.find(pod("p"), &id("i-1"), false).await.unwrap(), Presence::Uncertain);
        assert!(fleet.release(&uid, &id("i-1")).await.is_err());
        sleep(HOUR).await;
        assert!(matches!(fleet.find(pod("p"), &id("i-1"), false).await, Ok(Presence::Ended(_))));
        fleet.release(&uid, &id("i-1")).await.unwrap();
    };
    mocks.run(test).await;
}

#[tokio::test(start_paused = true)]
async fn without_a_client_token_an_edited_port_or_group_counts_for_nothing() {
    let mut mocks = Mocks::new();
    let edited = instance("i-1", &[(tags::AGENT_PORT, "1"), (tags::GROUPS, "sg-9"), (tags::POD_UID, "p")]);
    mocks.listing(vec![edited], vec![record("p", Some("i-1"), false)]);
    mocks
        .agents
        .expect_bootstrap()
        .withf(|_, address| address.port() == 9440)
        .returning(|_, _| Ok(Description::default()));
    mocks.ec2.expect_create_tags().returning(|_, _| Ok(()));
    mocks.ec2.expect_set_groups().never();
    let test = async |fleet: &Fleet| {
        let found = fleet.find(pod("p"), &id("i-1"), false).await.unwrap();
        assert!(matches!(found, Presence::Running(it) if it.agent_port == Some(9440)));
        sleep(Duration::from_mins(10)).await;
    };
    mocks.run(test).await;
}
