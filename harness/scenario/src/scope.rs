//! Follows each name through a scenario, to refuse unknown names and undefined behaviour.
//!
//! Only what is certain is refused. Where a step may or may not succeed, the worker decides at
//! run time, and passes over objects that are not there.

use std::collections::{HashMap, HashSet};

use crate::op::Start;
use crate::text::UnknownWord;
use crate::{
    Effect, Kind, Made, Name, Offset, Op, Operand, Part, Problem, Role, Row, Scenario, Status,
    Step, walk,
};

/// Groups up to this size are followed member by member.
const FOLLOWED: u64 = 1024;

#[derive(Clone)]
struct Group<'s> {
    kind: Kind,
    /// Whether each member is live, where that is certain.
    members: Option<Vec<bool>>,
    /// The line that left the group with nothing live.
    ended: Option<u32>,
    /// Whether a lock may be held.
    locked: bool,
    /// The group that its objects were made from.
    source: Option<&'s Name>,
    /// Whether another process made all of them.
    is_inherited: bool,
}

impl Group<'_> {
    fn destroy(&mut self, part: Part, success: Success, line: u32) {
        match (success, &mut self.members) {
            (Success::Never, _) => return,
            (Success::Possible, members) => return *members = None,
            (Success::Assumed | Success::Certain, Some(live)) => {
                part.indices(live.len()).for_each(|i| live[i] = false)
            }
            (Success::Assumed | Success::Certain, None) => {}
        }
        let members = self.members.as_ref();
        if part == Part::All || members.is_some_and(|live| !live.contains(&true)) {
            self.ended.get_or_insert(line);
        }
    }
}

/// What a step's `expect` says of its success.
#[derive(Clone, Copy, PartialEq)]
enum Success {
    /// It has no `expect`.
    Assumed,
    Certain,
    Possible,
    Never,
}

/// The names that a step can use, and what is certain of their objects.
pub struct Scope<'s> {
    groups: HashMap<&'s Name, Group<'s>>,
    /// The names of an outer process that this one does not inherit.
    hidden: HashMap<&'s Name, Kind>,
    allow_undefined: bool,
    extra_references: u64,
    /// Whether the walk is on a loop's second round, in which inner loops go round once.
    second_round: bool,
}

