use std::sync::Arc;

use futures::channel::mpsc::unbounded;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, from_value, json};

use super::RouteTable;
use super::builder::{TableBuilder, service_entry, slice_entry};
use super::watcher::publish;
use crate::Change;

fn service(name: &str, spec: Value) -> Service {
    from_value(json!({"metadata": {"namespace": "shop", "name": name}, "spec": spec})).unwrap()
}

fn web(name: &str, ip: &str) -> Service {
    service(name, json!({"clusterIP": ip, "ports": [{"port": 80}]}))
}

fn slice(name: &str, service: &str, ports: Value, endpoints: Value) -> EndpointSlice {
    let metadata = json!({"namespace": "shop", "name": name, "labels": {"kubernetes.io/service-name": service}});
    from_value(json!({"metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": endpoints})).unwrap()
}

fn backed_by(name: &str, service: &str, ip: &str) -> EndpointSlice {
    slice(name, service, json!([{"port": 8080}]), json!([{"addresses": [ip]}]))
}

fn listed(services: Vec<Service>, slices: Vec<EndpointSlice>) -> TableBuilder {
    let mut builder = TableBuilder::default();
    builder.apply_service(Change::Listed(services.into_iter().map(service_entry).collect()));
    builder.apply_slice(Change::Listed(slices.into_iter().map(slice_entry).collect()));
    builder
}

fn lines(table: &RouteTable) -> Vec<String> {
    table.iter().map(|(at, route)| format!("{:?} {} {:?}", at.protocol, at.socket, route.endpoints)).collect()
}

fn shown(builder: &mut TableBuilder) -> Vec<String> {
    lines(&builder.build().unwrap())
}

#[test]
fn ports_match_by_name_and_addresses_by_family() {
    let ports = json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "http", "port": 80}]);
    let spec = json!({"clusterIPs": ["10.96.0.1", "fd00::1"], "ports": ports, "sessionAffinity": "ClientIP"});
    let both = json!([{"name": "http", "port": 8080}, {"name": "dns", "port": 5353, "protocol": "UDP"}]);
    let slices = vec![
        slice("a", "s", both.clone(), json!([{"addresses": ["10.0.0.2", "10.0.0.9"]}])),
        slice("again", "s", both, json!([{"addresses": ["10.0.0.2"]}])),
        slice("b", "s", json!([{"name": "http", "port": 9090}]), json!([{"addresses": ["10.0.0.1"]}])),
        slice("c", "s", json!([{"name": "http", "port": 8080}]), json!([{"addresses": ["fd01::2"]}])),
    ];
    let table = listed(vec![service("s", spec)], slices).build().unwrap();
    let expected = [
        "Udp 10.96.0.1:53 [10.0.0.2:5353]",
        "Tcp 10.96.0.1:80 [10.0.0.1:9090, 10.0.0.2:8080]",
        "Udp [fd00::1]:53 []",
        "Tcp [fd00::1]:80 [[fd01::2]:8080]",
    ];
    assert_eq!(lines(&table), expected);
    assert!(table.values().all(|route| route.affinity_seconds == Some(10_800)));
}

#[test]
fn the_affinity_time_out_and_zone_hints_are_passed_on() {
    let config = json!({"clientIP": {"timeoutSeconds": 7}});
    let spec = json!({"clusterIP": "10.96.0.1", "ports": [{"port": 80}], "sessionAffinity": "ClientIP", "sessionAffinityConfig": config});
    let endpoints =
        json!([{"addresses": ["10.0.0.1"], "hints": {"forZones": [{"name": "a"}]}}, {"addresses": ["10.0.0.2"]}]);
    let table =
        listed(vec![service("s", spec)], vec![slice("a", "s", json!([{"port": 80}]), endpoints)]).build().unwrap();
    let route = table.values().next().unwrap();
    assert_eq!((route.affinity_seconds, json!(route.zone_hints)), (Some(7), json!({"10.0.0.1:80": ["a"]})));
}

#[test]
fn terminating_endpoints_serve_only_when_none_is_ready() {
    let others = json!([
        {"addresses": ["10.0.0.2"], "conditions": {"ready": false, "serving": true, "terminating": true}},
        {"addresses": ["10.0.0.3"], "conditions": {"ready": false, "serving": false, "terminating": true}},
        {"addresses": ["10.0.0.4"], "conditions": {"ready": false}},
    ]);
    let ready = backed_by("a", "s", "10.0.0.1");
    let slices = vec![ready.clone(), slice("b", "s", json!([{"port": 8080}]), others)];
    let mut builder = listed(vec![web("s", "10.96.0.1")], slices);
    assert_eq!(shown(&mut builder), ["Tcp 10.96.0.1:80 [10.0.0.1:8080]"]);
    builder.apply_slice(Change::Deleted(slice_entry(ready)));
    assert_eq!(shown(&mut builder), ["Tcp 10.96.0.1:80 [10.0.0.2:8080]"]);
}

