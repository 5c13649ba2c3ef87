//! What a container takes from its image, and who may pull it.

use serde_json::{Value, json};
use testkit::registry::ECR_PASSWORD;
use testkit::registry::{ECR_HOST, HOST, PASSWORD, USERNAME};

use super::support::*;
use crate::harness::pods::{IDLE, container, instance, pod, with};
use crate::harness::{Cluster, TestNamespace};

fn image(name: &str) -> Value {
    json!({"image": format!("{HOST}/{name}")})
}

#[tokio::test]
async fn a_command_replaces_the_entrypoint_and_arguments_replace_the_cmd() {
    let space = TestNamespace::new().await;
    let cases = [
        ("neither", json!({}), "entrypoint cmd\n"),
        ("args", json!({"args": ["own"]}), "entrypoint own\n"),
        ("command", json!({"command": ["echo", "command"]}), "command\n"),
        ("both", json!({"command": ["echo", "command"], "args": ["own"]}), "command own\n"),
    ];
    let containers =
        cases.clone().map(|(name, fields, _)| with(with(image("entrypoint:1"), json!({"name": name})), fields));
    space.apply(pod("echo", spec_of(containers, json!({})))).await;
    space.ended("echo", "Succeeded").await;
    for (name, _, output) in cases {
        assert_eq!(space.log_of("echo", name).await, output);
    }
}

#[tokio::test]
async fn an_image_gives_its_user_variables_dir_and_stop_signal() {
    let space = TestNamespace::new().await;
    let script = "trap 'echo USR1; exit 0' USR1; echo `id -u` `id -G` $GREETING $HOME `pwd`; sleep 3600 & wait";
    let fields = json!({"terminationGracePeriodSeconds": AGES});
    space.start("app", spec_of([shell("main", script, image("user:1"))], fields)).await;
    let mut log = space.follow("app", "main");
    assert_eq!(log.line().await, "1234 2345 3456 hello /home/app /home/app");

    space.delete("app").await;

    assert_eq!(log.line().await, "USR1");
}

#[tokio::test]
async fn a_containers_stop_signal_replaces_its_images() {
    let space = TestNamespace::new().await;
    let script = "trap 'echo USR2; exit 0' USR2; echo up; sleep 3600 & wait";
    let main = shell("main", script, with(image("user:1"), json!({"lifecycle": {"stopSignal": "SIGUSR2"}})));
    let fields = json!({"os": {"name": "linux"}, "terminationGracePeriodSeconds": AGES});
    assert_eq!(status(&space.start("app", spec_of([main], fields)).await, "main")["stopSignal"], "SIGUSR2");
    let mut log = space.follow("app", "main");
    assert_eq!(log.line().await, "up");

    space.delete("app").await;

    assert_eq!(log.line().await, "USR2");
}

#[tokio::test]
async fn an_images_volume_has_its_files_and_can_hold_an_overlay_as_docker_needs() {
    let space = TestNamespace::new().await;
    let script = "set -e; cd /data; stat -c '%n %a %u:%g' . seed; mkdir lower upper work merged
        mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work merged; touch merged/new; ls upper";
    let fields = json!({"securityContext": {"privileged": true, "readOnlyRootFilesystem": true}});
    let main = shell("main", script, with(image("volume:1"), fields));
    assert_eq!(space.output("docker", spec_of([main], json!({}))).await, ". 750 1234:2345\nseed 640 1234:2345\nnew\n");
}

#[tokio::test]
async fn an_image_is_mounted_as_a_read_only_volume_whole_or_in_part() {
    let space = TestNamespace::new().await;
    let mounts = json!([mount("model", "/whole"), with(mount("model", "/part"), json!({"subPath": "data"}))]);
    let script = "cat /whole/data/seed /part/seed; touch /whole/new /part/new 2>&1; true";
    let volumes = |name| json!({"volumes": [{"name": "model", "image": {"reference": format!("{HOST}/{name}")}}]});
    let reader = |name| spec_of([shell("main", script, json!({"volumeMounts": mounts}))], volumes(name));
    assert_eq!(
        space.output("reader", reader("volume:1")).await,
        "seed\nseed\ntouch: /whole/new: Read-only file system\ntouch: /part/new: Read-only file system\n"
    );

    space.apply(pod("typo", reader("volume:none"))).await;
    assert_holds(&space.held_up("typo", "main", "ImagePullBackOff").await, "volume:none");
}

