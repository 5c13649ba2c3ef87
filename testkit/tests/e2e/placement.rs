//! Whole workloads through the stock scheduler. The plan of the Nodes is tested in `provider-core`.

use serde_json::{Value, json};
use testkit::ec2::account::{REGION, ZONES};

use crate::harness::pods::{IDLE, container, first, instance, is_ready, pod, spec, with};
use crate::harness::{Cluster, TestNamespace};

const ZONE: &str = "topology.kubernetes.io/zone";

async fn deploy(space: &TestNamespace, replicas: usize, fields: Value) -> Vec<Value> {
    let (labels, spec) = (json!({"app": "w"}), with(with(spec(IDLE), json!({"restartPolicy": "Always"})), fields));
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    space.apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "w"}, "spec": spec})).await;
    serving(space, replicas).await
}

async fn serving(space: &TestNamespace, count: usize) -> Vec<Value> {
    let look =
        async || Some(space.list("v1", "Pod").await).filter(|all| all.len() == count && all.iter().all(is_ready));
    space.eventually("the replicas", look).await
}

async fn node_of(space: &TestNamespace, pod: &Value) -> Value {
    serde_json::from_str(&space.kubectl(&["get", "node", pod["spec"]["nodeName"].as_str().unwrap(), "-o=json"]).await)
        .unwrap()
}

#[tokio::test]
async fn replicas_that_keep_apart_get_nodes_in_their_true_zones_through_a_drain_and_a_restart() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let selector = json!({"matchLabels": {"app": "w"}});
    let apart = json!([{"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}]);
    let spread =
        json!({"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector});
    let affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}});
    deploy(&space, 6, json!({"affinity": affinity, "topologySpreadConstraints": [spread]})).await;
    cluster.restart_agent(None, std::time::Duration::ZERO).await.unwrap();
    space.kubectl(&["drain", "solopod"]).await;

    let (pods, instances, mut zones) =
        (serving(&space, 6).await, cluster.snapshot().await.unwrap().instances, Vec::new());
    for pod in &pods {
        let (labels, zone) = (node_of(&space, pod).await["metadata"]["labels"].take(), &instances[&instance(pod)].zone);
        assert_eq!((&labels[ZONE], &labels["topology.kubernetes.io/region"]), (&json!(zone), &json!(REGION)));
        assert_eq!(space.exec(pod["metadata"]["name"].as_str().unwrap(), "echo in").await, "in\n");
        zones.push(zone);
    }
    zones.sort();
    assert_eq!(zones, Vec::from_iter(ZONES[..3].iter().flat_map(|zone| [zone, zone])));
    space.kubectl(&["delete", "deployment", "w"]).await;
    cluster.finish().await;
}

#[tokio::test]
async fn a_selector_chooses_the_instance_and_one_that_fits_no_node_is_explained() {
    let space = TestNamespace::new().await;
    let selecting = |labels| with(spec(IDLE), json!({"nodeSelector": labels}));
    space.apply(pod("lost", selecting(json!({"team": "a"})))).await;
    let labels = json!({"node.kubernetes.io/instance-type": "m6i.xlarge", "karpenter.sh/capacity-type": "spot"});
    let id = instance(&space.start("chosen", selecting(labels)).await);
    let found = space.sandbox.snapshot().await.unwrap().instances.remove(&id).unwrap();
    assert_eq!((&*found.instance_type, found.market), ("m6i.xlarge", testkit::ec2::Market::Spot));
    assert_eq!(space.warning("lost", "does not match its team").await["reason"], "NoVirtualNodeFits");
}

#[tokio::test]
async fn a_runtime_class_or_a_namespaces_label_is_enough_and_the_namespace_names_the_class() {
    let space = TestNamespace::new().await;
    let plain = || json!({"containers": [container("main", IDLE)], "terminationGracePeriodSeconds": 1});
    space.start("by-class", with(plain(), json!({"runtimeClassName": "solopod"}))).await;

    space.own_class(json!({"instanceTypes": ["t3.small"]})).await;
    let class = format!("solopod.io/class={}", space.name);
    space.kubectl(&["label", "namespace", &space.name, "solopod.io/enabled=true", &class]).await;
    let create = async |spec| {
        space.try_kubectl(&["create", "--dry-run=server", "-f-"], pod("p", spec).to_string().as_bytes()).await
    };
    let elsewhere = || with(plain(), json!({"nodeSelector": {"type": "ordinary"}}));
    let refused = async || create(elsewhere()).await.stderr.contains("solopod.io/enabled").then_some(());
    space.eventually("the label to count", refused).await;

    let id = instance(&space.start("by-label", plain()).await);
    assert_eq!(space.sandbox.snapshot().await.unwrap().instances[&id].instance_type, "t3.small");
}

#[tokio::test]
async fn an_unset_limit_reads_as_the_instances_own() {
    let space = TestNamespace::new().await;
    let limit = |name: &str, resource| json!({"name": name, "valueFrom": {"resourceFieldRef": {"resource": resource, "divisor": "1Mi"}}});
    let mut main = container("main", "echo $MEMORY $DISK");
    main["env"] = json!([limit("MEMORY", "limits.memory"), limit("DISK", "limits.ephemeral-storage")]);
    main["resources"] = json!({"requests": {"memory": "1Gi", "ephemeral-storage": "20Gi"}});
    assert_eq!(space.output("p", with(spec(""), json!({"containers": [main]}))).await, "1712 28672\n");
}

#[tokio::test]
async fn at_a_cap_the_higher_priority_is_served_first_and_no_deadline_runs() {
    let space = TestNamespace::new().await;
    let class = space.own_class(json!({"maxInstances": 1})).await;
    space.kubectl(&["create", "priorityclass", &space.name, "--value=1000"]).await;
    space.apply(with(pod("holder", spec(IDLE)), class.clone())).await;
    space.ready("holder").await;
    for (name, fields) in
        [("low", json!({"activeDeadlineSeconds": 1})), ("high", json!({"priorityClassName": space.name}))]
    {
        space.apply(with(pod(name, with(spec(IDLE), fields)), class.clone())).await;
        space
            .pod_where(name, "show why it waits", |pod| {
                first(pod)["state"]["waiting"]["reason"] == "InstanceCapReached"
            })
            .await;
    }

    space.delete("holder").await;

    space.ready("high").await;
    let low = space.pod_where("low", "exist", |_| true).await;
    assert_eq!((&low["status"]["phase"], &low["status"]["startTime"]), (&json!("Pending"), &Value::Null));
    space.kubectl(&["delete", "instanceclass", &space.name]).await;
    assert_eq!(space.ended("low", "Failed").await["status"]["reason"], "DeadlineExceeded");
}
