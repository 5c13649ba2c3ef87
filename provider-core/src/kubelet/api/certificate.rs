//! Getting and renewing the serving certificate, and saying so when that fails.

use std::convert::{Infallible, identity};
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestCondition};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::json;

use super::CertificateSource;
use crate::cloud::Backoff;
use crate::events::Recorder;
use crate::pod::{Cause, EventKind};
use crate::tls::{CertificateError, ServingCertificate};
use crate::{Clock, Watch, error_chain};

const SELF_SIGNED_LIFE: time::Duration = time::Duration::days(365);
const CLOCK_SKEW: time::Duration = time::Duration::hours(1);
const SHORTEST_LIFE: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));
const APPROVAL_RETRY: Duration = Duration::from_secs(15);
/// A problem that is over within this time, like the wait for a signer that works, is not worth an event.
const REPORT_DELAY: Duration = Duration::from_secs(5);
/// Events expire, so a lasting problem is reported again.
const REPORT_PERIOD: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
enum IssueError {
    #[error("could not make a key and certificate")]
    Generate(#[from] rcgen::Error),
    #[error("could not create a CertificateSigningRequest")]
    Create(#[source] Box<kube::Error>),
    #[error("the CertificateSigningRequest {0} {1}")]
    Refused(String, String),
    #[error("the issued certificate cannot be used")]
    Unusable(#[from] CertificateError),
    #[error("the issued certificate expired at {0}")]
    Expired(Timestamp),
}

pub(super) struct CertificateManager {
    pub client: Client,
    pub node: String,
    pub addresses: Vec<IpAddr>,
    pub clock: Clock,
    pub certificate: ServingCertificate,
}

impl CertificateManager {
    pub async fn keep_current(&self, source: &CertificateSource) -> Infallible {
        let mut backoff = RETRY;
        loop {
            let issued = match source {
                CertificateSource::Secret { namespace, name } => {
                    return self.certificate.follow_secret(self.client.clone(), namespace, name).await;
                }
                CertificateSource::SelfSigned {} => self.self_sign(),
                CertificateSource::Request { signer_name, approve } => self.request(signer_name, *approve).await,
            };
            let life = issued.and_then(|expiry| match self.clock.until(expiry) {
                life if life < SHORTEST_LIFE => Err(IssueError::Expired(expiry)),
                life => Ok(life),
            });
            match life {
                Ok(life) => {
                    backoff = RETRY;
                    tokio::time::sleep(life.mul_f64(0.7)).await;
                }
                Err(error) => {
                    self.certificate.set_problem(error_chain(&error));
                    backoff.wait().await;
                }
            }
        }
    }

    /// The subject and names that the signer `kubernetes.io/kubelet-serving` demands.
    fn params(&self) -> Result<CertificateParams, rcgen::Error> {
        let names: Vec<String> = self.addresses.iter().map(IpAddr::to_string).chain([self.node.clone()]).collect();
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        params.distinguished_name.push(DnType::CommonName, format!("system:node:{}", self.node));
        Ok(params)
    }

    fn self_sign(&self) -> Result<Timestamp, IssueError> {
        let (key, mut params) = (KeyPair::generate()?, self.params()?);
        let now = time::OffsetDateTime::UNIX_EPOCH + time::Duration::seconds(self.clock.now().as_second());
        (params.not_before, params.not_after) = (now - CLOCK_SKEW, now + SELF_SIGNED_LIFE);
        Ok(self.certificate.set_pem(params.self_signed(&key)?.pem().as_bytes(), key.serialize_pem().as_bytes())?)
    }

    async fn request(&self, signer: &str, approve: bool) -> Result<Timestamp, IssueError> {
        let key = KeyPair::generate()?;
        let mut request = CertificateSigningRequest::default();
        request.metadata.generate_name = Some(format!("{}-", self.node));
        request.spec.request = ByteString(self.params()?.serialize_request(&key)?.pem()?.into_bytes());
        request.spec.signer_name = signer.to_owned();
        request.spec.usages = Some(["digital signature", "key encipherment", "server auth"].map(String::from).into());
        let requests = Api::<CertificateSigningRequest>::all(self.client.clone());
        let created = requests.create(&PostParams::default(), &request).await;
        let name = created.map_err(|error| IssueError::Create(error.into()))?.name_any();

        let chain = tokio::select! {
            chain = self.await_signature(&requests, &name, approve) => chain,
            never = self.approve(&requests, &name), if approve => match never {},
        };
        let chain = chain.map_err(|what| IssueError::Refused(name, what))?;
        Ok(self.certificate.set_pem(&chain, key.serialize_pem().as_bytes())?)
    }

    async fn await_signature(
        &self,
        requests: &Api<CertificateSigningRequest>,
        name: &str,
        approves_itself: bool,
    ) -> Result<Vec<u8>, String> {
        let mut watch = Watch::named(requests.clone(), name, identity);
        loop {
            let request = match watch.next().await.into_latest() {
                Ok(request) => request.ok_or("was deleted")?,
                Err(error) => {
                    self.note(name, &format!("cannot be watched: {error}"));
                    continue;
                }
            };
            let status = request.status.unwrap_or_default();
            let condition = |kind: &str| status.conditions.iter().flatten().find(|condition| condition.type_ == kind);
            if let Some(CertificateSigningRequestCondition { type_, reason, message, .. }) =
                condition("Denied").or(condition("Failed"))
            {
                let why = message.as_ref().or(reason.as_ref()).map_or("no reason was given", String::as_str);
                return Err(format!("is marked {type_}: {why}"));
            }
            if let Some(ByteString(chain)) = status.certificate.clone().filter(|chain| !chain.0.is_empty()) {
                return Ok(chain);
            }
            if condition("Approved").is_some() {
                self.note(name, &format!("is approved, and waits for the signer {}", request.spec.signer_name));
            } else if !approves_itself {
                self.note(name, &format!("waits for approval: kubectl certificate approve {name}"));
            }
        }
    }

    async fn approve(&self, requests: &Api<CertificateSigningRequest>, name: &str) -> Infallible {
        let approved = json!({"type": "Approved", "status": "True", "reason": "VirtualNodeServing"});
        let patch = Patch::Merge(json!({"status": {"conditions": [approved]}}));
        while let Err(error) = requests.patch_approval(name, &PatchParams::default(), &patch).await {
            self.note(name, &format!("could not be approved: {}", error_chain(&error)));
            tokio::time::sleep(APPROVAL_RETRY).await;
        }
        std::future::pending().await
    }

    fn note(&self, request: &str, what: &str) {
        self.certificate.set_problem(format!("the CertificateSigningRequest {request} {what}"));
    }

    /// Puts a Warning on the Node while there is no valid certificate, or no way to renew it.
    pub async fn report_problems(&self, recorder: &Recorder) -> Infallible {
        // `kubectl describe node` looks for events that have the node's name as their UID.
        let (kind, name) = (Some("Node".to_owned()), Some(self.node.clone()));
        let node = ObjectReference { kind, uid: name.clone(), name, ..Default::default() };
        loop {
            tokio::time::sleep(REPORT_DELAY).await;
            let changed = self.certificate.changed();
            let expiry = self.certificate.expiry();
            if let Some(cause) = certificate_warning(expiry, self.certificate.problem(), self.clock.now()) {
                recorder.record(node.clone(), EventKind::Warning, cause);
            }
            let life = expiry.map(|expiry| self.clock.until(expiry)).filter(|life| !life.is_zero());
            let _ = tokio::time::timeout(life.unwrap_or(REPORT_PERIOD).min(REPORT_PERIOD), changed).await;
        }
    }
}

fn certificate_warning(expiry: Option<Timestamp>, problem: Option<String>, now: Timestamp) -> Option<Cause> {
    let because = problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default();
    let failing = "Pods run, but logs, exec, attach and port-forward fail, because the serving certificate";
    Some(match expiry {
        None => Cause::new("NoServingCertificate", format!("{failing} is missing{because}")),
        Some(expiry) if expiry <= now => {
            Cause::new("NoServingCertificate", format!("{failing} expired at {expiry}{because}"))
        }
        Some(expiry) => Cause::new(
            "ServingCertificateNotRenewed",
            format!("The serving certificate expires at {expiry} and is not being renewed: {}", problem?),
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_certificate_without_a_problem_goes_unreported() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let reason = |expiry: Option<i64>, problem: Option<&str>| {
            certificate_warning(expiry.map(at), problem.map(String::from), at(100)).map(|cause| cause.reason)
        };
        assert_eq!(reason(Some(200), None), None);
        assert_eq!(reason(Some(200), Some("denied")).unwrap(), "ServingCertificateNotRenewed");
        assert_eq!(reason(Some(100), None).unwrap(), "NoServingCertificate");
        assert_eq!(reason(None, Some("denied")).unwrap(), "NoServingCertificate");
    }
}
