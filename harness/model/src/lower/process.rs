//! `process`, and `parallel` with `processes`: what a process hands down, and what it takes up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_scenario::op::{End, Processes};
use hsa_stress_scenario::{Call, Check};

use super::lifecycle;
use crate::Flow;
use crate::action::{Action, Executor, Site};
use crate::allowance::Cost;
use crate::backing::{Backing, Physical};
use crate::checks::{access, content};
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::inheritance::{Inheritance, Inherited, ProcessId, SharedMemory};
use crate::object::{Block, Descriptor, IpcHandle, Object};
use crate::plan::{GroupId, Planned};
use crate::run::Run;

/// How many identities of patterns each process has to itself.
const IDENTITIES: u64 = 1 << 40;

/// Runs a step's body in other processes. What they wrote to shared memory must then show here, and
/// nothing else may have changed.
pub fn start(
    run: &mut Run<impl Executor>,
    groups: &Groups,
    step: &Planned,
    how: Processes,
) -> Flow {
    let mut shared = Vec::new();
    let objects = hand_down(run, groups, step, how, &mut shared)?;
    let memories = Vec::from_iter(shared.iter().map(|physical| {
        let mut state = *physical.state();
        state.contended |= how.count > 1;
        SharedMemory {
            memory: physical.memory,
            bytes: physical.bytes,
            state,
        }
    }));
    let (position, follows_failure) = (run.position, !run.state().all_succeeded());
    let child = |number| Inheritance {
        id: ProcessId {
            line: position.line,
            number: (how.count > 1).then_some(number),
        },
        position,
        stream: run.spawned + 1 + u64::from(number),
        first_identity: run.world.next_identity.fetch_add(IDENTITIES, Relaxed),
        follows_failure,
        races: run.world.races || how.count > 1,
        memories: memories.clone(),
        objects: objects.clone(),
    };
    let children = Vec::from_iter((0..how.count).map(child));
    run.spawned += u64::from(how.count);
    let is_in_turns = run.world.without.contains(&Circumstance::Processes);
    if how.count > 1 {
        run.note(Circumstance::Processes);
    }
    for together in children.chunks(if is_in_turns { 1 } else { children.len() }) {
        for ended in run.executor.processes(step, together.to_vec())? {
            for (physical, left) in shared.iter().zip(ended.memories) {
                let (old, new) = (physical.state().stamp, left.state.stamp);
                run.world
                    .budget
                    .retouch(physical.memory, old.bytes(), new.bytes());
                physical.state().stamp = new;
            }
        }
    }
    run.enter(step.context.line);
    let forked = BTreeSet::from_iter(
        objects
            .iter()
            .filter_map(|(id, object)| matches!(object, Inherited::Block { .. }).then_some(*id)),
    );
    for (id, group) in groups
        .0
        .iter()
        .enumerate()
        .filter(|_| run.world.runs(Check::Content))
    {
        for object in group.members.iter().filter(|it| it.is_live()) {
            let is_shared =
                |it: &Arc<Backing>| shared.iter().any(|own| Arc::ptr_eq(own, &it.physical));
            if forked.contains(&id) || object.backing().is_some_and(is_shared) {
                content::verify(run, object, None);
            }
        }
    }
    Ok(())
}

