//! `compute`'s EC2 client and log archive against moto, an AWS stand-in that was written elsewhere.

use std::env;

use anyhow::{Context, Result, ensure};
use compute::archive::{ArchiveSettings, LogArchive};
use compute::class::RootVolume;
use compute::ec2::{Ec2, InstanceFilter, InstanceState, LaunchRequest, SdkEc2};
use provider_core::cloud::ErrorClass;
use provider_core::{PodUid, VolumeId};
use testkit::ec2::account;

use crate::moto_server::start_moto;

/// Holds the archive's location in the process that uses it.
const ARCHIVE_VARIABLE: &str = "SOLOPOD_TEST_ARCHIVE";

#[tokio::test]
#[ignore = "run by make test-interop"]
async fn the_client_launches_describes_tags_attaches_stops_starts_and_terminates() -> Result<()> {
    let home = tempfile::tempdir()?;
    let (_moto, address) = start_moto(home.path()).await?;

    let client = aws_sdk_ec2::Client::new(&testkit::ec2::sdk_config_for(address));
    let subnet = client.describe_subnets().send().await?.subnets()[0].subnet_id().context("no subnet")?.parse()?;
    let images = client.describe_images().owners("amazon").send().await?;
    let image = images.images()[0].image_id().context("no image")?.parse()?;
    let ec2 = SdkEc2::new(&client);

    let types = ec2.describe_instance_types(None).await?.items;
    let size =
        |name| types.iter().find(|it| it.name == name).map(|it| (it.vcpus, it.memory_mib, it.gpus, &*it.gpu_maker));
    assert_eq!([size("m5.large"), size("g5.xlarge")], [Some((2, 8192, 0, "")), Some((4, 16384, 1, "nvidia"))]);
    assert!(ec2.describe_subnets(std::slice::from_ref(&subnet)).await?[0].1.starts_with("us-east-1"));

    let mut volume = RootVolume::default();
    volume.size_gib = Some(40);
    let device = ec2.describe_image_volumes(&image).await?.root_device;
    let mut request = LaunchRequest::new("token".into(), image, "m5.large".into(), subnet);
    (request.root_volume, request.user_data) = (Some((device, volume)), "#!/bin/sh\n".into());
    request.tags.insert("solopod.io/cluster".into(), "test".into());
    let launched = ec2.run_instances(&request).await?.remove(0);
    assert!(launched.ip.is_some() && launched.interface.is_some());
    let ids = [launched.id.clone()];
    let by_id = InstanceFilter::Ids(ids.to_vec());
    let describe = async || anyhow::Ok(ec2.describe_instances(&by_id, None).await?.items.remove(0));

    let by_tag = InstanceFilter::Tagged { key: "solopod.io/cluster".into(), value: "test".into() };
    let mut resources = ec2.describe_instances(&by_tag, None).await?.items.remove(0).volumes;
    assert_eq!(resources.len(), 1);
    resources.push(launched.id.to_string());
    ec2.create_tags(&resources, &[("pod".into(), "a&b <c>".into())].into()).await?;
    assert_eq!(describe().await?.tags["pod"], "a&b <c>");

    let zone = ec2.describe_subnets(&[request.subnet.clone()]).await?.remove(0).1;
    let created = client.create_volume().availability_zone(&zone).size(1).encrypted(true).send().await?;
    let id: VolumeId = created.volume_id().context("no volume")?.parse()?;
    let (asked, unknown) = (&[id.clone(), "vol-0123456789abcdef0".parse()?], "vol-0123456789abcdef0".parse()?);
    let found = ec2.describe_volumes(asked).await?;
    assert_eq!(found.len(), 1);
    assert_eq!(
        (&found[0].zone, found[0].is_encrypted, found[0].has_snapshot, &found[0].attachment),
        (&zone, true, false, &None)
    );
    ec2.attach_volume(&id, &launched.id, "/dev/xvdaa").await?;
    let attachment = ec2.describe_volumes(asked).await?.remove(0).attachment.context("not attached")?;
    assert_eq!((attachment.instance, attachment.is_attached), (Some(launched.id.clone()), true));
    assert_eq!(describe().await?.kept_volumes, std::slice::from_ref(&id));
    ec2.detach_volume(&id, &launched.id).await?;
    assert_eq!(ec2.describe_volumes(asked).await?[0].attachment, None);
    let refusal = ec2.attach_volume(&unknown, &launched.id, "/dev/xvdaa").await;
    assert_eq!(refusal.err().map(|error| error.class), Some(ErrorClass::NotFound));

    ec2.stop_instances(&ids).await?;
    assert_eq!(describe().await?.state, InstanceState::Stopped);
    ec2.start_instances(&ids).await?;
    assert_eq!(describe().await?.state, InstanceState::Running);
    ec2.terminate_instances(&ids).await?;
    assert_eq!(describe().await?.state, InstanceState::Terminated);
    let ended = ec2.describe_instances(&InstanceFilter::Ended(by_tag.clone().into()), None).await?.items.remove(0);
    assert_eq!((&ended.id, ended.zone.as_ref()), (&launched.id, Some(&zone)));
    assert_eq!(ec2.describe_instances(&by_tag, None).await?.items, []);
    let unknown = ec2.terminate_instances(&["i-0123456789abcdef0".parse()?]).await;
    assert_eq!(unknown.err().map(|error| error.class), Some(ErrorClass::NotFound));
    Ok(())
}

