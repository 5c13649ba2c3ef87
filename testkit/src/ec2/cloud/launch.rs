//! Launching instances.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::limits::Room;
use super::{Cloud, Event, InterfaceSpec, Resource};
use crate::ec2::catalog::InstanceType;
use crate::ec2::wire::{ApiError, ApiResult};
use crate::ec2::{
    AttachmentState, Image, Instance, InstanceState, Market, MetadataOptions, Subnet, Tags, Volume, VolumeSpec,
};

pub(crate) struct LaunchSpec {
    pub instance_type: &'static InstanceType,
    pub image_id: String,
    pub market: Market,
    pub placement: Placement,
    pub capacity_reservation_id: Option<String>,
    pub placement_group: Option<String>,
    pub interface: InterfaceSpec,
    pub delete_interface_on_termination: bool,
    pub volumes: Vec<VolumeSpec>,
    pub volume_tags: Tags,
    pub profile_arn: Option<String>,
    pub key_name: Option<String>,
    pub user_data: Bytes,
    pub metadata: MetadataOptions,
    pub terminate_on_shutdown: bool,
    pub client_token: Option<String>,
    pub tags: Tags,
}

pub(crate) enum Placement {
    Shared,
    /// Any dedicated host that has auto-placement on.
    AnyHost,
    Host(String),
}

impl VolumeSpec {
    pub(crate) fn root(image: &Image) -> Self {
        Self {
            device: image.root_device.clone(),
            size_gib: image.root_size_gib,
            volume_type: "gp3".into(),
            encrypted: false,
            kms_key_id: None,
            iops: None,
            throughput: None,
            delete_on_termination: !image.keeps_volumes,
        }
    }

    /// The root volume comes first.
    pub(crate) fn all_of(image: &Image) -> Vec<Self> {
        let data = image.data_devices.iter().map(|device| Self { device: device.clone(), ..Self::root(image) });
        [Self::root(image)].into_iter().chain(data).collect()
    }
}

impl LaunchSpec {
    /// A launch with EC2's defaults.
    pub fn new(instance_type: &'static InstanceType, image: &Image, interface: InterfaceSpec) -> Self {
        Self {
            instance_type,
            image_id: image.id.clone(),
            market: Market::OnDemand,
            placement: Placement::Shared,
            capacity_reservation_id: None,
            placement_group: None,
            interface,
            delete_interface_on_termination: true,
            volumes: VolumeSpec::all_of(image),
            volume_tags: Tags::new(),
            profile_arn: None,
            key_name: None,
            user_data: Bytes::new(),
            metadata: MetadataOptions { enabled: true, tokens_required: true, hop_limit: 1 },
            terminate_on_shutdown: false,
            client_token: None,
            tags: Tags::new(),
        }
    }
}

impl Cloud {
    /// Launches as many instances as there is room for, up to `max`, or none if that is fewer than `min`.
    pub fn launch(&mut self, spec: &LaunchSpec, min: u32, max: u32) -> ApiResult<Vec<String>> {
        let sized = spec.instance_type;
        let zone = &self.get::<Subnet>(&spec.interface.subnet_id)?.zone;
        if !self.is_offered(&sized.name, zone) {
            let message = format!("Your requested instance type ({}) is not supported in {zone}.", sized.name);
            return Err(ApiError::new("Unsupported", message));
        }
        if let Some(name) = &spec.placement_group
            && self.all.live_instances().any(|it| it.placement_group.as_ref() == Some(name) && it.zone != *zone)
        {
            return Err(ApiError::invalid(format!("The placement group '{name}' is in another zone than {zone}.")));
        }
        let mut room = Room::between(min, max);
        let slots = match &spec.capacity_reservation_id {
            Some(id) => self.fit_reservation(&mut room, id, sized, zone).map(|()| Vec::new())?,
            None => self.fit_placement(&mut room, &spec.placement, sized, zone, spec.market)?,
        };
        if self.settings.quotas_refuse_whole_launches && room.count < max {
            self.fit_placement(&mut Room::between(max, max), &spec.placement, sized, zone, spec.market)?;
        }
        self.fit_interfaces(&mut room, &spec.interface.subnet_id)?;
        self.take_instance_tokens("RunInstances", room.count)?;

        let reservation_id = self.new_id("r-");
        let mut slots = slots.into_iter();
        let launch_one = |index| {
            let id = self.create_instance(spec, &reservation_id, index, slots.next())?;
            self.schedule(self.settings.delays.boot, Event::Instance(id.clone()));
            self.bill_instance(&id);
            self.with_parts(&id).iter().for_each(|part| self.hide(part));
            if self.doom_launches {
                self.doomed.insert(id.clone());
            }
            Ok(id)
        };
        (0..room.count).map(launch_one).collect()
    }