#[tokio::test]
async fn an_index_gives_the_instances_platform_by_tag_and_by_digest() {
    let space = TestNamespace::new().await;
    let platform = if cfg!(target_arch = "aarch64") { "arm64\n" } else { "amd64\n" };
    let reader = |image| spec_of([shell("main", "cat /platform", image)], json!({}));
    assert_eq!(space.output("tag", reader(image("multi:1"))).await, platform);

    let id = status(&space.pod_now("tag").await, "main")["imageID"].clone();
    assert!(text(&id).starts_with("sandbox.test/multi@sha256:"), "{id}");
    assert_eq!(space.output("digest", reader(json!({"image": id}))).await, platform);
}

#[tokio::test]
async fn an_image_that_cannot_be_had_leaves_its_container_waiting_with_the_reason() {
    let space = TestNamespace::new().await;
    let containers = [
        shell("missing", "true", image("busybox:none")),
        shell("never", "true", with(image("busybox:2"), json!({"imagePullPolicy": "Never"}))),
        shell("malformed", "true", image("Capitals")),
    ];
    space.apply(pod("stuck", spec_of(containers, json!({})))).await;
    for (name, reason) in
        [("missing", "ImagePullBackOff"), ("never", "ErrImageNeverPull"), ("malformed", "InvalidImageName")]
    {
        assert_holds(&space.held_up("stuck", name, reason).await, HOST);
    }
    assert_eq!(space.pod_now("stuck").await["status"]["phase"], "Pending");
}

#[tokio::test]
async fn a_private_image_is_pulled_once_its_secret_is_right() {
    let space = TestNamespace::new().await;
    let login = |password| {
        let config = json!({"auths": {HOST: {"username": USERNAME, "password": password}}}).to_string();
        with(secret("login", json!({".dockerconfigjson": config})), json!({"type": "kubernetes.io/dockerconfigjson"}))
    };
    space.apply(login("wrong-password")).await;
    let main = shell("main", "echo $PRIVATE", image("private/busybox:1"));
    space.apply(pod("private", spec_of([main], json!({"imagePullSecrets": [{"name": "login"}]})))).await;
    let message = space.held_up("private", "main", "ImagePullBackOff").await;
    assert_holds(&message, "401");
    assert!(!message.contains("wrong-password"), "{message}");

    space.apply(login(PASSWORD)).await;

    space.ended("private", "Succeeded").await;
    assert_eq!(space.logs("private").await, "true\n");
}

#[tokio::test]
async fn an_image_in_ecr_needs_no_secret_and_its_instance_gets_no_login() {
    let space = TestNamespace::new().await;
    let from_ecr = |name: &str, script: &str, image: &str| {
        with(container(name, script), json!({"image": format!("{ECR_HOST}/{image}")}))
    };
    let containers = [from_ecr("main", IDLE, "private/busybox:1"), from_ecr("indexed", IDLE, "multi:1")];
    let running = space.start("ecr", spec_of(containers, json!({}))).await;
    assert_eq!(space.exec("ecr", "echo $PRIVATE").await, "true\n");
    let search = async |text| {
        space
            .sandbox
            .exec(&instance(&running), &["grep", "-rlsF", "-Dskip", text, "/run/solopod"])
            .await
            .unwrap()
            .stdout
    };
    assert_eq!((search(ECR_HOST).await.is_empty(), search(ECR_PASSWORD).await), (false, String::new()));

    space.apply(pod("typo", spec_of([from_ecr("main", "true", "private/busybox:none")], json!({})))).await;
    assert_holds(&space.held_up("typo", "main", "ImagePullBackOff").await, "Requested image not found");
}

#[tokio::test]
async fn a_cache_in_ecr_serves_as_a_mirror_and_the_registry_is_asked_for_what_it_lacks() {
    let cache = format!("https://{ECR_HOST}/v2/private");
    let cluster = Cluster::with_settings(json!({"agent": {"registryMirrors": {"hub.test": cache}}}), &[]).await;
    let space = cluster.space().await;
    let main = shell("main", "echo $PRIVATE", json!({"image": "hub.test/busybox:1"}));
    assert_eq!(space.output("cached", spec_of([main], json!({}))).await, "true\n");

    let main = shell("main", "true", json!({"image": "hub.test/busybox:none"}));
    space.apply(pod("absent", spec_of([main], json!({})))).await;
    let message = space.held_up("absent", "main", "ImagePullBackOff").await;
    assert_holds(&message, "Requested image not found");
    assert_holds(&message, "the exchange with hub.test failed");
    drop(space);
    cluster.finish().await;
}
