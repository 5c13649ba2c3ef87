use aws_config::SdkConfig;
use aws_sdk_ec2::Client;
use aws_sdk_ec2::operation::RequestId;
use base64::prelude::*;
use testkit::ec2::{Fault, Simulator, account, sdk_config_for};
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

async fn serve(simulator: &Simulator) -> (SdkConfig, impl Drop + use<>) {
    let (listener, address) = loopback().await;
    (sdk_config_for(address), AbortOnDropHandle::new(tokio::spawn(simulator.serve(listener))))
}

#[tokio::test]
async fn the_sdk_repeats_a_launch_whose_reply_was_lost_and_gets_the_same_instances() {
    let simulator = Simulator::default();
    let (config, _server) = serve(&simulator).await;
    for (round, client) in [(1, Client::new(&config)), (2, simulator.client())] {
        simulator.inject(Fault::lost_reply().times(1));

        assert_eq!(ids(launch(&client, 3)).await.len(), 3);

        assert_eq!(simulator.call_count("RunInstances"), 2 * round as u64);
        assert_eq!(simulator.snapshot().live_instances().count(), 3 * round);
    }
}

#[tokio::test]
async fn an_error_carries_its_code_and_a_request_id() {
    let (config, _server) = serve(&Simulator::default()).await;
    let error = Client::new(&config).describe_subnets().subnet_ids("subnet-01234567").send().await.unwrap_err();
    assert!(error.request_id().is_some());
    assert_eq!(code(Err::<(), _>(error)), "InvalidSubnetID.NotFound");
}

#[tokio::test]
async fn sts_and_ecr_answer_on_the_same_endpoint() {
    let simulator = Simulator::default();
    let (over_http, _server) = serve(&simulator).await;
    for config in [over_http, simulator.sdk_config()] {
        let identity = || aws_sdk_sts::Client::new(&config).get_caller_identity().send();
        let login = || aws_sdk_ecr::Client::new(&config).get_authorization_token().send();

        assert_eq!(identity().await.unwrap().account(), Some(account::ID));
        let data = login().await.unwrap().authorization_data()[0].clone();
        let token = BASE64_STANDARD.decode(data.authorization_token().unwrap()).unwrap();
        assert_eq!(token, format!("AWS:{}", testkit::registry::ECR_PASSWORD).as_bytes());
        assert!(data.expires_at().unwrap().secs() > simulator.now().as_second());

        simulator.inject(Fault::error("AccessDenied").times(2));
        assert_eq!([code(identity().await), code(login().await)], ["AccessDenied"; 2]);
    }
}
