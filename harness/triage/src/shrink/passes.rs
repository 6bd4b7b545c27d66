//! The ways in which the shrinker makes a scenario smaller.

use hsa_stress_model::signature::Resource;
use hsa_stress_scenario::op::Repeat;
use hsa_stress_scenario::{Op, Step, Workload, walk};

use super::simplify::{as_one, plainer, plainer_settings, quantity, unwrapped, with_quantity};
use super::tree::{related, replace, retain, spelt_out};
use super::{Interrupt, Shrinker, has_threads};

/// A scenario longer than this is worth folding into a loop.
const SHORT: usize = 8;
/// The longest `random` workload that is written out as steps.
const MOST_EXPANDED: u64 = 50_000;
/// A leak is not made smaller than this by smaller objects. A page would be lost in the noise of a
/// real GPU's counters, and would not show what is at stake.
const PLAIN_LEAK_BYTES: u64 = 256 << 20;

/// Tries other steps in place of the one at an index, and returns whether one was taken.
type Pass<S> = fn(&mut S, usize, &Step) -> Result<bool, Interrupt>;

impl Shrinker<'_> {
    pub(super) fn passes(&mut self) -> Result<(), Interrupt> {
        loop {
            let before = self.best.trial.source.text.clone();
            self.focus()?;
            self.remove_steps()?;
            self.each_step(Self::unwrap)?;
            while self.drop_setting()? {}
            self.keeping_amount(Self::merge_objects)?;
            self.each_step(Self::reduce_quantity)?;
            self.keeping_amount(Self::simplify)?;
            if self.best.trial.source.text == before {
                return Ok(());
            }
        }
    }

    fn len(&self) -> usize {
        walk(self.steps()).count()
    }

    fn try_any(
        &mut self,
        candidates: impl IntoIterator<Item = Vec<Step>>,
    ) -> Result<bool, Interrupt> {
        for steps in candidates {
            if self.try_steps(steps)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn drop_setting(&mut self) -> Result<bool, Interrupt> {
        // A limit may be the reason why a step must fail.
        if self
            .best
            .culprit()
            .is_some_and(|(_, step)| step.must_fail())
        {
            return Ok(false);
        }
        for scenario in plainer_settings(&self.best.trial.scenario) {
            if self.try_scenario(&scenario)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Tries each of `options` in place of the step at `index`.
    fn try_in_place(&mut self, index: usize, options: Vec<Vec<Step>>) -> Result<bool, Interrupt> {
        let steps = self.steps().to_vec();
        self.try_any(options.into_iter().map(|with| replace(&steps, index, with)))
    }

    /// [`Self::each_step`], without letting a leak of memory become much smaller.
    fn keeping_amount(&mut self, pass: Pass<Self>) -> Result<(), Interrupt> {
        let is_bytes = self.signature.resource().is_some_and(Resource::is_bytes);
        let amount = self.best.finding.amount.filter(|_| is_bytes);
        // The allowance for page tables and guard pages comes off an amount, and varies a little.
        self.least_amount = amount.map(|amount| amount.min(PLAIN_LEAK_BYTES) / 4 * 3);
        let done = self.each_step(pass);
        self.least_amount = None;
        done
    }

    /// Has one object leak as much as a group did.
    fn merge_objects(&mut self, index: usize, step: &Step) -> Result<bool, Interrupt> {
        let merged = as_one(step).filter(|_| self.least_amount.is_some());
        self.try_in_place(index, Vec::from_iter(merged.map(|step| vec![step])))
    }

    /// Applies a pass to each step, again for as long as it gains.
    fn each_step(&mut self, pass: Pass<Self>) -> Result<(), Interrupt> {
        let mut index = 0;
        loop {
            let Some(step) = walk(self.steps()).nth(index).cloned() else {
                return Ok(());
            };
            if !pass(self, index, &step)? {
                index += 1;
            }
        }
    }

    /// Goes straight to the failing step: with only what it acts on, then with that many times
    /// over, for a bug that needs a long history, and else with nothing after it.
    fn focus(&mut self) -> Result<(), Interrupt> {
        let Some((index, _)) = self.best.culprit() else {
            return Ok(());
        };
        let (scenario, length) = (&self.best.trial.scenario, self.len());
        let related = related(&scenario.steps, index);
        let core = retain(scenario, |place| related.contains(&place));
        let mut candidates = vec![core.clone()];
        if length > SHORT && walk(&core).count() + 1 < length {
            candidates.extend(multiplied(&core, length as u64));
        }
        candidates.push(retain(scenario, |place| place <= index));
        self.try_any(candidates).map(drop)
    }

    /// Delta debugging: takes away runs of steps, from long runs down to single steps.
    fn remove_steps(&mut self) -> Result<(), Interrupt> {
        let mut run = self.len().next_power_of_two();
        while run > 0 {
            // From the end, so that what is gained does not move what is still to be tried.
            for start in (0..self.len()).step_by(run).rev() {
                let steps = retain(&self.best.trial.scenario, |place| {
                    !(start..start + run).contains(&place)
                });
                if !steps.is_empty() {
                    self.try_steps(steps)?;
                }
            }
            run = (run / 2).min(self.len().next_power_of_two());
        }
        Ok(())
    }

    /// Replaces threads, loops and workloads by the steps that they stand for.
    fn unwrap(&mut self, index: usize, step: &Step) -> Result<bool, Interrupt> {
        let Op::Random(keys) = &step.op else {
            return self.try_in_place(index, unwrapped(step));
        };
        let failed_here = step.at.line == self.best.finding.line;
        let reached = failed_here.then_some(self.best.finding.iteration + 1);
        let mut keys = keys.clone();
        keys.times = keys.times.or(reached);
        if keys.times.is_none_or(|times| times > MOST_EXPANDED) {
            return Ok(false);
        }
        // Each workload that a thread runs takes the next stream of random numbers.
        let earlier = walk(self.steps()).take(index);
        let stream = earlier.filter(|s| matches!(s.op, Op::Random(_))).count();
        let steps: Vec<Step> =
            Workload::new(&keys, self.best.outcome.seed, stream as u64).collect();
        let expanded = self.try_in_place(index, vec![spelt_out(&steps, Some(step))])?;
        if expanded {
            self.focus()?;
            self.remove_steps()?;
        }
        Ok(expanded)
    }

    /// Finds the least number of threads, rounds or objects that will do.
    fn reduce_quantity(&mut self, index: usize, step: &Step) -> Result<bool, Interrupt> {
        // Fewer rounds would only make a race rarer.
        let chancy = self.flaky_runs.is_some() || has_threads(self.steps());
        if chancy && matches!(step.op, Op::Repeat(_) | Op::Random(_)) {
            return Ok(false);
        }
        let (mut too_few, mut enough) = (0, quantity(&step.op).unwrap_or(1));
        while too_few + 1 < enough {
            let value = match too_few {
                0 | 1 => too_few + 1,
                _ => too_few.midpoint(enough),
            };
            if self.try_in_place(index, vec![vec![with_quantity(step, value)]])? {
                enough = value;
            } else {
                too_few = value;
            }
        }
        Ok(false)
    }

    fn simplify(&mut self, index: usize, step: &Step) -> Result<bool, Interrupt> {
        let options = plainer(step, self.best.finding.iteration);
        self.try_in_place(index, options.into_iter().map(|step| vec![step]).collect())
    }
}

/// `core` done `times` over: with that many objects at once, and in a loop.
fn multiplied(core: &[Step], times: u64) -> Vec<Vec<Step>> {
    let counted = |step: &Step| match step.op {
        Op::Alloc(_) | Op::Create(_) => with_quantity(step, times),
        _ => step.clone(),
    };
    let looped = Repeat {
        times: Some(times),
        time: None,
        steps: core.to_vec(),
    };
    vec![
        core.iter().map(counted).collect(),
        vec![Op::Repeat(looped).into()],
    ]
}
