use std::net::SocketAddr;
use std::time::{Duration, Instant};

use testkit::registry::{Auth, Blob, Compression, Fault, Format, Image, Layer, Link, PASSWORD, Registry};
use tokio::net::TcpListener;
use vm_agent::image::ImageStore;
use vm_agent_proto::v1::{self, PullPolicy};

use crate::machine::{Machine, contents};

async fn serve(registry: &Registry) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(registry.clone().serve(listener));
    address
}

pub async fn start() -> (Registry, Machine) {
    let registry = Registry::new();
    let machine = Machine::new(&[serve(&registry).await]);
    (registry, machine)
}

pub fn saying(text: &str) -> Layer {
    Layer::new().file("says", 0o644, text)
}

fn app(text: &str) -> Image {
    Image::scratch().layer(saying(text))
}

/// An image whose layer is still a sound archive after a byte in its middle has changed.
fn bulky() -> (Image, String) {
    let text = "0123456789".repeat(30_000);
    (Image::scratch().layer(saying(&text).compression(Compression::None)), text)
}

#[tokio::test]
async fn the_standard_images_arrive_whole() {
    let machine = Machine::new(&[serve(&Registry::with_standard_images().unwrap()).await]);
    let busybox = machine.store.ensure(&machine.image("busybox")).await.unwrap();
    assert_eq!(busybox.reference, format!("{}/busybox:latest", machine.host));
    let echo = std::process::Command::new(busybox.layers[0].join("bin/echo")).arg("hello").output().unwrap();
    assert_eq!(echo.stdout, b"hello\n");

    let user = machine.store.ensure(&machine.image("user:1")).await.unwrap();
    assert_eq!((user.config.user().as_deref(), user.config.stop_signal().as_deref()), (Some("app"), Some("SIGUSR1")));
    assert_eq!(user.layers[0], busybox.layers[0]);
    let entrypoint = machine.store.ensure(&machine.image("entrypoint:1")).await.unwrap();
    assert_eq!(entrypoint.config.entrypoint().as_ref().unwrap(), &["echo", "entrypoint"]);
    let multi = machine.store.ensure(&machine.image("multi:1")).await.unwrap();
    assert_eq!(contents(&multi, "platform"), [format!("{}\n", Image::ARCHITECTURE)]);
}

#[tokio::test]
async fn layers_keep_their_order_whatever_their_number_and_compression() {
    let (registry, machine) = start().await;
    let texts: Vec<_> = (0..20).map(|n| (n % 7).to_string()).collect();
    let compressions = [Compression::Gzip, Compression::Zstd, Compression::None].into_iter().cycle();
    let layers = texts.iter().zip(compressions).map(|(text, compression)| saying(text).compression(compression));
    registry.push("tall", "1", &layers.fold(Image::scratch(), Image::layer));
    registry.push("twice", "1", &app("same").layer(saying("same")).format(Format::Docker));
    registry.push("empty", "1", &Image::scratch());

    assert_eq!(contents(&machine.store.pull(&machine.image("tall:1")).await.unwrap(), "says"), texts);
    let twice = machine.store.pull(&machine.image("twice:1")).await.unwrap();
    assert_ne!(twice.layers[0], twice.layers[1]);
    assert!(machine.store.pull(&machine.image("empty:1")).await.unwrap().layers[0].is_dir());
}

#[tokio::test]
async fn each_pull_policy_asks_the_registry_as_often_as_it_should() {
    let (registry, machine) = start().await;
    let with = |policy: PullPolicy| v1::Image { pull_policy: policy.into(), ..machine.image("app:1") };
    let says = async |policy| contents(&machine.store.ensure(&with(policy)).await.unwrap(), "says");
    let digest = registry.push("app", "1", &app("old"));
    assert!(machine.refusal(&with(PullPolicy::Never)).await.starts_with("ErrImageNeverPull: "));
    assert_eq!(says(PullPolicy::IfNotPresent).await, ["old"]);
    assert_eq!(says(PullPolicy::Always).await, ["old"]);
    assert_eq!((registry.pulls("app"), registry.manifest_downloads("app"), registry.downloads("app")), (2, 1, 2));

    registry.push("app", "1", &app("new"));
    assert_eq!([says(PullPolicy::IfNotPresent).await, says(PullPolicy::Never).await], [["old"], ["old"]]);
    assert_eq!([says(PullPolicy::Always).await, says(PullPolicy::Never).await], [["new"], ["new"]]);

    let restarted = ImageStore::open(machine.dir.path(), Default::default()).unwrap();
    let old = restarted.present(&machine.image(&format!("app:1@{digest}"))).unwrap().unwrap();
    assert_eq!((contents(&old, "says"), &old.id), (vec!["old".to_owned()], &format!("{}/app@{digest}", machine.host)));
}

