//! Edits of a scenario's steps. A step is addressed by its place in [`walk`] order.

use std::collections::{HashMap, HashSet};

use hsa_stress_scenario::{Name, Op, Part, Status, Step, walk};

/// Whether the step must be refused.
pub fn must_fail(step: &Step) -> bool {
    let allowed = step.expect.as_ref();
    allowed.is_some_and(|list| !list.contains(&Status::SUCCESS))
}

/// Every name that a step makes or uses.
pub fn names(step: &Step) -> impl Iterator<Item = &Name> {
    let used = step.op.uses().into_iter().flatten();
    used.map(|used| &used.name).chain(step.op.makes())
}

/// The steps with what they inherit from `outer` written on each, so that any can be moved.
pub fn spelt_out(steps: &[Step], outer: Option<&Step>) -> Vec<Step> {
    let spell = |step: &Step| {
        let mut step = step.clone();
        if let Some(outer) = outer {
            step.expect = step.expect.or(outer.expect.clone());
            step.max_latency = step.max_latency.or(outer.max_latency);
        }
        let inner = spelt_out(step.op.body(), Some(&step));
        if let Some(body) = step.op.body_mut() {
            *body = inner;
            (step.expect, step.max_latency) = (None, None);
        }
        step
    };
    steps.iter().map(spell).collect()
}

/// The steps with the one at `index` replaced by any number of others.
pub fn replace(steps: &[Step], index: usize, with: Vec<Step>) -> Vec<Step> {
    fn visit(steps: &mut Vec<Step>, before: &mut usize, with: &mut Option<Vec<Step>>) {
        for place in 0..steps.len() {
            if let Some(with) = with.take_if(|_| *before == 0) {
                steps.splice(place..=place, with);
            }
            if with.is_none() {
                return;
            }
            *before -= 1;
            if let Some(body) = steps[place].op.body_mut() {
                visit(body, before, with);
            }
        }
    }

    let mut steps = steps.to_vec();
    visit(&mut steps, &mut { index }, &mut Some(with));
    steps
}

/// The steps that `keep` accepts, less those that then have nothing to act on. A step with a
/// body stays for as long as anything is left in it.
pub fn retain(steps: &[Step], keep: impl Fn(usize) -> bool) -> Vec<Step> {
    Sieve {
        keep,
        next: 0,
        live: HashMap::new(),
        references: 0,
    }
    .list(steps)
}

struct Sieve<'s, F> {
    keep: F,
    next: usize,
    /// Each name that has been made, and whether it is still live.
    live: HashMap<&'s Name, bool>,
    /// The `init` steps that no `shut-down` has matched.
    references: u64,
}

impl<'s, F: Fn(usize) -> bool> Sieve<'s, F> {
    fn list(&mut self, steps: &'s [Step]) -> Vec<Step> {
        steps.iter().filter_map(|step| self.step(step)).collect()
    }

    fn step(&mut self, step: &'s Step) -> Option<Step> {
        let wanted = (self.keep)(self.next);
        self.next += 1;
        if step.op.body().is_empty() {
            return (wanted && self.admit(step)).then(|| step.clone());
        }
        let body = self.list(step.op.body());
        let mut step = step.clone();
        *step.op.body_mut()? = Some(body).filter(|body| !body.is_empty())?;
        Some(step)
    }

    /// Follows a step, unless what it needs is gone.
    fn admit(&mut self, step: &'s Step) -> bool {
        let takes_stale = must_fail(step) || matches!(step.op, Op::Query(_));
        let mut used = step.op.uses().into_iter().flatten();
        if !used.all(|used| self.live.get(&used.name).is_some_and(|&l| l || takes_stale)) {
            return false;
        }
        match &step.op {
            Op::Reinit(_) => self.live.values_mut().for_each(|live| *live = false),
            Op::Init(_) => self.references += 1,
            Op::ShutDown(_) if self.references == 0 => return false,
            Op::ShutDown(_) => self.references -= 1,
            op if op.destroys() && step.expect.is_none() => {
                let whole = op.uses()[0].filter(|used| used.part == Part::All);
                self.live.extend(whole.map(|used| (&used.name, false)));
            }
            op => self.live.extend(op.makes().map(|name| (name, true))),
        }
        true
    }
}

/// The step at `index`, and the earlier ones that have to do with its objects, however
/// indirectly. An earlier object that only had the same name is left out.
pub fn related(steps: &[Step], index: usize) -> HashSet<usize> {
    let earlier: Vec<&Step> = walk(steps).take(index + 1).collect();
    let mut followed: HashSet<&Name> = HashSet::new();
    let mut made: HashSet<&Name> = HashSet::new();
    let mut related = HashSet::new();
    // The second pass picks up steps that involve a name which only an earlier step links in.
    for _ in 0..2 {
        let mut ended: HashSet<&Name> = HashSet::new();
        made.clear();
        for (place, &step) in earlier.iter().enumerate().rev() {
            if step.op.destroys() {
                ended.extend(names(step).filter(|name| made.contains(name)));
            }
            let follows = |name| followed.contains(name) && !ended.contains(name);
            if place == index || names(step).any(follows) {
                related.insert(place);
                followed.extend(names(step));
                made.extend(step.op.makes());
            }
        }
    }
    related
}
