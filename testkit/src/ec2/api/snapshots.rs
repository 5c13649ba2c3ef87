//! The actions on EBS snapshots.

use super::listing::Listing;
use super::tags;
use crate::ec2::cloud::Cloud;
use crate::ec2::wire::{ApiResult, Params, Xml};
use crate::ec2::{EbsSnapshot, account};

const SNAPSHOTS: Listing<EbsSnapshot> = Listing {
    id_param: "SnapshotId",
    id_filter: Some("snapshot-id"),
    max_page: 1000,
    filters: &[("status", |it, values| values.has(status(it))), ("volume-id", |it, values| values.has(&it.volume_id))],
};

pub(super) fn describe(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    SNAPSHOTS.resources(cloud, params)?.write(xml, "snapshotSet", write);
    Ok(())
}

pub(super) fn create(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let [tags] = tags::specified(params, ["snapshot"])?;
    let id = cloud.create_snapshot(params.require("VolumeId")?, tags)?;
    cloud.get(&id).map(|snapshot| write(xml, snapshot))
}

pub(super) fn delete(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    cloud.delete_snapshot(params.require("SnapshotId")?)?;
    xml.text("return", true);
    Ok(())
}

fn status(snapshot: &EbsSnapshot) -> &'static str {
    if snapshot.is_completed { "completed" } else { "pending" }
}

fn write(xml: &mut Xml, snapshot: &EbsSnapshot) {
    xml.text("snapshotId", &snapshot.id);
    xml.text("volumeId", &snapshot.volume_id);
    xml.text("volumeSize", snapshot.size_gib);
    xml.text("status", status(snapshot));
    xml.text("ownerId", account::ID);
    xml.time("startTime", snapshot.start_time);
    xml.tags(&snapshot.tags);
}