#[tokio::test]
async fn concurrent_pulls_share_their_work() {
    let (registry, machine) = start().await;
    registry.push("app", "a", &app("base").layer(saying("a")));
    registry.push("app", "b", &app("base").layer(saying("b")));
    let images = ["app:a", "app:b", "app:a", "app:b", "app:a"].map(|name| machine.image(name));
    futures::future::try_join_all(images.iter().map(|image| machine.store.pull(image))).await.unwrap();
    // Two configurations and three layers.
    assert_eq!((registry.pulls("app"), registry.downloads("app")), (2, 5));
}

#[tokio::test]
async fn a_cancelled_pull_does_not_hold_up_the_next() {
    let (registry, machine) = start().await;
    registry.push("app", "1", &Image::busybox().unwrap().layer(saying("done")));
    let wanted = machine.image("app:1");
    let begun = async {
        while registry.downloads("app") < 3 {
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        biased;
        () = begun => assert!(machine.store.present(&wanted).unwrap().is_none()),
        _ = machine.store.pull(&wanted) => panic!("the pull ended before it could be cancelled"),
    }
    assert_eq!(contents(&machine.store.pull(&wanted).await.unwrap(), "says"), ["done"]);
}

#[tokio::test]
async fn credentials_are_tried_in_order() {
    for auth in [Auth::Bearer, Auth::Basic] {
        let (registry, machine) = start().await;
        registry.set_auth(auth);
        registry.push("private/app", "1", &app("secret"));
        for passwords in [&[][..], &["hunter2"]] {
            let refusal = machine.refusal(&machine.with_passwords("private/app:1", passwords)).await;
            assert!(refusal.contains("pull access denied") && !refusal.contains("hunter2"), "{refusal}");
        }
        let pulled =
            machine.store.pull(&machine.with_passwords("private/app:1", &["hunter2", PASSWORD])).await.unwrap();
        assert_eq!(contents(&pulled, "says"), ["secret"]);
    }
}

#[tokio::test]
async fn private_blobs_come_from_another_origin_without_credentials_and_resume_there() {
    for auth in [Auth::Bearer, Auth::Basic] {
        let ((registry, machine), (built, text)) = (start().await, bulky());
        registry.set_auth(auth);
        registry.redirect_blobs(serve(&registry).await);
        registry.push("private/app", "1", &built);
        built.blobs().iter().for_each(|blob| registry.fail_once(&blob.digest, Fault::Cut));
        let pulled = machine.store.pull(&machine.with_passwords("private/app:1", &[PASSWORD])).await.unwrap();
        assert!(contents(&pulled, "says") == [text], "{auth:?}");
        // Each try begins at the registry, since a signed URL runs out.
        assert_eq!(registry.downloads("private/app"), 4);
    }
}

#[tokio::test]
async fn a_cache_is_asked_below_its_prefix_with_its_own_login_and_then_the_registry() {
    let (cache, registry) = (Registry::new(), Registry::new());
    cache.push("private/hub/app", "1", &app("cache"));
    registry.push("app", "1", &app("registry"));
    let machine = Machine::with_prefix(&[serve(&cache).await, serve(&registry).await], "private/hub");
    let says = async |image| contents(&machine.store.pull(&image).await.unwrap(), "says");
    let mut image = machine.with_passwords("app:1", &[PASSWORD]);
    assert_eq!(says(image.clone()).await, ["cache"]);
    // Now the login is the registry's, which the cache must not get.
    image.credentials[0].mirror.clear();
    assert_eq!(says(image).await, ["registry"]);

    let refusal = machine.refusal(&machine.image("app:2")).await;
    assert!(refusal.contains("401 Unauthorized") && refusal.contains("404 Not Found"), "{refusal}");
}

#[tokio::test]
async fn passing_faults_are_ridden_out() {
    for fault in [Fault::Unavailable, Fault::Cut] {
        let ((registry, machine), (built, text)) = (start().await, bulky());
        registry.push("app", "1", &built);
        built.blobs().iter().for_each(|blob| registry.fail_once(&blob.digest, fault));
        assert!(contents(&machine.store.pull(&machine.image("app:1")).await.unwrap(), "says") == [text], "{fault:?}");
        assert_eq!(registry.downloads("app"), 4);
    }
}

#[tokio::test]
async fn a_large_layer_comes_in_ranges_if_the_registry_knows_them() {
    let text: String = (0..2_500_000).map(|line| format!("{line:07}\n")).collect();
    let built = Image::scratch().layer(saying(&text).compression(Compression::None));
    let layer = built.blobs().into_iter().max_by_key(|blob| blob.bytes.len()).unwrap().digest;
    // With the configuration. An answer that is cut short is a whole blob's, and resumes as one.
    for (ignores_ranges, fault, requests) in
        [(false, None, 5), (false, Some(Fault::Unavailable), 6), (true, None, 2), (true, Some(Fault::Cut), 3)]
    {
        let (registry, machine) = start().await;
        registry.set_link(Link { ignores_ranges, ..Link::default() });
        registry.push("app", "1", &built);
        fault.into_iter().for_each(|fault| registry.fail_once(&layer, fault));
        assert!(contents(&machine.store.pull(&machine.image("app:1")).await.unwrap(), "says") == [text.clone()]);
        assert_eq!(registry.downloads("app"), requests, "{ignores_ranges} {fault:?}");
    }
}

#[tokio::test]
async fn a_throttled_pull_waits_as_long_as_it_is_told() {
    let ((registry, machine), built) = (start().await, app("patient"));
    registry.push("app", "1", &built);
    built.blobs().iter().for_each(|blob| registry.fail_once(&blob.digest, Fault::Throttled));
    let began = Instant::now();
    assert_eq!(contents(&machine.store.pull(&machine.image("app:1")).await.unwrap(), "says"), ["patient"]);
    assert!(began.elapsed() >= Duration::from_secs(1));
    assert_eq!(registry.downloads("app"), 4);
}

#[tokio::test]
async fn wrong_content_is_never_kept() {
    let (built, text) = bulky();
    for blob in built.blobs() {
        let (registry, machine) = start().await;
        registry.push("app", "1", &built);
        registry.fail_once(&blob.digest, Fault::Corrupt);
        let refusal = machine.refusal(&machine.image("app:1")).await;
        assert!(refusal.contains(&format!("{} does not match", blob.digest)), "{refusal}");
        assert!(contents(&machine.store.ensure(&machine.image("app:1")).await.unwrap(), "says") == [text.clone()]);
    }
}

#[tokio::test]
async fn failures_name_their_cause() {
    let (registry, machine) = start().await;
    let manifest = |bytes| Blob::new("application/vnd.oci.image.manifest.v1+json", bytes);
    let other = registry.push("app", "1", &app("a"));
    registry.push_manifest("app", &other, app("b").manifest());
    registry.push_manifest("app", "huge", manifest(vec![b' '; (4 << 20) + 1]));
    registry.push_manifest("app", "html", manifest(b"<html>".to_vec()));
    registry.push_index("app", "foreign", &[app("a").platform("windows", "amd64", None)]);
    for (name, expected) in [
        ("App", r#"InvalidImageName: couldn't parse image name "HOST/App": invalid reference format: repo"#),
        ("absent:1", r#"ErrImagePull: failed to pull image "HOST/absent:1": not found: HOST"#),
        ("app:2", "answered 404 Not Found: manifest unknown"),
        ("app:huge", "the manifest is larger than the limit of 4194304 bytes"),
        ("app:html", "the manifest is not valid: expected value"),
        ("app:foreign", "in the index, which has [windows/amd64]"),
        (&format!("app@{other}"), "does not match that digest"),
    ] {
        let refusal = machine.refusal(&machine.image(name)).await.replace(&machine.host.to_string(), "HOST");
        assert!(refusal.contains(expected), "{refusal}");
    }
}
