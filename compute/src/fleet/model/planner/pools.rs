//! Keeps a warm pool at its size.

use super::ranking::Load;
use super::state::{Planner, Supply, within};
use super::types::{Stage, Step, Unclaimed};
use crate::class::Pool;

impl Planner<'_> {
    pub fn keep_pool(&mut self, pool: &Pool) {
        let has_images = |unclaimed: &Unclaimed| pool.spec.images.iter().all(|image| unclaimed.images.contains(image));
        let is_done = |member: &Supply| member.stage == Stage::Ready && member.unclaimed.is_some_and(has_images);
        let mut members: Vec<_> =
            self.supply.extract_if(.., |it| pool.requirements.accepts(it.spec_hash, it.offering)).collect();
        members.sort_by_key(|member| match member.stage {
            Stage::Stopped => 0,
            _ if is_done(member) => 0,
            Stage::Ready | Stage::Preparing | Stage::Stopping => 1,
            Stage::Adopting | Stage::Starting | Stage::Booting => 2,
            Stage::Unreachable => 3,
        });
        let (mut off, mut on): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|member| matches!(member.stage, Stage::Stopping | Stage::Stopped));
        let size = (pool.spec.running + pool.spec.stopped) as usize;
        self.supply.extend(off.drain(off.len().min(pool.spec.stopped as usize)..));
        self.supply.extend(on.drain(on.len().min(size - off.len())..));

        for (index, member) in on.iter().enumerate().filter(|(_, member)| member.stage == Stage::Ready) {
            match member.unclaimed {
                Some(unclaimed) if !has_images(unclaimed) => {
                    self.plan.steps.push(Step::Prepare(unclaimed.id.clone(), pool.spec.images.clone()));
                }
                Some(unclaimed) if index >= pool.spec.running as usize => {
                    self.plan.steps.push(Step::Stop(unclaimed.id.clone()))
                }
                _ => {}
            }
        }

        // Old members go one at a time, and only from a pool that is whole and can be made whole again.
        let is_whole = on.len() == pool.spec.running as usize
            && off.len() == pool.spec.stopped as usize
            && on.iter().all(is_done)
            && off.iter().all(|member| member.stage == Stage::Stopped);
        let mut members = [on, off].concat();
        let has_old_image =
            |it: &Unclaimed| it.image.as_ref().is_some_and(|id| *id != pool.requirements.launch_spec.image);
        let is_old = |member: &Supply| {
            member.unclaimed.is_some_and(|it| it.expires_at(pool) <= self.snapshot.now || has_old_image(it))
        };
        if is_whole
            && let Some(index) = members.iter().position(is_old)
            && self.launchable(&pool.requirements, 1).0 == 1
            && let Some(unclaimed) = members.remove(index).unclaimed
        {
            self.terminate(unclaimed, "it is older than warmPool.maxAge, or than its class's image");
        }
        self.refill(pool, &members, (size - members.len()) as u32);
    }

    fn refill(&mut self, pool: &Pool, members: &[Supply], missing: u32) {
        if missing == 0 {
            return;
        }
        let class = &pool.requirements.launch_spec.owner.class;
        let (wanted, held_back) = self.launchable(&pool.requirements, missing);
        let rooms = self.snapshot.class_headroom.get(class.as_str()).into_iter().chain([&self.snapshot.headroom]);
        let allowed = rooms.fold(wanted, |count, room| within(count, room.now.min(room.soon)));
        let mut load = Load::new();
        for member in members {
            *load.entry(member.offering.subnet.clone()).or_default() += 1;
        }
        if let Some(problem) =
            self.place(&pool.requirements, allowed, Some(load)).1.map(|event| event.cause).or(held_back)
        {
            self.plan.problems.entry(class.clone()).or_insert(problem);
        }
    }
}
