//! `node-agent init`: from a cluster and an account to the files that install Solopod.

mod discovery;
mod stack;

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use provider_core::{Architecture, SecurityGroupId, SubnetId};
use serde_json::{Value, json};

use self::discovery::Found;
use super::output::print;
use crate::connect::ClusterArgs;
use crate::settings::Settings;

#[derive(Args)]
#[command(after_help = "\
It needs to read Nodes, Services and DaemonSets, and to describe the cluster, its instances and its security groups.

Examples:
  node-agent init --output solopod
  node-agent init --output solopod --cluster production --subnet subnet-0a --subnet subnet-0b")]
pub struct InitArgs {
    /// The directory for stack.yaml and values.yaml.
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    /// Replaces those files if they exist.
    #[arg(long)]
    force: bool,
    /// The namespace of the Helm release.
    #[arg(short, long, default_value = "solopod")]
    namespace: String,
    /// The name of the Helm release.
    #[arg(long, default_value = "solopod", value_name = "NAME")]
    release: String,
    /// The cluster's name in EKS. The default is that in its nodes' tags.
    #[arg(long = "cluster", value_name = "NAME")]
    cluster_name: Option<String>,
    /// The default is that of the nodes.
    #[arg(long)]
    region: Option<String>,
    /// A subnet for instances; may be repeated. The default is the nodes' subnets.
    #[arg(long = "subnet", value_name = "ID")]
    subnets: Vec<SubnetId>,
    /// A security group of the nodes where the controller and DNS run; may be repeated. The default is what they have.
    #[arg(long = "node-security-group", value_name = "ID")]
    node_groups: Vec<SecurityGroupId>,
    /// The address of the cluster's DNS. The default is that of the Service kube-system/kube-dns.
    #[arg(long, value_name = "ADDRESS")]
    cluster_dns: Option<Ipv4Addr>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

/// What the stack's resources are called. The values go by these names, since ids come only with the deployment.
struct Names {
    stack: String,
    bucket: String,
    registry: String,
    agent_group: String,
    pod_group: String,
}

impl Names {
    fn new(found: &Found, installation: &str) -> Self {
        let whose = format!("{}/{}/{}/{installation}", found.account, found.region, found.cluster);
        let digest =
            hex::encode(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, whose.as_bytes()).as_ref()[..5]);
        let readable: String = found.cluster.chars().filter(char::is_ascii_alphanumeric).take(30).collect();
        let stack = format!("solopod-{}-{digest}", readable.to_ascii_lowercase());
        let suffix = provider_core::cloud::iam::Arns::new(Some(&found.region)).dns_suffix();
        Self {
            bucket: format!("{stack}-logs"),
            registry: format!("{}.dkr.ecr.{}.{suffix}", found.account, found.region),
            agent_group: format!("{stack}-agent"),
            pod_group: format!("{stack}-pods"),
            stack,
        }
    }

    fn repository(&self) -> String {
        format!("{}/{}", self.registry, self.stack)
    }
}

pub async fn run(args: InitArgs) -> Result<()> {
    let files = ["stack.yaml", "values.yaml"].map(|name| args.output.join(name));
    for file in &files {
        ensure!(args.force || !file.exists(), "{} exists; give --force to replace it", file.display());
    }
    let found = discovery::find(&args).await?;
    let names = Names::new(&found, &format!("{}/{}", args.namespace, args.release));
    // Nodes and classes are the cluster's, so a second release needs names of its own.
    let class = if args.release == "solopod" { "default" } else { &args.release };
    let values = values(&found, &names, &args.release, class);
    let mut config = values["config"].clone();
    (config["namespace"], config["release"]) = (json!(args.namespace), json!(args.release));
    let settings = Settings::parse(&config.to_string())?;
    let stack = stack::template(&found, &names, &settings, &values["instanceClasses"][class])?;

    std::fs::create_dir_all(&args.output).with_context(|| format!("cannot make {}", args.output.display()))?;
    write(&files[0], "A CloudFormation template of what Solopod needs in AWS.", &stack)?;
    write(&files[1], "Helm values for Solopod. They go with stack.yaml.", &values)?;
    print(&next_steps(&args, &found, &names, &files)?)
}

fn write(file: &Path, comment: &str, document: &Value) -> Result<()> {
    let text = serde_saphyr::to_string(document)?;
    let written = std::fs::File::create(file).and_then(|mut file| write!(file, "# {comment}\n{text}"));
    written.with_context(|| format!("cannot write {}", file.display()))
}

fn values(found: &Found, names: &Names, node: &str, class: &str) -> Value {
    // The burstable and flex types are all that an account on AWS's free plan may launch.
    let types: &[_] = match found.architecture {
        Architecture::Arm64 => &["t4g.*", "c7g.*", "m7g.*", "r7g.*"],
        _ => &["t3.*", "c7i-flex.*", "m7i-flex.*", "c6i.*", "m6i.*", "r6i.*"],
    };
    json!({
        "image": {"repository": names.repository()},
        "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": found.architecture},
        "config": {
            "cluster": found.cluster,
            "region": found.region,
            "nodes": [{"name": node, "architecture": found.architecture, "subnets": found.subnets}],
            "defaultClass": class,
            "kubelet": {"clusterDns": [found.dns]},
            "agent": {"securityGroupName": names.agent_group},
            "defaultSecurityGroupName": names.pod_group,
            "logArchive": {"s3": format!("s3://{}", names.bucket)},
        },
        "instanceClasses": {class: {"instanceTypes": types}},
    })
}

fn next_steps(args: &InitArgs, found: &Found, names: &Names, files: &[PathBuf; 2]) -> Result<String> {
    let [stack, values] = files.each_ref().map(|file| shlex::try_quote(&file.to_string_lossy()).map(String::from));
    let (stack, values, InitArgs { namespace, release, .. }) = (stack?, values?, args);
    let (Found { cluster, region, vpc, .. }, Names { stack: name, registry, .. }) = (found, names);
    let (image, architecture) =
        (format!("{}:{}", names.repository(), env!("CARGO_PKG_VERSION")), found.architecture.as_str());
    let subnets = found.subnets.len();
    Ok(format!(
        "Wrote {stack} and {values} for the cluster {cluster} in {region}, with {subnets} subnets of {vpc}.
Read them, and then run these from the top of Solopod's repository.

  aws cloudformation deploy --region {region} --stack-name {name} --template-file {stack} --capabilities CAPABILITY_IAM

  aws ecr get-login-password --region {region} | docker login --username AWS --password-stdin {registry}
  docker build --platform linux/{architecture} --file node-agent/Dockerfile --tag {image} --push .

  helm install {release} node-agent/chart --namespace {namespace} --create-namespace --values {values} --wait
  node-agent doctor --namespace {namespace} --release {release} --launch
"
    ))
}
