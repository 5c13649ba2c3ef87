//! Resources that a test puts in the account without an API call.

use super::{InterfaceKind, Tags, account};

/// A running instance for [`Simulator::add_instance`](super::Simulator::add_instance).
#[derive(Clone, Debug)]
#[must_use]
pub struct InstanceSeed {
    pub(super) instance_type: String,
    pub(super) image_id: Option<String>,
    pub(super) interface: InterfaceSeed,
    pub(super) tags: Tags,
}

impl InstanceSeed {
    /// An instance in the first subnet and the default group, from the default image for its architecture.
    pub fn new(instance_type: impl Into<String>) -> Self {
        let interface = InterfaceSeed::new(account::SUBNETS[0]);
        Self { instance_type: instance_type.into(), image_id: None, interface, tags: Tags::new() }
    }

    /// Its image.
    pub fn image(self, image_id: impl Into<String>) -> Self {
        Self { image_id: Some(image_id.into()), ..self }
    }

    /// Its subnet.
    pub fn subnet(mut self, subnet_id: impl Into<String>) -> Self {
        self.interface.subnet_id = subnet_id.into();
        self
    }

    /// Adds a security group.
    pub fn group(self, group_id: impl Into<String>) -> Self {
        Self { interface: self.interface.group(group_id), ..self }
    }

    /// Adds a tag.
    pub fn tag(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.tags.insert(key.into(), value.into());
        self
    }
}

/// A network interface for [`Simulator::add_interface`](super::Simulator::add_interface).
#[derive(Clone, Debug)]
#[must_use]
pub struct InterfaceSeed {
    pub(super) subnet_id: String,
    pub(super) groups: Vec<String>,
    pub(super) description: String,
    pub(super) tags: Tags,
    pub(super) kind: InterfaceKind,
    pub(super) instance: Option<(String, u32)>,
    pub(super) trunk: Option<(String, u16)>,
}

impl InterfaceSeed {
    /// An available interface in the default group.
    pub fn new(subnet_id: impl Into<String>) -> Self {
        Self {
            subnet_id: subnet_id.into(),
            groups: Vec::new(),
            description: String::new(),
            tags: Tags::new(),
            kind: InterfaceKind::Standard,
            instance: None,
            trunk: None,
        }
    }

    /// Adds a security group.
    pub fn group(mut self, group_id: impl Into<String>) -> Self {
        self.groups.push(group_id.into());
        self
    }

    /// Its description.
    pub fn description(self, description: impl Into<String>) -> Self {
        Self { description: description.into(), ..self }
    }

    /// Adds a tag.
    pub fn tag(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.tags.insert(key.into(), value.into());
        self
    }

    /// Makes it a trunk.
    pub fn trunk(self) -> Self {
        Self { kind: InterfaceKind::Trunk, ..self }
    }

    /// Attaches it to an instance, to be deleted with it.
    pub fn attached_to(self, instance_id: impl Into<String>, device_index: u32) -> Self {
        Self { instance: Some((instance_id.into(), device_index)), ..self }
    }

    /// Associates it with a trunk.
    pub fn branch_of(self, trunk_id: impl Into<String>, vlan: u16) -> Self {
        Self { trunk: Some((trunk_id.into(), vlan)), ..self }
    }
}

/// A volume for [`Simulator::add_volume`](super::Simulator::add_volume).
#[derive(Clone, Debug)]
#[must_use]
pub struct VolumeSeed {
    pub(super) zone: String,
    pub(super) size_gib: u32,
    pub(super) volume_type: String,
    pub(super) encrypted: bool,
    pub(super) snapshot_id: Option<String>,
    pub(super) tags: Tags,
}

impl VolumeSeed {
    /// An empty gp3 volume.
    pub fn new(zone: impl Into<String>, size_gib: u32) -> Self {
        let (encrypted, snapshot_id, tags) = Default::default();
        Self { zone: zone.into(), size_gib, volume_type: "gp3".into(), encrypted, snapshot_id, tags }
    }

    /// Whether it is encrypted.
    pub fn encrypted(self, encrypted: bool) -> Self {
        Self { encrypted, ..self }
    }

    /// The snapshot that it names as its origin. The simulator has no snapshots, so it is still empty.
    pub fn snapshot(self, snapshot_id: impl Into<String>) -> Self {
        Self { snapshot_id: Some(snapshot_id.into()), ..self }
    }

    /// Adds a tag.
    pub fn tag(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.tags.insert(key.into(), value.into());
        self
    }
}
