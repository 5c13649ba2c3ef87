//! The SDK's listings.

use eni::ec2::{InterfaceApi, SdkEc2};
use eni::permissions::DryRunChecks;
use provider_core::cloud::Gate;
use provider_core::{CheckStatus, InstanceId};
use testkit::ec2::{InstanceSeed, Simulator, account};

#[tokio::test]
async fn a_full_batch_fits_in_one_call_and_leaves_out_what_has_ended() {
    let simulator = Simulator::default();
    let ids: Vec<_> = (0..200).map(|_| simulator.add_instance(InstanceSeed::new("m5.large")).unwrap().id).collect();
    simulator.kill(&ids[0]).unwrap();
    let ec2 = SdkEc2::new(&simulator.client(), Gate::default());
    let typed: Vec<InstanceId> = ids.iter().map(|id| id.parse().unwrap()).collect();
    assert_eq!(ec2.instances(&typed).await.unwrap().len(), 199);
    assert_eq!(simulator.call_count("DescribeInstances"), 1);
    assert_eq!(ec2.interfaces_tagged("a", &ids).await.unwrap(), []);
}

#[tokio::test]
async fn the_dry_run_of_a_listing_asks_for_one_page() {
    let simulator = Simulator::default();
    let results =
        DryRunChecks::new(&simulator.client(), "test").interfaces(&account::SUBNETS[0].parse().unwrap()).await;
    assert_eq!(results[0].verdict, CheckStatus::Passed);
    assert!(simulator.calls()[0].params.contains_key("MaxResults"));
}
