//! A region's prices.

use std::collections::BTreeMap;

use async_trait::async_trait;
use provider_core::cloud::CloudError;

use super::dollars::Dollars;
use super::record::{Disk, Record};
use super::usage::Rates;
use crate::ec2::{CapacityType, Snapshot};

/// As AWS counts them.
const HOURS_IN_A_MONTH: u128 = 730;

/// Where prices come from. A fleet asks in the background, and works without an answer.
#[async_trait]
pub trait PriceList: Send + Sync {
    /// The prices that seldom change.
    async fn list_prices(&self) -> Result<ListPrices, CloudError>;

    /// The present Spot prices for Linux.
    async fn spot_prices(&self) -> Result<SpotPrices, CloudError>;
}

/// A region's On-Demand prices.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ListPrices {
    /// For an hour of Linux, by instance type.
    pub instances: BTreeMap<String, Dollars>,
    /// For an hour of a dedicated host, by family.
    pub hosts: BTreeMap<String, Dollars>,
    /// For a GiB and a month, by volume type.
    pub volumes: BTreeMap<String, Dollars>,
    /// For a GiB of snapshots and a month.
    pub snapshots: Option<Dollars>,
}

/// For an hour, by instance type and then by zone.
pub type SpotPrices = BTreeMap<String, BTreeMap<String, Dollars>>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Prices {
    pub list: ListPrices,
    pub spot: SpotPrices,
}

impl Prices {
    /// Spot never costs more than On-Demand, so that stands in for it. A Mac has only the price of its host.
    pub fn instance(&self, instance_type: &str, market: CapacityType, zone: &str) -> Option<Dollars> {
        let spot = self.spot.get(instance_type).filter(|_| market == CapacityType::Spot).and_then(|it| it.get(zone));
        let of_mac = || self.host(instance_type).filter(|_| instance_type.starts_with("mac"));
        spot.or(self.list.instances.get(instance_type)).copied().or_else(of_mac)
    }

    /// The same, but no stand-in while the Spot prices have yet to come: it would be billed for that time.
    pub fn billed(&self, instance_type: &str, market: CapacityType, zone: &str) -> Option<Dollars> {
        let is_early = self.list.instances.is_empty() || market == CapacityType::Spot && self.spot.is_empty();
        self.instance(instance_type, market, zone).filter(|_| !is_early)
    }

    pub fn rates(&self, record: &Record) -> Option<Rates> {
        let root = record.disk.as_ref().map(|disk| self.disk(disk)).unwrap_or_default();
        let instance = self.billed(&record.instance_type, record.market, &record.zone)?;
        Some(Rates { instance, volumes: root + self.cache_volume(record.cache_gib) })
    }

    pub fn host(&self, type_or_family: &str) -> Option<Dollars> {
        self.list.hosts.get(type_or_family.split('.').next()?).copied()
    }

    /// Nothing for a volume type that is not listed, so that it does not hide the instance's price.
    pub fn disk(&self, disk: &Disk) -> Dollars {
        let monthly = self.list.volumes.get(&disk.volume_type).copied().unwrap_or_default();
        monthly.scaled(disk.size_gib.into(), HOURS_IN_A_MONTH)
    }

    pub fn cache_volume(&self, size_gib: u32) -> Dollars {
        self.disk(&Disk { size_gib, volume_type: "gp3".into() })
    }

    /// The most that it can cost. EC2 does not say which blocks it shares with an earlier snapshot.
    pub fn snapshot(&self, snapshot: &Snapshot) -> Option<Dollars> {
        let mebibytes = snapshot.written_bytes.map_or(u64::from(snapshot.size_gib) << 10, |bytes| bytes >> 20);
        Some(self.list.snapshots?.scaled(mebibytes.into(), HOURS_IN_A_MONTH << 10))
    }
}
