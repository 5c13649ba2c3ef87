//! Checks of the permissions for persistent volumes.

use provider_core::CheckResult;
use provider_core::cloud::iam::check_dry_run;

use super::{Preflight, REPORT_IT, permission};
use crate::admin::iam::CSI_TAG;
use crate::ec2::{Instance, action, filter};

impl Preflight {
    /// IAM judges an attachment by the tags of both sides, so it can be tried only with a real one of each.
    pub(super) async fn volumes(&self, ours: Option<&Instance>) -> Vec<CheckResult> {
        let (client, gate) = (&self.sdk.client, &self.ec2.gate);
        let list = client.describe_volumes().filters(filter(&format!("tag:{CSI_TAG}"), &["true"])).max_results(500);
        let listed = gate.call_sdk(action::DESCRIBE_VOLUMES, || list.clone().send()).await;
        let mut all = vec![check_dry_run(permission(action::DESCRIBE_VOLUMES), &listed, REPORT_IT)];
        let volume = listed.iter().flat_map(|reply| reply.volumes()).find_map(|volume| volume.volume_id());
        let Some((volume, instance)) = volume.zip(ours.map(|instance| instance.id.as_str())) else {
            let skip =
                |action| CheckResult::skipped(permission(action), "it needs a claim's volume and an instance of ours");
            all.extend([action::ATTACH_VOLUME, action::DETACH_VOLUME].map(skip));
            return all;
        };
        let attach = client.attach_volume().volume_id(volume).instance_id(instance).device("/dev/xvdaa").dry_run(true);
        let attached = gate.call_sdk(action::ATTACH_VOLUME, || attach.clone().send()).await;
        let detach = client.detach_volume().volume_id(volume).instance_id(instance).dry_run(true);
        let detached = gate.call_sdk(action::DETACH_VOLUME, || detach.clone().send()).await;
        all.push(check_dry_run(permission(action::ATTACH_VOLUME), &attached, REPORT_IT));
        all.push(check_dry_run(permission(action::DETACH_VOLUME), &detached, REPORT_IT));
        all
    }
}
