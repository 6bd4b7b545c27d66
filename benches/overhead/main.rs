//! What hsa-stress itself costs, with each measure beside its baseline. See docs/performance.md.
//!
//! `cargo bench --bench overhead [-- NAME...]`

mod rig;
mod rows;
mod soak;

use std::env;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use self::rig::Rig;

/// Measures one thing, which may take several rows to tell.
type Measure = fn(&Rig) -> Result<Vec<Row>>;

const MEASURES: [(&str, Measure); 12] = [
    ("library", rows::library),
    ("scenario", rows::scenario),
    ("threads", rows::threads),
    ("large", rows::large),
    ("host", rows::host),
    ("vram", rows::vram),
    ("content", rows::content),
    ("million", rows::million),
    ("emulator", rows::emulator),
    ("start", rows::start),
    ("fuzz", rows::fuzz),
    ("soak", soak::soak),
];

/// A figure, and what it is held to.
struct Row {
    what: String,
    baseline: String,
    ours: String,
    figure: f64,
    target: Target,
}

#[derive(Clone, Copy)]
enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Row {
    /// Prints it as a row of a Markdown table, and returns whether it meets its target.
    fn report(&self) -> bool {
        let (met, target) = match self.target {
            Target::AtMost(most) => (self.figure <= most, format!("at most {most}")),
            Target::AtLeast(least) => (self.figure >= least, format!("at least {least}")),
        };
        println!(
            "| {} | {} | {} | {:.*} | {target}{} |",
            self.what,
            self.baseline,
            self.ours,
            if self.figure < 20.0 { 2 } else { 0 },
            self.figure,
            if met { "" } else { ": **missed**" }
        );
        met
    }
}

fn main() -> Result<ExitCode> {
    let mut names: Vec<String> = env::args().skip(1).collect();
    if names == [rows::LIBRARY_LOOP] {
        return rows::library_loop().map(|()| ExitCode::SUCCESS);
    }
    // `cargo test --all-targets` runs this too, unoptimised.
    if names.pop_if(|last| last == "--bench").is_none() {
        return Ok(ExitCode::SUCCESS);
    }
    let all = MEASURES.map(|(name, _)| name);
    for name in &names {
        ensure!(all.contains(&name.as_str()), "`{name}` is none of {all:?}");
    }

    let (rig, mut all_met) = (Rig::new()?, true);
    println!("| Measure | Baseline | Ours | Result | Target |\n|---|---|---|---|---|");
    for (name, measure) in MEASURES {
        if names.iter().any(|asked| asked == name) || (names.is_empty() && name != "soak") {
            for row in measure(&rig)? {
                all_met &= row.report();
            }
        }
    }
    Ok(u8::from(!all_met).into())
}
