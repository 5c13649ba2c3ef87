//! The output that is on its way to attached clients. A slow client slows the container, and loses nothing.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::runtime::api::Exit;
use crate::runtime::wire::{Frame, Message};

/// With this many frames waiting for one client, the container's output is not read.
const MAX_WAITING_FRAMES: usize = 8;
/// The agent attaches at once, unless it has died.
const FIRST_ATTACHMENT_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Attachments {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By connection.
    queues: BTreeMap<u64, Queue>,
    /// The container has ended, so what is left is little, and its end must be reported whoever is slow.
    is_draining: bool,
    exit: Option<Exit>,
}

#[derive(Default)]
struct Queue {
    frames: VecDeque<Frame>,
    /// No more frames will be added.
    is_closed: bool,
}

impl Queue {
    fn close_with(&mut self, last: Message) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.frames.push_back(last.into());
        }
    }
}

impl Attachments {
    pub fn add(&self, number: u64) {
        self.edit(|state| {
            let mut queue = Queue { frames: [Message::Accepted.into()].into(), is_closed: false };
            state.exit.into_iter().for_each(|exit| queue.close_with(Message::Exited(exit)));
            state.queues.insert(number, queue);
        });
    }

    pub fn await_first(&self) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.queues.is_empty(), FIRST_ATTACHMENT_LIMIT);
    }

    /// Waits until every client has room.
    pub fn broadcast(&self, frame: impl Fn() -> Frame) {
        let is_full = |queue: &Queue| !queue.is_closed && queue.frames.len() >= MAX_WAITING_FRAMES;
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| !state.is_draining && state.queues.values().any(is_full));
        state.queues.values_mut().filter(|queue| !queue.is_closed).for_each(|queue| queue.frames.push_back(frame()));
        self.changed.notify_all();
    }

    /// Waits for the client's next frame. `None` after its last.
    pub fn next(&self, number: u64) -> Option<Frame> {
        let is_idle = |queue: &Queue| queue.frames.is_empty() && !queue.is_closed;
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.queues.get(&number).is_some_and(is_idle));
        self.changed.notify_all();
        state.queues.get_mut(&number)?.frames.pop_front()
    }

    /// The client still gets what is waiting for it.
    pub fn detach(&self, number: u64) {
        self.edit(|state| state.queues.get_mut(&number).into_iter().for_each(|it| it.close_with(Message::Detached)));
    }

    pub fn remove(&self, number: u64) {
        self.edit(|state| drop(state.queues.remove(&number)));
    }

    pub fn begin_draining(&self) {
        self.edit(|state| state.is_draining = true);
    }

    pub fn announce(&self, exit: Exit) {
        self.edit(|state| {
            state.exit = Some(exit);
            state.queues.values_mut().for_each(|queue| queue.close_with(Message::Exited(exit)));
        });
    }

    fn edit(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }
}
