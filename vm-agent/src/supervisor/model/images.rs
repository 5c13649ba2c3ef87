//! Finding the images of a container and of its image volumes, with a kubelet's back-off.

use std::sync::Arc;

use vm_agent_proto::v1::volume::Source;
use vm_agent_proto::v1::{self, Container, PodSpec};

use super::messages::{Effect, Image, Images};
use super::pod::{FAILURE_SHOWN, PodModel, next_back_off};
use super::progress::ImageState;
use crate::image::LocalImage;
use crate::state::record::Cause;
use crate::time::{Nanos, jittered};

impl PodModel {
    /// `None` until all are there.
    pub(super) fn advance_images(&mut self, container: &Container) -> Option<Images> {
        let spec = self.spec.clone();
        let root = self.advance_image(&container.name, container.image.clone().unwrap_or_default());
        let volumes: Vec<_> = image_volumes(&spec, container)
            .map(|(name, image)| Some((name.to_owned(), self.advance_image(&volume_key(name), image.clone())?)))
            .collect();
        Some(Images { root: root?, volumes: volumes.into_iter().collect::<Option<_>>()? })
    }

    /// Why a container waits, if it is more than its turn.
    pub(super) fn waiting_cause(&self, container: &Container) -> Option<&Cause> {
        let of = |key: &str| self.work.get(key)?.preparation.waiting.as_ref();
        of(&container.name).or_else(|| image_volumes(&self.spec, container).find_map(|(name, _)| of(&volume_key(name))))
    }

    fn advance_image(&mut self, name: &str, request: v1::Image) -> Option<Arc<LocalImage>> {
        let preparation = &mut self.work(name).preparation;
        let same_reference = preparation.request.as_ref().is_some_and(|old| old.reference == request.reference);
        match &preparation.image {
            ImageState::Found(image) if same_reference => return Some(image.clone()),
            ImageState::Searching if same_reference => return None,
            // New credentials are tried at once.
            ImageState::Failed { at, cause } if preparation.request.as_ref() == Some(&request) => {
                let (at, cause, back_off) = (*at, cause.clone(), preparation.pull_back_off);
                if !self.reached(at + jittered(back_off, at)) {
                    self.announce_pull_back_off(name, &request.reference, at, &cause);
                    return None;
                }
            }
            _ => preparation.pull_back_off = 0,
        }
        let preparation = &mut self.work(name).preparation;
        (preparation.request, preparation.image) = (Some(request.clone()), ImageState::Searching);
        self.plan.effects.push(Effect::FindImage { user: name.to_owned(), request });
        None
    }

    fn announce_pull_back_off(&mut self, name: &str, reference: &str, failed_at: Nanos, cause: &Cause) {
        let shown = self.work(name).preparation.waiting.as_ref() == Some(cause);
        if shown && cause.reason == "ErrImagePull" && self.reached(failed_at + FAILURE_SHOWN) {
            let text = format!("Back-off pulling image {reference:?}");
            let message = format!("{text}: ErrImagePull: {}", cause.message);
            self.work(name).preparation.waiting = Some(Cause::new("ImagePullBackOff", message));
            self.note(name, "BackOff", text);
            self.warn(name, "Failed", "Error: ImagePullBackOff");
        }
    }

    /// The controller can then give the pod a larger disk, knowing that nothing runs twice.
    fn give_up_for_lack_of_disk(&mut self, cause: &Cause) {
        self.sandbox.unfitting_image_bytes = self.sandbox.unfitting_image_bytes.max(cause.image_bytes);
        if cause.image_bytes > 0 && !self.has_run() && self.stopping_by().is_none() {
            self.fail(false, Cause { reason: vm_agent_proto::IMAGE_TOO_LARGE.into(), ..cause.clone() }, self.now);
        }
    }

    pub(super) fn is_pulling(&self) -> bool {
        self.work.values().any(|work| matches!(work.preparation.image, ImageState::Searching))
    }

    pub(super) fn pulling(&mut self, name: &str, reference: &str) {
        self.note(name, "Pulling", format!("Pulling image {reference:?}"));
    }

    pub(super) fn image_found(&mut self, name: &str, request: &v1::Image, result: Result<Image, Cause>) {
        let (now, reference) = (self.now, &request.reference);
        let preparation = &mut self.work(name).preparation;
        if preparation.request.as_ref() != Some(request) {
            return;
        }
        let (image, event) = match result {
            Ok(Image::Unneeded) => {
                (Arc::new(LocalImage { reference: reference.clone(), ..LocalImage::default() }), None)
            }
            Ok(Image::Present(image)) => {
                (image, Some(format!("Container image {reference:?} already present on machine")))
            }
            Ok(Image::Pulled(image, took)) => {
                let took = format!("{:?}", std::time::Duration::from_millis(took.as_millis() as u64));
                let size = format!("Image size: {} bytes.", image.size);
                (
                    image,
                    Some(format!(
                        "Successfully pulled image {reference:?} in {took} ({took} including waiting). {size}"
                    )),
                )
            }
            Err(cause) => {
                preparation.pull_back_off = next_back_off(preparation.pull_back_off);
                preparation.image = ImageState::Failed { at: now, cause: cause.clone() };
                (preparation.waiting, preparation.waits_for_image) = (Some(cause.clone()), true);
                self.give_up_for_lack_of_disk(&cause);
                match cause.reason.as_str() {
                    "InvalidImageName" => self.warn(name, "InspectFailed", cause.message),
                    "ErrImageNeverPull" => self.warn(name, &cause.reason, cause.message),
                    _ => self.warn(name, "Failed", format!("Failed to pull image {reference:?}: {}", cause.message)),
                }
                return self.warn(name, "Failed", format!("Error: {}", cause.reason));
            }
        };
        preparation.image = ImageState::Found(image);
        if std::mem::take(&mut preparation.waits_for_image) {
            preparation.waiting = None;
        }
        if let Some(message) = event {
            self.note(name, "Pulled", message);
        }
    }
}

fn image_volumes<'a>(spec: &'a PodSpec, container: &Container) -> impl Iterator<Item = (&'a str, &'a v1::Image)> {
    let mounted = spec.volumes.iter().filter(|volume| container.mounts.iter().any(|mount| mount.volume == volume.name));
    mounted.filter_map(|volume| match &volume.source {
        Some(Source::Image(image)) => Some((volume.name.as_str(), image)),
        _ => None,
    })
}

/// No container can have this name.
fn volume_key(name: &str) -> String {
    format!("volume/{name}")
}
