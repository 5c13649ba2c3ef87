//! An EC2 client that a deposed leader cannot use.

use aws_config::SdkConfig;
use aws_sdk_ec2::config::interceptors::BeforeTransmitInterceptorContextRef;
use aws_sdk_ec2::config::{Builder, ConfigBag, Intercept, RuntimeComponents};
use provider_core::BoxError;
use provider_core::leader::Fence;

/// A client whose every request fails once `fence` is no longer held.
pub fn fenced_client(aws: &SdkConfig, fence: Fence) -> aws_sdk_ec2::Client {
    aws_sdk_ec2::Client::from_conf(Builder::from(aws).interceptor(Fenced(fence)).build())
}

#[derive(Debug)]
struct Fenced(Fence);

impl Intercept for Fenced {
    fn name(&self) -> &'static str {
        "Fenced"
    }

    fn read_before_transmit(
        &self,
        _: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        if self.0.is_held() { Ok(()) } else { Err("this replica no longer leads".into()) }
    }
}
