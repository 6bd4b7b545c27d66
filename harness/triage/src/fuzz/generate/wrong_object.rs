//! Moves that give a call an object or a range that it is not meant for. It may succeed or refuse.

use hsa_stress_scenario::op::{
    AllowAccess, Export, Fill, Free, FreeVia, Import, ImportVia, IpcAttach, IpcCreate, Lock, Map,
    On, Prefetch, Query, Retain, SetAccess, SvmSet,
};
use hsa_stress_scenario::{Effect, Kind, Name, Need, Op, Permission, Role, Row, Size, Window};
use rand::seq::SliceRandom;

use super::Generator;
use super::object::{Live, Mark};
use super::style::PAGE;

/// How many calls one move tries on its object, at most.
const MOST_CALLS: usize = 6;

impl Generator<'_> {
    /// Gives an object of any kind, live or gone, to calls that their rows say are not meant for it.
    pub(super) fn wrong_object(&mut self) -> Option<()> {
        // The model cannot tell whether another thread has been given the same address.
        let kind = self.any(Kind::ALL).filter(|_| !self.setting.threads)?;
        let suits = |it: &Live| it.count <= 8 && !it.is(Mark::Doubtful);
        let mut object = self.obtain(kind, suits)?;
        if self.one_in(2) {
            self.destroy(&object);
            // Memory that went long ago may have been handed out again.
            let oldest = self
                .gone
                .iter()
                .find(|it| it.kind == kind && suits(it))
                .cloned();
            object = oldest
                .filter(|_| self.one_in(4))
                .or(self.gone.last().cloned())?;
        }
        let mut calls = self.calls_on(&object, Window::default())?;
        calls.retain(|op| is_wrong(op, &object));
        calls.shuffle(&mut self.rng);
        for op in calls.into_iter().take(MOST_CALLS) {
            if self.can_try(&op, &object) {
                self.try_call(op, &mut object);
            }
        }
        Some(())
    }

    /// Gives a call the right kind of object, with a range that is empty, ragged or runs past its
    /// end, or in a memory that the call does not take.
    pub(super) fn wrong_range(&mut self) -> Option<()> {
        let kinds = [Kind::Block, Kind::Block, Kind::Mapping, Kind::IpcHandle];
        let kind = self.any(&kinds).filter(|_| !self.setting.threads)?;
        let mut object = self.obtain(kind, |it| it.count == 1 && it.is_whole())?;
        let start = self.offset(object.bytes, 1);
        let rest = object.bytes - start;
        let window = Window {
            offset: (start != 0).then_some(Size::bytes(start)),
            size: self
                .any(&[0, 1, rest, rest + 1, rest + PAGE])
                .map(Size::bytes),
        };
        let mut calls = self.calls_on(&object, window)?;
        calls.retain(|op| {
            let row = op.row();
            // A fill past the end would be a write to whatever lies there.
            let is_safe = row.operands[0].is_some_and(|it| it.role != Role::Writes);
            let locks_host = row.effect == Some(Effect::Locks) && !self.is_gpu(object.place.agent);
            let takes_range = row.window != Window::default();
            takes_range
                && is_safe
                && !locks_host
                && !is_wrong(op, &object)
                && self.can_try(op, &object)
        });
        calls.shuffle(&mut self.rng);
        let op = calls.pop()?;
        let made = op
            .row()
            .result
            .and_then(|(name, made)| Some((name.clone(), made.kind(Some(kind))?)));
        self.try_call(op, &mut object);
        if let Some((name, kind)) = made {
            self.step(kind.undo(name.all(), None, None), None);
        }
        Some(())
    }

    /// The operations that pass an object to a call, given this one, as far as the style has them.
    fn calls_on(&mut self, object: &Live, Window { offset, size }: Window) -> Option<Vec<Op>> {
        let gpu = self.any(self.gpus)?;
        let (gpu, at) = (self.label(gpu), object.all());
        let on = || On { name: at.clone() };
        let other = |kind| {
            self.objects
                .iter()
                .rfind(|it| it.kind == kind && it.count == 1)
        };
        let handle = other(Kind::Handle).map(Live::all);
        let reservation = other(Kind::Reservation).map(Live::all);
        let mut result = || {
            self.names += 1;
            Name::numbered("result.", self.names)
        };
        let free = |via| {
            Op::Free(Free {
                name: at.clone(),
                order: None,
                via,
            })
        };
        let mut calls = vec![
            free(None),
            free(Some(FreeVia::Ipc)),
            free(Some(FreeVia::Interop)),
            Op::Query(Query {
                name: Some(at.clone()),
            }),
            Op::SetUserdata(on()),
            Op::Watch(on()),
            Op::Unwatch(on()),
            Op::Register(on()),
            Op::Close(on()),
            Op::AllowAccess(AllowAccess {
                name: at.clone(),
                agents: gpu.into(),
            }),
            Op::Lock(Lock {
                name: at.clone(),
                offset,
                size,
                ..Lock::default()
            }),
            Op::Fill(Fill {
                name: at.clone(),
                value: 0,
                offset,
                size,
            }),
            Op::SetAccess(SetAccess {
                name: at.clone(),
                access: [(gpu, Permission::ReadWrite)].into(),
                separately: None,
                offset,
                size,
            }),
            Op::SvmSet(SvmSet {
                name: at.clone(),
                agents: Some(gpu.into()),
                ..SvmSet::default()
            }),
            Op::Prefetch(Prefetch {
                name: at.clone(),
                agent: Some(gpu),
                offset,
                size,
            }),
            Op::Retain(Retain {
                name: result(),
                from: at.clone(),
                offset,
            }),
            Op::Export(Export {
                name: result(),
                from: at.clone(),
                flags: None,
                offset,
                size,
            }),
            Op::IpcCreate(IpcCreate {
                name: result(),
                from: at.clone(),
                offset,
                size,
            }),
            Op::IpcAttach(IpcAttach {
                name: result(),
                from: at.clone(),
                agents: None,
                size,
            }),
        ];
        let ranges = [Kind::Handle, Kind::Mapping, Kind::Reservation];
        calls.extend(ranges.map(|kind| kind.undo(at.clone(), None, None)));
        for &via in ImportVia::ALL {
            let (name, from, via) = (result(), at.clone(), Some(via));
            calls.push(Op::Import(Import { name, from, via }));
        }
        let ends = [
            Some(at.clone()).zip(reservation),
            handle.zip(Some(at.clone())),
        ];
        for (handle, at) in ends.into_iter().flatten() {
            calls.push(Op::Map(Map {
                name: result(),
                handle,
                at,
                ..Map::default()
            }));
        }
        let mut bits = (0..).map(|bit| self.style.wrong_calls >> bit & 1 == 1);
        calls.retain(|_| bits.next() == Some(true));
        Some(calls)
    }

    /// Whether the call is defined on such an object, and the machine can make it.
    fn can_try(&self, op: &Op, object: &Live) -> bool {
        let row = op.row();
        let made = row
            .result
            .and_then(|(_, made)| made.kind(Some(object.kind)));
        let mut needs = row
            .needs
            .iter()
            .map(|it| it.0)
            .chain(made.and_then(Kind::need));
        let is_met = |need| self.has(need).is_some() && (need != Need::Ipc || self.style.uses_ipc);
        let on_gpu = object.is(Mark::OnGpu) || self.is_gpu(object.place.agent);
        let is_possible = match op {
            // A live mapping is filled like any memory, by an agent that has access.
            Op::Fill(_) if object.kind == Kind::Mapping && !object.is(Mark::Gone) => {
                !object.users.is_empty() && (!on_gpu || is_met(Need::Disruptive))
            }
            // A runtime that takes the object for memory has a GPU write to it, which may fault.
            Op::Fill(_) => !on_gpu || object.kind == Kind::Reservation || is_met(Need::Disruptive),
            // No call stands behind this.
            Op::Close(_) => object.kind != Kind::IpcHandle,
            // Detaching twice is an error, and freeing twice is undefined.
            Op::Free(_) if object.kind == Kind::View => true,
            _ => !row.trusts_operands,
        };
        is_possible && needs.all(is_met)
    }

    fn try_call(&mut self, op: Op, object: &mut Live) {
        let Row {
            agents,
            effect,
            uses_gpu,
            ..
        } = op.row();
        self.attempt(op, Some(object));
        if matches!(effect, Some(Effect::Grants | Effect::Locks)) {
            object.marks.insert(Mark::OnGpu);
        }
        // If it has worked, there is no telling who has access now, beside the owner.
        if (uses_gpu || !agents.is_empty()) && object.kind != Kind::View {
            object
                .users
                .truncate(usize::from(object.kind != Kind::Mapping));
        }
        let mut all = self.objects.iter_mut().chain(&mut self.gone);
        if let Some(own) = all.find(|it| it.name == object.name) {
            own.clone_from(object);
        }
    }
}

/// Whether an operation's row says that it is not meant for the object, as it is now.
fn is_wrong(op: &Op, object: &Live) -> bool {
    let mut operands = op.row().operands.into_iter().flatten();
    operands.any(|it| {
        it.objects.name == object.name
            && (object.is(Mark::Gone) || !it.kinds.contains(&object.kind))
    })
}
