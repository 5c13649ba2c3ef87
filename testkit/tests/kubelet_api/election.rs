//! Leader election on real Leases.

use futures::future::select_all;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{DeleteParams, PostParams};
use provider_core::Clock;
use provider_core::leader::LeaderElection;
use serde_json::json;
use testkit::control_plane::ControlPlane;

use crate::node::{eventually, object, with_timeout};

#[tokio::test]
async fn replicas_lead_one_at_a_time_and_a_former_leader_cannot_write() {
    let plane = ControlPlane::shared().await.unwrap();
    let (client, namespace) = (plane.client().await.unwrap(), plane.create_namespace().await.unwrap());
    // The lease outlasts the test, so each hand-over is the work of a release.
    let settings = json!({"leaseDuration": "1h", "renewDeadline": "30m", "renewPeriod": "200ms"});
    let replica =
        |name| LeaderElection::new(client.clone(), &namespace, name, object(settings.clone()), Clock::default());
    let mut waiting = ["a", "b", "c"]
        .map(|name| (name, replica(name).unwrap()))
        .map(|(name, election)| tokio::spawn(async move { (name, election.acquire().await) }))
        .into_iter()
        .collect::<Vec<_>>();
    let (observer, leases) = (replica("z").unwrap(), Api::<Lease>::namespaced(client.clone(), &namespace));

    while !waiting.is_empty() {
        let (winner, _, rest) = with_timeout(select_all(waiting)).await;
        let (name, term) = winner.unwrap();
        waiting = rest;
        assert_eq!(with_timeout(observer.current_leader()).await.unwrap().as_deref(), Some(name));
        assert!(waiting.iter().all(|standby| !standby.is_finished()));
        if waiting.is_empty() {
            leases.delete("solopod", &DeleteParams::default()).await.unwrap();
            eventually(async || leases.get_opt("solopod").await.unwrap()).await;
        }

        let maps = Api::<ConfigMap>::namespaced(term.fence().guard(client.clone()), &namespace);
        maps.create(&PostParams::default(), &object(json!({"metadata": {"name": name}}))).await.unwrap();
        term.release().await;
        maps.delete(name, &DeleteParams::default()).await.unwrap_err();
        maps.get(name).await.unwrap();
    }
    assert_eq!(observer.current_leader().await.unwrap(), None);
}

#[tokio::test]
async fn a_standby_takes_over_from_a_leader_that_died() {
    let plane = ControlPlane::shared().await.unwrap();
    let (client, namespace) = (plane.client().await.unwrap(), plane.create_namespace().await.unwrap());
    let replica = |name| LeaderElection::new(client.clone(), &namespace, name, Default::default(), Clock::default());
    drop(with_timeout(replica("a").unwrap().acquire()).await);
    let _term = with_timeout(replica("b").unwrap().acquire()).await;
    let lease = Api::<Lease>::namespaced(client.clone(), &namespace).get("solopod").await.unwrap();
    assert_eq!(lease.spec.unwrap().holder_identity.unwrap(), "b");
}
