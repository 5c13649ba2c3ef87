//! The differential test: generated pods behave the same on Solopod and on a real kubelet.

mod case;
mod comparison;
mod differences;
mod fixtures;
mod generate;
mod observation;
mod shrink;

use std::ops::Range;

use futures::{StreamExt, stream};

use self::comparison::compare;
use self::differences::{Difference, ON_PURPOSE};
use crate::harness::Cluster;
use crate::reference::keep_current;

const QUICK_SEEDS: Range<u64> = 0..12;
const AT_ONCE: usize = 16;

/// `SOLOPOD_SEEDS` is one seed, or `FROM..TO`.
fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SOLOPOD_SEEDS") else { return QUICK_SEEDS };
    match text.split("..").map(|number| number.parse().expect("SOLOPOD_SEEDS is N or FROM..TO")).collect::<Vec<u64>>()[..]
    {
        [only] => only..only + 1,
        [from, to] if from < to => from..to,
        _ => panic!("SOLOPOD_SEEDS names no seed"),
    }
}

async fn start_cluster() -> Cluster {
    Cluster::with_registry(fixtures::HOST, fixtures::registry(), &["--kubelet"]).await
}

#[tokio::test]
async fn generated_pods_behave_as_on_a_kubelet() {
    let cluster = start_cluster().await;
    let space = cluster.space().await;
    for object in fixtures::objects() {
        space.apply(object).await;
    }
    let run = async |seed| {
        (seed, compare(&space, &generate::case(seed)).await.unwrap_or_else(|error| panic!("seed {seed}: {error}")))
    };
    let (mut outcomes, mut failed) = (stream::iter(seeds()).map(run).buffer_unordered(AT_ONCE), Vec::new());
    while let Some((seed, differences)) = outcomes.next().await {
        println!("seed {seed}: {} differences", differences.len());
        differences.iter().for_each(|line| println!("    {}", line.escape_debug()));
        failed.extend(differences.into_iter().next().map(|first| (seed, first)));
    }
    drop(outcomes);
    println!("{} of {} pods differ", failed.len(), seeds().count());

    if let Some((seed, difference)) = failed.iter().min() {
        let still_differs = async |case| compare(&space, &case).await.is_ok_and(|found| found.contains(difference));
        let small = shrink::shrink(generate::case(*seed), AT_ONCE, still_differs).await;
        panic!(
            "SOLOPOD_SEEDS={seed} shows, as Solopod's | the kubelet's:\n{difference}\nThe smallest case that does:\n{small:#}"
        );
    }
    drop(space);
    cluster.finish().await;
}

#[test]
fn the_page_of_differences_is_current() {
    let mut page =
        "# Differences from a kubelet\n\nThese are on purpose. `make test-kubelet` runs generated pods on Solopod \
        and on a real kubelet, and fails on any other.\n\n| Topic | Here | Why |\n|---|---|---|\n"
            .to_owned();
    for Difference { topic, here, reason, .. } in ON_PURPOSE {
        page += &format!("| {topic} | {here} | {reason} |\n");
    }
    keep_current("kubelet-differences.md", &page);
}
