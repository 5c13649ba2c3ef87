//! The Helm chart: rendered by the real Helm, and installed on the real API server.
#![allow(clippy::unwrap_used, reason = "all of this crate is test code")]

mod controller;
mod helm;
mod image;
mod installing;
mod manifests;
#[path = "../support/moto.rs"]
mod moto;
mod rendering;
mod running;
