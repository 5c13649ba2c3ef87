//! A class's machine images: by id, by SSM parameter, or the default.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use async_trait::async_trait;
use provider_core::cloud::CloudError;
use provider_core::{Architecture, ImageId, OperatingSystem, VirtualNode};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::ec2::InstanceType;

pub(crate) const GET_PARAMETER: &str = "GetParameter";

/// By parameter: its image, or why it has none. One that has not been asked for is missing.
pub(crate) type KnownImages = BTreeMap<String, Result<ImageId, String>>;

/// Reads the parameters that name images.
#[async_trait]
pub trait ParameterStore: Send + Sync {
    /// One parameter's value.
    async fn get(&self, name: &str) -> Result<String, CloudError>;
}

#[async_trait]
impl ParameterStore for aws_sdk_ssm::Client {
    async fn get(&self, name: &str) -> Result<String, CloudError> {
        let reply = self.get_parameter().name(name).send().await;
        let reply = reply.map_err(|error| CloudError::from_sdk(GET_PARAMETER, &error))?;
        Ok(reply.parameter.and_then(|parameter| parameter.value).unwrap_or_default())
    }
}

pub(crate) async fn look_up(store: &dyn ParameterStore, name: &str) -> Result<ImageId, String> {
    let value = store.get(name).await.map_err(|error| error.to_string())?;
    value.trim().parse().map_err(|_| "its value is no image id".to_owned())
}

/// A machine image for each architecture. With neither, Linux nodes get the EKS-optimized Amazon Linux 2023.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Images {
    /// The image for x86-64: its id, or the path of an SSM parameter that holds that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amd64: Option<ImageSource>,
    /// The same for 64-bit Arm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arm64: Option<ImageSource>,
}

/// Where an image's id comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum ImageSource {
    /// It is given.
    Id(ImageId),
    /// An SSM parameter holds it, and may come to hold a newer one.
    Parameter(String),
}

impl Images {
    /// What is named for one architecture.
    pub fn get(&self, architecture: Architecture) -> Option<&ImageSource> {
        match architecture {
            Architecture::Amd64 => self.amd64.as_ref(),
            Architecture::Arm64 => self.arm64.as_ref(),
            _ => None,
        }
    }

    /// The image of a node's instances of this type, or of those with no accelerator.
    pub(crate) fn source(
        &self,
        node: &VirtualNode,
        kubernetes_version: Option<&str>,
        instance_type: Option<&InstanceType>,
    ) -> Option<ImageSource> {
        if *self != Self::default() || node.os != OperatingSystem::Linux {
            return self.get(node.architecture).cloned();
        }
        let processor = if node.architecture == Architecture::Arm64 { "arm64" } else { "x86_64" };
        let maker = instance_type.map(|it| &*it.gpu_maker).filter(|maker| ["nvidia", "neuron"].contains(maker));
        Some(ImageSource::Parameter(format!(
            "/aws/service/eks/optimized-ami/{}/amazon-linux-2023/{processor}/{}/recommended/image_id",
            kubernetes_version?,
            maker.unwrap_or("standard")
        )))
    }
}

impl TryFrom<String> for ImageSource {
    type Error = &'static str;

    /// EC2 itself writes a parameter as `resolve:ssm:NAME`.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let name = text.strip_prefix("resolve:ssm:").or(text.starts_with('/').then_some(&text));
        let is_name =
            |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-/:".contains(c));
        let source = name.filter(is_name).map(|name| Self::Parameter(name.into())).or(text.parse().ok().map(Self::Id));
        source.ok_or("expected an image id such as ami-0123456789abcdef0, or the path of an SSM parameter")
    }
}

impl fmt::Display for ImageSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Parameter(name) if name.starts_with('/') => f.write_str(name),
            Self::Parameter(name) => write!(f, "resolve:ssm:{name}"),
        }
    }
}

impl From<ImageSource> for String {
    fn from(source: ImageSource) -> Self {
        source.to_string()
    }
}

impl JsonSchema for ImageSource {
    fn schema_name() -> Cow<'static, str> {
        "ImageSource".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "maxLength": 1024, "pattern": "^(ami-[0-9a-zA-Z-]+|(/|resolve:ssm:)[0-9a-zA-Z_./:-]+)$"})
    }
}
