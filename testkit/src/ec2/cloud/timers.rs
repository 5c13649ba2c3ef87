//! What is due to happen, and when.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::TokenKey;

/// Names a resource whose time in its present state is up.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Event {
    Instance(String),
    Interruption(String),
    Maintenance(String),
    /// Holds the interface's id.
    Attachment(String),
    /// Holds the volume's id.
    VolumeAttachment(String),
    EbsSnapshot(String),
    Host(String),
    Reveal(String),
    Token(TokenKey),
}

/// The due time, then the order of setting.
type Slot = (Instant, u64);

#[derive(Default)]
pub(super) struct Timers {
    queue: BTreeMap<Slot, Event>,
    slots: BTreeMap<Event, Slot>,
    count: u64,
}

impl Timers {
    pub fn set(&mut self, due: Instant, event: Event) {
        self.count += 1;
        if let Some(earlier) = self.slots.insert(event.clone(), (due, self.count)) {
            self.queue.remove(&earlier);
        }
        self.queue.insert((due, self.count), event);
    }

    pub fn is_set(&self, event: &Event) -> bool {
        self.slots.contains_key(event)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.queue.keys().next().map(|&(due, _)| due)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<(Instant, Event)> {
        let ((due, _), event) = self.queue.first_entry().filter(|entry| entry.key().0 <= now)?.remove_entry();
        self.slots.remove(&event);
        Some((due, event))
    }
}
