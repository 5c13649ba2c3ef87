//! A unit test against the mock EC2: a pod's instance is launched despite throttling, adopted after a restart, and
//! terminated.
//!
//! ```sh
//! cargo run --example mock_ec2 --features mock
//! ```

use compute::ec2::{InstanceState, MockEc2};
use compute::fleet::MockAccount;
use provider_core::cloud::CloudError;
use provider_core::{BoxError, ComputeManager, PodUid, Presence, Progress};

/// In a crate of your own this is a `#[tokio::test]`, with the feature `mock` on `compute` in `[dev-dependencies]`.
#[tokio::main(flavor = "current_thread", start_paused = true)]
pub(crate) async fn main() -> Result<(), BoxError> {
    let (account, mut ec2) = (MockAccount::default(), MockEc2::new());
    ec2.expect_run_instances().once().returning(|_| Err(CloudError::new("RunInstances", "RequestLimitExceeded", "")));
    let (fleet, pod) = (account.start_fleet(ec2)?, account.create_pod("job"));
    let instance = fleet.obtain(pod.clone(), Progress::default()).await?;
    account.record(&pod, &instance.id);

    drop(fleet);
    let fleet = account.start_fleet(MockEc2::new())?;
    assert_eq!(fleet.find(pod.clone(), &instance.id, false).await?, Presence::Running(instance.clone()));

    fleet.release(&PodUid::of(&pod)?, &instance.id).await?;
    assert_eq!(account.instances().iter().map(|it| it.state).collect::<Vec<_>>(), [InstanceState::Terminated]);
    println!("{} was launched, adopted and terminated", instance.id);
    Ok(())
}
