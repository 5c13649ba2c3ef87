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

    for job in ["job/hello", "job/build", "job/train"] {
        space.kubectl(&["wait", "--for=condition=Complete", job, "--timeout=170s"]).await;
    }
    assert_eq!(space.kubectl(&["logs", "job/build"]).await, "fetching the dependencies\nbuilding\n");
    let ranks = space.kubectl(&["logs", "--selector=job-name=train", "--tail=-1"]).await;
    assert_eq!([" is here", "has done its part"].map(|text| ranks.matches(text).count()), [2, 3], "{ranks}");

    let has_cache =
        async || cluster.snapshot().await.unwrap().ebs_snapshots.values().any(|it| it.is_completed).then_some(());
    space.eventually("a snapshot", has_cache).await;
    space.kubectl(&["delete", "job", "build"]).await;
    space.kubectl(&["apply", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/examples/ci-job.yaml")]).await;
    space.kubectl(&["wait", "--for=condition=Complete", "job/build", "--timeout=170s"]).await;
    assert_eq!(space.kubectl(&["logs", "job/build"]).await, "building\n");
    cluster.finish().await;
}
