//! Describing the catalogue.

use std::collections::BTreeMap;

use super::listing::Listing;
use crate::ec2::account;
use crate::ec2::catalog::{self, InstanceType};
use crate::ec2::cloud::Cloud;
use crate::ec2::wire::{ApiError, ApiResult, Params, Xml};

const TYPES: Listing<InstanceType> = Listing {
    id_param: "InstanceType",
    id_filter: Some("instance-type"),
    max_page: 100,
    filters: &[
        ("bare-metal", |it, values| values.has_flag(it.family.hypervisor.is_none())),
        ("burstable-performance-supported", |it, values| values.has_flag(it.family.is_burstable())),
        ("current-generation", |it, values| values.has_flag(it.family.is_current())),
        ("hypervisor", |it, values| values.has_any(it.family.hypervisor)),
        ("memory-info.size-in-mib", |it, values| values.has(&it.memory_mib.to_string())),
        ("processor-info.supported-architecture", |it, values| values.has(it.family.architecture)),
        ("supported-root-device-type", |_, values| values.has("ebs")),
        ("supported-usage-class", |it, values| values.has_any(it.family.usage_classes())),
        ("supported-virtualization-type", |_, values| values.has("hvm")),
        ("vcpu-info.default-vcpus", |it, values| values.has(&it.vcpus.to_string())),
    ],
};

struct Offering {
    instance_type: &'static str,
    location: String,
}

const OFFERINGS: Listing<Offering> = Listing {
    id_param: "",
    id_filter: None,
    max_page: 1000,
    filters: &[
        ("instance-type", |it, values| values.has(it.instance_type)),
        ("location", |it, values| values.has(&it.location)),
    ],
};

pub(super) fn describe(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let mut unknown = params.list("InstanceType");
    unknown.retain(|&name| !catalog::TYPES.contains_key(name));
    if !unknown.is_empty() {
        let message = format!("The following supplied instance types do not exist: [{}]", unknown.join(", "));
        return Err(ApiError::new("InvalidInstanceType", message));
    }
    TYPES.entries(cloud, params, &catalog::TYPES)?.write(xml, "instanceTypeSet", write_type);
    Ok(())
}

pub(super) fn describe_offerings(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let location_type = params.one_of("LocationType", &["region", "availability-zone", "availability-zone-id"])?;
    let location_type = location_type.unwrap_or("region");
    let mut offerings = BTreeMap::new();
    for instance_type in catalog::TYPES.keys() {
        for zone in account::ZONES.into_iter().filter(|zone| cloud.is_offered(instance_type, zone)) {
            let location = match location_type {
                "region" => account::REGION.to_owned(),
                "availability-zone" => zone.to_owned(),
                _ => account::zone_id(zone).unwrap_or_default(),
            };
            offerings.insert(format!("{instance_type} {location}"), Offering { instance_type, location });
        }
    }
    OFFERINGS.entries(cloud, params, &offerings)?.write(xml, "instanceTypeOfferingSet", |xml, offering| {
        xml.text("instanceType", offering.instance_type);
        xml.text("locationType", location_type);
        xml.text("location", &offering.location);
    });
    Ok(())
}

fn write_type(xml: &mut Xml, sized: &InstanceType) {
    let family = sized.family;
    xml.text("instanceType", &sized.name);
    xml.text("currentGeneration", family.is_current());
    xml.text("bareMetal", family.hypervisor.is_none());
    xml.optional("hypervisor", family.hypervisor);
    xml.text("burstablePerformanceSupported", family.is_burstable());
    xml.text("dedicatedHostsSupported", family.host_vcpus > 0);
    xml.texts("supportedUsageClasses", family.usage_classes());
    xml.texts("supportedRootDeviceTypes", ["ebs"]);
    xml.texts("supportedVirtualizationTypes", ["hvm"]);
    xml.element("processorInfo", |xml| xml.texts("supportedArchitectures", [family.architecture]));
    xml.element("vCpuInfo", |xml| {
        xml.text("defaultVCpus", sized.vcpus);
        xml.text("defaultCores", sized.vcpus / family.threads_per_core());
        xml.text("defaultThreadsPerCore", family.threads_per_core());
    });
    xml.element("memoryInfo", |xml| xml.text("sizeInMiB", sized.memory_mib));
    xml.element("ebsInfo", |xml| {
        xml.text("nvmeSupport", if sized.has_nvme() { "required" } else { "unsupported" });
        xml.text("maximumEbsAttachments", sized.max_volumes());
    });
    xml.element("networkInfo", |xml| {
        xml.text("maximumNetworkInterfaces", sized.interfaces);
        xml.text("maximumNetworkCards", 1);
        xml.text("defaultNetworkCardIndex", 0);
        xml.list("networkCards", [0], |xml, index| {
            xml.text("networkCardIndex", index);
            xml.text("maximumNetworkInterfaces", sized.interfaces);
        });
        xml.text("ipv4AddressesPerInterface", sized.addresses_per_interface);
        xml.text("ipv6AddressesPerInterface", sized.addresses_per_interface);
        xml.text("ipv6Supported", true);
    });
    if let Some((name, memory_mib)) = family.gpu {
        xml.element("gpuInfo", |xml| {
            xml.list("gpus", [name], |xml, name| {
                xml.text("name", name);
                xml.text("manufacturer", "NVIDIA");
                xml.text("count", sized.accelerators);
                xml.element("memoryInfo", |xml| xml.text("sizeInMiB", memory_mib));
            });
            xml.text("totalGpuMemoryInMiB", memory_mib * sized.accelerators);
        });
    }
    if let Some(name) = family.neuron {
        xml.element("neuronInfo", |xml| {
            xml.list("neuronDevices", [name], |xml, name| {
                xml.text("name", name);
                xml.text("count", sized.accelerators);
            });
        });
    }
}
