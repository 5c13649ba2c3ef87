//! `GetProducts` of the Price List API, `DescribeSpotPriceHistory` and `DescribeCapacityReservations`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::ec2::catalog::TYPES;
use crate::ec2::cloud::Cloud;
use crate::ec2::wire::{ApiResult, Params, Xml};
use crate::ec2::{Market, account, prices};

pub(super) fn get_products(params: &Params) -> ApiResult<Value> {
    let (key, all): (_, BTreeMap<&str, f64>) = match params.require("productFamily")? {
        _ if params.require("regionCode")? != account::REGION => Default::default(),
        "Compute Instance" => {
            ("instanceType", TYPES.values().map(|it| (&*it.name, prices::instance(it, Market::OnDemand, ""))).collect())
        }
        "Dedicated Host" => ("instanceType", TYPES.values().map(|it| (it.family.name, prices::host(it))).collect()),
        "Storage" => ("volumeApiName", prices::VOLUMES.into()),
        "Storage Snapshot" => ("usagetype", [("EBS:SnapshotUsage", prices::SNAPSHOTS)].into()),
        _ => Default::default(),
    };
    let product = |(name, price): (&&str, &f64)| {
        let dimensions = json!({"SKU.TERM.RATE": {"pricePerUnit": {"USD": format!("{price:.10}")}}});
        let terms = json!({"OnDemand": {"SKU.TERM": {"priceDimensions": dimensions}}});
        json!({"product": {"attributes": {key: name}}, "terms": terms}).to_string()
    };
    Ok(json!({"FormatVersion": "aws_v1", "PriceList": Vec::from_iter(all.iter().map(product))}))
}

pub(super) fn describe_spot_prices(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let named = params.list("InstanceType");
    let sold = TYPES.values().filter(|it| !it.family.is_mac() && (named.is_empty() || named.contains(&&*it.name)));
    xml.list("spotPriceHistorySet", sold.flat_map(|it| account::ZONES.map(|zone| (it, zone))), |xml, (sized, zone)| {
        xml.text("instanceType", &sized.name);
        xml.text("availabilityZone", zone);
        xml.text("productDescription", "Linux/UNIX");
        xml.text("spotPrice", format_args!("{:.6}", prices::instance(sized, Market::Spot, zone)));
        xml.time("timestamp", cloud.wall_time());
    });
    Ok(())
}

pub(super) fn describe_reservations(cloud: &mut Cloud, _: &Params, xml: &mut Xml) -> ApiResult {
    xml.list("capacityReservationSet", &cloud.settings.capacity_reservations, |xml, (id, reservation)| {
        xml.text("capacityReservationId", id);
        xml.text("instanceType", &reservation.instance_type);
        xml.text("availabilityZone", &reservation.zone);
        xml.text("totalInstanceCount", reservation.count);
        xml.text("availableInstanceCount", cloud.room_in_reservation(id));
        xml.text("state", "active");
        xml.text("reservationType", "default");
    });
    Ok(())
}
