//! `node-agent cleanup`: removing what an installation owns in EC2.

use anyhow::{Context, Result, bail, ensure};
use aws_config::SdkConfig;
use clap::Args;
use compute::admin::OwnedResources;
use compute::fleet::FleetSettings;
use compute::tags;
use eni::ec2::Interface;
use eni::identity::{IDENTITY_KEY, NodeIdentities};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use provider_core::cloud::{ErrorClass, Gate};
use provider_core::pod::recorded_placement;
use provider_core::{EniId, ProviderId};

use super::output::table;
use super::target::{self, TargetArgs};
use crate::commands::output::print;
use crate::connect;
use crate::settings::Settings;

#[derive(Args)]
#[command(after_help = "\
Examples:
  node-agent cleanup --config config.yaml          List, then ask
  node-agent cleanup --config config.yaml --yes    List and remove")]
pub struct CleanupArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// Removes without asking.
    #[arg(short, long)]
    yes: bool,
    /// Asks no cluster, as it has been deleted, and goes by the tags alone.
    #[arg(long, requires = "config")]
    cluster_is_gone: bool,
}

struct Leftovers {
    fleet: FleetSettings,
    owned: OwnedResources,
    interfaces: Vec<Interface>,
    /// By the name of their node.
    identities: Vec<(String, EniId)>,
}

pub async fn run(args: CleanupArgs) -> Result<()> {
    let settings = args.target.settings().await?;
    let aws = connect::aws(settings.region.as_deref()).await?;
    let fleet = args.fleet(&settings).await?;
    let leftovers = Leftovers::find(&aws, &settings, fleet).await?;
    let region = aws.region().map(ToString::to_string).unwrap_or_default();
    let whose = format!("{} of cluster {} in {region}", settings.installation(), settings.cluster);
    let rows = leftovers.rows();
    let count = rows.len();
    if count > 0 {
        print(&format!("{whose} owns:\n{}", table(["KIND", "ID", "DETAIL"], rows)?))?;
    } else {
        print(&format!("{whose} owns nothing in EC2.\n"))?;
    }
    args.refuse_if_led(&settings).await?;
    args.refuse_if_elsewhere(&leftovers).await?;
    if count == 0 {
        return Ok(());
    }
    if !args.yes {
        confirm().await?;
        args.refuse_if_led(&settings).await?;
    }
    let kept = leftovers.remove(&aws, &settings).await?;
    print(&format!("Removed {} of {count}.\n", count.saturating_sub(kept.len())))?;
    if !kept.is_empty() {
        bail!("these remain, and may still cost money; run this again later:\n  {}", kept.join("\n  "));
    }
    Ok(())
}

impl CleanupArgs {
    async fn fleet(&self, settings: &Settings) -> Result<FleetSettings> {
        if self.cluster_is_gone {
            return Ok(settings.fleet());
        }
        let fleet = async { target::fleet(&self.target.client().await?, settings).await };
        fleet.await.context("nothing was removed, as a leader may be active (--cluster-is-gone says that none can be)")
    }

    async fn refuse_if_led(&self, settings: &Settings) -> Result<()> {
        if self.cluster_is_gone {
            return Ok(());
        }
        let leader = async { target::leader(&self.target.client().await?, settings).await };
        let refusal = "nothing was removed, as a leader may be active (--cluster-is-gone says that none can be)";
        match leader.await.context(refusal)? {
            Some(leader) => bail!("nothing was removed, as {leader} is the active leader; uninstall or stop it first"),
            None => Ok(()),
        }
    }

    /// The wrong cluster shows no leader either.
    async fn refuse_if_elsewhere(&self, leftovers: &Leftovers) -> Result<()> {
        if self.cluster_is_gone {
            let advice = "`node-agent status` in the one that lives lists the other's, which you can terminate by id";
            ensure!(
                !leftovers.owned.is_of_several_clusters(),
                "nothing was removed, as two clusters of one name made these; {advice}"
            );
            return Ok(());
        }
        let advice = "check the kubeconfig, or use --cluster-is-gone if no controller is left";
        if let Some(id) = leftovers.owned.of_other_cluster.first().filter(|_| !leftovers.owned.is_cluster_proven) {
            bail!("nothing was removed, as {id} was made by another cluster than this one; {advice}");
        }
        let belong = leftovers.belong_to(&self.target.client().await?).await?;
        ensure!(belong, "nothing was removed, as nothing shows that these are this cluster's; {advice}");
        Ok(())
    }
}

async fn confirm() -> Result<()> {
    eprint!("This ends every pod that uses them. Type yes to remove them: ");
    let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next().transpose()).await??;
    if !answer.is_some_and(|answer| answer.trim().eq_ignore_ascii_case("yes")) {
        bail!("nothing was removed; answer yes, or use --yes");
    }
    Ok(())
}