#[test]
fn headless_and_foreign_services_have_no_route() {
    let mut foreign = web("foreign", "10.96.0.1");
    foreign.metadata.labels = Some([("service.kubernetes.io/service-proxy-name".into(), "mesh".into())].into());
    let alias = service("alias", json!({"type": "ExternalName", "externalName": "example.com"}));
    assert!(shown(&mut listed(vec![web("headless", "None"), foreign, alias], vec![])).is_empty());
}

#[test]
fn external_addresses_are_routed_but_take_over_nothing() {
    let external = ["10.96.0.2", "192.0.2.1", "127.0.0.1", "2001:db8::1"];
    let mut greedy = service("a", json!({"clusterIP": "10.96.0.1", "externalIPs": external, "ports": [{"port": 80}]}));
    let ingress = json!([{"ip": "192.0.2.2"}, {"ip": "192.0.2.3", "ipMode": "Proxy"}, {"ip": "169.254.0.1"}]);
    greedy.status = from_value(json!({"loadBalancer": {"ingress": ingress}})).unwrap();
    let mut builder = listed(vec![greedy, web("b", "10.96.0.2")], vec![backed_by("a", "a", "10.0.0.1")]);
    let expected = [
        "Tcp 10.96.0.1:80 [10.0.0.1:8080]",
        "Tcp 10.96.0.2:80 []",
        "Tcp 192.0.2.1:80 [10.0.0.1:8080]",
        "Tcp 192.0.2.2:80 [10.0.0.1:8080]",
    ];
    assert_eq!(shown(&mut builder), expected);
    builder.apply_service(Change::Deleted(service_entry(web("b", "10.96.0.2"))));
    assert_eq!(shown(&mut builder)[1], "Tcp 10.96.0.2:80 [10.0.0.1:8080]");
}

#[test]
fn a_relabelled_slice_moves_to_its_new_service() {
    let mut builder = listed(vec![web("a", "10.96.0.1"), web("b", "10.96.0.2")], vec![backed_by("x", "a", "10.0.0.1")]);
    builder.build();
    builder.apply_slice(Change::Applied(slice_entry(backed_by("x", "b", "10.0.0.1"))));
    assert_eq!(shown(&mut builder), ["Tcp 10.96.0.1:80 []", "Tcp 10.96.0.2:80 [10.0.0.1:8080]"]);
}

#[test]
fn only_a_finished_listing_removes_and_unchanged_routes_are_shared() {
    let mut builder = listed(vec![web("a", "10.96.0.1"), web("b", "10.96.0.2")], vec![]);
    let before = builder.build().unwrap();
    builder.apply_service(Change::Failed("lost".into()));
    assert_eq!(builder.build(), None);
    builder.apply_service(Change::Listed(vec![service_entry(web("a", "10.96.0.1"))]));
    let after = builder.build().unwrap();
    assert_eq!(lines(&after), ["Tcp 10.96.0.1:80 []"]);
    assert!(Arc::ptr_eq(before.values().next().unwrap(), after.values().next().unwrap()));
}

#[test]
fn a_new_list_of_slices_drops_those_that_it_lacks() {
    let [kept, gone] = [backed_by("x", "a", "10.0.0.1"), backed_by("y", "b", "10.0.0.2")];
    let mut builder = listed(vec![web("a", "10.96.0.1"), web("b", "10.96.0.2")], vec![kept.clone(), gone]);
    builder.build();
    builder.apply_slice(Change::Listed(vec![slice_entry(kept)]));
    assert_eq!(shown(&mut builder), ["Tcp 10.96.0.1:80 [10.0.0.1:8080]", "Tcp 10.96.0.2:80 []"]);
}

#[tokio::test(start_paused = true)]
async fn tables_wait_for_both_listings_and_a_burst_gives_one() {
    let ((services, service_events), (slices, slice_events)) = (unbounded(), unbounded());
    let (sender, mut tables) = tokio::sync::watch::channel(None);
    tokio::spawn(publish(service_events, slice_events, sender));
    services.unbounded_send(Change::Listed(vec![])).unwrap();
    assert!(tokio::time::timeout(std::time::Duration::from_secs(60), tables.changed()).await.is_err());

    slices.unbounded_send(Change::Listed(vec![])).unwrap();
    tables.changed().await.unwrap();
    assert_eq!(tables.borrow_and_update().as_ref().unwrap().len(), 0);

    for n in 1..=50 {
        services
            .unbounded_send(Change::Applied(service_entry(web(&format!("s{n}"), &format!("10.96.0.{n}")))))
            .unwrap();
        tokio::task::yield_now().await;
    }
    tables.changed().await.unwrap();
    assert_eq!(tables.borrow().as_ref().unwrap().len(), 50);
}
