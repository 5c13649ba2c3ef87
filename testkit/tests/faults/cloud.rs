//! The real SDK, joined to the simulated EC2 through a controller's wire.

use std::sync::Arc;

use async_trait::async_trait;
use aws_sdk_ec2::config::retry::RetryConfig;
use aws_sdk_ec2::config::{Builder, StalledStreamProtectionConfig};
use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use compute::cost::{AwsPriceList, ListPrices, PriceList, SpotPrices};
use provider_core::cloud::CloudError;
use tokio::sync::OnceCell;
use tokio::time::sleep;

use crate::judge;
use crate::sabotage::Sabotage;
use crate::wire::{Traffic, Wire};
use crate::world::World;

/// Each controller lists the types when it starts, and parsing all of them would take most of a run's time.
const OFFERED_TYPES: &str =
    "&Filter.1.Name=instance-type&Filter.1.Value.1=t3.small&Filter.1.Value.2=t3.medium&Filter.1.Value.3=m5.large";
/// The parameters that the trace shows.
const SHOWN: [&str; 8] = [
    "InstanceId",
    "VolumeId",
    "InstanceType",
    "MaxCount",
    "HostId",
    "NetworkInterfaceId",
    "BranchInterfaceId",
    "VlanId",
];

pub fn client(wire: &Arc<Wire>) -> aws_sdk_ec2::Client {
    let (config, wire) = (wire.world.ec2.sdk_config(), wire.clone());
    let direct = config.http_client().unwrap();
    let wired = http_client_fn(move |settings, components| {
        SharedHttpConnector::new(Connector { wire: wire.clone(), ec2: direct.http_connector(settings, components) })
    });
    let config = Builder::from(&config)
        .http_client(wired)
        .retry_config(RetryConfig::disabled())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
    aws_sdk_ec2::Client::from_conf(config.build())
}

/// Reading the whole price list takes longer than the rest of a run, so it is done once.
pub struct Prices(pub Arc<Wire>);

static PRICES: OnceCell<(ListPrices, SpotPrices)> = OnceCell::const_new();

pub async fn read_prices(world: &World) {
    let list = AwsPriceList::new(&world.ec2.sdk_config());
    PRICES.set((list.list_prices().await.unwrap(), list.spot_prices().await.unwrap())).unwrap();
}

#[async_trait]
impl PriceList for Prices {
    async fn list_prices(&self) -> Result<ListPrices, CloudError> {
        sleep(self.0.world.dice.millis(0..3000)).await;
        Ok(PRICES.get().unwrap().0.clone())
    }

    async fn spot_prices(&self) -> Result<SpotPrices, CloudError> {
        sleep(self.0.world.dice.millis(0..3000)).await;
        Ok(PRICES.get().unwrap().1.clone())
    }
}

#[derive(Clone, Debug)]
struct Connector {
    wire: Arc<Wire>,
    ec2: SharedHttpConnector,
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let (wire, delivery) = (self.wire.clone(), self.clone().deliver(request));
        HttpConnectorFuture::new(async move { wire.call(Traffic::Telling, delivery).await })
    }
}

impl Connector {
    async fn deliver(self, mut request: HttpRequest) -> Result<HttpResponse, ConnectorError> {
        let (wire, world) = (&self.wire, &self.wire.world);
        let form = request.body().bytes().unwrap().to_vec();
        let params: Vec<_> = form_urlencoded::parse(&form).collect();
        let values = |name: &'static str| {
            params.iter().filter(move |(key, _)| key.split('.').next() == Some(name)).map(|(_, value)| &**value)
        };
        let action = values("Action").next().unwrap();
        let shown: Vec<_> = SHOWN.into_iter().flat_map(values).collect();
        world.journal.count(action);
        match action {
            "DescribeInstanceTypes" if values("Filter").next().is_none() => {
                *request.body_mut() = [&form, OFFERED_TYPES.as_bytes()].concat().into();
            }
            "TerminateInstances" if world.suffers(Sabotage::TerminationsDoNothing) => {
                return Ok(made_up("<TerminateInstancesResponse/>"));
            }
            "AssociateTrunkInterface" if world.suffers(Sabotage::TrunksTakeAnyVlan) => {
                let association =
                    "<interfaceAssociation><associationId>trunk-assoc-0</associationId></interfaceAssociation>";
                return Ok(made_up(&format!("<{action}Response>{association}</{action}Response>")));
            }
            "CreateSnapshot" => values("VolumeId").for_each(|id| judge::snapshot_taken(world, id)),
            "TerminateInstances" | "StopInstances" => values("InstanceId").for_each(|id| judge::ending(wire, id)),
            _ => {}
        }
        let mut reply = self.ec2.call(request).await;
        if let Some(reply) = reply.as_mut().ok().filter(|_| world.suffers(Sabotage::SnapshotsAreHidden)) {
            let text = String::from_utf8_lossy(reply.body().bytes().unwrap_or_default());
            *reply.body_mut() = text.replace("snapshotId>", "hidden>").into();
        }
        let outcome = reply.as_ref().map_or_else(|_| "no reply".to_owned(), gist);
        wire.note(format_args!("{action} {} -> {outcome}", shown.join(" ")));
        if matches!(action, "DisassociateTrunkInterface" | "DeleteNetworkInterface") {
            judge::branch_removed(world);
        }
        reply
    }
}

fn made_up(body: &str) -> HttpResponse {
    HttpResponse::new(200.try_into().unwrap(), SdkBody::from(body))
}

/// The error code, or the instances and their states.
fn gist(reply: &HttpResponse) -> String {
    let text = String::from_utf8_lossy(reply.body().bytes().unwrap_or_default());
    let elements = text.split('<').filter_map(|element| element.split_once('>'));
    let telling = elements.filter_map(|(name, value)| match name {
        "Code" | "instanceId" | "name" => Some(value),
        "networkInterfaceId" if text.contains("NetworkInterfaceResponse") || text.contains("InterfacesResponse") => {
            Some(value)
        }
        "nextToken" => Some("(more)"),
        _ => None,
    });
    let mut words = vec![if reply.status().is_success() { "ok" } else { "error" }];
    for word in telling {
        if !word.starts_with("i-") || !words.contains(&word) {
            words.push(word);
        }
    }
    words.join(" ")
}
