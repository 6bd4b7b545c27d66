//! `--verbose`, for the commands that show results.

use clap::builder::FalseyValueParser;
use hsa_stress_report::Verbosity;

#[derive(clap::Args)]
pub(super) struct Verbose {
    /// Show each trial, and not only each bug
    #[arg(long, short, env = "HSA_STRESS_VERBOSE", value_parser = FalseyValueParser::new())]
    verbose: bool,
}

impl From<Verbose> for Verbosity {
    fn from(Verbose { verbose }: Verbose) -> Self {
        if verbose { Self::Trials } else { Self::Bugs }
    }
}
