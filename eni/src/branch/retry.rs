//! What makes EC2 calls safe to repeat.

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use provider_core::cloud::{Backoff, CloudError, ErrorClass};
use provider_core::{EniId, SecurityGroupId};

use crate::ec2::{InterfaceApi, InterfaceSpec};

/// About a minute in all.
const TRIES: usize = 13;
const PAUSES: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(8));

/// A client token that depends on `parts` alone, and so is the same after a restart.
pub(super) fn token(parts: &[&str]) -> String {
    hex::encode(digest(&SHA256, parts.join("\n").as_bytes()))
}

/// A token for creating `spec`, whose tags say what it is for. Another `attempt` gives another interface.
pub(super) fn creation_token(spec: &InterfaceSpec, attempt: &str) -> String {
    let mut parts = vec![attempt, spec.subnet.as_str(), if spec.has_ipv6 { "ipv6" } else { "" }];
    parts.extend(spec.groups.iter().map(SecurityGroupId::as_str).chain(spec.tags.values().map(String::as_str)));
    token(&parts)
}

/// Repeats a call for a while, as long as it fails in a way that `is_retryable`.
pub(super) async fn retry_while<T, F>(
    is_retryable: impl Fn(&CloudError) -> bool,
    call: impl Fn() -> F,
) -> Result<T, CloudError>
where
    F: Future<Output = Result<T, CloudError>>,
{
    let mut pauses = PAUSES;
    for _ in 1..TRIES {
        match call().await {
            Err(error) if is_retryable(&error) => pauses.wait().await,
            result => return result,
        }
    }
    call().await
}

/// How EC2 answers about an interface that is gone, and about one too new to be seen.
pub(super) fn is_eni_not_found(error: &CloudError) -> bool {
    error.code == "InvalidNetworkInterfaceID.NotFound"
}

pub(super) fn is_busy(error: &CloudError) -> bool {
    error.class == ErrorClass::Busy
}

pub(super) fn ignore_not_found(result: Result<(), CloudError>) -> Result<(), CloudError> {
    result.or_else(|error| if error.class == ErrorClass::NotFound { Ok(()) } else { Err(error) })
}

/// Takes a branch off its trunk and deletes it. Its association is looked up only if the delete is refused without.
pub(super) async fn delete_branch(
    ec2: &dyn InterfaceApi,
    id: &EniId,
    association: Option<&str>,
) -> Result<(), CloudError> {
    if let Some(association) = association {
        disassociate(ec2, association).await?;
    }
    match ignore_not_found(ec2.delete(id).await) {
        Err(error) if is_busy(&error) && association.is_none() => {
            disassociate(ec2, &ec2.association_of(id, None).await?.ok_or(error)?).await?;
            ignore_not_found(ec2.delete(id).await)
        }
        result => result,
    }
}

async fn disassociate(ec2: &dyn InterfaceApi, association: &str) -> Result<(), CloudError> {
    ignore_not_found(ec2.disassociate(association, &token(&["disassociate", association])).await)
}

#[cfg(test)]
mod tests {
    use mockall::Sequence;

    use super::*;
    use crate::ec2::MockInterfaceApi;

    #[tokio::test]
    async fn a_branch_that_is_in_use_is_disassociated_first() {
        let (mut ec2, mut order) = (MockInterfaceApi::new(), Sequence::new());
        let failure = |code| Err(CloudError::new("DeleteNetworkInterface", code, ""));
        ec2.expect_delete().once().in_sequence(&mut order).return_const(failure("InvalidNetworkInterface.InUse"));
        ec2.expect_association_of().once().in_sequence(&mut order).return_const(Ok(Some("trunk-assoc-1".to_owned())));
        ec2.expect_disassociate()
            .withf(|id, _| id == "trunk-assoc-1")
            .once()
            .in_sequence(&mut order)
            .return_const(Ok(()));
        ec2.expect_delete().once().in_sequence(&mut order).return_const(failure("InvalidNetworkInterfaceID.NotFound"));
        assert_eq!(delete_branch(&ec2, &"eni-1".parse().unwrap(), None).await, Ok(()));
    }
}
