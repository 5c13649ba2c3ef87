//! The real controllers under seeded faults, on paused time. `docs/internals/simulation.md` says how to replay a seed.

#![allow(clippy::unwrap_used)]

mod agents;
mod api;
mod chaos;
mod cloud;
mod controller;
mod edits;
mod entropy;
mod journal;
mod judge;
mod runner;
mod sabotage;
mod scenario;
mod scheduler;
mod volumes;
mod wire;
mod workers;
mod workload;
mod world;

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use chaos::Mishap;
use runner::Plan;

/// How many failed seeds are shown with their trace.
const TRACES_SHOWN: usize = 2;

#[test]
fn every_seed_keeps_the_invariants() {
    let seeds = runner::chosen_seeds();
    let is_alone = seeds.end - seeds.start == 1;
    let (mut failed, mut tally) = (Vec::new(), BTreeMap::<String, u64>::new());
    runner::run_each(seeds.clone().map(Plan::of), |plan, report| {
        if is_alone || (!report.violations.is_empty() && failed.len() < TRACES_SHOWN) {
            println!("---- the trace of seed {} ----\n{}", plan.seed, report.trace);
        }
        if !report.violations.is_empty() {
            failed.push(format!("SOLOPOD_SEEDS={}: {}", plan.seed, report.verdict()));
        }
        report.tally.into_iter().for_each(|(what, count)| *tally.entry(what).or_default() += count);
        ControlFlow::Continue(())
    });
    println!("seeds {seeds:?} had {tally:#?}");
    assert!(failed.is_empty(), "{} of the seeds {seeds:?} failed:\n{}", failed.len(), failed.join("\n"));

    // A simulation in which nothing happens keeps every invariant too.
    if seeds.end - seeds.start >= 100 {
        let mishaps = Mishap::ALL.iter().map(|mishap| format!("{mishap:?}"));
        for what in mishaps.chain(scenario::EXPECTED.iter().map(|what| (*what).to_owned())) {
            assert!(tally.contains_key(&what), "no seed had {what}");
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    let mut traces = BTreeMap::<u64, Vec<String>>::new();
    runner::run_each((0..6).chain(0..6).map(Plan::of), |plan, report| {
        traces.entry(plan.seed).or_default().push(report.trace);
        ControlFlow::Continue(())
    });
    for (seed, pair) in &traces {
        let difference = pair[0].lines().zip(pair[1].lines()).find(|(first, second)| first != second);
        assert_eq!(difference, None, "seed {seed} took two courses");
        assert_eq!(pair[0].len(), pair[1].len(), "seed {seed} took two courses");
    }
    assert_ne!(traces[&0][0], traces[&1][0]);
}

#[test]
fn overlapping_controllers_give_a_pod_one_branch() {
    let mishaps = Some(vec![Mishap::PodBurst, Mishap::ControllersOverlap]);
    let plans = (0..4).map(|seed| Plan { mishaps: mishaps.clone(), has_policies: Some(true), ..Plan::of(seed) });
    runner::run_each(plans, |plan, report| {
        assert!(report.violations.is_empty(), "{}\n{plan:?}: {}", report.trace, report.verdict());
        ControlFlow::Continue(())
    });
}
