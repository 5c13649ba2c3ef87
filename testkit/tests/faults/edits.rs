//! What operators and their tools change by hand.

use std::sync::Arc;
use std::time::Duration;

use aws_sdk_ec2::types::Tag;
use compute::tags;
use testkit::ec2::{Tags, account};

use crate::world::World;

pub fn edit_settings(world: &World) {
    let (mut settings, number) = (world.settings.lock(), world.dice.number(0..3));
    match world.dice.number(0..3) {
        0 => settings.cluster = format!("renamed-{number}"),
        1 => settings.release = Some(format!("renamed-{number}")),
        _ => settings.agent.port = 9440 + number as u16,
    }
    world
        .journal
        .note("user", format_args!("sets {}, {:?}, {}", settings.cluster, settings.release, settings.agent.port));
}

/// Changes or removes one of Solopod's tags on one of its instances or hosts.
pub fn edit_tag(world: &Arc<World>) {
    let (all, dice) = (world.ec2.snapshot(), &world.dice);
    let instances = all.live_instances().filter(|it| !it.seeded).map(|it| (&it.id, &it.tags));
    let ours =
        instances.chain(all.hosts.values().map(|it| (&it.id, &it.tags))).filter(|(id, _)| !all.foreign.contains(*id));
    let own_key = |tags: &Tags| dice.pick(tags.keys().filter(|key| key.starts_with("solopod.io/"))).cloned();
    let Some((id, Some(key))) = dice.pick(ours).map(|(id, tags)| (id.clone(), own_key(tags))) else { return };
    let key = if dice.chance(0.3) { tags::CLUSTER.to_owned() } else { key };
    let value = dice.one_of([None, Some("2"), Some("edited")]);
    world.journal.note("user", format_args!("sets {key} of {id} to {value:?}"));
    let (client, tag) = (world.ec2.client(), Tag::builder().key(key).set_value(value.map(String::from)).build());
    tokio::spawn(async move {
        match value {
            Some(_) => drop(client.create_tags().resources(id).tags(tag).send().await),
            None => drop(client.delete_tags().resources(id).tags(tag).send().await),
        }
    });
}

/// Adds a group to the interface of an instance, or to a branch.
pub fn edit_groups(world: &Arc<World>) {
    let all = world.ec2.snapshot();
    let ours =
        all.interfaces.values().filter(|it| it.tags.contains_key(tags::VERSION) && !all.foreign.contains(&it.id));
    let Some(interface) = world.dice.pick(ours) else { return };
    world.journal.note("user", format_args!("adds a group to {}", interface.id));
    let edit = world.ec2.client().modify_network_interface_attribute().network_interface_id(&interface.id);
    tokio::spawn(edit.set_groups(Some(interface.groups.clone())).groups(account::GROUP_AGENT).send());
}

/// Has IAM refuse one action, or all that concerns one instance, type or subnet.
pub fn deny(world: &Arc<World>, length: Duration) {
    let dice = &world.dice;
    let actions = [
        "RunInstances",
        "TerminateInstances",
        "DescribeInstances",
        "CreateTags",
        "StartInstances",
        "AttachVolume",
        "DetachVolume",
        "ModifyNetworkInterfaceAttribute",
    ];
    let instance = dice.pick(world.machines.find(|_| true)).unwrap_or_default();
    let (is_action, resource) =
        (dice.chance(0.5), dice.one_of([&instance, &instance, "t3.small", account::SUBNETS[0]]));
    let denied = if is_action { dice.one_of(actions) } else { resource }.to_owned();
    world.journal.note("user", format_args!("denies {denied}"));
    let switch = move |world: &Arc<World>, is_on| {
        world.ec2.configure(|settings| {
            let all = if is_action { &mut settings.denied_actions } else { &mut settings.denied_resources };
            if is_on {
                all.insert(denied.clone())
            } else {
                all.remove(&denied)
            };
        });
    };
    switch(world, true);
    world.after(length, move |world| switch(world, false));
}
