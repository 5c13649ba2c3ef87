//! The settings under `namespaceWebhook`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The webhook for labelled namespaces, which every replica serves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NamespaceWebhookSettings {
    /// Where it is served.
    #[serde(default = "default_address")]
    pub address: SocketAddr,
    /// The serving certificate, in PEM. Changes to it and its key are picked up.
    pub certificate_file: PathBuf,
    /// The certificate's key, in PEM.
    pub key_file: PathBuf,
    /// For `manifests`: the certificate of the authority that signed it, in PEM.
    pub ca_file: Option<PathBuf>,
    /// For `manifests`: where the API server finds it, if not at port 444 of the Service `RELEASE-webhooks`.
    pub url: Option<String>,
}

fn default_address() -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, 9444).into()
}
