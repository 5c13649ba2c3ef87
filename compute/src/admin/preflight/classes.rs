//! Checks of each class: that it makes sense, that its images fit, and that EC2 would launch it.

use std::collections::BTreeSet;
use std::sync::Arc;

use provider_core::cloud::ErrorClass;
use provider_core::cloud::iam::check_dry_run;
use provider_core::{Architecture, CheckResult, ImageId, OperatingSystem, VirtualNode};

use super::{Preflight, REPORT_IT};
use crate::class::{
    ClassError, Classes, Environment, InstanceClassSpec, KnownImages, Requirements, ResolvedClass, image_parameters,
    look_up,
};
use crate::ec2::{InstanceType, action};
use crate::fleet::{Launch, Offering};

const EDIT_CLASS: &str = "change the class with `kubectl edit instanceclass`";

impl Preflight {
    pub(super) async fn classes(&self, classes: &Classes, types: Option<&[InstanceType]>) -> Vec<CheckResult> {
        let mut all = Vec::new();
        let mut images = BTreeSet::new();
        for (name, class) in classes {
            let subject = format!("class {name}");
            match (class, types) {
                (Err(why), _) => all.push(CheckResult::failed(subject, why, EDIT_CLASS)),
                (Ok(_), None) => all.push(CheckResult::skipped(subject, "the instance types are not known")),
                (Ok(class), Some(types)) => {
                    let mut known = KnownImages::new();
                    for parameter in image_parameters(&class.spec, &self.settings, types) {
                        known
                            .insert(parameter.clone(), look_up(&aws_sdk_ssm::Client::new(&self.aws), &parameter).await);
                    }
                    for (node, requirements) in self.all_requirements(name, &class.spec, types, &known, &mut all) {
                        if images.insert((requirements.launch_spec.image.clone(), node.os, node.architecture)) {
                            all.push(self.image(&requirements.launch_spec.image, node).await);
                        }
                        all.extend(self.launches(&format!("{subject} on {}", node.name), &requirements).await);
                    }
                }
            }
        }
        all
    }

    /// What the smallest pod would need on each node that the class serves.
    fn all_requirements(
        &self,
        name: &str,
        spec: &InstanceClassSpec,
        types: &[InstanceType],
        images: &KnownImages,
        results: &mut Vec<CheckResult>,
    ) -> Vec<(&VirtualNode, Requirements)> {
        let (spec, subject) = (Arc::new(spec.clone()), format!("class {name}"));
        let environment =
            Environment { settings: &self.settings, ca_pem: "", types, zones: &Default::default(), images };
        let (mut all_requirements, mut misfit) = (Vec::new(), None);
        for node in &self.settings.nodes {
            match ResolvedClass::new(name, &spec, node, environment) {
                Ok(resolved) => {
                    all_requirements.extend(resolved.least_requirements().map(|requirements| (node, requirements)))
                }
                Err(error @ ClassError::NotForNode(_)) => misfit = Some(error.cause(name).message),
                Err(error) => {
                    results.push(CheckResult::failed(subject, error.cause(name).message, EDIT_CLASS));
                    return Vec::new();
                }
            }
        }
        // Another installation's nodes may use a class that none of ours can.
        let verdict = if name == self.settings.default_class { CheckResult::failed } else { CheckResult::warning };
        results.extend(misfit.filter(|_| all_requirements.is_empty()).map(|why| verdict(subject, why, EDIT_CLASS)));
        all_requirements
    }

    async fn image(&self, id: &ImageId, node: &VirtualNode) -> CheckResult {
        let call = || self.sdk.client.describe_images().image_ids(id.as_str()).send();
        let image = match self.ec2.gate.call_sdk(action::DESCRIBE_IMAGES, call).await {
            Ok(reply) => reply.images.unwrap_or_default().pop(),
            Err(error) if matches!(error.class, ErrorClass::NotFound | ErrorClass::Invalid) => None,
            refused => return check_dry_run(id, &refused, REPORT_IT),
        };
        let Some(image) = image else {
            let remedy = "an image's id holds in one region: copy or share it, or change the class's images";
            return CheckResult::failed(id, "it is not visible to this account in this region", remedy);
        };
        let processor = if node.architecture == Architecture::Arm64 { "arm64" } else { "x86_64" };
        let wanted = format!("{processor}{}", if node.os == OperatingSystem::Darwin { "_mac" } else { "" });
        let found = image.architecture().map_or("", |it| it.as_str());
        let remedy = format!("name an available {} image for {wanted} in the class's images", node.os.as_str());
        match image.state().map_or("", |state| state.as_str()) {
            _ if found != wanted => {
                CheckResult::failed(id, format!("it is for {found}, unlike node {}", node.name), remedy)
            }
            _ if image.platform().is_some() => CheckResult::failed(id, "it is for Windows", remedy),
            "available" => CheckResult::passed(id, format!("{}, {found}", image.name().unwrap_or_default())),
            state => CheckResult::failed(id, format!("its state is {state}"), remedy),
        }
    }

    /// A dry run of the very call that the fleet would make, for each market.
    async fn launches(&self, subject: &str, requirements: &Requirements) -> Vec<CheckResult> {
        let (Some(smallest), Some(subnet)) = (requirements.types.first(), requirements.subnets.first()) else {
            return Vec::new();
        };
        let mut all = Vec::new();
        for &market in requirements.markets {
            let offering = Offering { instance_type: smallest.name.clone(), market, subnet: subnet.clone() };
            let launch = Launch::new(requirements.launch_spec.clone(), offering, 1);
            let dry_run = async {
                let token = format!("preflight-{:032x}", rand::random::<u128>());
                let volumes = self.ec2.image_volumes(&launch.launch_spec.image).await?;
                let groups = self.ec2.launch_groups(&self.settings, &launch.launch_spec.owner.groups).await?;
                let request = launch.request(&self.settings, &token, volumes, groups);
                let mut call = self.sdk.launch_call(&request).dry_run(true);
                if requirements.launch_spec.hosts.is_some() {
                    call = call.placement(aws_sdk_ec2::types::Placement::builder().tenancy("host".into()).build());
                }
                self.ec2.gate.call_sdk(action::RUN_INSTANCES, || call.clone().send()).await
            };
            let mut result =
                check_dry_run(subject, &dry_run.await, "change what EC2 names, in the class or in the settings");
            result.detail = format!("launch of {market} {}: {}", smallest.name, result.detail);
            all.push(result);
        }
        all
    }
}