/// The objects that a step's body names and its processes can see. Their memory is added to `shared`.
fn hand_down(
    run: &Run<impl Executor>,
    groups: &Groups,
    step: &Planned,
    how: Processes,
    shared: &mut Vec<Arc<Physical>>,
) -> Flow<Vec<(GroupId, Inherited)>> {
    let mut named = BTreeSet::new();
    step.visit(&mut |inner| named.extend(inner.used_groups().map(|(id, _)| id)));
    named.retain(|&id| {
        groups.0[id]
            .kind()
            .is_some_and(|kind| kind.is_inherited(how.start))
    });
    let mut share = |physical: &Arc<Physical>| {
        let known = shared.iter().position(|it| Arc::ptr_eq(it, physical));
        known.unwrap_or_else(|| {
            shared.push(Arc::clone(physical));
            shared.len() - 1
        })
    };
    let mut objects = Vec::new();
    for id in named {
        for object in groups.0[id].members.iter() {
            objects.push((
                id,
                match object {
                    Object::Descriptor(Descriptor {
                        fd,
                        backing,
                        offset,
                    }) => Inherited::Descriptor {
                        fd: *fd,
                        offset: *offset,
                        shared: share(&backing.physical),
                    },
                    Object::IpcHandle(handle) => Inherited::IpcHandle {
                        words: handle.words,
                        kind: handle.kind,
                        shared: share(&handle.physical),
                    },
                    Object::Block(block) if block.kind.is_on_gpu() => {
                        return Err(
                            run.invalid("a forked process sees the host's blocks, and not a GPU's")
                        );
                    }
                    Object::Block(block) if block.sound => Inherited::Block {
                        extent: block.extent,
                        memory: block.memory(),
                        via: block.via,
                        kind: block.kind,
                        stamp: block.stamp(),
                    },
                    _ => Inherited::Gone(object.tombstone()),
                },
            ));
        }
    }
    Ok(objects)
}

/// Runs a step's body in one of the processes that it starts.
pub fn child(run: &mut Run<impl Executor>, step: &Planned, inheritance: &mut Inheritance) -> Flow {
    run.rng.set_stream(!inheritance.stream);
    (run.position, run.spawned) = (inheritance.position, inheritance.stream << 24);
    run.state().refused = inheritance.follows_failure;
    run.enter(step.context.line);
    let mut groups = Groups::default();
    step.visit(&mut |inner| groups.admit(inner));
    // The parent pays for this memory, and keeps it allocated.
    let buffers = Vec::from_iter(inheritance.memories.iter().map(|it| {
        run.world.budget.take(it.memory, it.bytes);
        run.world
            .budget
            .retouch(it.memory, 0, it.state.stamp.bytes());
        Backing::new(
            Physical::new(it.memory, it.bytes, it.state),
            Cost::default(),
        )
    }));
    for (id, inherited) in &inheritance.objects {
        let Some(object) = take_up(run, inherited, &buffers) else {
            continue;
        };
        let group = &mut groups.0[*id];
        (group.live, group.line) = (
            group.live + usize::from(object.is_live()),
            step.context.line,
        );
        group.members.to_mut().push(object);
    }
    let done = super::steps(run, &mut groups, &step.body);
    run.perform(Action::Recover);
    let gives_back = step
        .step
        .op
        .processes()
        .is_some_and(|it| it.end == End::Exit);
    if done.is_ok() && gives_back && !run.world.is_forked {
        lifecycle::tear_down(run, &mut groups);
    }
    for (shared, buffer) in inheritance.memories.iter_mut().zip(buffers) {
        shared.state.stamp = buffer.state().stamp;
        run.drop_backing(buffer);
    }
    done
}

fn take_up(
    run: &mut Run<impl Executor>,
    inherited: &Inherited,
    buffers: &[Arc<Backing>],
) -> Option<Object> {
    Some(match *inherited {
        Inherited::Gone(tombstone) => Object::Tombstone(tombstone),
        // The steps may close it, and may then run again.
        Inherited::Descriptor { fd, offset, shared } => {
            let (fd, backing) = (run.executor.duplicate(fd)?, Arc::clone(&buffers[shared]));
            run.charge(Cost::DESCRIPTOR);
            Object::Descriptor(Descriptor {
                fd,
                backing,
                offset,
            })
        }
        Inherited::IpcHandle {
            words,
            kind,
            shared,
        } => Object::IpcHandle(Box::new(IpcHandle {
            words,
            kind,
            physical: Arc::clone(&buffers[shared].physical),
            exporter: Arc::downgrade(&buffers[shared]),
            is_inherited: true,
        })),
        Inherited::Block {
            extent,
            memory,
            via,
            kind,
            stamp,
        } => {
            run.world.budget.take(memory, extent.bytes);
            run.world.budget.retouch(memory, 0, stamp.bytes());
            let mut block = Block::new(extent, memory, via, kind);
            (block.identity, block.cover) = (stamp.identity, stamp.cover);
            access::inherited(run, Site::on(Call::Fork, kind, extent), &mut block);
            Object::Block(block)
        }
    })
}
