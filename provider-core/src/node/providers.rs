//! One operation on all the providers of a node.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use super::error::{ProviderErrors, ResourceError};
use super::managed::ManagedNode;
use super::metrics::OperationMetrics;
use super::pods::RequestingPods;
use super::provider::{Reconciled, ResourceProvider};
use crate::PodUid;

#[derive(Clone, Default)]
pub(super) struct Providers {
    pub(super) list: Vec<Arc<dyn ResourceProvider>>,
    pub(super) metrics: OperationMetrics,
}

impl Providers {
    pub(super) fn resources(&self) -> Vec<&'static str> {
        self.list.iter().map(|provider| provider.resource()).collect()
    }

    /// All or nothing: after a failure, those before it are undone, last first.
    pub(super) async fn initialise(&self, node: &ManagedNode) -> Result<(), ProviderErrors> {
        for (done, provider) in self.list.iter().enumerate() {
            if let Err(error) = self.metrics.measure(provider.resource(), "initialise", provider.initialise(node)).await
            {
                let earlier = Self { list: self.list[..done].to_vec(), metrics: self.metrics.clone() };
                let mut failures = earlier.deinitialise(node).await.err().unwrap_or_default();
                failures.0.insert(0, (provider.resource(), error));
                return Err(failures);
            }
        }
        Ok(())
    }

    pub(super) async fn update(&self, node: &ManagedNode) -> Result<(), ProviderErrors> {
        let calls = self.list.iter().map(|it| (it.resource(), it.update(node))).collect();
        self.all("update", calls).await.map(drop)
    }

    pub(super) async fn deinitialise(&self, node: &ManagedNode) -> Result<(), ProviderErrors> {
        let calls = self.list.iter().rev().map(|it| (it.resource(), it.deinitialise(node))).collect();
        self.all("deinitialise", calls).await.map(drop)
    }

    /// Returns the worst result.
    pub(super) async fn reconcile(&self, node: &ManagedNode) -> Result<Reconciled, ProviderErrors> {
        let calls = self.list.iter().map(|it| (it.resource(), it.reconcile(node))).collect();
        Ok(self.all("reconcile", calls).await?.into_iter().max().unwrap_or(Reconciled::Clean))
    }

    pub(super) async fn allocate(&self, node: &ManagedNode, pod: &Pod) -> Result<(), ProviderErrors> {
        let asked = self.list.iter().map(|it| (it, RequestingPods::requested(pod, it.resource())));
        let asked = asked.filter(|(_, count)| *count > 0);
        let calls = asked.map(|(it, count)| (it.resource(), it.allocate(node, pod, count))).collect();
        match self.all("allocate", calls).await {
            Err(failures) if failures.0.iter().any(|(_, error)| !matches!(error, ResourceError::Full)) => Err(failures),
            _ => Ok(()),
        }
    }

    pub(super) async fn release(&self, node: &ManagedNode, pod: &PodUid) -> Result<(), ProviderErrors> {
        let calls = self.list.iter().map(|it| (it.resource(), it.release(node, pod))).collect();
        self.all("release", calls).await.map(drop)
    }

    /// Makes the calls in turn, whatever fails.
    async fn all<T>(
        &self,
        operation: &'static str,
        calls: Vec<(&'static str, impl Future<Output = Result<T, ResourceError>>)>,
    ) -> Result<Vec<T>, ProviderErrors> {
        let (mut results, mut failures) = (Vec::new(), Vec::new());
        for (resource, call) in calls {
            match self.metrics.measure(resource, operation, call).await {
                Ok(result) => results.push(result),
                Err(error) => failures.push((resource, error)),
            }
        }
        if failures.is_empty() { Ok(results) } else { Err(ProviderErrors(failures)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::{InstanceDetails, MockResourceProvider, Subnet};

    fn node() -> ManagedNode {
        let subnet = Subnet::new("subnet-1".parse().unwrap(), None, None);
        ManagedNode::new("n", InstanceDetails::new("i-1".parse().unwrap(), "m5.large", subnet.id.clone()), Some(subnet))
    }

    fn mocks<const N: usize>(names: [&'static str; N]) -> [MockResourceProvider; N] {
        names.map(|name| {
            let mut mock = MockResourceProvider::new();
            mock.expect_resource().return_const(name);
            mock
        })
    }

    fn providers<const N: usize>(mocks: [MockResourceProvider; N]) -> Providers {
        Providers { list: mocks.map(|mock| Arc::new(mock) as _).into(), ..Providers::default() }
    }

    #[tokio::test]
    async fn the_first_provider_is_undone_when_the_second_fails() {
        let [mut first, mut second, untouched] = mocks(["a", "b", "c"]);
        first.expect_initialise().once().returning(|_| Ok(()));
        first.expect_deinitialise().once().returning(|_| Ok(()));
        second.expect_initialise().once().returning(|_| Err(ResourceError::other("no room")));
        let failures = providers([first, second, untouched]).initialise(&node()).await.unwrap_err();
        assert_eq!(failures.to_string(), "b: no room");
    }

    #[tokio::test]
    async fn update_and_delete_try_every_provider_and_report_all_errors() {
        let mut all = mocks(["a", "b"]);
        for mock in &mut all {
            mock.expect_update().once().returning(|_| Err(ResourceError::other("stale")));
            mock.expect_deinitialise().once().returning(|_| Err(ResourceError::other("busy")));
        }
        let providers = providers(all);
        assert_eq!(providers.update(&node()).await.unwrap_err().to_string(), "a: stale; b: stale");
        assert_eq!(providers.deinitialise(&node()).await.unwrap_err().to_string(), "b: busy; a: busy");
    }
}
