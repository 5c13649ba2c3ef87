//! The actions on EBS volumes.

use super::listing::Listing;
use super::tags;
use crate::ec2::cloud::{ClientToken, Cloud};
use crate::ec2::wire::{ApiResult, Params, Xml};
use crate::ec2::{AttachmentState, Instance, Volume, VolumeSeed};

pub(super) const TYPES: &[&str] = &["standard", "gp2", "gp3", "io1", "io2", "st1", "sc1"];

const VOLUMES: Listing<Volume> = Listing {
    id_param: "VolumeId",
    id_filter: Some("volume-id"),
    max_page: 1000,
    filters: &[
        ("attachment.device", |it, values| it.instance_id.is_some() && values.has(&it.spec.device)),
        ("attachment.instance-id", |it, values| values.has_any(&it.instance_id)),
        ("availability-zone", |it, values| values.has(&it.zone)),
        ("status", |it, values| values.has(status(it))),
        ("volume-type", |it, values| values.has(&it.spec.volume_type)),
    ],
};

pub(super) fn describe(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    VOLUMES.resources(cloud, params)?.write(xml, "volumeSet", write_volume);
    Ok(())
}

pub(super) fn create(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let mut seed = VolumeSeed::new(params.require("AvailabilityZone")?, params.require_parsed("Size")?);
    [seed.tags] = tags::specified(params, ["volume"])?;
    (seed.encrypted, seed.snapshot_id) = (params.flag("Encrypted")?, params.owned("SnapshotId"));
    seed.volume_type = params.one_of("VolumeType", TYPES)?.unwrap_or("gp2").to_owned();
    let ids = cloud.once(ClientToken::of(params, None)?, |cloud| Ok(vec![cloud.create_billed_volume(seed)?]))?;
    ids.iter().try_for_each(|id| cloud.get(id).map(|volume| write_volume(xml, volume)))
}

pub(super) fn delete(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    cloud.delete_volume(visible_id(cloud, params)?)?;
    xml.text("return", true);
    Ok(())
}

pub(super) fn modify(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let (id, size) = (visible_id(cloud, params)?, params.require_parsed("Size")?);
    cloud.grow_volume(id, size)?;
    xml.element("volumeModification", |xml| {
        xml.text("volumeId", id);
        xml.text("modificationState", "optimizing");
        xml.text("targetSize", size);
    });
    Ok(())
}

pub(super) fn attach(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let (id, instance) = (visible_id(cloud, params)?, params.require("InstanceId")?);
    cloud.visible::<Instance>(instance)?;
    cloud.attach_volume(id, instance, params.require("Device")?)?;
    write_whole_attachment(xml, cloud.get(id)?);
    Ok(())
}

pub(super) fn detach(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let id = visible_id(cloud, params)?;
    let before = Volume { attachment: AttachmentState::Detaching, ..cloud.get::<Volume>(id)?.clone() };
    cloud.detach_volume(id, params.get("InstanceId"), params.flag("Force")?)?;
    write_whole_attachment(xml, &before);
    Ok(())
}

fn visible_id<'a>(cloud: &Cloud, params: &Params<'a>) -> ApiResult<&'a str> {
    let id = params.require("VolumeId")?;
    cloud.visible::<Volume>(id).map(|_| id)
}

fn status(volume: &Volume) -> &'static str {
    if volume.instance_id.is_some() { "in-use" } else { "available" }
}

fn write_volume(xml: &mut Xml, volume: &Volume) {
    xml.text("volumeId", &volume.id);
    xml.text("status", status(volume));
    xml.text("availabilityZone", &volume.zone);
    xml.text("size", volume.spec.size_gib);
    xml.text("snapshotId", volume.snapshot_id.as_deref().unwrap_or_default());
    xml.text("volumeType", &volume.spec.volume_type);
    xml.text("encrypted", volume.spec.encrypted);
    xml.text("multiAttachEnabled", false);
    xml.optional("kmsKeyId", volume.spec.kms_key_id.as_ref());
    xml.optional("iops", volume.spec.iops);
    xml.optional("throughput", volume.spec.throughput);
    xml.time("createTime", volume.create_time);
    xml.list("attachmentSet", &volume.instance_id, |xml, _| write_whole_attachment(xml, volume));
    xml.tags(&volume.tags);
}

fn write_whole_attachment(xml: &mut Xml, volume: &Volume) {
    xml.optional("instanceId", volume.instance_id.as_ref());
    xml.text("device", &volume.spec.device);
    write_attachment(xml, volume);
}

pub(super) fn write_attachment(xml: &mut Xml, volume: &Volume) {
    let status = match volume.attachment {
        AttachmentState::Attaching => "attaching",
        AttachmentState::Attached => "attached",
        AttachmentState::Detaching => "detaching",
    };
    xml.text("volumeId", &volume.id);
    xml.text("status", status);
    xml.time("attachTime", volume.create_time);
    xml.text("deleteOnTermination", volume.spec.delete_on_termination);
}
