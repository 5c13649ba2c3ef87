use std::num::NonZeroU64;
use std::time::Duration;

use testkit::registry::{Image, Link, Registry};
use vm_agent_proto::v1;

use crate::machine::{Machine, contents};
use crate::pulls::{saying, start};

/// Pushes it as tag 1, and names it by its digest.
fn push(registry: &Registry, machine: &Machine, repository: &str, layers: &[&str]) -> v1::Image {
    let image = layers.iter().fold(Image::scratch(), |image, text| image.layer(saying(text)));
    machine.image(&format!("{repository}@{}", registry.push(repository, "1", &image)))
}

fn layers(machine: &Machine) -> Vec<String> {
    let dirs = std::fs::read_dir(machine.dir.path().join("v1/layers")).unwrap().flatten();
    let mut texts: Vec<_> = dirs.filter_map(|dir| std::fs::read_to_string(dir.path().join("says")).ok()).collect();
    texts.sort();
    texts
}

async fn until_layers_are(machine: &Machine, expected: &[&str]) {
    let reached = async {
        while layers(machine) != expected {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    assert!(tokio::time::timeout(Duration::from_secs(60), reached).await.is_ok(), "{:?}", layers(machine));
}

#[tokio::test]
async fn a_pod_gets_prefetched_layers_only_through_the_registry_and_the_rest_make_room() {
    let (registry, machine) = start().await;
    let wanted = [("private/app", "secret"), ("app", "app"), ("other", "other")];
    let images = wanted.map(|(repository, text)| push(&registry, &machine, repository, &["base", text]));
    machine.store.prefetch(images.to_vec());
    until_layers_are(&machine, &["app", "base", "other"]).await;
    assert!(images.iter().all(|image| machine.store.present(image).unwrap().is_none()));

    let (image, downloads) = (machine.image("app:1"), registry.downloads("app"));
    machine.store.keep_prefetched([&image].into_iter());
    assert_eq!(layers(&machine), ["app", "base"]);
    assert_eq!(contents(&machine.store.pull(&image).await.unwrap(), "says"), ["base", "app"]);
    assert_eq!(registry.downloads("app"), downloads + 1, "only the configuration");
    machine.store.keep_prefetched([].into_iter());
    assert_eq!(layers(&machine), ["app", "base"]);
}

#[tokio::test]
async fn a_tag_that_has_moved_is_never_served_as_it_was() {
    let (registry, machine) = start().await;
    machine.store.prefetch(vec![push(&registry, &machine, "app", &["base", "first"])]);
    until_layers_are(&machine, &["base", "first"]).await;
    machine.store.prefetch(vec![push(&registry, &machine, "app", &["base", "second"])]);
    until_layers_are(&machine, &["base", "second"]).await;

    push(&registry, &machine, "app", &["base", "third"]);
    assert_eq!(contents(&machine.store.ensure(&machine.image("app:1")).await.unwrap(), "says"), ["base", "third"]);
    assert_eq!(layers(&machine), ["base", "third"]);
}

#[tokio::test]
async fn a_pod_does_not_wait_behind_the_image_that_it_replaces() {
    let (registry, machine) = start().await;
    registry.set_link(Link { bytes_per_second: NonZeroU64::new(1), ..Link::default() });
    machine.store.prefetch(vec![push(&registry, &machine, "app", &["a", "b", "c", "d", "e", "f", "g"])]);
    // Its configuration, and as many layers as are ever fetched at once.
    while registry.downloads("app") < 7 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    registry.set_link(Link::default());
    push(&registry, &machine, "app", &["new"]);
    let pulled = tokio::time::timeout(Duration::from_secs(20), machine.store.ensure(&machine.image("app:1"))).await;
    assert_eq!(contents(&pulled.unwrap().unwrap(), "says"), ["new"]);
    assert_eq!(layers(&machine), ["new"]);
}

#[tokio::test]
async fn a_pod_whose_image_is_there_has_no_use_for_a_newer_one() {
    let (registry, machine) = start().await;
    let old = push(&registry, &machine, "app", &["base", "old"]);
    machine.store.ensure(&old).await.unwrap();
    machine.store.prefetch(vec![push(&registry, &machine, "app", &["base", "new"])]);
    until_layers_are(&machine, &["base", "new", "old"]).await;
    machine.store.keep_prefetched([&old].into_iter());
    assert_eq!(layers(&machine), ["base", "old"]);
}
