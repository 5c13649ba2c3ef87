//! [`PriceList`] on the AWS Price List API and on EC2.

use std::collections::BTreeMap;
use std::time::SystemTime;

use async_trait::async_trait;
use aws_config::{Region, SdkConfig};
use aws_sdk_pricing::types::{Filter, FilterType};
use provider_core::cloud::{CloudError, all_pages};
use serde_json::Value;

use super::prices::{ListPrices, PriceList, SpotPrices};
use super::{DESCRIBE_SPOT_PRICES, Dollars, GET_PRODUCTS};

const LINUX: [(&str, &str); 4] =
    [("operatingSystem", "Linux"), ("preInstalledSw", "NA"), ("capacitystatus", "Used"), ("marketoption", "OnDemand")];

/// [`PriceList`] on the AWS Price List API and on EC2. China's prices are not in dollars, so there it finds none.
#[derive(Clone, Debug)]
pub struct AwsPriceList {
    pricing: aws_sdk_pricing::Client,
    ec2: aws_sdk_ec2::Client,
    region: String,
}

impl AwsPriceList {
    /// For the region of `aws`.
    pub fn new(aws: &SdkConfig) -> Self {
        let region = aws.region().map(ToString::to_string).unwrap_or_default();
        // Only these have the API.
        let nearest = match region.split('-').next() {
            Some("cn") => "cn-northwest-1",
            Some("eu") => "eu-central-1",
            Some("ap") => "ap-south-1",
            _ => "us-east-1",
        };
        let config = aws_sdk_pricing::config::Builder::from(aws).region(Region::from_static(nearest));
        Self { pricing: aws_sdk_pricing::Client::from_conf(config.build()), ec2: aws_sdk_ec2::Client::new(aws), region }
    }

    /// The price of each product that matches, by the value of its attribute `key`.
    async fn products(&self, key: &str, terms: &[(&str, &str)]) -> Result<BTreeMap<String, Dollars>, CloudError> {
        let mut call = self.pricing.get_products().service_code("AmazonEC2").max_results(100);
        for (field, value) in [("regionCode", self.region.as_str())].iter().chain(terms) {
            let filter = Filter::builder().r#type(FilterType::TermMatch).field(*field).value(*value).build();
            call = call.filters(filter.map_err(|error| CloudError::unanswered(GET_PRODUCTS, error.to_string()))?);
        }
        let call = &call;
        let page = |token| async move {
            let reply = call.clone().set_next_token(token).send().await;
            let reply = reply.map_err(|error| CloudError::from_sdk(GET_PRODUCTS, &error))?;
            Ok((reply.price_list().iter().filter_map(|product| price_of(product, key)).collect(), reply.next_token))
        };
        Ok(all_pages(GET_PRODUCTS, page).await?.into_iter().collect())
    }
}

pub(super) fn price_of(product: &str, key: &str) -> Option<(String, Dollars)> {
    let product: Value = serde_json::from_str(product).ok()?;
    let terms = product["terms"]["OnDemand"].as_object()?.values();
    let dimensions = terms.filter_map(|term| term["priceDimensions"].as_object()).flat_map(|all| all.values());
    let mut prices = dimensions.filter_map(|dimension| dimension["pricePerUnit"]["USD"].as_str()?.parse().ok());
    let price = prices.find(|price| *price > Dollars::default())?;
    Some((product["product"]["attributes"][key].as_str()?.to_owned(), price))
}

#[async_trait]
impl PriceList for AwsPriceList {
    async fn list_prices(&self) -> Result<ListPrices, CloudError> {
        let [shared, metal] = [("Compute Instance", "Shared"), ("Compute Instance (bare metal)", "Dedicated")]
            .map(|(family, tenancy)| [&LINUX[..], &[("productFamily", family), ("tenancy", tenancy)]].concat());
        let (shared, mut instances, hosts, volumes, snapshots) = tokio::try_join!(
            self.products("instanceType", &shared),
            self.products("instanceType", &metal),
            self.products("instanceType", &[("productFamily", "Dedicated Host")]),
            self.products("volumeApiName", &[("productFamily", "Storage")]),
            self.products("usagetype", &[("productFamily", "Storage Snapshot")]),
        )?;
        instances.extend(shared);
        // Outside us-east-1, a usage type begins with a code for its region.
        let snapshots = snapshots.into_iter().find(|(usage, _)| usage.ends_with("EBS:SnapshotUsage"));
        Ok(ListPrices { instances, hosts, volumes, snapshots: snapshots.map(|(_, price)| price) })
    }

    async fn spot_prices(&self) -> Result<SpotPrices, CloudError> {
        let call = self.ec2.describe_spot_price_history().start_time(SystemTime::now().into()).max_results(1000);
        let call = &call.product_descriptions("Linux/UNIX").product_descriptions("Linux/UNIX (Amazon VPC)");
        let page = |token| async move {
            let reply = call.clone().set_next_token(token).send().await;
            let reply = reply.map_err(|error| CloudError::from_sdk(DESCRIBE_SPOT_PRICES, &error))?;
            Ok((reply.spot_price_history.unwrap_or_default(), reply.next_token))
        };
        let (mut listed, mut prices) = (all_pages(DESCRIBE_SPOT_PRICES, page).await?, SpotPrices::new());
        listed.sort_by_key(|entry| entry.timestamp);
        for entry in listed {
            let price = entry.spot_price().and_then(|price| price.parse().ok());
            if let (Some(name), Some(zone), Some(price)) = (entry.instance_type, entry.availability_zone, price) {
                prices.entry(name.as_str().to_owned()).or_default().insert(zone, price);
            }
        }
        Ok(prices)
    }
}
