//! `hsa-stress completions`.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, print};
use crate::exit::Exit;

#[derive(clap::Args)]
pub(super) struct Args {
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "hsa-stress", &mut script);
    print(script)?;
    Ok(Exit::Clean)
}
