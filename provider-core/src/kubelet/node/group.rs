//! Which Nodes a group should have. Pure.
//!
//! It copies nothing of the scheduler's rules between pods. While a pod that selects the group is unschedulable, each zone
//! that it may go to has an empty Node, which satisfies any anti-affinity and any host port.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Node;

use super::capacity;
use super::demand::{Needs, Queue, Summary};
use super::member::{HOSTNAME_LABEL, Labels, Member, OS_LABEL, fixed_labels, mac_taint};
use crate::kubelet::resources::{Amounts, IDLE_CPUS, amount, amounts, least};
use crate::pod::Cause;
use crate::types::node_name::numbered;
use crate::{NodeTopology, OperatingSystem, VirtualNode, node_group};

/// For each Node that is in use, a zone gets this many more at a time. So Nodes multiply only while they are taken.
const GROWTH: usize = 3;

pub(super) struct Situation<'a> {
    pub group: &'a VirtualNode,
    pub all_groups: &'a [VirtualNode],
    pub topology: Option<&'a NodeTopology>,
    pub found: &'a BTreeMap<String, Node>,
    pub demand: Option<&'a Summary>,
    /// The UIDs of pods that an empty Node has not helped.
    pub passed_over: &'a BTreeSet<String>,
    pub max_nodes: usize,
    /// False for a moment after Nodes have grown, since that may be all that the pods wait for.
    pub may_add: bool,
    pub may_shrink: bool,
    /// Rises every few seconds.
    pub turn: usize,
}

#[derive(Default)]
pub(super) struct GroupPlan {
    pub members: Vec<(Member, Amounts)>,
    /// One for each queue.
    pub answers: Vec<Answer>,
    /// Some pod fits on no Node until the Nodes have grown.
    pub is_short: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    Served,
    /// The pods are for a Mac, and lack the toleration of its taint.
    NeedsToleration,
    Refused(Cause),
}

pub(super) fn plan(situation: &Situation) -> GroupPlan {
    let (mut members, mut plan, mut served) = (situation.members(), GroupPlan::default(), Vec::new());
    let queues = situation.demand.map_or(&[][..], |demand| &demand.queues);
    for queue in queues {
        let answer = match situation.fresh_members(&queue.needs, &members) {
            Err(answer) => answer,
            Ok(fresh) => {
                served.push(queue);
                let mut suitable = members.iter().filter(|member| member.suits(&queue.needs)).peekable();
                let is_short = suitable.peek().is_some() && !suitable.any(|member| member.has_room_for(&queue.needs));
                let is_capped = !capacity::fits_under_cap(situation.group, &members, &queue.needs);
                plan.is_short |= is_short && !is_capped;
                situation.keep_empty_nodes(queue, fresh, &mut members, situation.may_add && !is_short && !is_capped)
            }
        };
        plan.answers.push(answer);
    }
    situation.keep_selected_labels_in_every_zone(&mut members);
    let may_shrink = situation.may_shrink && situation.demand.is_some();
    let sizes = capacity::allocatable(situation, &members, &served, may_shrink);
    plan.members = members.into_iter().zip(sizes).collect();
    plan
}

