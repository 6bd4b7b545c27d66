//! Follows each name through a scenario, to refuse unknown names and undefined behaviour.
//!
//! Only what is certain is refused. Where a step may or may not succeed, the worker decides at
//! run time, and passes over objects that are not there.

use std::collections::{HashMap, HashSet};

use super::{Name, Offset, Op, Part, Problem, Ref, Scenario, Step, Via};
use crate::Status;
use crate::text::UnknownWord;

keywords! {
    /// What a name stands for.
    enum Kind: "kind of object" {
        Block = "a block",
        Pages = "a block of ordinary pages",
        View = "an imported block",
        Reservation = "a reservation",
        Handle = "a handle",
        Mapping = "a mapping",
        HandleDescriptor = "an exported handle",
        BlockDescriptor = "an exported block",
    }
}

/// Groups up to this size are followed member by member.
const FOLLOWED: u64 = 1024;

#[derive(Clone)]
struct Group {
    kind: Kind,
    /// Whether each member is live, where that is certain.
    members: Option<Vec<bool>>,
    /// The line that left the group with nothing live.
    ended: Option<u32>,
    /// Whether a lock may be held.
    locked: bool,
}

/// What a step's `expect` says of its success.
#[derive(Clone, Copy, PartialEq)]
enum Success {
    Certain,
    Possible,
    Never,
}

struct Names<'s> {
    groups: HashMap<&'s Name, Group>,
    allow_undefined: bool,
    extra_references: u64,
    /// Whether the walk is on a loop's second round, in which inner loops go round once.
    second_round: bool,
}

pub(super) fn check(scenario: &Scenario) -> Result<(), Problem> {
    let allow_undefined = scenario.allow_undefined == Some(true);
    Names {
        groups: HashMap::new(),
        allow_undefined,
        extra_references: 0,
        second_round: false,
    }
    .steps(&scenario.steps, Success::Certain)
}

/// The kinds that an operation's first and second reference may be.
fn accepted(op: &Op) -> [&'static [Kind]; 2] {
    use Kind::*;
    const MEMORY: &[Kind] = &[Block, Pages, View, Mapping];
    let first: &[Kind] = match op {
        Op::Map(_) => return [&[Handle], &[Reservation]],
        Op::Copy(_) => return [MEMORY, MEMORY],
        Op::Write(_) | Op::Verify(_) => MEMORY,
        Op::Free(_) => &[Block, Pages, View],
        Op::Lock(_) | Op::Unlock(_) | Op::Register(_) | Op::Deregister(_) => &[Block, Pages],
        Op::SvmSet(_) | Op::Prefetch(_) => &[Pages],
        Op::Unreserve(_) => &[Reservation],
        Op::Release(_) => &[Handle],
        Op::Unmap(_) | Op::SetAccess(_) | Op::Retain(_) => &[Mapping],
        Op::Export(keys) if keys.flags.is_some() => &[Block],
        Op::Export(_) => &[Block, Handle],
        Op::Import(_) | Op::Close(_) => &[HandleDescriptor, BlockDescriptor],
        Op::Fault(_) => &[Block, Mapping],
        Op::Query(_) => &[Block, Pages, View, Reservation, Handle, Mapping],
        _ => &[Block],
    };
    [first, &[]]
}

