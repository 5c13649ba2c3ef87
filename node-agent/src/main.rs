//! The Solopod controller.

mod cli;
mod commands;
mod connect;
mod run;
mod settings;
mod telemetry;

use std::process::ExitCode;

use clap::Parser;

#[tokio::main]
async fn main() -> ExitCode {
    // This fails only if a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    cli::Cli::parse().execute().await.unwrap_or_else(|error| {
        eprintln!("node-agent: {}", provider_core::error_chain(error.as_ref()));
        ExitCode::FAILURE
    })
}
