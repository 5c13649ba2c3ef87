use std::collections::BTreeSet;

use vm_agent_proto::v1::Protocol::{Sctp, Tcp, Udp};
use vm_agent_proto::v1::{ServiceChanges, ServiceRoute};

use super::*;
use crate::network::services::tests::{route, table};

fn update(upsert: ServiceRoute) -> ServiceChanges {
    ServiceChanges { upserts: vec![upsert], ..ServiceChanges::default() }
}

#[test]
fn services_lead_to_their_endpoints_and_follow_changes() {
    with_pod(spec(), async |World { network, instance, pod, vpc, .. }| {
        let (a, b, six) = (vpc.serve("10.0.0.2:1", 1), vpc.serve("10.0.0.3:2", 2), vpc.serve("[fd00::2]:6", 6));
        let routes = vec![
            route(Tcp, "10.96.0.1:80", &[a, b]),
            route(Tcp, "10.96.0.2:80", &[]),
            route(Tcp, "10.96.0.3:80", &[pod.serve("10.0.0.1:3", 3)]),
            route(Tcp, "[fd96::1]:80", &[six]),
            route(Tcp, "[fd96::2]:80", &[]),
            route(Sctp, "10.96.0.1:80", &[a]),
        ];
        network.apply_changes(&table(routes)).await.unwrap();
        for place in [&pod, &instance] {
            let mut seen = BTreeSet::new();
            while seen.len() < 2 {
                seen.insert(place.ask("10.96.0.1:80").await.unwrap());
            }
            assert_eq!(place.ask("10.96.0.2:80").await, Err(ErrorKind::ConnectionRefused));
        }
        assert_eq!(pod.ask("10.96.0.3:80").await, Ok(3), "the pod itself");
        assert_eq!(instance.ask("[fd96::1]:80").await, Ok(6));
        assert_eq!(instance.ask("[fd96::2]:80").await, Err(ErrorKind::ConnectionRefused));

        let mut changes = update(route(Tcp, "10.96.0.2:80", &[b]));
        changes.removals.extend(route(Tcp, "[fd96::1]:80", &[]).address);
        network.apply_changes(&changes).await.unwrap();
        assert_eq!(pod.ask("10.96.0.2:80").await, Ok(2));
        assert!(!shell("nft list ruleset").contains("fd96::1"));
    });
}

#[test]
fn affinity_keeps_an_endpoint_until_it_goes_or_the_time_is_up() {
    with_pod(spec(), async |World { network, pod, vpc, .. }| {
        let all = Vec::from_iter((1..=8).map(|port| vpc.serve(&format!("10.0.0.2:{port}"), port)));
        let sticky = |address, endpoints, affinity_seconds| ServiceRoute {
            sticky: true,
            affinity_seconds,
            ..route(Tcp, address, endpoints)
        };
        let routes = vec![sticky("10.96.0.1:80", &all, 1), sticky("10.96.0.2:80", &all, 600)];
        network.apply_changes(&table(routes)).await.unwrap();
        pod.ask("10.96.0.1:80").await.unwrap();
        while shell("nft list set inet solopod recent").contains("elements") {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }

        let kept = pod.ask("10.96.0.2:80").await.unwrap();
        for _ in 0..20 {
            assert_eq!(pod.ask("10.96.0.2:80").await, Ok(kept));
        }
        let others = Vec::from_iter(all.iter().copied().filter(|it| it.port() != u16::from(kept)));
        network.apply_changes(&update(sticky("10.96.0.2:80", &others, 600))).await.unwrap();
        assert_ne!(pod.ask("10.96.0.2:80").await.unwrap(), kept);
        network.apply_changes(&table(Vec::new())).await.unwrap();
        assert!(!shell("nft list ruleset").contains("sticky"));
    });
}