impl<'s> Names<'s> {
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
                Op::Parallel(keys) => {
                    if keys.threads > 1 {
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
        for name in super::walk(body).filter_map(|step| step.op.makes()) {
            self.groups
                .get_mut(name)
                .into_iter()
                .for_each(|group| group.members = None);
        }
    }

    /// The rules for groups that threads take from outside.
    fn shared(&self, body: &[Step]) -> Result<(), Problem> {
        let outside = |name: &Name| self.groups.get(name).is_some_and(|g| g.ended.is_none());
        let changed = super::walk(body).filter_map(|step| step.op.changes());
        let divided: HashSet<&Name> = changed
            .map(|r| &r.name)
            .filter(|name| outside(name))
            .collect();
        for step in super::walk(body) {
            let refuse = |why: String| Err(Problem::new(step.at.span.clone(), why));
            let mut used = step.op.uses().into_iter().flatten();
            if let Some(used) = used.find(|r| r.part != Part::All && divided.contains(&r.name)) {
                let name = &used.name;
                return refuse(format!(
                    "the threads divide `{name}` among them, so name all of it"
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
        let op = &step.op;
        let mut source = None;
        for (used, kinds) in op.uses().into_iter().zip(accepted(op)) {
            if let Some(used) = used {
                let kind = self.check_use(op, used, kinds, success)?;
                source.get_or_insert(kind);
            }
        }
        match op {
            Op::Reinit(_) => {
                let ended = Some(step.at.line);
                self.groups
                    .values_mut()
                    .for_each(|group| group.ended = group.ended.or(ended));
                self.extra_references = 0;
            }
            Op::Init(_) => self.extra_references = self.extra_references.saturating_add(1),
            Op::ShutDown(_) => {
                let left = self.extra_references.checked_sub(1);
                self.extra_references =
                    left.ok_or("`shut-down` needs an `init` before it; or use `reinit`")?;
            }
            Op::Lock(keys) => self
                .groups
                .get_mut(&keys.name.name)
                .into_iter()
                .for_each(|g| g.locked = true),
            Op::Unlock(keys) if !self.groups[&keys.name.name].locked && !self.allow_undefined => {
                return Err(undefined(format!("`{}` is not locked", keys.name)));
            }
            _ => {}
        }
        if let (true, Some(used)) = (op.destroys(), op.uses()[0]) {
            self.destroy(used, success, step.at.line);
        }
        op.makes()
            .map_or(Ok(()), |name| self.make(name, op, source, success))
    }

    fn check_use(
        &self,
        op: &Op,
        used: &Ref,
        kinds: &[Kind],
        success: Success,
    ) -> Result<Kind, String> {
        let Some(group) = self.groups.get(&used.name) else {
            let mut names: Vec<&str> = self.groups.keys().map(|name| name.as_str()).collect();
            names.sort_unstable();
            names.truncate(FOLLOWED as usize);
            return Err(UnknownWord::new("name", used.name.as_str(), &names).to_string());
        };
        if !kinds.contains(&group.kind) {
            let (word, kind) = (op.word(), group.kind);
            return Err(format!(
                "`{word}` takes {} here, but `{used}` is {kind}",
                kinds[0]
            ));
        }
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
        let is_vmem = matches!(group.kind, Kind::Reservation | Kind::Handle | Kind::Mapping);
        let touches = matches!(
            op,
            Op::Write(_) | Op::Verify(_) | Op::Copy(_) | Op::Fault(_)
        );
        match (gone, op) {
            (None, _) | (_, Op::Query(_)) => Ok(group.kind),
            // The vmem calls document an error for stale arguments.
            _ if is_vmem && !touches && success == Success::Never => Ok(group.kind),
            (Some(gone), _) if is_vmem && !touches => Err(format!(
                "{gone}; to test that the call is refused, give the error in `expect`"
            )),
            (Some(_), Op::Free(_)) if self.allow_undefined && group.kind == Kind::Block => {
                Ok(group.kind)
            }
            (Some(gone), Op::Free(_)) if group.kind == Kind::Block => Err(undefined(gone)),
            (Some(gone), _) => Err(gone),
        }
    }

    fn destroy(&mut self, used: &Ref, success: Success, line: u32) {
        let Some(group) = self.groups.get_mut(&used.name) else {
            return;
        };
        match (success, &mut group.members) {
            (Success::Never, _) => return,
            (Success::Possible, members) => return *members = None,
            (Success::Certain, Some(members)) => {
                used.part
                    .indices(members.len())
                    .for_each(|index| members[index] = false);
            }
            (Success::Certain, None) => {}
        }
        if used.part == Part::All
            || group
                .members
                .as_ref()
                .is_some_and(|live| !live.contains(&true))
        {
            group.ended.get_or_insert(line);
        }
    }

    fn make(
        &mut self,
        name: &'s Name,
        op: &Op,
        source: Option<Kind>,
        success: Success,
    ) -> Result<(), String> {
        let (kind, count) = match (op, source) {
            (Op::Alloc(keys), _) if keys.via == Some(Via::System) => (Kind::Pages, keys.objects()),
            (Op::Alloc(keys), _) => (Kind::Block, keys.objects()),
            (Op::Create(keys), _) => (Kind::Handle, keys.objects()),
            (Op::Reserve(keys), _) => (
                Kind::Reservation,
                Some(keys.count.unwrap_or(1) * keys.size.per_count()),
            ),
            (Op::Map(_), _) => (Kind::Mapping, None),
            (Op::Export(_), Some(Kind::Handle)) => (Kind::HandleDescriptor, None),
            (Op::Export(_), _) => (Kind::BlockDescriptor, None),
            (Op::Retain(_), _) | (_, Some(Kind::HandleDescriptor)) => (Kind::Handle, None),
            _ => (Kind::View, None),
        };
        let count = count.filter(|&count| success == Success::Certain && count <= FOLLOWED);
        let fresh = count.map(|count| vec![true; count as usize]);
        match self
            .groups
            .get_mut(name)
            .filter(|group| group.ended.is_none())
        {
            Some(group) if group.kind != kind => {
                return Err(format!(
                    "`{name}` is still {}, so it cannot be {kind} too",
                    group.kind
                ));
            }
            Some(_) if success == Success::Never => {}
            Some(group) => {
                let joined = group
                    .members
                    .take()
                    .zip(fresh)
                    .map(|(old, new)| [old, new].concat());
                group.members = joined.filter(|all| all.len() as u64 <= FOLLOWED);
            }
            None => {
                self.groups.insert(
                    name,
                    Group {
                        kind,
                        members: fresh,
                        ended: None,
                        locked: false,
                    },
                );
            }
        }
        Ok(())
    }
}

fn undefined(what: String) -> String {
    format!("{what}, so this call is undefined; to make it anyway, set `allow-undefined = true`")
}