/// The archive takes its endpoint and credentials from the environment, so this test runs itself again to prune.
#[tokio::test]
#[ignore = "run by make test-interop"]
async fn the_log_archive_prunes_only_below_its_prefix_in_s3() -> Result<()> {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    if let Ok(location) = env::var(ARCHIVE_VARIABLE) {
        let mut settings = ArchiveSettings::default();
        settings.s3 = Some(location);
        let alive: PodUid = "alive".parse()?;
        LogArchive::open(&settings, Some(account::REGION))?.prune("ours", || [alive].into()).await?;
        return Ok(());
    }

    let home = tempfile::tempdir()?;
    let (_moto, address) = start_moto(home.path()).await?;
    let (web, endpoint) = (reqwest::Client::builder().no_proxy().build()?, format!("http://{address}"));
    let objects = [
        ("team~a/logs/v1/ours/gone/main/latest", false),
        ("team~a/logs/v1/ours/gone/main/previous", false),
        ("team~a/logs/v1/ours/alive/main/latest", true),
        ("team~a/logs/v1/ours-too/gone/main/latest", true),
        ("v1/ours/gone/main/latest", true),
    ];
    web.put(format!("{endpoint}/archive")).body("").send().await?.error_for_status()?;
    for (key, _) in objects {
        web.put(format!("{endpoint}/archive/{key}")).body("log").send().await?.error_for_status()?;
    }

    let output = tokio::process::Command::new(env::current_exe()?)
        .args(["--ignored", "--exact", "moto::the_log_archive_prunes_only_below_its_prefix_in_s3"])
        .env_clear()
        .env(ARCHIVE_VARIABLE, "s3://archive/team~a/logs/")
        .env("AWS_ENDPOINT_URL", &endpoint)
        .env("AWS_ALLOW_HTTP", "true")
        .env("AWS_ACCESS_KEY_ID", account::ACCESS_KEY_ID)
        .env("AWS_SECRET_ACCESS_KEY", account::SECRET_ACCESS_KEY)
        // Given keys, the store asks no metadata service. It has no switch for that, so even a mistake stays on moto.
        .env("AWS_METADATA_ENDPOINT", &endpoint)
        .kill_on_drop(true)
        .output()
        .await?;
    ensure!(output.status.success(), "{output:?}");

    let listing = web.get(format!("{endpoint}/archive?list-type=2")).send().await?.error_for_status()?.text().await?;
    for (key, stays) in objects {
        assert_eq!(listing.contains(&format!("<Key>{key}</Key>")), stays, "{key} in {listing}");
    }
    Ok(())
}
