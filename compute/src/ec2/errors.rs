//! EC2's errors in an operator's words.

use provider_core::cloud::{CloudError, ErrorClass};
use provider_core::pod::Cause;

use super::api::action;

/// Says what a failed call means for the operator.
pub fn explain(error: &CloudError) -> Cause {
    match error.class {
        ErrorClass::Quota => {
            let quota = match error.code.as_str() {
                "VcpuLimitExceeded" => "Running On-Demand instances (vCPUs)",
                "MaxSpotInstanceCountExceeded" => "Spot Instance Requests (vCPUs)",
                "InstanceLimitExceeded" => "Running instances",
                "HostLimitExceeded" => "Running Dedicated Hosts",
                "NetworkInterfaceLimitExceeded" => "Network interfaces per Region",
                "VolumeLimitExceeded" => "EBS storage",
                code => code,
            };
            Cause::new("QuotaExceeded", format!("the account's quota \"{quota}\" is used up. {error}"))
        }
        ErrorClass::Denied if error.code == "UnauthorizedOperation" => {
            let also =
                if error.action == action::RUN_INSTANCES { " (with ec2:CreateTags and iam:PassRole)" } else { "" };
            // What follows differs on every call, and only STS can read it.
            let detail = error.message.split("Encoded authorization failure message").next().unwrap_or_default();
            let message = format!("the controller's IAM role needs ec2:{}{also}. {}", error.action, detail.trim());
            Cause::new("PermissionDenied", message)
        }
        ErrorClass::Denied => Cause::new("PermissionDenied", error.to_string()),
        ErrorClass::NoCapacity => Cause::new("InsufficientCapacity", error.to_string()),
        ErrorClass::SubnetFull => Cause::new("SubnetFull", error.to_string()),
        ErrorClass::Throttled | ErrorClass::Unavailable => Cause::new("CloudUnavailable", error.to_string()),
        _ => Cause::new("CloudRefused", error.to_string()),
    }
}
