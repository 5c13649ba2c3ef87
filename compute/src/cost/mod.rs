//! What instances cost: list prices, and a record of each instance and its pod.
//!
//! A [`Fleet`](crate::fleet::Fleet) that has a [`PriceList`] launches the cheapest type that fits. One that has an archive
//! keeps its [`Record`]s there, and [`LogArchive::records`](crate::archive::LogArchive::records) reads them.

#[cfg(feature = "ec2")]
mod aws;
mod dollars;
mod ledger;
mod prices;
mod record;
#[cfg(test)]
mod tests;
mod usage;

#[cfg(feature = "ec2")]
pub use aws::AwsPriceList;
pub use dollars::{Dollars, DollarsError};
pub(crate) use ledger::Ledger;
pub(crate) use prices::Prices;
pub use prices::{ListPrices, PriceList, SpotPrices};
pub use record::{Disk, Ending, Record, RecordedPod};
pub(crate) use record::{FORMAT_VERSION, latest};
pub(crate) use usage::Usage;

pub(crate) const GET_PRODUCTS: &str = "GetProducts";
pub(crate) const DESCRIBE_SPOT_PRICES: &str = "DescribeSpotPriceHistory";
