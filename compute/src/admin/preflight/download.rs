//! Checks that the agent can be downloaded, and is the file that the settings expect.

use std::time::Duration;

use aws_config::SdkConfig;
use aws_lc_rs::digest::{Context, SHA256};
use aws_sdk_ec2::config::ProvideCredentials;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3Builder;
use object_store::path::Path;
use provider_core::{Architecture, BoxError, CheckResult, OperatingSystem, error_chain};

use crate::settings::AgentSettings;

const TIME_LIMIT: Duration = Duration::from_secs(120);
const CONNECT_LIMIT: Duration = Duration::from_secs(10);

type Body = BoxStream<'static, Result<Bytes, BoxError>>;

pub(super) async fn check(
    agent: &AgentSettings,
    (os, architecture): (OperatingSystem, Architecture),
    aws: &SdkConfig,
) -> CheckResult {
    let subject = format!("agent for {}/{}", os.as_str(), architecture.as_str());
    let Some(download) = agent.downloads.iter().find(|it| (it.os, it.architecture) == (os, architecture)) else {
        return match agent.programs.iter().find(|it| (OperatingSystem::Linux, it.architecture) == (os, architecture)) {
            Some(program) => CheckResult::passed(subject, format!("the controller sends it ({})", program.sha256)),
            None => {
                CheckResult::skipped(subject, "there is none here, so the controller's image or the AMI must hold it")
            }
        };
    };
    // The query of a signed URL is a secret.
    let shown = download.url.split('?').next().unwrap_or_default();
    let digest = tokio::time::timeout(TIME_LIMIT, digest(&download.url, aws)).await;
    match digest.unwrap_or_else(|late| Err(late.into())) {
        Ok(digest) if digest.eq_ignore_ascii_case(&download.sha256) => {
            CheckResult::passed(subject, format!("{shown} has the expected SHA-256"))
        }
        Ok(digest) => CheckResult::failed(
            subject,
            format!("{shown} has the SHA-256 {digest}"),
            "in agent.downloads, name the vm-agent executable itself, with its sha256",
        ),
        Err(error) if matches!(error.downcast_ref(), Some(object_store::Error::PermissionDenied { .. })) => {
            CheckResult::skipped(subject, format!("these credentials may not read {shown}; the instance profile must"))
        }
        Err(error) => CheckResult::failed(
            subject,
            format!("cannot get {shown}: {}", error_chain(&*error)),
            "change the url in agent.downloads, or run this where the instances' network is in reach",
        ),
    }
}

async fn digest(url: &str, aws: &SdkConfig) -> Result<String, BoxError> {
    let mut body = match url.strip_prefix("s3://") {
        Some(path) => from_s3(path, aws).await?,
        None => from_web(url).await.map_err(reqwest::Error::without_url)?,
    };
    let mut digest = Context::new(&SHA256);
    while let Some(chunk) = body.try_next().await? {
        digest.update(&chunk);
    }
    Ok(hex::encode(digest.finish()))
}

async fn from_web(url: &str) -> reqwest::Result<Body> {
    let client = reqwest::Client::builder().connect_timeout(CONNECT_LIMIT).build()?;
    let reply = client.get(url).send().await?.error_for_status()?;
    Ok(reply.bytes_stream().map_err(|error| error.without_url().into()).boxed())
}

async fn from_s3(path: &str, aws: &SdkConfig) -> Result<Body, BoxError> {
    let (bucket, key) = path.split_once('/').ok_or("the URL names no object")?;
    let key = Path::parse(key)?;
    // The SDK knows more sources of credentials than the store does, such as profiles.
    let login = aws.credentials_provider().ok_or("there are no AWS credentials")?.provide_credentials().await?;
    let mut store = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_access_key_id(login.access_key_id())
        .with_secret_access_key(login.secret_access_key());
    store = login.session_token().into_iter().fold(store, AmazonS3Builder::with_token);
    store = aws.region().map(ToString::to_string).into_iter().fold(store, AmazonS3Builder::with_region);
    Ok(store.build()?.get(&key).await?.into_stream().err_into().boxed())
}

#[cfg(test)]
mod tests {
    use provider_core::CheckStatus;
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;
    use crate::settings::AgentDownload;

    const DIGEST_OF_ABC: &str = "BA7816BF8F01CFEA414140DE5DAE2223B00361A396177A9CB410FF61F20015AD";

    async fn result(status: &str, body: &str) -> CheckResult {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/vm-agent?signature=secret", listener.local_addr().unwrap());
        let download = AgentDownload { url, sha256: DIGEST_OF_ABC.into(), ..AgentDownload::default() };
        let agent = AgentSettings { downloads: vec![download], ..AgentSettings::default() };
        let serve = async {
            let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
            while lines.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
            lines.get_mut().write_all(format!("HTTP/1.0 {status}\r\n\r\n{body}").as_bytes()).await.unwrap();
        };
        let aws = SdkConfig::builder().build();
        tokio::join!(check(&agent, Default::default(), &aws), serve).0
    }

    #[tokio::test]
    async fn a_download_must_be_there_and_match() {
        assert_eq!(result("200 OK", "abc").await.verdict, CheckStatus::Passed);
        for (status, body, told) in [("200 OK", "abd", "has the SHA-256 a52d"), ("404 Not Found", "abc", "404")] {
            let CheckResult { verdict, detail, .. } = result(status, body).await;
            assert!(verdict == CheckStatus::Failed && detail.contains(told) && !detail.contains("secret"), "{detail}");
        }
    }
}
