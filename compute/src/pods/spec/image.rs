//! An image of the agent's spec, for a container or a volume.

use provider_core::pod::RegistryCredential;
use vm_agent_proto::v1;

pub(super) fn build(reference: &Option<String>, policy: &Option<String>, logins: &[RegistryCredential]) -> v1::Image {
    let policy = match policy.as_deref() {
        Some("Always") => v1::PullPolicy::Always,
        Some("Never") => v1::PullPolicy::Never,
        _ => v1::PullPolicy::IfNotPresent,
    };
    let credential = |login: RegistryCredential| v1::Credential {
        username: login.username,
        password: login.password,
        mirror: login.mirror.unwrap_or_default(),
    };
    v1::Image {
        reference: reference.clone().unwrap_or_default(),
        pull_policy: policy.into(),
        credentials: logins.iter().cloned().map(credential).collect(),
        resolved: None,
    }
}