fn identities(aws: &SdkConfig, settings: &Settings) -> NodeIdentities {
    NodeIdentities::new(&aws_sdk_ec2::Client::new(aws), Gate::default(), &settings.cluster)
}

impl Leftovers {
    async fn find(aws: &SdkConfig, settings: &Settings, fleet: FleetSettings) -> Result<Self> {
        let owned = target::instances(aws, fleet.clone()).list().await?;
        // Branches may be left from a time when they were switched on.
        let interfaces = match target::interfaces(aws, settings).interfaces().await {
            Err(error) if error.class == ErrorClass::Denied && !settings.security_groups.branches.enabled => Vec::new(),
            listed => listed?,
        };
        let (ec2, mut identities) = (identities(aws, settings), Vec::new());
        for node in settings.node_identity.keys() {
            identities.extend(ec2.list(node).await?.into_iter().map(|id| (node.clone(), id)));
        }
        Ok(Self { fleet, owned, interfaces, identities })
    }

    /// Whether the cluster has something that ties it to these, and that no other cluster could have.
    async fn belong_to(&self, client: &Client) -> Result<bool> {
        if self.owned.is_cluster_proven {
            return Ok(true);
        }
        for node in &self.fleet.nodes {
            let is_listed = |id: &str| self.owned.instances.iter().any(|it| it.id.as_str() == id);
            if target::pods_on(client, &node.name).await?.iter().filter_map(recorded_placement).any(is_listed) {
                return Ok(true);
            }
        }
        let nodes = Api::<Node>::all(client.clone()).list(&Default::default()).await.context("cannot list Nodes")?;
        let is_node = |id: &str| nodes.iter().flat_map(ProviderId::of).any(|it| it.instance.as_str() == id);
        let is_on_a_node = |it: &Interface| it.tags.get(eni::branch::INSTANCE_TAG).is_some_and(|id| is_node(id));
        let names_a_node =
            |(name, _): &(String, EniId)| nodes.iter().any(|it| it.labels().get(IDENTITY_KEY) == Some(name));
        // No pod depends on an interface that only names a node, so a Node of the same label will do for those.
        Ok(self.interfaces.iter().any(is_on_a_node)
            || self.identities.iter().filter(|it| names_a_node(it)).count() == self.rows().len())
    }

    fn rows(&self) -> Vec<[String; 3]> {
        let row = |kind: &str, id: &str, detail| [kind.to_owned(), id.to_owned(), detail];
        let instances = self.owned.instances.iter().map(|it| {
            let pod = it.tags.get(tags::POD_NAMESPACE).zip(it.tags.get(tags::POD_NAME));
            let pod = pod.map(|(namespace, name)| format!(", pod {namespace}/{name}")).unwrap_or_default();
            let kept: String = it
                .kept_volumes
                .iter()
                .filter(|id| self.owned.cache_volumes.iter().all(|cache| cache.id != **id))
                .map(|id| format!(", volume {id} stays"))
                .collect();
            row("instance", it.id.as_str(), format!("{}{pod}{kept}", it.instance_type))
        });
        let hosts =
            self.owned.hosts.iter().map(|it| row("host", it.id.as_str(), format!("{} in {}", it.kind, it.zone)));
        let interfaces = self.interfaces.iter().map(|it| {
            row(
                "interface",
                it.id.as_str(),
                format!("{} in {}", if it.is_trunk { "trunk" } else { "branch" }, it.subnet),
            )
        });
        let identities =
            self.identities.iter().map(|(node, id)| row("interface", id.as_str(), format!("names node {node}")));
        let volumes = self.owned.cache_volumes.iter().map(|it| ("volume", it.id.as_str(), &it.tags));
        let snapshots = self.owned.cache_snapshots.iter().map(|it| ("snapshot", it.id.as_str(), &it.tags));
        let caches = volumes.chain(snapshots).map(|(kind, id, tags)| {
            row(kind, id, format!("a cache of namespace {}", tags.get(tags::POD_NAMESPACE).map_or("", String::as_str)))
        });
        instances.chain(hosts).chain(caches).chain(interfaces).chain(identities).collect()
    }

    /// Returns what stays, each with the reason.
    async fn remove(&self, aws: &SdkConfig, settings: &Settings) -> Result<Vec<String>> {
        let refused = target::instances(aws, self.fleet.clone()).remove(&self.owned).await;
        let mut kept: Vec<_> = refused.iter().map(|(id, error)| format!("{id}: {error}")).collect();
        let installation = target::interfaces(aws, settings);
        for interface in &self.interfaces {
            kept.extend(installation.remove(interface).await.err().map(|error| format!("{}: {error}", interface.id)));
        }
        for (node, id) in &self.identities {
            kept.extend(identities(aws, settings).remove(node).await.err().map(|error| format!("{id}: {error}")));
        }
        Ok(kept)
    }
}
