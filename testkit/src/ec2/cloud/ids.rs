//! Making ids and finding resources by them.

use std::collections::BTreeMap;

use rand::RngExt;

use super::Cloud;
use crate::ec2::wire::{ApiError, ApiResult};
use crate::ec2::{
    Association, EbsSnapshot, Host, Image, Instance, Interface, SecurityGroup, Snapshot, Subnet, Tags, Volume,
};

/// A kind of resource that has an id and tags.
pub(crate) trait Resource: Sized + 'static {
    const PREFIX: &str;
    const NOUN: &str;
    const NOT_FOUND: &str;
    const MALFORMED: &str;

    fn table(all: &Snapshot) -> &BTreeMap<String, Self>;
    fn table_mut(all: &mut Snapshot) -> &mut BTreeMap<String, Self>;
    fn tags(&self) -> &Tags;
    fn tags_mut(&mut self) -> &mut Tags;

    /// The error for ids that name nothing.
    fn unknown(ids: &[&str]) -> ApiError {
        let is_hex = |digits: &str| matches!(digits.len(), 8 | 17) && digits.bytes().all(|b| b.is_ascii_hexdigit());
        if let Some(id) = ids.iter().find(|id| !id.strip_prefix(Self::PREFIX).is_some_and(is_hex)) {
            return ApiError::new(Self::MALFORMED, format!("Invalid id: \"{id}\" (expecting \"{}...\")", Self::PREFIX));
        }
        let message = match ids {
            [id] => format!("The {} ID '{id}' does not exist", Self::NOUN),
            _ => format!("The {} IDs '{}' do not exist", Self::NOUN, ids.join(", ")),
        };
        ApiError::new(Self::NOT_FOUND, message)
    }
}

macro_rules! resources {
    ($($type:ident in $table:ident: $prefix:literal, $noun:literal, $not_found:literal, $malformed:literal;)*) => {$(
        impl Resource for $type {
            const PREFIX: &str = $prefix;
            const NOUN: &str = $noun;
            const NOT_FOUND: &str = concat!($not_found, ".NotFound");
            const MALFORMED: &str = concat!($malformed, ".Malformed");

            fn table(all: &Snapshot) -> &BTreeMap<String, Self> {
                &all.$table
            }

            fn table_mut(all: &mut Snapshot) -> &mut BTreeMap<String, Self> {
                &mut all.$table
            }

            fn tags(&self) -> &Tags {
                &self.tags
            }

            fn tags_mut(&mut self) -> &mut Tags {
                &mut self.tags
            }
        }
    )*};
}

resources! {
    Instance in instances: "i-", "instance", "InvalidInstanceID", "InvalidInstanceID";
    Interface in interfaces: "eni-", "networkInterface", "InvalidNetworkInterfaceID", "InvalidNetworkInterfaceId";
    Association in associations: "trunk-assoc-", "association", "InvalidAssociationID", "InvalidAssociationID";
    Volume in volumes: "vol-", "volume", "InvalidVolume", "InvalidVolumeID";
    EbsSnapshot in ebs_snapshots: "snap-", "snapshot", "InvalidSnapshot", "InvalidSnapshotID";
    Host in hosts: "h-", "host", "InvalidHostID", "InvalidHostID";
    Subnet in subnets: "subnet-", "subnet", "InvalidSubnetID", "InvalidSubnetID";
    SecurityGroup in groups: "sg-", "security group", "InvalidGroup", "InvalidGroupId";
    Image in images: "ami-", "image", "InvalidAMIID", "InvalidAMIID";
}

impl Cloud {
    pub fn new_id(&mut self, prefix: &str) -> String {
        format!("{prefix}0{:016x}", self.rng.random::<u64>())
    }

    /// Finds a resource, hidden or not.
    pub fn get<R: Resource>(&self, id: &str) -> ApiResult<&R> {
        R::table(&self.all).get(id).ok_or_else(|| R::unknown(&[id]))
    }

    pub fn get_mut<R: Resource>(&mut self, id: &str) -> ApiResult<&mut R> {
        R::table_mut(&mut self.all).get_mut(id).ok_or_else(|| R::unknown(&[id]))
    }

    /// Finds a resource as the API sees it.
    pub fn visible<R: Resource>(&self, id: &str) -> ApiResult<&R> {
        if self.is_hidden(id) { Err(R::unknown(&[id])) } else { self.get(id) }
    }

    /// One unknown id fails them all.
    pub fn require_visible<R: Resource>(&self, ids: &[&str]) -> ApiResult {
        let unknown: Vec<&str> = ids.iter().copied().filter(|id| self.visible::<R>(id).is_err()).collect();
        if unknown.is_empty() { Ok(()) } else { Err(R::unknown(&unknown)) }
    }
}