    pub fn room_in_reservation(&self, id: &str) -> u32 {
        let users = self.all.instances.values().filter(|it| it.capacity_reservation_id.as_deref() == Some(id));
        let used = users.filter(|it| !matches!(it.state, InstanceState::Stopped | InstanceState::Terminated)).count();
        self.settings.capacity_reservations.get(id).map_or(0, |it| it.count.saturating_sub(used as u32))
    }

    fn fit_reservation(&self, room: &mut Room, id: &str, sized: &InstanceType, zone: &str) -> ApiResult {
        let missing = || ApiError::new("InvalidCapacityReservationId.NotFound", format!("{id} does not exist."));
        let reservation = self.settings.capacity_reservations.get(id).ok_or_else(missing)?;
        if (&reservation.instance_type, &*reservation.zone) != (&sized.name, zone) {
            return Err(ApiError::invalid(format!("{id} is for another instance type or zone.")));
        }
        room.count = room.count.min(self.room_in_reservation(id));
        let full = || ApiError::new("ReservationCapacityExceeded", format!("{id} has no room."));
        if room.count == 0 { Err(full()) } else { Ok(()) }
    }

    /// Gives a host's id for each free slot, if the placement is on hosts.
    pub(super) fn fit_placement(
        &self,
        room: &mut Room,
        placement: &Placement,
        sized: &InstanceType,
        zone: &str,
        market: Market,
    ) -> ApiResult<Vec<String>> {
        match placement {
            Placement::Shared => self.fit_instances(room, sized, zone, market).map(|()| Vec::new()),
            Placement::AnyHost => self.fit_on_any_host(room, sized, zone),
            Placement::Host(id) => self.fit_on_host(room, id, sized, zone),
        }
    }

    /// Makes a pending instance with its interface and volumes.
    pub(super) fn create_instance(
        &mut self,
        spec: &LaunchSpec,
        reservation_id: &str,
        launch_index: u32,
        host_id: Option<String>,
    ) -> ApiResult<String> {
        let interface = self.create_interface(&spec.interface)?.clone();
        let id = self.new_id(Instance::PREFIX);
        let volumes = spec
            .volumes
            .iter()
            .map(|volume| (volume.device.clone(), self.create_volume(volume, &spec.volume_tags, &interface.zone, &id)));
        let volumes = volumes.collect();
        let instance = Instance {
            id: id.clone(),
            reservation_id: reservation_id.to_owned(),
            launch_index,
            client_token: spec.client_token.clone(),
            seeded: false,
            state: InstanceState::Pending,
            state_reason: None,
            transition_time: None,
            capacity_reservation_id: spec.capacity_reservation_id.clone(),
            placement_group: spec.placement_group.clone(),
            launch_time: self.stamp(),
            instance_type: spec.instance_type.name.clone(),
            image_id: spec.image_id.clone(),
            market: spec.market,
            interruption_time: None,
            rebalance_time: None,
            scheduled_event: None,
            console_output: Bytes::new(),
            zone: interface.zone,
            subnet_id: interface.subnet_id,
            private_ip: interface.private_ip,
            groups: interface.groups,
            interfaces: BTreeMap::new(),
            volumes,
            host_id,
            profile_arn: spec.profile_arn.clone(),
            key_name: spec.key_name.clone(),
            user_data: spec.user_data.clone(),
            metadata: spec.metadata,
            terminate_on_shutdown: spec.terminate_on_shutdown,
            tags: spec.tags.clone(),
        };
        self.instance_by_address.insert(instance.private_ip, id.clone());
        self.all.instances.insert(id.clone(), instance);
        self.occupy(&id);
        self.link(&interface.id, &id, 0, AttachmentState::Attached, spec.delete_interface_on_termination)?;
        Ok(id)
    }

    fn create_volume(&mut self, spec: &VolumeSpec, tags: &Tags, zone: &str, instance_id: &str) -> String {
        let id = self.new_id(Volume::PREFIX);
        let volume = Volume {
            id: id.clone(),
            zone: zone.to_owned(),
            spec: spec.clone(),
            create_time: self.stamp(),
            instance_id: Some(instance_id.to_owned()),
            attachment: AttachmentState::Attached,
            standalone: false,
            snapshot_id: None,
            source_volume_id: None,
            tags: tags.clone(),
        };
        self.all.volumes.insert(id.clone(), volume);
        id
    }

    /// The id itself and, for an instance, those of its interfaces and volumes.
    pub(super) fn with_parts(&self, id: &str) -> Vec<String> {
        let instance = self.all.instances.get(id).into_iter();
        let parts = instance.flat_map(|instance| instance.interfaces.values().chain(instance.volumes.values()));
        parts.cloned().chain([id.to_owned()]).collect()
    }
}
