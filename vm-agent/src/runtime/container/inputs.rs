//! All that a container's OCI spec is built from, as read from the instance and the image.

use std::path::PathBuf;

use oci_spec::runtime::{Capabilities, LinuxDevice};
use vm_agent_proto::v1::Security;

use super::cgroup::Placement;
use super::host::HostAccess;
use super::namespaces::PodNamespaces;
use super::{cdi, seccomp};
use crate::runtime::api::StartRequest;
use crate::runtime::files::RunFiles;
use crate::runtime::invocation::{Invocation, User};

pub(super) struct Inputs<'a> {
    pub request: &'a StartRequest,
    pub security: Security,
    pub invocation: Invocation,
    pub user: User,
    pub capabilities: Capabilities,
    pub host: &'a HostAccess,
    pub cgroup: Option<Placement>,
    pub oom_score_adj: i32,
    pub namespaces: &'a PodNamespaces,
    pub files: &'a RunFiles,
    pub pid_namespace: PidNamespace,
    /// The image's `VOLUME`s, and where they are on the instance.
    pub image_volumes: Vec<(String, PathBuf)>,
    pub seccomp: seccomp::Profile,
    /// The instance's, for a privileged container.
    pub devices: Vec<LinuxDevice>,
    /// Its raw block volumes, each with whether it is read-only.
    pub volume_devices: Vec<(LinuxDevice, bool)>,
    pub gpus: cdi::Edits,
}

pub(super) enum PidNamespace {
    Own,
    Host,
    Joined(PathBuf),
}
