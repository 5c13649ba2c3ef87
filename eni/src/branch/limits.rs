//! How many branches a trunk carries on each instance type. No EC2 call tells, so `limits.txt` holds AWS's figures.

use std::collections::BTreeMap;

use provider_core::node::{InstanceDetails, Platform, Support};

use crate::VlanId;

/// Families that are built on Nitro and still take no trunk.
const TRUNKLESS_FAMILIES: &[&str] = &["t3", "t3a", "t4g"];

/// Branches per trunk, by instance type.
pub(super) struct BranchLimits(BTreeMap<String, u16>);

impl BranchLimits {
    /// The built-in table, with `overrides` on top.
    pub(super) fn new(overrides: &BTreeMap<String, u16>) -> Self {
        let mut limits = BTreeMap::new();
        let rows = include_str!("limits.txt").lines().filter(|line| !line.starts_with('#'));
        for (families, cells) in rows.filter_map(|row| row.split_once(": ")) {
            let cells = cells.split(' ').filter_map(|cell| cell.split_once('='));
            for (sizes, limit) in cells.filter_map(|(sizes, limit)| Some((sizes, limit.parse().ok()?))) {
                for family in families.split(' ') {
                    limits.extend(sizes.split(',').map(|size| (format!("{family}.{size}"), limit)));
                }
            }
        }
        limits.extend(overrides.iter().map(|(name, limit)| (name.clone(), VlanId::COUNT.min(*limit))));
        Self(limits)
    }

    /// 0 if the type takes no trunk or is unknown.
    pub(super) fn get(&self, instance_type: &str) -> u16 {
        self.0.get(instance_type).copied().unwrap_or(0)
    }

    pub(super) fn support(&self, instance: &InstanceDetails) -> Support {
        let family = instance.instance_type.split('.').next().unwrap_or_default();
        match self.0.get(&instance.instance_type) {
            _ if instance.platform != Platform::Linux => Support::No,
            // The operator has switched the type off, and needs no warning.
            Some(0) => Support::No,
            _ if !instance.is_nitro => Support::UnsupportedType,
            Some(_) => Support::Yes,
            None if TRUNKLESS_FAMILIES.contains(&family) => Support::UnsupportedType,
            None => Support::UnknownType,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn instance(instance_type: &str) -> InstanceDetails {
        InstanceDetails::new("i-1".parse().unwrap(), instance_type, "subnet-1".parse().unwrap())
    }

    #[test]
    fn the_table_has_every_type_that_can_trunk() {
        let limits = BranchLimits::new(&BTreeMap::new());
        assert_eq!(limits.0.len(), 1060);
        assert!(limits.0.values().all(|limit| (1..=VlanId::COUNT).contains(limit)));
        for (name, limit) in [
            ("a1.medium", 10),
            ("c6i.12xlarge", 114),
            ("c8i.metal-96xl", 98),
            ("g4ad.16xlarge", 6),
            ("i4i.xlarge", 6),
            ("m5.large", 9),
            ("m5.metal", 120),
            ("m5d.metal", 107),
            ("m7i-flex.large", 3),
            ("p4d.24xlarge", 62),
            ("u7in-32tb.224xlarge", 106),
            ("z1d.2xlarge", 58),
        ] {
            assert_eq!(limits.get(name), limit, "{name}");
        }
    }

    #[test]
    fn settings_extend_and_override_the_table() {
        let limits = BranchLimits::new(&[("m99.large".to_owned(), 12), ("c5.large".to_owned(), 0)].into());
        for (name, limit, support) in [
            ("m5.large", 9, Support::Yes),
            ("t3.large", 0, Support::UnsupportedType),
            ("m99.large", 12, Support::Yes),
            ("c5.large", 0, Support::No),
            ("m99.xlarge", 0, Support::UnknownType),
            ("m5", 0, Support::UnknownType),
        ] {
            assert_eq!((limits.get(name), limits.support(&instance(name))), (limit, support), "{name}");
        }
    }

    #[test]
    fn only_linux_on_nitro_takes_a_trunk() {
        let (mut xen, mut windows) = (instance("m4.large"), instance("m5.large"));
        (xen.is_nitro, windows.platform) = (false, Platform::Windows);
        let limits = BranchLimits::new(&BTreeMap::new());
        assert_eq!([limits.support(&xen), limits.support(&windows)], [Support::UnsupportedType, Support::No]);
    }
}