#[test]
fn a_udp_flow_leaves_an_endpoint_that_is_gone() {
    with_pod(spec(), async |World { network, instance, pod, vpc, .. }| {
        network.apply_changes(&table(vec![])).await.unwrap();
        // The kernel lists flows of other protocols too.
        assert_eq!(pod.ask(&vpc.serve("10.0.0.2:3", 3).to_string()).await, Ok(3));
        for (client, service, host) in [
            (pod.udp("0.0.0.0:0"), "10.96.0.10:53", "10.0.0.2"),
            (instance.udp("[::]:0"), "[fd96::10]:53", "[fd00::2]"),
        ] {
            let (a, b) = (vpc.serve(&format!("{host}:1"), 1), vpc.serve(&format!("{host}:2"), 2));
            client.connect(service).await.unwrap();
            client.send(b"before the Service exists").await.unwrap();
            for (endpoints, expected) in [(&[a][..], 1), (&[a, b], 1), (&[b], 2)] {
                network.apply_changes(&update(route(Udp, service, endpoints))).await.unwrap();
                client.take_error().unwrap();
                assert_eq!(ask_udp(&client).await.unwrap(), expected);
            }
            network.apply_changes(&update(route(Udp, service, &[]))).await.unwrap();
            assert!(ask_udp(&client).await.is_err());
        }
    });
}

#[test]
fn a_large_table_is_restored_after_someone_wipes_the_rules() {
    with_pod(spec(), async |World { network, pod, vpc, .. }| {
        let (a, b) = (vpc.serve("10.0.0.2:1", 1), vpc.serve("10.0.0.2:2", 2));
        // Without the real root, nft cannot enlarge its socket's buffer for more.
        let count = if crate::privilege::needs_userxattr() { 500 } else { 5000 };
        let routes = (1..=count).map(|port| route(Tcp, &format!("10.96.0.1:{port}"), &[a])).collect();
        network.apply_changes(&table(routes)).await.unwrap();
        shell("nft flush ruleset");
        network.apply_changes(&update(route(Tcp, "10.96.0.1:7", &[b]))).await.unwrap();
        assert_eq!((pod.ask("10.96.0.1:7").await, pod.ask(&format!("10.96.0.1:{count}")).await), (Ok(2), Ok(1)));

        let wipe_and_wait = async {
            for wipe in ["nft flush ruleset", "nft flush map inet solopod routes_ip"] {
                shell(wipe);
                while !shell("nft list ruleset").contains("goto pick_ip_1") {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                assert_eq!(pod.ask("10.96.0.1:7").await, Ok(2));
            }
        };
        tokio::select! {
            biased;
            ended = network.keep() => panic!("{ended:?}"),
            () = wipe_and_wait => {}
        }
    });
}

#[test]
fn a_restart_disturbs_nothing_and_the_next_table_replaces_the_old() {
    let spec = PodSpec { allow_metadata: true, ..spec() };
    with_pod(spec.clone(), async |World { network, dir, pod, vpc, .. }| {
        let (a, b) = (vpc.serve("10.0.0.2:1", 1), vpc.serve(METADATA, 2));
        let routes = vec![route(Tcp, "10.96.0.1:80", &[a]), route(Tcp, "10.96.0.2:80", &[a, b])];
        network.apply_changes(&table(routes)).await.unwrap();
        let mut open = pod.connect("10.96.0.1:80").await.unwrap();
        let state = || (shell("nft list ruleset").lines().count(), shell("ip rule"));
        let before = state();

        let network = Network::prepare(settings(&dir)).await.unwrap();
        assert_eq!((pod.ask("10.96.0.1:80").await, pod.ask(METADATA).await), (Ok(1), Ok(2)));
        network.apply_pod(&spec).await.unwrap();
        assert_eq!((state(), ask(&mut open).await.unwrap()), (before, 1));
        network.apply_changes(&table(vec![route(Tcp, "10.96.0.1:80", &[b])])).await.unwrap();
        assert_eq!(pod.ask("10.96.0.1:80").await, Ok(2));
        assert!(!shell("nft list ruleset").contains("10.96.0.2"));
    });
}