impl<'s> Scope<'s> {
    /// The scope at a scenario's start.
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            groups: HashMap::new(),
            hidden: HashMap::new(),
            allow_undefined: scenario.allows_undefined(),
            extra_references: 0,
            second_round: false,
        }
    }

    /// Moves on past `steps`, or finds the first mistake in them.
    pub(crate) fn follow(&mut self, steps: &'s [Step]) -> Result<(), Problem> {
        self.steps(steps, Success::Assumed)
    }

    /// Moves on past a step that has no body, if it is valid here. The step may be in a loop, so the
    /// size of a group that it makes is taken as unknown.
    pub fn admits(&mut self, step: &'s Step) -> bool {
        let steps = std::slice::from_ref(step);
        let is_valid = self.follow(steps).is_ok();
        self.forget_members(steps);
        is_valid
    }

    fn steps(&mut self, steps: &'s [Step], inherited: Success) -> Result<(), Problem> {
        for step in steps {
            let success = match step.expect.as_deref() {
                None => inherited,
                Some([Status::SUCCESS]) => Success::Certain,
                Some(list) if list.contains(&Status::SUCCESS) => Success::Possible,
                Some(_) => Success::Never,
            };
            match &step.op {
                Op::Repeat(keys) if keys.times == Some(1) => self.steps(&keys.steps, success)?,
                Op::Repeat(_) | Op::Each(_) => self.twice(step.op.body(), success)?,
                op if let Some(processes) = op.processes() => {
                    self.of_child(processes.start).steps(op.body(), success)?
                }
                Op::Parallel(keys) if keys.assigns_threads() => {
                    each_has_its_own(&keys.steps)?;
                    self.steps(&keys.steps, success)?;
                    self.forget_members(&keys.steps);
                }
                Op::Parallel(keys) => {
                    if keys.width() > 1 {
                        self.shared(&keys.steps)?;
                    }
                    self.steps(&keys.steps, success)?;
                    self.forget_members(&keys.steps);
                }
                _ => self
                    .step(step, success)
                    .map_err(|why| Problem::new(step.at.span.clone(), why))?,
            }
        }
        Ok(())
    }

    /// The scope of a process that starts here. What that does to an object, it does to its own copy.
    pub fn of_child(&self, start: Start) -> Self {
        let (mut groups, mut hidden) = (self.groups.clone(), self.hidden.clone());
        let own = groups.extract_if(|_, group| !group.kind.is_inherited(start));
        hidden.extend(own.map(|(name, group)| (name, group.kind)));
        for group in groups.values_mut() {
            (group.locked, group.is_inherited) = (false, true);
        }
        Self {
            groups,
            hidden,
            extra_references: 0,
            ..*self
        }
    }

    /// Two rounds of a loop show every mistake that more would.
    fn twice(&mut self, body: &'s [Step], success: Success) -> Result<(), Problem> {
        let references = self.extra_references;
        self.steps(body, success)?;
        if !std::mem::replace(&mut self.second_round, true) {
            self.steps(body, success).map_err(|problem| {
                Problem::new(
                    problem.span,
                    format!("on the second round, {}", problem.message),
                )
            })?;
            self.second_round = false;
        }
        if self.extra_references > references {
            self.extra_references = u64::MAX;
        }
        self.forget_members(body);
        Ok(())
    }

    /// After a loop or threads, the size of the groups that they made is unknown.
    fn forget_members(&mut self, body: &[Step]) {
        for name in walk(body).filter_map(|step| step.op.makes()) {
            if let Some(group) = self.groups.get_mut(name) {
                group.members = None;
            }
        }
    }

    /// The rules for groups that threads take from outside.
    fn shared(&self, body: &[Step]) -> Result<(), Problem> {
        let outside = |name: &Name| self.groups.get(name).is_some_and(|g| g.ended.is_none());
        let changed = walk(body).filter_map(|step| step.op.row().exclusive_operand());
        // Attaching changes a block, of which it makes a handle, and not a handle.
        let is_ipc = |name: &Name| {
            self.groups
                .get(name)
                .is_some_and(|g| g.kind == Kind::IpcHandle)
        };
        let changed = changed.filter(|it| it.role == Role::Destroys || !is_ipc(&it.objects.name));
        let changed = changed.map(|operand| &operand.objects.name);
        let divided: HashSet<&Name> = changed.filter(|name| outside(name)).collect();
        let destroyed = walk(body).filter(|step| step.op.destroys());
        let destroyed: HashSet<&Name> = destroyed.flat_map(|step| step.op.names()).collect();
        for step in walk(body) {
            let refuse = |why: String| Err(Problem::new(step.at.span.clone(), why));
            let operands = step.op.row().operands.into_iter().flatten();
            let mut used = operands.map(|operand| operand.objects);
            if let Some(used) = used.find(|r| r.part != Part::All && divided.contains(&r.name)) {
                let name = &used.name;
                return refuse(format!(
                    "the threads divide `{name}` among them, so name all of it"
                ));
            }
            if let Op::IpcAttach(keys) = &step.op
                && is_ipc(&keys.from.name)
                && let Some(source) = self.groups[&keys.from.name].source
                && destroyed.contains(source)
                && outside(source)
                && step.expect.is_none()
            {
                return refuse(format!(
                    "another thread may have freed `{source}` by now; to race them, give `expect`"
                ));
            }
            if let Op::Map(keys) = &step.op
                && outside(&keys.at.name)
                && !divided.contains(&keys.at.name)
                && keys.offset != Some(Offset::Next)
                && step.expect.is_none()
            {
                return refuse(
                    "every thread would map the same place; use offset = \"next\"".into(),
                );
            }
        }
        Ok(())
    }

    fn step(&mut self, step: &'s Step, success: Success) -> Result<(), String> {
        let row = step.op.row();
        let check = |operand| self.check_use(&step.op, &row, operand, success);
        let source = row.operands[0].map(check).transpose()?;
        row.operands[1].map(check).transpose()?;
        let first = row.operands[0];
        let group = first.and_then(|first| self.groups.get_mut(&first.objects.name));
        // A call that is not meant for an object must leave it as it is.
        let group = group.filter(|group| first.is_some_and(|it| it.kinds.contains(&group.kind)));
        let first = first.map(|operand| operand.objects);
        match (row.effect, first.zip(group)) {
            (Some(Effect::Restarts { keeps }), _) => {
                for group in self.groups.values_mut() {
                    group.locked = false;
                    let is_anothers = group.is_inherited && group.kind == Kind::IpcHandle;
                    if !(is_anothers || (keeps && group.kind.outlives_runtime())) {
                        group.ended.get_or_insert(step.at.line);
                    }
                }
                self.extra_references = 0;
            }
            (Some(Effect::AddsReference), _) => {
                self.extra_references = self.extra_references.saturating_add(1)
            }
            (Some(Effect::DropsReference), _) => {
                let left = self.extra_references.checked_sub(1);
                self.extra_references =
                    left.ok_or("`shut-down` needs an `init` before it; or use `reinit`")?;
            }
            (Some(Effect::Locks), Some((_, group))) => group.locked = true,
            (Some(Effect::Unlocks), Some((used, group)))
                if !group.locked && !self.allow_undefined =>
            {
                return Err(undefined(format!("`{used}` is not locked")));
            }
            (_, Some((used, group))) if step.op.destroys() => {
                group.destroy(used.part, success, step.at.line)
            }
            _ => {}
        }
        match row.result {
            Some((name, made)) if let Some(kind) = made.kind(source) => {
                self.make(name, kind, made, success)?;
                if let Some(group) = self.groups.get_mut(name) {
                    (group.source, group.is_inherited) = (first.map(|used| &used.name), false);
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn unknown(&self, name: &Name) -> String {
        if let Some(kind) = self.hidden.get(name) {
            return format!(
                "`{name}` is {kind} of another process; share it by `ipc-create` or `export`"
            );
        }
        let mut names: Vec<&str> = self.groups.keys().map(|name| name.as_str()).collect();
        names.sort_unstable();
        names.truncate(FOLLOWED as usize);
        UnknownWord::new("name", name.as_str(), &names).to_string()
    }

    fn check_use(
        &self,
        op: &Op,
        row: &Row,
        operand: Operand,
        success: Success,
    ) -> Result<Kind, String> {
        let (used, kinds) = (operand.objects, operand.kinds);
        let group = self
            .groups
            .get(&used.name)
            .ok_or_else(|| self.unknown(&used.name))?;
        let mut gone = group
            .ended
            .map(|line| format!("`{used}` is gone since line {line}"));
        if let Some(members) = &group.members {
            if used.part.least_len() > members.len() as u64 {
                return Err(format!(
                    "`{used}` is past the end of a group of {}",
                    members.len()
                ));
            }
            if !used.part.indices(members.len()).any(|index| members[index]) {
                gone.get_or_insert_with(|| format!("`{used}` is gone already"));
            }
        }
        let (word, kind, is_meant) = (op.word(), group.kind, kinds.contains(&group.kind));
        let mistake = match gone.filter(|_| operand.role != Role::Queries) {
            _ if !is_meant => format!("`{word}` takes {} here, but `{used}` is {kind}", kinds[0]),
            Some(gone) => gone,
            None => return Ok(kind),
        };
        let is_free = matches!(op, Op::Free(_)) && is_meant;
        let makes_no_call =
            row.has_no_status || matches!(op, Op::Fault(_)) || (is_free && kind == Kind::Pages);
        let is_undefined = row.trusts_operands && !(is_free && kind == Kind::View);
        if makes_no_call {
            Err(mistake)
        } else if is_undefined && !self.allow_undefined {
            Err(undefined(mistake))
        } else if success == Success::Assumed && !(is_free && kind == Kind::Block) {
            Err(format!(
                "{mistake}; to make the call anyway, give an error or \"any\" in `expect`"
            ))
        } else {
            Ok(kind)
        }
    }

    fn make(
        &mut self,
        name: &'s Name,
        kind: Kind,
        made: Made,
        success: Success,
    ) -> Result<(), String> {
        let count = made.count();
        let is_certain = matches!(success, Success::Assumed | Success::Certain);
        let count = count.filter(|&count| is_certain && count <= FOLLOWED);
        let fresh = count.map(|count| vec![true; count as usize]);
        let live = self.groups.get_mut(name);
        match live.filter(|group| group.ended.is_none()) {
            Some(group) if group.kind != kind => {
                return Err(format!(
                    "`{name}` is still {}, so it cannot be {kind} too",
                    group.kind
                ));
            }
            Some(_) if success == Success::Never => {}
            Some(group) => {
                let both = group.members.take().zip(fresh);
                let joined = both.map(|(old, new)| [old, new].concat());
                group.members = joined.filter(|all| all.len() as u64 <= FOLLOWED);
            }
            None => {
                let group = Group {
                    kind,
                    members: fresh,
                    ended: None,
                    locked: false,
                    source: None,
                    is_inherited: false,
                };
                self.groups.insert(name, group);
            }
        }
        Ok(())
    }
}

/// Where each step has a thread, a group that one thread changes or adds to is that thread's alone.
fn each_has_its_own(body: &[Step]) -> Result<(), Problem> {
    let all = body.iter().flat_map(|outer| {
        walk(std::slice::from_ref(outer)).map(|step| (step, outer.thread.unwrap_or(0)))
    });
    let all = Vec::from_iter(all);
    let mut owners = HashMap::new();
    for &(step, thread) in &all {
        for name in step.op.changed_names() {
            owners.entry(name).or_insert(thread);
        }
    }
    for (step, thread) in all {
        let mut owned = step
            .op
            .names()
            .filter_map(|name| owners.get_key_value(name));
        if let Some((name, owner)) = owned.find(|&(_, &owner)| owner != thread) {
            let why = format!(
                "thread {owner} changes `{name}`, so thread {thread} can use it only in a later `parallel`"
            );
            return Err(Problem::new(step.at.span.clone(), why));
        }
    }
    Ok(())
}

fn undefined(what: String) -> String {
    format!("{what}, so this call is undefined; to make it anyway, set `allow-undefined = true`")
}
