//! `node-agent import-config`: from the configuration of awslabs/aws-virtual-kubelet to ours.

mod convert;
mod source;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use crate::commands::output::print;
use crate::settings::parse;

#[derive(Args)]
#[command(after_help = "\
What could not be carried over is listed on standard error.

Examples:
  node-agent import-config config.json
  node-agent import-config config.json --only settings > config.yaml
  node-agent import-config config.json --only classes | kubectl apply -f -")]
pub struct ImportArgs {
    /// The JSON configuration of aws-virtual-kubelet, or the ConfigMap that holds it.
    file: PathBuf,
    /// Prints only this part.
    #[arg(long, value_enum, value_name = "PART")]
    only: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Settings,
    Classes,
}

pub fn run(ImportArgs { file, only }: &ImportArgs) -> Result<()> {
    let imported = parse::read(file).and_then(|text| convert::convert(&text));
    let imported = imported.with_context(|| file.display().to_string())?;
    let classes = imported.classes.iter().map(|class| (Part::Classes, class));
    for (part, document) in [(Part::Settings, &imported.settings)].into_iter().chain(classes) {
        if only.is_none_or(|only| only == part) {
            print(&format!("---\n{}", serde_saphyr::to_string(document)?))?;
        }
    }
    imported.left_out.iter().for_each(|note| eprintln!("not carried over: {note}"));
    imported.notes.iter().for_each(|note| eprintln!("note: {note}"));
    Ok(())
}
