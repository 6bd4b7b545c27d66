//! Finds the smallest form of a failure whose C program is seen to fail.

use std::collections::HashSet;
use std::iter;
use std::time::{Duration, Instant};

use hsa_stress_supervisor::Target;
use hsa_stress_triage::Failure;
use hsa_stress_triage::repro::{NoForm, Program, Proof, Unproven, programs};

use super::build::Toolchain;
use super::child::Ended;
use crate::stack::Stack;

/// How often a program with threads is run before it counts as passing.
const RACE_TRIES: u32 = 5;
/// After this long, no further program is tried.
const SEARCH_TIME: Duration = Duration::from_secs(120);
/// A program gets the first of these, and more if its trial was slow, up to the second.
const LEAST_RUN_TIME: Duration = Duration::from_secs(60);
const MOST_RUN_TIME: Duration = Duration::from_secs(600);
/// How many times as long as its trial a program may take, since it may repeat the steps.
const SLOWDOWN: u32 = 25;

/// A C program for a failure.
#[derive(Debug, Clone)]
pub(crate) struct Reproducer {
    /// The whole file. Its header says what `proof` does.
    pub(crate) source: String,
    /// The form of the failure that it was printed from.
    pub(crate) failure: Failure,
    pub(crate) proof: Proof,
    program: Program,
}

/// The program of `smallest`, or if that is not seen to fail on `stack`, of one of the `larger`
/// forms that is. Those are ordered as in `Shrunk`. If none is, it is the smallest, unproven.
pub(crate) fn reproducer(
    stack: &Stack,
    target: &Target,
    smallest: &Failure,
    larger: &[Failure],
) -> Result<Reproducer, NoForm> {
    let (toolchain, started) = (Toolchain::new(stack, target), Instant::now());
    let (mut unproven, mut tried) = (None, HashSet::new());
    let fallbacks = fallbacks(larger.len()).map(|index| &larger[index]);
    let candidates = iter::once(smallest).chain(fallbacks).flat_map(|failure| {
        let programs = programs(failure, target.device.hooks.as_ref()).map_while(Result::ok);
        programs.map(move |program| (failure, program))
    });
    for (failure, program) in candidates.filter(|it| tried.insert(it.1.clone())) {
        let proof = prove(&toolchain, &program, failure);
        let made = Reproducer::new(&toolchain, program, failure, proof);
        let is_hopeless = match made.proof {
            Proof::Failed { .. } => return Ok(made),
            Proof::Unproven(Unproven::NoCompiler(_) | Unproven::NoHeaders) => true,
            Proof::Unproven(_) => started.elapsed() > SEARCH_TIME,
        };
        unproven.get_or_insert(made);
        if is_hopeless {
            break;
        }
    }
    // No form has a program, so this gives the smallest one's reason.
    unproven.map_or_else(|| Reproducer::untried(stack, target, smallest), Ok)
}

/// Which of `count` larger forms to try: the smallest, then ever further back, and the original.
fn fallbacks(count: usize) -> impl Iterator<Item = usize> {
    let back = [1, 3, 9, 27].into_iter().filter(move |&back| back < count);
    back.map(move |back| count - back)
        .chain((count > 0).then_some(0))
}

impl Reproducer {
    fn new(toolchain: &Toolchain, program: Program, failure: &Failure, proof: Proof) -> Self {
        Self {
            source: program.source(&failure.finding, &toolchain.provenance, &proof),
            failure: failure.clone(),
            proof,
            program,
        }
    }

    /// The likeliest program for a failure, at once and unproven.
    pub(crate) fn untried(
        stack: &Stack,
        target: &Target,
        failure: &Failure,
    ) -> Result<Self, NoForm> {
        let first = programs(failure, target.device.hooks.as_ref()).next();
        let (program, proof) = (
            first.expect("there is a program or a reason")?,
            Proof::Unproven(Unproven::NotTried),
        );
        Ok(Self::new(
            &Toolchain::new(stack, target),
            program,
            failure,
            proof,
        ))
    }

    /// Builds the same program against another stack, and runs it there. One that may race is run a
    /// few times, unless it fails sooner.
    pub(crate) fn run_on(&self, stack: &Stack, target: &Target) -> Result<Ended, Unproven> {
        build_and_run(&Toolchain::new(stack, target), &self.program, &self.failure)
    }

    /// Whether it is proven, as the rest of a sentence about it.
    pub(crate) fn standing(&self) -> String {
        match &self.proof {
            Proof::Failed { .. } => "was built and seen to fail".to_owned(),
            Proof::Unproven(why) => format!("is unproven: {why}"),
        }
    }
}

fn build_and_run(
    toolchain: &Toolchain,
    program: &Program,
    failure: &Failure,
) -> Result<Ended, Unproven> {
    let built = toolchain.build(program)?;
    let trial_time = Duration::from_micros(failure.outcome.duration_us);
    let limit = (LEAST_RUN_TIME + trial_time * SLOWDOWN).min(MOST_RUN_TIME);
    let mut tries = if program.may_race { RACE_TRIES } else { 1 };
    loop {
        let ended = toolchain.run(&built, &failure.trial.scenario, limit)?;
        tries -= 1;
        if tries == 0 || shows_bug(&ended) {
            return Ok(ended);
        }
    }
}

fn shows_bug(ended: &Ended) -> bool {
    ended.status.code() == Some(1) && ended.output.lines().any(|line| line.starts_with("BUG"))
}

fn prove(toolchain: &Toolchain, program: &Program, failure: &Failure) -> Proof {
    Proof::Unproven(match build_and_run(toolchain, program, failure) {
        Ok(ended) if shows_bug(&ended) => {
            return Proof::Failed {
                output: ended.output,
            };
        }
        Ok(ended) if ended.status.success() => Unproven::Passed,
        Ok(Ended { status, output }) => Unproven::CouldNotTell(match output.lines().last() {
            Some(line) => format!("{status}, after `{line}`"),
            None => status.to_string(),
        }),
        Err(why) => why,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_larger_forms_are_tried_and_the_original_last() {
        let tried = |count| Vec::from_iter(fallbacks(count));
        assert_eq!(tried(0), [0; 0]);
        assert_eq!(tried(1), [0]);
        assert_eq!(tried(3), [2, 0]);
        assert_eq!(tried(500), [499, 497, 491, 473, 0]);
    }
}
