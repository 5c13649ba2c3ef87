//! Sees one `RunInstances` call through.

use std::time::Duration;

use provider_core::cloud::{Backoff, CloudError, ErrorClass};
use provider_core::pod::Cause;
use tokio::time::Instant;

use super::cloud::{Cloud, MAX_BATCH};
use super::machines::{Machine, Role};
use super::plan::{Launch, Spare, Stage};
use super::shortages::{REFUSED_FOR, SOLD_OUT_FOR, Shortage, explain};
use super::state::{Doubt, State};
use super::{FleetSettings, Shared};
use crate::ec2::{ImageVolumes, Instance, LaunchRequest, action};

/// Long enough for the hosts to be listed again.
const HOST_REFUSED_FOR: Duration = Duration::from_secs(30);

fn launch_backoff() -> Backoff {
    Backoff::new(Duration::from_millis(200), Duration::from_secs(15))
}

impl Shared {
    /// The token for the first try has been taken.
    pub async fn launch(&self, token: String, launch: Launch) {
        let mut is_doubtful = false;
        let result = match self.prepare_launch(&token, &launch).await {
            Ok(request) => self.send_launch(&request, &mut is_doubtful).await,
            Err(error) => Err(error),
        };
        self.update(|state| {
            state.launches.remove(&token);
            match result {
                Ok(instances) => state.launched(&launch, instances),
                Err(error) => {
                    // A shortage shows that the token was unused; any other error may hide an earlier success.
                    let is_shortage =
                        matches!(error.class, ErrorClass::NoCapacity | ErrorClass::SubnetFull | ErrorClass::Quota);
                    if is_doubtful && !is_shortage {
                        let class = launch.template.marks.class.clone();
                        state.doubts.insert(token, Doubt { class, count: launch.count, since: Instant::now() });
                        self.sweep_wanted.notify_one();
                    }
                    state.launch_failed(&launch, &error);
                }
            }
        });
    }

    /// The first launch of an image looks it up, and waits out an outage as the launch itself would.
    async fn prepare_launch(&self, token: &str, launch: &Launch) -> Result<LaunchRequest, CloudError> {
        let mut backoff = launch_backoff();
        loop {
            match self.cloud.launch_request(&self.settings, token, launch).await {
                Err(error) if error.class.is_transient() => {
                    tracing::warn!("{error}");
                    self.note_trouble(token, &error);
                }
                result => return result,
            }
            backoff.wait().await;
        }
    }

    fn note_trouble(&self, token: &str, error: &CloudError) {
        self.update(|state| {
            if let Some(launch) = state.launches.get_mut(token) {
                launch.trouble.get_or_insert_with(|| explain(error));
            }
        });
    }

    /// Once a try may have had its effect, the same request is repeated until EC2 says what became of it.
    async fn send_launch(&self, request: &LaunchRequest, is_doubtful: &mut bool) -> Result<Vec<Instance>, CloudError> {
        let gate = &self.cloud.gate;
        let mut backoff = launch_backoff();
        loop {
            match gate.send(action::RUN_INSTANCES, self.cloud.ec2.run_instances(request)).await {
                Err(error)
                    if error.class == ErrorClass::Unavailable || (*is_doubtful && error.class.is_transient()) =>
                {
                    tracing::warn!("{error}");
                    // One lost reply is not worth an event.
                    if std::mem::replace(is_doubtful, true) {
                        self.note_trouble(&request.client_token, &error);
                    }
                }
                result => return result,
            }
            backoff.wait().await;
            gate.bucket(action::RUN_INSTANCES).acquire().await;
        }
    }
}

impl Cloud {
    pub(super) async fn launch_request(
        &self,
        settings: &FleetSettings,
        token: &str,
        launch: &Launch,
    ) -> Result<LaunchRequest, CloudError> {
        let Launch { template, offer, .. } = launch;
        let ImageVolumes { root_device, lasting_devices } = self.image_volumes(&template.image).await?;
        let mut tags = template.tags.clone();
        tags.extend(template.marks.write(settings));
        Ok(LaunchRequest {
            client_token: token.into(),
            count: launch.count,
            image: template.image.clone(),
            instance_type: offer.instance_type.clone(),
            market: offer.market,
            subnet: offer.subnet.clone(),
            groups: settings.with_agent_group(&template.marks.groups),
            profile: template.profile.clone(),
            key_pair: template.key_pair.clone(),
            root_volume: template.root_volume.clone().map(|volume| (root_device, volume)),
            deleted_devices: lasting_devices,
            user_data: template.user_data.to_string(),
            host: launch.host.clone(),
            tags,
        })
    }
}

impl State {
    fn launched(&mut self, launch: &Launch, instances: Vec<Instance>) {
        let (marks, now) = (&launch.template.marks, Instant::now());
        tracing::info!(class = marks.class, count = instances.len(), offer = ?launch.offer, "launched");
        self.batch_size = (self.batch_size + self.batch_size.div_ceil(2)).min(MAX_BATCH as u32);
        self.hosts.occupy(launch, instances.len() as u32);
        for instance in instances {
            let spare = Spare {
                id: instance.id.clone(),
                class: marks.class.clone(),
                shape: marks.shape.clone(),
                offer: launch.offer.clone(),
                stage: Stage::Booting,
                for_pods: launch.for_pods,
                is_adopted: false,
                images: Vec::new(),
                age: Duration::ZERO,
                seen_at: now,
                kept_until: now,
            };
            let mut machine = Machine::new(instance.clone(), marks.clone(), Role::Spare(spare));
            machine.launch_groups = Some(instance.groups.clone());
            self.machines.add(machine);
            // The reply to a repeated call may tell of instances that have ended since.
            self.observe(&instance.id, Some(&instance));
        }
    }

    fn launch_failed(&mut self, launch: &Launch, error: &CloudError) {
        let Launch { template, offer, host, .. } = launch;
        let subnet = Shortage::Subnet(offer.subnet.clone());
        let is_throttled = error.class == ErrorClass::Throttled && error.action == action::RUN_INSTANCES;
        // EC2 limits the instances of one call, and does not publish the limit.
        let is_too_large = error.code == "ResourceCountExceeded" && launch.count > 1;
        match (error.class, host) {
            _ if is_throttled || is_too_large => {
                self.batch_size = (self.batch_size.min(launch.count) / 2).max(1);
            }
            _ if error.code == "IdempotentInstanceTerminated" => {}
            (class, Some(host)) if class == ErrorClass::NoCapacity || error.code.contains("Host") => {
                self.shortages.add(Shortage::Host(host.clone()), HOST_REFUSED_FOR, explain(error));
            }
            (ErrorClass::NoCapacity, _) => self.add_sold_out(offer, &error.code),
            (ErrorClass::SubnetFull, _) => {
                let message = format!("subnet {} has no free address", offer.subnet);
                self.shortages.add(subnet, SOLD_OUT_FOR, Cause::new("SubnetFull", message));
            }
            _ if error.code.starts_with("InvalidSubnet") => self.shortages.add(subnet, SOLD_OUT_FOR, explain(error)),
            // A policy can deny one type or one subnet, and an image can be unfit for one family.
            _ if error.action == action::RUN_INSTANCES
                && (error.class == ErrorClass::Invalid || error.code == "UnauthorizedOperation") =>
            {
                self.shortages.add_refused(template, offer, explain(error));
                self.next_launch = Instant::now();
            }
            _ => {
                let refused = Shortage::refused(template, &offer.instance_type, offer.market, None);
                self.shortages.add(refused, REFUSED_FOR, explain(error));
            }
        }
    }
}
