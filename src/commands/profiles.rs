//! `hsa-stress profiles`.

use anyhow::{Context, Result};
use hsa_stress_emulator::Profile;

use super::print;
use crate::exit::Exit;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The profile to print, as a file for --device emulated:FILE
    name: Option<String>,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    if let Some(name) = args.name {
        print(Profile::built_in_source(&name).with_context(|| {
            let names = Profile::BUILT_IN.join(", ");
            format!("`{name}` is not a built-in profile ({names})")
        })?)?;
        return Ok(Exit::Clean);
    }
    for name in Profile::BUILT_IN {
        if let Some(profile) = Profile::built_in(name) {
            print(format!("{name:14}{}\n", profile.description()))?;
        }
    }
    Ok(Exit::Clean)
}
