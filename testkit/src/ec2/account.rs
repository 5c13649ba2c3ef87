//! What every simulated account starts with.

use std::net::Ipv4Addr;

use super::{Image, SecurityGroup, SecurityGroupRule, Subnet};

/// The account's id.
pub const ID: &str = "123456789012";
/// The only region.
pub const REGION: &str = "us-east-1";
/// The region's zones.
pub const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];
/// A dummy access key id. No signature is checked.
pub const ACCESS_KEY_ID: &str = "simulated-access-key";
/// A dummy secret key.
pub const SECRET_ACCESS_KEY: &str = "simulated-secret-key";

/// The only VPC.
pub const VPC: &str = "vpc-0a000000000000001";
/// One subnet in each of [`ZONES`]: 10.0.0.0/19, 10.0.32.0/19 and 10.0.64.0/19, each with an IPv6 /64 too.
/// As on EC2, the first four addresses of a subnet and its last are never handed out.
pub const SUBNETS: [&str; 3] = ["subnet-0a000000000000001", "subnet-0a000000000000002", "subnet-0a000000000000003"];

/// The group `default`, which a launch gets when it names none. It admits its own members.
pub const GROUP_DEFAULT: &str = "sg-0a000000000000001";
/// The group `agent`, which has no rule.
pub const GROUP_AGENT: &str = "sg-0a000000000000002";
/// The group `web`, tagged `tier=web`. It admits TCP 80.
pub const GROUP_WEB: &str = "sg-0a000000000000003";
/// The group `database`, tagged `tier=database`. It admits TCP 5432 from `web`.
pub const GROUP_DATABASE: &str = "sg-0a000000000000004";

/// A Linux image for `x86_64`.
pub const IMAGE_X86_64: &str = "ami-0a000000000000001";
/// A Linux image for `arm64`.
pub const IMAGE_ARM64: &str = "ami-0a000000000000002";
/// A macOS image for `arm64_mac` (`mac2.metal`).
pub const IMAGE_MAC_ARM64: &str = "ami-0a000000000000003";
/// A macOS image for `x86_64_mac` (`mac1.metal`).
pub const IMAGE_MAC_X86_64: &str = "ami-0a000000000000004";
/// Amazon's images for `x86_64`, for `arm64`, and for `x86_64` with accelerators. SSM's public parameters name them.
/// In a sandbox they hold no agent.
pub const IMAGES_OF_AMAZON: [&str; 3] = ["ami-0e000000000000001", "ami-0e000000000000002", "ami-0e000000000000003"];

pub(super) fn subnets() -> impl Iterator<Item = Subnet> {
    (0..3).map(|n| {
        let cidr = format!("10.0.{}.0/19", n * 32).parse().expect("a well-formed range");
        let ipv6_cidr = format!("2001:db8:0:{n}::/64").parse().expect("a well-formed range");
        Subnet { ipv6_cidr: Some(ipv6_cidr), ..Subnet::new(SUBNETS[n], ZONES[n], cidr) }
    })
}

pub(super) fn groups() -> [SecurityGroup; 4] {
    [
        SecurityGroup::new(GROUP_DEFAULT, "default").admit(SecurityGroupRule::all(GROUP_DEFAULT)),
        SecurityGroup { egress: Vec::new(), ..SecurityGroup::new(GROUP_AGENT, "agent") },
        SecurityGroup::new(GROUP_WEB, "web").tag("tier", "web").admit(SecurityGroupRule::port("tcp", 80, "0.0.0.0/0")),
        SecurityGroup::new(GROUP_DATABASE, "database")
            .tag("tier", "database")
            .admit(SecurityGroupRule::port("tcp", 5432, GROUP_WEB)),
    ]
}

pub(super) fn images() -> [Image; 7] {
    let mac = |image| Image { root_device: "/dev/sda1".into(), root_size_gib: 100, ..image };
    [
        Image::new(IMAGE_X86_64, "linux-x86_64", "x86_64"),
        Image::new(IMAGE_ARM64, "linux-arm64", "arm64"),
        mac(Image::new(IMAGE_MAC_ARM64, "macos-arm64", "arm64_mac")),
        mac(Image::new(IMAGE_MAC_X86_64, "macos-x86_64", "x86_64_mac")),
        Image::new(IMAGES_OF_AMAZON[0], "amazon-x86_64", "x86_64"),
        Image::new(IMAGES_OF_AMAZON[1], "amazon-arm64", "arm64"),
        Image::new(IMAGES_OF_AMAZON[2], "amazon-x86_64-accelerated", "x86_64"),
    ]
}

pub(super) fn private_dns_name(address: Ipv4Addr) -> String {
    format!("ip-{}.ec2.internal", address.to_string().replace('.', "-"))
}

/// A zone's id, such as `use1-az1`.
pub(super) fn zone_id(zone: &str) -> Option<String> {
    ZONES.iter().position(|own| *own == zone).map(|n| format!("use1-az{}", n + 1))
}
