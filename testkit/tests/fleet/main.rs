//! `compute`'s fleet, through the real SDK, against the simulator on paused time. The agents are fakes.

#![allow(clippy::unwrap_used)]

mod accounts;
mod api_server;
mod caps;
mod cost;
mod failures;
mod fallback;
mod groups;
mod hosts;
mod images;
mod launches;
mod ownership;
mod pools;
mod rig;
