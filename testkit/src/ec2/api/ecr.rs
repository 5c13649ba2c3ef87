//! The calls by which images are read from ECR.

use std::time::Duration;

use base64::prelude::*;
use serde_json::{Value, json};

use super::unknown_action;
use crate::ec2::account;
use crate::ec2::cloud::Cloud;
use crate::ec2::wire::{ApiError, ApiResult, Params};
use crate::registry::Registry;

pub(super) fn call(cloud: &Cloud, action: &str, params: &Params) -> ApiResult<Value> {
    let images = || {
        let is_ours = params.get("registryId").is_none_or(|id| id == account::ID);
        let missing = || ApiError::new("RepositoryNotFoundException", "The repository does not exist in the registry");
        cloud.ecr.as_ref().filter(|_| is_ours).ok_or_else(missing)
    };
    match action {
        "GetAuthorizationToken" => Ok(json!({"authorizationData": [{
            "authorizationToken": BASE64_STANDARD.encode(format!("AWS:{}", crate::registry::ECR_PASSWORD)),
            "expiresAt": (cloud.wall_time() + Duration::from_hours(12)).as_second(),
            "proxyEndpoint": format!("https://{}.dkr.ecr.{}.amazonaws.com", account::ID, account::REGION),
        }]})),
        "BatchGetImage" => {
            let reference = params.require("imageDigest").or(params.require("imageTag"))?;
            Ok(match images()?.0.manifest(params.require("repositoryName")?, reference) {
                Some(found) => json!({"failures": [], "images": [{
                    "imageId": {"imageDigest": found.digest},
                    "imageManifest": String::from_utf8_lossy(&found.bytes),
                    "imageManifestMediaType": found.media_type,
                }]}),
                None => {
                    json!({"images": [], "failures": [{"failureCode": "ImageNotFound", "failureReason": "Requested image not found"}]})
                }
            })
        }
        "GetDownloadUrlForLayer" => {
            let (repository, digest) = (params.require("repositoryName")?, params.require("layerDigest")?);
            Ok(json!({"layerDigest": digest, "downloadUrl": Registry::signed_url(images()?.1, repository, digest)}))
        }
        _ => Err(unknown_action(action)),
    }
}
