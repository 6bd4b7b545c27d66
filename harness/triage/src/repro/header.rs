//! The comment at the top of a program: the finding, how to build and run it, and whether it failed.

use std::time::Duration;

use hsa_stress_protocol::results::Finding;

use super::Program;
use super::code::commented;

/// The width at which prose is wrapped. Commands are not, so that they can be copied.
const WIDTH: usize = 96;

/// Where a failure was seen, and how to run a program there.
#[derive(Debug, Clone, Default)]
pub struct Provenance {
    /// The runtime and the device.
    pub stack: String,
    /// The command that makes `repro` of `repro.c`, without the runtime.
    pub compile: Vec<String>,
    /// The further words that link it to the runtime.
    pub link: Vec<String>,
    /// The command that runs it on that stack.
    pub run: Vec<String>,
}

/// Whether a program has been seen to show its bug.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Proof {
    /// It was built, and exited 1 with a `BUG` line.
    Failed {
        /// All that it printed.
        output: String,
    },
    /// It has not been seen to fail.
    Unproven(Unproven),
}

/// Why a program has not been seen to fail.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unproven {
    /// Nothing has tried to build it.
    #[error("it has not been built or run")]
    NotTried,
    /// The compiler of this name cannot be started.
    #[error("there is no C compiler `{0}`")]
    NoCompiler(String),
    /// Neither the runtime nor the machine has `hsa/hsa.h`.
    #[error("the runtime has no headers")]
    NoHeaders,
    /// The compiler refused it, and this was its first error.
    #[error("it did not build: {0}")]
    DidNotBuild(String),
    /// The system refused something that running it takes.
    #[error("it could not be run: {0}")]
    DidNotStart(String),
    /// It was stopped at this limit.
    #[error("it was still running after {} s", .0.as_secs())]
    TimedOut(Duration),
    /// It exited 0.
    #[error("it passed where the scenario failed")]
    Passed,
    /// It ended in this other way.
    #[error("it could not tell: {0}")]
    CouldNotTell(String),
}

impl Program {
    /// The command that builds it.
    pub fn build_command(&self, provenance: &Provenance) -> Vec<String> {
        let link = provenance.link.iter().filter(|_| !self.loads_runtime);
        let mut words = Vec::from_iter(provenance.compile.iter().chain(link).cloned());
        if self.code.contains("poison_stack") {
            // Looking a function up at its first call would write over the poison.
            words.push("-Wl,-z,now".to_owned());
        }
        words
    }

    /// The whole file.
    pub fn source(&self, finding: &Finding, provenance: &Provenance, proof: &Proof) -> String {
        header(self, finding, provenance, proof) + &self.code
    }
}

fn header(program: &Program, finding: &Finding, provenance: &Provenance, proof: &Proof) -> String {
    let command =
        |words: &[String]| shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    let (version, stack) = (env!("CARGO_PKG_VERSION"), &provenance.stack);
    let proof = match proof {
        Proof::Failed { .. } => "This program was built and seen to fail there.".to_owned(),
        Proof::Unproven(why) => format!("This program is UNPROVEN: {why}."),
    };
    let mut lines = vec![finding.signature.to_string()];
    lines.extend(wrapped("  expected: ", &finding.expected));
    lines.extend(wrapped("  actual:   ", &finding.actual));
    lines.extend([
        String::new(),
        format!("Seen by hsa-stress {version} with {stack}."),
        proof,
        "It exits 1 while the bug is there, 0 once it is gone, and 125 if it cannot tell.".into(),
    ]);
    if program.injects {
        lines.push(
            "It has hsa-stress's emulated driver fail a call, so elsewhere it exits 125.".into(),
        );
    }
    lines.extend([
        format!("Build: {}", command(&program.build_command(provenance))),
        format!("Run:   {}", command(&provenance.run)),
    ]);
    let starred = |line: &String| format!(" * {}", commented(line)).trim_end().to_owned() + "\n";
    format!("/*\n{} */\n", String::from_iter(lines.iter().map(starred)))
}

/// `text` after `label`, in lines that are indented alike.
fn wrapped(label: &str, text: &str) -> Vec<String> {
    let (mut lines, mut line) = (Vec::new(), label.to_owned());
    for word in text.split_whitespace() {
        if line.len() > label.len() && line.len() + word.len() > WIDTH {
            lines.push(std::mem::replace(&mut line, " ".repeat(label.len())));
        }
        line.extend([word, " "]);
    }
    lines.push(line);
    lines
}
