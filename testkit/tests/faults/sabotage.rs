//! Shows that the simulation can fail: each test takes away, from outside, something that the controllers rely on.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::{Pod, PodCondition};
use parking_lot::Mutex;
use provider_core::pod::{
    DesiredPod, LifecycleError, LogOptions, LogStream, PLACED_CONDITION, PodNotice, PodReport, recorded_placement,
};
use provider_core::{PodLifecycle, PodUid};
use serde::{Deserialize, Serialize};

use crate::chaos::Mishap::{self, *};
use crate::journal::Invariant;
use crate::runner::{self, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sabotage {
    VersionsAreIgnored,
    CutListingsLookComplete,
    AgentsForgetClaims,
    AgentsForgetStartMarkers,
    PlacementsCountAsRecorded,
    TerminationsDoNothing,
    AnotherClusterHasOurName,
    TrunksTakeAnyVlan,
    /// Nothing is unmounted or terminated, so a detach takes a volume from a machine that goes on writing.
    VolumesMoveWhileMounted,
    AgentsSkipUnmounting,
    AgentsFormatAnything,
    SnapshotsAreHidden,
    VolumesEndWithInstances,
}

/// Finds a seed that breaks `invariant` under the sabotage, and checks that it breaks nothing without.
fn assert_caught(sabotage: Sabotage, mishaps: &[Mishap], invariant: Invariant) {
    let has_policies = Some(invariant == Invariant::NoSharedVlan);
    let plans =
        (0..300).map(|seed| Plan { seed, mishaps: Some(mishaps.to_vec()), has_policies, sabotage: Some(sabotage) });
    let mut caught = None;
    runner::run_each(plans, |plan, report| {
        if !report.violations.iter().any(|(broken, _)| *broken == invariant) {
            return ControlFlow::Continue(());
        }
        println!("{sabotage:?} was caught by seed {}: {}", plan.seed, report.verdict());
        caught = Some(plan);
        ControlFlow::Break(())
    });
    let plan = caught.unwrap_or_else(|| panic!("no seed broke {invariant:?} under {sabotage:?}"));
    let control = Plan { sabotage: None, ..plan }.run();
    assert!(control.violations.is_empty(), "{}\nwithout the sabotage: {}", control.trace, control.verdict());
}

#[test]
fn an_api_server_that_ignores_versions_is_caught() {
    assert_caught(
        Sabotage::VersionsAreIgnored,
        &[PodBurst, PodFailedFromOutside, WatchesLag],
        Invariant::TerminalPhaseStays,
    );
}

#[test]
fn cut_listings_that_look_complete_are_caught() {
    let mishaps = [ApiShortPages, WatchesExpire, ControllerCrash];
    assert_caught(Sabotage::CutListingsLookComplete, &mishaps, Invariant::HealthyPodKeepsInstance);
}

#[test]
fn agents_that_accept_a_second_claim_are_caught() {
    assert_caught(Sabotage::AgentsForgetClaims, &[PodBurst, ControllersOverlap], Invariant::OnePodPerInstance);
}

#[test]
fn agents_that_forget_their_start_markers_are_caught() {
    assert_caught(Sabotage::AgentsForgetStartMarkers, &[InstanceReboots], Invariant::RunOnce);
}

#[test]
fn starting_before_the_placement_is_recorded_is_caught() {
    assert_caught(Sabotage::PlacementsCountAsRecorded, &[PodBurst, ControllersOverlap], Invariant::OneInstancePerPod);
}

#[test]
fn terminations_that_do_nothing_are_caught() {
    assert_caught(Sabotage::TerminationsDoNothing, &[], Invariant::NothingOwnerless);
}

#[test]
fn another_cluster_with_our_name_is_caught() {
    assert_caught(Sabotage::AnotherClusterHasOurName, &[], Invariant::NothingForeignTouched);
}

#[test]
fn trunks_that_take_a_vlan_twice_are_caught() {
    assert_caught(Sabotage::TrunksTakeAnyVlan, &[PodBurst, ControllersOverlap], Invariant::NoSharedVlan);
}

#[test]
fn moving_a_volume_that_is_in_use_is_caught() {
    assert_caught(Sabotage::VolumesMoveWhileMounted, &[PodBurst], Invariant::OneWriterPerVolume);
}

#[test]
fn agents_that_do_not_unmount_are_caught() {
    assert_caught(Sabotage::AgentsSkipUnmounting, &[], Invariant::UnmountBeforeDetach);
}

#[test]
fn agents_that_format_without_looking_are_caught() {
    assert_caught(Sabotage::AgentsFormatAnything, &[], Invariant::DataIsNotFormatted);
}

#[test]
fn taking_a_restored_volume_for_a_new_one_is_caught() {
    assert_caught(Sabotage::SnapshotsAreHidden, &[], Invariant::DataIsNotFormatted);
}

#[test]
fn volumes_that_end_with_their_instance_are_caught() {
    assert_caught(Sabotage::VolumesEndWithInstances, &[InstanceKilled], Invariant::ClaimKeepsVolume);
}

/// Tells a lifecycle that a pod's placement is recorded as soon as it asks for that.
pub struct Hasty {
    inner: Arc<dyn PodLifecycle>,
    pods: Mutex<BTreeMap<PodUid, DesiredPod>>,
}

impl Hasty {
    pub fn new(inner: Arc<dyn PodLifecycle>) -> Self {
        Self { inner, pods: Mutex::default() }
    }
}

#[async_trait]
impl PodLifecycle for Hasty {
    async fn pod_status(&self, uid: &PodUid) -> Result<PodReport, LifecycleError> {
        let report = self.inner.pod_status(uid).await?;
        let unplaced = self.pods.lock().get(uid).filter(|desired| recorded_placement(&desired.pod).is_none()).cloned();
        if let Some((placement, mut desired)) = report.placement.clone().zip(unplaced) {
            let placed =
                PodCondition { type_: PLACED_CONDITION.into(), message: Some(placement.id), ..Default::default() };
            Arc::make_mut(&mut desired.pod).status.get_or_insert_default().conditions = Some(vec![placed]);
            self.update_pod(desired).await?;
        }
        Ok(report)
    }

    async fn create_pod(&self, pod: DesiredPod) -> Result<(), LifecycleError> {
        self.pods.lock().insert(pod.uid.clone(), pod.clone());
        self.inner.create_pod(pod).await
    }

    async fn update_pod(&self, pod: DesiredPod) -> Result<(), LifecycleError> {
        self.pods.lock().insert(pod.uid.clone(), pod.clone());
        self.inner.update_pod(pod).await
    }

    async fn delete_pod(&self, uid: &PodUid, grace: Duration) -> Result<(), LifecycleError> {
        self.inner.delete_pod(uid, grace).await
    }

    async fn forget_pod(&self, uid: &PodUid) -> Result<(), LifecycleError> {
        self.inner.forget_pod(uid).await
    }

    async fn get_pod(&self, uid: &PodUid) -> Result<Arc<Pod>, LifecycleError> {
        self.inner.get_pod(uid).await
    }

    async fn list_pods(&self) -> Result<Vec<Arc<Pod>>, LifecycleError> {
        self.inner.list_pods().await
    }

    fn watch_pods(&self) -> BoxStream<'static, PodNotice> {
        self.inner.watch_pods()
    }

    async fn logs(&self, uid: &PodUid, container: &str, options: LogOptions) -> Result<LogStream, LifecycleError> {
        self.inner.logs(uid, container, options).await
    }
}
