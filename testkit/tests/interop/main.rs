//! Holds the simulator and its clients to programs written elsewhere. `make test-interop` runs these tests.

mod aws_cli;
mod init;
mod moto;
#[path = "../support/moto.rs"]
mod moto_server;
mod outside_crate;
