//! Edits of a scenario's steps. A step is addressed by its place in [`walk`] order.

use std::collections::HashSet;

use hsa_stress_scenario::op::{End, Processes, Start};
use hsa_stress_scenario::{Kind, Name, Scenario, Scope, Step, walk};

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
pub fn retain(scenario: &Scenario, keep: impl Fn(usize) -> bool) -> Vec<Step> {
    fn visit<'s>(
        steps: &'s [Step],
        scope: &mut Scope<'s>,
        keep: &mut dyn FnMut() -> bool,
    ) -> Vec<Step> {
        let kept = steps.iter().filter_map(|step| {
            let (wanted, mut copy) = (keep(), step.clone());
            let stays = match copy.op.body_mut() {
                Some(body) => {
                    let mut child = step.op.processes().map(|it| scope.of_child(it.start));
                    *body = visit(step.op.body(), child.as_mut().unwrap_or(scope), keep);
                    !body.is_empty()
                }
                None => wanted && scope.admits(step),
            };
            stays.then_some(copy)
        });
        kept.collect()
    }
    let (scope, mut places) = (&mut Scope::new(scenario), 0..);
    visit(&scenario.steps, scope, &mut || {
        places.next().is_some_and(&keep)
    })
}

/// The steps, and then in each process those that give back what it leaves, in the order of the
/// clean-up.
pub fn with_clean_up(scenario: &Scenario) -> Vec<Step> {
    fn add_to(steps: &mut Vec<Step>) {
        add_to_children(steps);
        let mut kinds = Kind::ALL.to_vec();
        kinds.sort_by_key(|kind| kind.teardown_rank());
        let names = Vec::from_iter(walk(steps).filter_map(|step| step.op.makes()).cloned());
        for kind in kinds {
            let undo = |name: &Name| Step::from(kind.undo(name.clone().all(), None, None));
            steps.extend(names.iter().map(undo));
        }
    }
    fn add_to_children(steps: &mut [Step]) {
        for step in steps {
            let cleans_up = |it: Processes| it.start == Start::Spawn && it.end == End::Exit;
            match (
                step.op.processes().is_some_and(cleans_up),
                step.op.body_mut(),
            ) {
                (true, Some(body)) => add_to(body),
                (false, Some(body)) => add_to_children(body),
                (_, None) => {}
            }
        }
    }
    let mut whole = scenario.clone();
    add_to(&mut whole.steps);
    // This drops each of those whose object is gone by then, or of another kind.
    retain(&whole, |_| true)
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
                ended.extend(step.op.names().filter(|name| made.contains(name)));
            }
            let follows = |name| followed.contains(name) && !ended.contains(name);
            if place == index || step.op.names().any(follows) {
                related.insert(place);
                followed.extend(step.op.names());
                made.extend(step.op.makes());
            }
        }
    }
    related
}
