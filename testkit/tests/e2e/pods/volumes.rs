//! Volumes and sub-paths.

use k8s_openapi::api::authentication::v1::TokenReview;
use kube::Api;
use kube::api::PostParams;
use serde_json::{Value, json};

use super::support::*;
use crate::harness::TestNamespace;
use crate::harness::pods::{IDLE, instance, pod, with};

/// A spec whose one container has each volume at `/NAME`.
fn mounting(script: &str, volumes: Value, fields: Value) -> Value {
    let names = volumes.as_array().unwrap().iter().map(|volume| text(&volume["name"]));
    let mounts: Vec<_> = names.map(|name| mount(name, &format!("/{name}"))).collect();
    spec_of([shell("main", script, json!({"volumeMounts": mounts}))], with(json!({"volumes": volumes}), fields))
}

/// A script that prints the mode, group and content of each file.
fn show(files: &str) -> String {
    format!("for file in {files}; do echo $file `stat -Lc '%a %g' $file` `cat $file`; done")
}

fn sub_path(volume: &str, path: &str, field: &str, value: &str) -> Value {
    with(mount(volume, path), json!({field: value}))
}

#[tokio::test]
async fn files_have_their_sources_content_and_any_user_can_read_them() {
    let (space, neighbour) = tokio::join!(TestNamespace::new(), TestNamespace::new());
    neighbour.apply(secret("source", json!({"key": "theirs"}))).await;
    space.apply(secret("source", json!({"key": "ours"}))).await;
    space.apply(with(config_map("source", json!({"key": "plain"})), json!({"binaryData": {"raw": "AP8K/g=="}}))).await;
    let sources = json!([
        {"configMap": {"name": "source", "items": [{"key": "key", "path": "map"}]}},
        {"secret": {"name": "source"}},
        {"downwardAPI": {"items": [{"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}]}},
    ]);
    let volumes = json!([
        {"name": "map", "configMap": {"name": "source"}},
        {"name": "one", "secret": {"secretName": "source"}},
        {"name": "two", "secret": {"secretName": "source"}},
        {"name": "all", "projected": {"sources": sources}},
    ]);
    let script = format!("{}; xxd -p /map/raw; stat -fc %T /one", show("/map/key /one/key /two/key /all/*"));
    let output =
        space.output("reader", mounting(&script, volumes, json!({"securityContext": {"runAsUser": 1000}}))).await;
    let expected = [
        "/map/key 644 0 plain",
        "/one/key 644 0 ours",
        "/two/key 644 0 ours",
        "/all/key 644 0 ours",
        "/all/map 644 0 plain",
        "/all/name 644 0 reader",
        "00ff0afe",
        "tmpfs",
    ];
    assert_eq!(output.lines().collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn modes_paths_and_the_fs_group_are_as_asked() {
    let space = TestNamespace::new().await;
    space.apply(config_map("source", json!({"key": "plain", "other": "left out"}))).await;
    space.apply(secret("source", json!({"key": "hidden"}))).await;
    let item = json!({"key": "key", "path": "deep/file", "mode": 0o500});
    let modes = json!([
        {"name": "all", "secret": {"secretName": "source", "defaultMode": 0o400}},
        {"name": "item", "configMap": {"name": "source", "items": [item]}},
    ]);
    let script = format!("{}; ls /item; touch /item/new 2>&1; true", show("/all/key /item/deep/file"));
    let grouped = json!([{"name": "all", "secret": {"secretName": "source", "defaultMode": 0o440}}, empty_dir("work")]);
    let user = json!({"securityContext": {"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 1001}});
    let (modes, grouped) = tokio::join!(
        space.output("modes", mounting(&script, modes, json!({}))),
        space.output(
            "grouped",
            mounting(&format!("echo made > /work/new; {}", show("/all/key /work/new")), grouped, user)
        ),
    );
    assert_eq!(
        modes,
        "/all/key 400 0 hidden\n/item/deep/file 500 0 plain\ndeep\ntouch: /item/new: Read-only file system\n"
    );
    assert_eq!(grouped, "/all/key 440 1001 hidden\n/work/new 644 1001 made\n");
}

#[tokio::test]
async fn files_follow_their_sources_as_they_come_change_and_go() {
    let space = TestNamespace::new().await;
    let optional = json!({"name": "source", "optional": true});
    let volumes = json!([
        {"name": "map", "configMap": optional},
        {"name": "secret", "secret": {"secretName": "source", "optional": true}},
        {"name": "both", "projected": {"sources": [{"configMap": optional}, {"secret": optional}]}},
    ]);
    let before = space.start("follower", mounting(IDLE, volumes, json!({}))).await;
    let shows = async |all: &str| {
        space.comes_true("follower", "main", &format!(r#"[ "`cat /map/* /secret/* /both/* 2>&-`" = "{all}" ]"#)).await;
    };
    shows("").await;

    for (plain, hidden) in [("a", "b"), ("c", "d")] {
        space.apply(config_map("source", json!({"first": plain}))).await;
        space.apply(secret("source", json!({"second": hidden}))).await;
        shows(&format!("{plain}{hidden}{plain}{hidden}")).await;
    }
    space.kubectl(&["delete", "configmap/source", "secret/source"]).await;

    space.comes_true("follower", "main", r#"[ -z "`ls /map; ls /secret; ls /both`" ]"#).await;
    assert_eq!(status(&space.pod_now("follower").await, "main"), status(&before, "main"));
}

#[tokio::test]
async fn a_pod_waits_for_a_source_that_is_not_optional() {
    let space = TestNamespace::new().await;
    let volumes = json!([{"name": "map", "configMap": {"name": "late"}}]);
    space.apply(pod("patient", mounting("cat /map/key", volumes, json!({})))).await;
    assert_eq!(space.warning("patient", r#"configmap "late" not found"#).await["reason"], "FailedMount");

    space.apply(config_map("late", json!({"key": "finally"}))).await;

    space.ended("patient", "Succeeded").await;
    assert_eq!(space.logs("patient").await, "finally");
}

#[tokio::test]
async fn label_and_annotation_files_follow_the_pod() {
    let space = TestNamespace::new().await;
    let items = ["labels", "annotations"]
        .map(|name| json!({"path": name, "fieldRef": {"fieldPath": format!("metadata.{name}")}}));
    space.start("mirror", mounting(IDLE, json!([{"name": "self", "downwardAPI": {"items": items}}]), json!({}))).await;
    for value in ["first", "second"] {
        space
            .patch_pod("mirror", json!({"metadata": {"labels": {"tier": value}, "annotations": {"note": value}}}))
            .await;
        let both = format!(r#"grep -qx 'tier="{value}"' /self/labels && grep -qx 'note="{value}"' /self/annotations"#);
        space.comes_true("mirror", "main", &both).await;
    }
}

#[tokio::test]
async fn an_empty_dir_is_open_to_all_users_and_shared_by_containers() {
    let space = TestNamespace::new().await;
    let member = |name: &str, other: &str, user: u32| {
        let script = format!(
            "touch /disk/{name} /memory/{name}; until test -e /memory/{other}; do sleep 0.1; done; \
             echo `ls /disk` `stat -c %a /disk /memory` `stat -fc %T /memory` `df -k /memory | awk 'END {{ print $2 }}'`"
        );
        let mounts = [mount("disk", "/disk"), mount("memory", "/memory")];
        shell(name, &script, json!({"volumeMounts": mounts, "securityContext": {"runAsUser": user}}))
    };
    let volumes = json!([empty_dir("disk"), {"name": "memory", "emptyDir": {"medium": "Memory", "sizeLimit": "8Mi"}}]);
    space.output("pair", spec_of([member("a", "b", 1000), member("b", "a", 2000)], json!({"volumes": volumes}))).await;
    for name in ["a", "b"] {
        assert_eq!(space.log_of("pair", name).await, "a b 777 1777 tmpfs 8192\n");
    }
}

#[tokio::test]
async fn a_sub_path_shows_one_file_or_dir_of_its_volume() {
    let space = TestNamespace::new().await;
    space.apply(config_map("source", json!({"group": "replaced\n"}))).await;
    let mounts = [
        mount("work", "/work"),
        sub_path("work", "/own", "subPathExpr", "pods/$(POD)"),
        sub_path("map", "/etc/group", "subPath", "group"),
    ];
    let env = json!([{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]);
    let main = shell(
        "main",
        "cat /etc/group; touch /own/file; find /work -type f",
        json!({"env": env, "volumeMounts": mounts}),
    );
    let volumes = json!([empty_dir("work"), {"name": "map", "configMap": {"name": "source"}}]);
    assert_eq!(
        space.output("part", spec_of([main], json!({"volumes": volumes}))).await,
        "replaced\n/work/pods/part/file\n"
    );
}

#[tokio::test]
async fn a_sub_path_that_leaves_its_volume_keeps_the_container_from_starting() {
    let space = TestNamespace::new().await;
    let cases = [("up", ".."), ("absolute", "/tmp"), ("linked", "link")];
    let containers = cases.map(|(name, path)| {
        let mounts = [sub_path("work", "/part", "subPathExpr", "$(PART)")];
        shell(name, "true", json!({"env": [{"name": "PART", "value": path}], "volumeMounts": mounts}))
    });
    let init = shell("init", "ln -s /tmp /work/link", json!({"volumeMounts": [mount("work", "/work")]}));
    space
        .apply(pod("astray", spec_of(containers, json!({"initContainers": [init], "volumes": [empty_dir("work")]}))))
        .await;
    for (name, _) in cases {
        assert_holds(&space.held_up("astray", name, "CreateContainerConfigError").await.to_lowercase(), "subpath");
    }
}

#[tokio::test]
async fn a_sub_path_from_a_missing_annotation_is_mended_by_adding_it() {
    let space = TestNamespace::new().await;
    let env = json!([{"name": "PART", "valueFrom": {"fieldRef": {"fieldPath": "metadata.annotations['part']"}}}]);
    let mounts = [mount("work", "/work"), sub_path("work", "/part", "subPathExpr", "$(PART)")];
    let main = shell("main", "ls /work", json!({"env": env, "volumeMounts": mounts}));
    space.apply(pod("mended", spec_of([main], json!({"volumes": [empty_dir("work")]})))).await;
    assert_holds(&space.held_up("mended", "main", "CreateContainerConfigError").await, "PART");

    space.patch_pod("mended", json!({"metadata": {"annotations": {"part": "chosen"}}})).await;

    space.ended("mended", "Succeeded").await;
    assert_eq!(space.logs("mended").await, "chosen\n");
}

#[tokio::test]
async fn a_host_path_is_the_instances_own_and_its_type_is_checked() {
    let space = TestNamespace::new().await;
    let volume = |kind| json!([{"name": "host", "hostPath": {"path": "/var/tmp/made", "type": kind}}]);
    space.apply(pod("strict", mounting("true", volume("Directory"), json!({})))).await;
    let pod = space.start("maker", mounting(IDLE, volume("DirectoryOrCreate"), json!({}))).await;

    space.exec("maker", "echo inside > /host/note").await;

    assert_eq!(space.sandbox.exec(&instance(&pod), &["cat", "/var/tmp/made/note"]).await.unwrap().stdout, "inside\n");
    space.warning("strict", "/var/tmp/made is not a directory").await;
}

#[tokio::test]
async fn tokens_are_bound_to_the_pod_and_good_only_for_their_audience() {
    let space = TestNamespace::new().await;
    let source = json!({"serviceAccountToken": {"path": "token", "audience": "vault", "expirationSeconds": 600}});
    let volumes = json!([{"name": "vault", "projected": {"sources": [source]}}]);
    let pod = space.start("bearer", mounting(IDLE, volumes, json!({}))).await;
    let review = async |path: &str, audiences: &[&str]| {
        let token = space.exec("bearer", &format!("cat {path}")).await;
        let review = serde_json::from_value(json!({"spec": {"token": token, "audiences": audiences}})).unwrap();
        json!(
            Api::<TokenReview>::all(space.client.clone()).create(&PostParams::default(), &review).await.unwrap().status
        )
    };

    for (path, audiences) in
        [("/vault/token", &["vault"][..]), ("/var/run/secrets/kubernetes.io/serviceaccount/token", &[])]
    {
        let user = &review(path, audiences).await["user"];
        assert_eq!(user["username"], format!("system:serviceaccount:{}:default", space.name));
        assert_eq!(user["extra"]["authentication.kubernetes.io/pod-uid"][0], pod["metadata"]["uid"]);
    }
    assert_ne!(review("/vault/token", &[]).await["authenticated"], true);
}

#[tokio::test]
async fn a_secret_reaches_neither_the_instances_disk_nor_a_log() {
    const WORD: &str = "a-word-to-keep-secret";
    let space = TestNamespace::new().await;
    space.apply(secret("source", json!({"key": WORD}))).await;
    let mut spec = mounting(IDLE, json!([{"name": "secret", "secret": {"secretName": "source"}}]), json!({}));
    spec["containers"][0]["envFrom"] = json!([{"secretRef": {"name": "source"}}]);
    let pod = space.start("keeper", spec).await;
    assert_eq!(space.exec("keeper", "echo $key `cat /secret/key`").await, format!("{WORD} {WORD}\n"));

    let script = format!("grep -rlD skip {WORD} /var/lib /var/log /tmp; stat -c %a /var/lib/solopod /run/solopod");
    assert_eq!(space.sandbox.exec(&instance(&pod), &["sh", "-c", &script]).await.unwrap().stdout, "711\n711\n");
    assert!(!std::fs::read_to_string(space.sandbox.logs().join("node-agent-0.log")).unwrap().contains(WORD));
}
