//! `hsa-stress repro`.

use anyhow::Result;
use hsa_stress_supervisor::Target;
use hsa_stress_triage::repro::{Provenance, repro};

use super::{print, shrink};
use crate::device::Device;
use crate::exit::Exit;
use crate::stack::Stack;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// Print the scenario's calls as they are, without shrinking it first
    #[arg(long)]
    no_shrink: bool,

    #[command(flatten)]
    search: shrink::Args,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let (stack, target, mut failure) = args.search.find_failure()?;
    if !args.no_shrink {
        failure = args.search.shrink(&target, failure)?.failure;
    }
    print(repro(&failure, &provenance(&stack, &target))?)?;
    Ok(Exit::Clean)
}

pub(super) fn provenance(stack: &Stack, target: &Target) -> Provenance {
    let launcher = match stack.device {
        Device::Hardware => {
            let variables = stack.loading.variables();
            let settings = variables.map(|(name, value)| format!("{name}={}", value.display()));
            ["env".to_owned()].into_iter().chain(settings).collect()
        }
        Device::Emulated(_) => {
            let chosen = target.replay_arguments.iter().map(String::as_str);
            let chosen = chosen.filter(|&word| word != "--disruptive");
            let words = ["hsa-stress", "emulate"]
                .into_iter()
                .chain(chosen)
                .chain(["--"]);
            words.map(str::to_owned).collect()
        }
    };
    Provenance {
        stack: stack.to_string(),
        library: stack.runtime.library.clone(),
        include: stack.runtime.include_folder(),
        launcher,
    }
}
