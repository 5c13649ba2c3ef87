//! The manual's example manifests.

use crate::harness::Cluster;

/// These are settings and chart values, and have tests of their own.
const NOT_MANIFESTS: [&str; 2] = ["config.yaml", "values.yaml"];

#[tokio::test]
async fn every_example_manifest_applies() {
    let cluster = Cluster::start(&[]).await;
    let space = cluster.space().await;
    let dir = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/examples")).unwrap();
    let manifests = dir.map(Result::unwrap).filter(|file| NOT_MANIFESTS.iter().all(|name| file.file_name() != *name));

    for manifest in manifests {
        let said = space.kubectl(&["apply", "--validate=strict", "-f", manifest.path().to_str().unwrap()]).await;
        assert!(said.contains(" created"), "{manifest:?}: {said}");
    }

    space.kubectl(&["wait", "--for=condition=Complete", "job/hello", "--timeout=170s"]).await;
    cluster.finish().await;
}
