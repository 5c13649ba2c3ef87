//! Where things are: a sandbox's files, and the addresses inside its namespaces.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

/// The variable through which a command finds its sandbox's directory.
pub const DIR_VARIABLE: &str = "SOLOPOD_SANDBOX";

/// The sandbox's own address in the VPC, outside every subnet.
pub const HUB: Ipv4Addr = Ipv4Addr::new(10, 0, 255, 1);
/// The EC2 simulator, from inside the sandbox.
pub const EC2: SocketAddrV4 = SocketAddrV4::new(HUB, 8773);
pub const REGISTRY: SocketAddrV4 = SocketAddrV4::new(HUB, 5000);
/// The same registry, where instances find it by its name.
pub const NAMED_REGISTRY: SocketAddrV4 = SocketAddrV4::new(HUB, 80);
pub const IMAGE_RELAY: SocketAddrV4 = SocketAddrV4::new(HUB, 3128);
/// An address of its own, because the agent closes it to containers.
pub const METADATA: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 0, 255, 2), 80);
/// The sandbox's address on the network of the `node-agent` replicas.
pub const CONTROLLER_GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 1, 0, 1);
/// The address of the Service `kube-dns`.
pub const CLUSTER_DNS: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 10);

/// The name of the ordinary node that `--kubelet` adds, as a Node and as a machine.
pub const KUBELET_NODE: &str = "kubelet";
/// Pod features that later versions of Kubernetes have by default, and Solopod implements.
pub const FEATURE_GATES: [&str; 4] = ["ContainerRestartRules", "ContainerStopSignals", "EnvFiles", "ImageVolume"];

pub fn replica_address(replica: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 1, 0, 10 + replica)
}

/// A sandbox's directory.
#[derive(Clone, Debug)]
pub struct SandboxDir(pub PathBuf);

impl SandboxDir {
    /// The administrator's kubeconfig, for use on the host.
    pub fn kubeconfig(&self) -> PathBuf {
        self.0.join("kubeconfig")
    }

    /// A shell script that sets the environment that `sandbox run` gives its command.
    pub fn environment(&self) -> PathBuf {
        self.0.join("env")
    }

    pub fn control_socket(&self) -> PathBuf {
        self.0.join("control.sock")
    }

    pub fn image_relay_socket(&self) -> PathBuf {
        self.0.join("images.sock")
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    pub fn log(&self, program: &str) -> PathBuf {
        self.logs().join(format!("{program}.log"))
    }

    /// An instance's `/var/log`, which outlives it.
    pub fn instance_logs(&self, instance: &str) -> PathBuf {
        self.logs().join(instance)
    }

    pub fn console(&self, instance: &str) -> PathBuf {
        self.instance_logs(instance).join("console.log")
    }

    pub fn instance_disks(&self) -> PathBuf {
        self.0.join("instances")
    }

    pub fn instance_disk(&self, instance: &str) -> PathBuf {
        self.instance_disks().join(instance)
    }

    /// The file behind a standalone EBS volume.
    pub fn volume(&self, id: &str) -> PathBuf {
        self.0.join("volumes").join(id)
    }

    pub fn log_archive(&self) -> PathBuf {
        self.0.join("log-archive")
    }

    /// The settings of one `node-agent` replica.
    pub fn settings(&self, replica: u8) -> PathBuf {
        self.0.join(format!("node-agent-{replica}.json"))
    }

    /// The cgroup under which this sandbox's containers run, in every hierarchy.
    pub fn cgroup(&self) -> PathBuf {
        self.0.file_name().unwrap_or_default().into()
    }
}

/// The variables that point every AWS client at the simulator, and away from real accounts.
pub fn aws_environment(endpoint: &str) -> Vec<(&'static str, String)> {
    use crate::ec2::account::{ACCESS_KEY_ID, REGION, SECRET_ACCESS_KEY};
    let variables = [
        ("AWS_ENDPOINT_URL", endpoint),
        ("AWS_ENDPOINT_URL_EC2", endpoint),
        ("AWS_ENDPOINT_URL_ECR", endpoint),
        ("AWS_ENDPOINT_URL_STS", endpoint),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", endpoint),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_ACCESS_KEY_ID", ACCESS_KEY_ID),
        ("AWS_SECRET_ACCESS_KEY", SECRET_ACCESS_KEY),
        ("AWS_REGION", REGION),
        ("AWS_DEFAULT_REGION", REGION),
        ("AWS_CONFIG_FILE", "/dev/null"),
        ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
    ];
    variables.map(|(name, value)| (name, value.to_owned())).into()
}
