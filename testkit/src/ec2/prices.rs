//! What the simulated account charges. The figures are near those of us-east-1.

use super::catalog::{Family, InstanceType};
use super::{Market, account};

pub(super) const VOLUMES: [(&str, f64); 7] =
    [("gp2", 0.1), ("gp3", 0.08), ("io1", 0.125), ("io2", 0.125), ("sc1", 0.015), ("st1", 0.045), ("standard", 0.05)];

/// For a GiB and a month.
pub(super) const SNAPSHOTS: f64 = 0.05;

/// For an hour of one GiB of the family's memory.
fn per_gib(family: &Family) -> f64 {
    match family.name {
        "t3" => 0.0104,
        "t4g" => 0.0084,
        "c5" | "c6i" => 0.02125,
        "c7g" => 0.018125,
        "r5" => 0.007875,
        "m6g" => 0.009625,
        "m7i" => 0.0126,
        "m4" => 0.0125,
        "g4dn" => 0.032875,
        "g5" => 0.062875,
        "inf2" => 0.0473875,
        _ => 0.012,
    }
}

fn rounded(dollars: f64) -> f64 {
    (dollars * 1e6).round() / 1e6
}

/// A Mac costs nothing beside its host.
pub(super) fn instance(sized: &InstanceType, market: Market, zone: &str) -> f64 {
    let on_demand =
        if sized.family.is_mac() { 0.0 } else { per_gib(sized.family) * f64::from(sized.memory_mib) / 1024.0 };
    let zone = account::ZONES.iter().position(|own| *own == zone).unwrap_or(0);
    rounded(if market == Market::Spot { on_demand * (0.35 + 0.02 * zone as f64) } else { on_demand })
}

pub(super) fn host(sized: &InstanceType) -> f64 {
    match sized.family.name {
        "mac1" => 1.083,
        "mac2" => 0.65,
        _ => rounded(
            1.1 * per_gib(sized.family) * f64::from(sized.family.host_vcpus * sized.family.mib_per_vcpu) / 1024.0,
        ),
    }
}

pub(super) fn volume(volume_type: &str, size_gib: u32) -> f64 {
    VOLUMES
        .iter()
        .find(|(name, _)| *name == volume_type)
        .map_or(0.0, |(_, monthly)| monthly * f64::from(size_gib) / 730.0)
}
