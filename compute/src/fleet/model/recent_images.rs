//! The images that each class's pods have used last, which its pool's members fetch ahead.

use std::collections::BTreeMap;

use image_reference::Reference;
use provider_core::InstanceId;

use super::effects::Effect;
use super::state::Model;

const MOST: usize = 20;

/// By class, the latest first, and one for each repository.
pub type RecentImages = BTreeMap<String, Vec<Reference>>;

impl Model {
    /// Each is named by its digest.
    pub fn images_used(&mut self, id: &InstanceId, images: Vec<Reference>) {
        self.recent_images.retain(|class, _| self.catalog.classes.contains_key(class));
        let Some(class) = self.instances.get(id).map(|instance| instance.owner.class.clone()) else { return };
        let before = self.recent_images_of(&class);
        let recent = self.recent_images.entry(class.clone()).or_default();
        for image in images.into_iter().rev() {
            recent.retain(|old| !old.is_same_repository(&image));
            recent.insert(0, image);
        }
        recent.truncate(MOST);
        let is_news = self.recent_images_of(&class).iter().any(|image| !before.contains(image));
        self.effects.extend(is_news.then_some(Effect::WakePools));
    }

    pub fn recent_images_of(&self, class: &str) -> Vec<String> {
        let pool = self.catalog.pools().find(|pool| pool.requirements.class() == class && pool.spec.running > 0);
        let recent = self.recent_images.get(class).into_iter().flatten();
        recent.take(pool.map_or(0, |pool| pool.spec.recent_images as usize)).map(ToString::to_string).collect()
    }
}