impl Situation<'_> {
    fn zones(&self) -> Vec<Option<&str>> {
        let zones: Vec<_> = self.topology.iter().flat_map(|it| &it.zones).map(|zone| Some(zone.as_str())).collect();
        if zones.is_empty() { vec![None] } else { zones }
    }

    /// One for each zone, those that exist, and those that pods are bound to.
    fn members(&self) -> Vec<Member> {
        let (group, zones) = (self.group, self.zones());
        let others = zones.iter().skip(1).map(|zone| numbered(&group.name, *zone, 0));
        let lasting: BTreeSet<_> = others.chain([group.name.clone()]).collect();
        let is_member = |name: &&String| node_group(name) == group.name;
        let mut names: BTreeSet<_> = self.found.keys().filter(is_member).collect();
        if !group.is_draining {
            names.extend(&lasting);
        }
        let used = self.demand.iter().flat_map(|demand| &demand.by_node).filter(|(_, usage)| usage.all > 0);
        for name in used.map(|(name, _)| name).filter(is_member).filter(|name| **name != group.name) {
            if names.len() < self.max_nodes {
                names.insert(name);
            }
        }
        let member = |name: &String| {
            let mut member = Member::new(group, self.topology, name.clone());
            member.usage = self.demand.and_then(|demand| demand.by_node.get(name)).cloned().unwrap_or_default();
            member.is_extra = self.topology.is_some() && !lasting.contains(name);
            member.is_retired = group.is_draining || member.is_extra && !zones.contains(&member.zone.as_deref());
            self.found.get(name).into_iter().fold(member, Member::found)
        };
        names.into_iter().map(member).collect()
    }

    /// A new Node for each zone in which one would suit. There is none if only a Node that exists will do.
    fn fresh_members(&self, needs: &Needs, members: &[Member]) -> Result<Vec<Member>, Answer> {
        let group = self.group;
        let refuse = |why: String| Answer::Refused(Cause::new("NoVirtualNodeFits", format!("{}: {why}", group.name)));
        if group.is_draining {
            return Err(refuse("it has left the settings".into()));
        }
        let mut fresh: Vec<_> = self.zones().into_iter().map(|zone| self.fresh_member(needs, zone)).collect();
        let mismatch = fresh.iter().find_map(|member| needs.selection.mismatch(&member.name, &member.labels));
        fresh.retain(|member| member.is_selected_by(needs));
        let Some(example) = fresh.iter().chain(members).find(|member| member.is_selected_by(needs)) else {
            // Until the zones are known, a selector for one cannot be judged.
            let why = format!("the pod's selector or affinity does not match its {}", mismatch.unwrap_or_default());
            return if self.topology.is_none() { Ok(fresh) } else { Err(refuse(why)) };
        };
        match example.taints.iter().find(|taint| !needs.tolerates(taint)) {
            Some(taint) if *taint != mac_taint() => {
                return Err(refuse(format!("the pod does not tolerate {}", taint.key)));
            }
            Some(_) if self.is_for_mac(needs, example) => return Err(Answer::NeedsToleration),
            Some(_) => return Err(refuse(format!("it has Macs, and the pod does not select {OS_LABEL}: darwin"))),
            None => {}
        }
        let (usual, caps) = (least(IDLE_CPUS), amounts(&group.capacity));
        for (name, wanted) in &needs.requests {
            let largest = self.topology.and_then(|topology| topology.largest.get(name));
            if caps.get(name).is_some_and(|cap| wanted > cap) {
                return Err(refuse(format!("the pod requests more {name} than the setting nodes[].capacity allows")));
            } else if largest.is_some_and(|largest| *wanted > largest.millis()) {
                return Err(refuse(format!("the pod requests more {name} than any machine has")));
            } else if !usual.contains_key(name) && !caps.contains_key(name) {
                if members.iter().all(|member| amount(&member.allocatable, name) == 0) {
                    return Err(refuse(format!("it has no {name}")));
                }
                fresh.clear();
            }
        }
        Ok(fresh)
    }

    /// It has a value for each label by which the pod chooses its machine, unless the pod does without.
    fn fresh_member(&self, needs: &Needs, zone: Option<&str>) -> Member {
        let mut member = Member::new(self.group, self.topology, numbered(&self.group.name, zone, u32::MAX));
        member.is_extra = true;
        for (key, values) in self.topology.iter().flat_map(|topology| &topology.selectable_labels) {
            if needs.selection.names(key)
                && !member.is_selected_by(needs)
                && let Some(value) = values.iter().find(|value| needs.selection.allows(key, value))
            {
                member.labels.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        member
    }

    /// Whether the pod selects something that only the Mac has.
    fn is_for_mac(&self, needs: &Needs, mac: &Member) -> bool {
        let linux = self.all_groups.iter().filter(|group| group.os == OperatingSystem::Linux);
        let plain = VirtualNode { architecture: self.group.architecture, ..VirtualNode::new("") };
        let would_do = |other: &VirtualNode| {
            let mut labels = mac.labels.clone();
            labels.retain(|key, _| !self.group.labels.contains_key(key) && key != HOSTNAME_LABEL);
            labels.extend(fixed_labels(other, "").into_iter().chain(other.labels.clone()));
            needs.selection.mismatch("", &labels).is_none()
        };
        !needs.is_for_linux && !linux.chain([&plain]).any(would_do)
    }

    /// A spread constraint counts only the zones in which a Node matches the pod's selector.
    fn keep_selected_labels_in_every_zone(&self, members: &mut Vec<Member>) {
        let keys = || self.topology.iter().flat_map(|topology| topology.selectable_labels.keys());
        let selected =
            |it: &Member| Labels::from_iter(keys().filter_map(|key| Some((key.clone(), it.labels.get(key)?.clone()))));
        let used = members.iter().filter(|member| member.is_extra && member.usage.unfinished > 0).map(selected);
        for labels in BTreeSet::from_iter(used.filter(|labels| !labels.is_empty() && !self.group.is_draining)) {
            for zone in self.zones() {
                let alike = members.iter_mut().filter(|it| it.zone.as_deref() == zone && selected(it) == labels);
                match alike.max_by_key(|member| (member.usage.all, member.is_open())) {
                    Some(member) => member.is_reserved = true,
                    None => {
                        let fresh = Member::new(self.group, self.topology, numbered(&self.group.name, zone, u32::MAX));
                        self.add(&Member { labels: labels.clone(), is_extra: true, ..fresh }, 1, members);
                    }
                }
            }
        }
    }

    /// Adds Nodes like `fresh`, as far as there is room.
    fn add(&self, fresh: &Member, count: usize, members: &mut Vec<Member>) {
        let names = (1..).map(|number| numbered(&self.group.name, fresh.zone.as_deref(), number));
        let names = names.filter(|name| members.iter().all(|member| member.name != *name));
        for name in names.take(count.min(self.max_nodes.saturating_sub(members.len()))).collect::<Vec<_>>() {
            let mut labels = fresh.labels.clone();
            labels.extend(Member::new(self.group, self.topology, name.clone()).labels);
            members.push(Member { name, labels, is_reserved: true, ..fresh.clone() });
        }
    }

    fn keep_empty_nodes(&self, queue: &Queue, fresh: Vec<Member>, members: &mut Vec<Member>, may_add: bool) -> Answer {
        let pods = queue.pods.iter().filter(|pod| !pod.uid.as_ref().is_some_and(|uid| self.passed_over.contains(uid)));
        let (needs, share, mut is_at_limit) = (&queue.needs, pods.count().div_ceil(fresh.len().max(1)), false);
        for fresh in fresh.into_iter().filter(|_| self.topology.is_some()) {
            // If something taints each new Node, more would not help.
            let counts = |it: &Member| it.suits(needs) || it.is_extra && it.is_selected_by(needs);
            let in_zone = members.iter_mut().filter(|member| member.zone == fresh.zone && counts(member));
            let (empty, used): (Vec<_>, Vec<_>) = in_zone.partition(|member| member.usage.unfinished == 0);
            let count = if empty.is_empty() && may_add { share.min(1 + GROWTH * used.len()) } else { 0 };
            empty.into_iter().filter(|it| it.suits(needs)).take(share).for_each(|member| member.is_reserved = true);
            is_at_limit |= count > 0 && members.len() >= self.max_nodes;
            self.add(&fresh, count, members);
        }
        if !is_at_limit {
            return Answer::Served;
        }
        let (name, most) = (&self.group.name, self.max_nodes);
        let message = format!("{name} has the {most} Nodes that the setting kubelet.maxNodesPerGroup allows");
        Answer::Refused(Cause::new("NodeLimitReached", message))
    }
}
