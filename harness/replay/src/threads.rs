//! Turns the calls of several threads into `parallel` steps.
//!
//! A recording does not show how the program made its threads wait for one another. So calls run at the
//! same time only while none can depend on another thread's: a `parallel` ends where a thread is about
//! to use what another has changed in it.

use std::collections::HashMap;

use hsa_stress_scenario::{Name, Op, Sizes};

use crate::notes::{Note, Notes};
use crate::processes::{Call, Line};

/// More would need `--disruptive`.
const MOST_THREADS: usize = 64;
/// A thread may allocate before others have freed this much, which raises the peak by no more.
const MOST_OVERTAKEN_BYTES: u64 = 64 << 20;

/// What is known of an object that has a name.
#[derive(Default)]
struct Object {
    /// The objects that it was made from.
    sources: Vec<Name>,
    bytes: u64,
}

/// Who has done something to an object.
#[derive(Clone, Copy, PartialEq)]
enum Users {
    One(u64),
    Several,
}

/// The objects to which threads have done one kind of thing.
#[derive(Default)]
struct Marks(HashMap<Name, Users>);

impl Marks {
    fn add(&mut self, name: &Name, thread: u64) {
        let users = self.0.entry(name.clone()).or_insert(Users::One(thread));
        if *users != Users::One(thread) {
            *users = Users::Several;
        }
    }

    fn has_others(&self, name: &Name, thread: u64) -> bool {
        self.0.get(name).is_some_and(|&it| it != Users::One(thread))
    }
}

/// Calls that can run in any order, as long as each thread keeps its own.
#[derive(Default)]
struct Batch {
    calls: Vec<Call>,
    threads: Vec<u64>,
    used: Marks,
    changed: Marks,
    /// The reservations in which addresses have become vacant.
    unmapped: Marks,
    freed_bytes: HashMap<u64, u64>,
}

#[derive(Default)]
struct Batcher {
    objects: HashMap<Name, Object>,
    /// The first thread of each process, which the replay's own stands for.
    main_threads: HashMap<u32, u64>,
    batch: Batch,
    lines: Vec<Line>,
}

/// Puts the calls of each process among `lines` on threads.
pub fn assign(lines: Vec<Line>, notes: &mut Notes) -> Vec<Line> {
    let mut batcher = Batcher::default();
    for line in lines {
        let Line::Call(call) = line else {
            batcher.end_batch(notes);
            batcher.lines.push(line);
            continue;
        };
        let main = *batcher
            .main_threads
            .entry(call.process)
            .or_insert(call.thread);
        batcher.learn(&call.step.op);
        // The model passes a wrong object, and stops the runtime, only while no other thread runs.
        if call.step.expect.is_some() || call.step.op.row().is_global {
            batcher.end_batch(notes);
            notes.add(Note::MovedToMainThread, (call.thread != main).into());
            batcher.lines.push(Line::Call(call));
            continue;
        } else if !batcher.admits(&call) {
            batcher.end_batch(notes);
        }
        batcher.add(*call);
    }
    batcher.end_batch(notes);
    batcher.lines
}

impl Batcher {
    fn learn(&mut self, op: &Op) {
        let Some(made) = op.makes() else { return };
        let bytes = match op {
            Op::Alloc(keys) | Op::Create(keys) if let Sizes::One(size) = keys.size => size.plain(),
            _ => None,
        };
        let sources = Vec::from_iter(op.names().filter(|&name| name != made).cloned());
        let inherited = sources.iter().map(|name| self.bytes_of(name)).max();
        let bytes = bytes.or(inherited).unwrap_or(0);
        self.objects.insert(made.clone(), Object { sources, bytes });
    }

    fn bytes_of(&self, name: &Name) -> u64 {
        self.objects.get(name).map_or(0, |it| it.bytes)
    }

    fn sources_of(&self, name: &Name) -> &[Name] {
        self.objects.get(name).map_or(&[], |it| &it.sources)
    }

    /// The objects that an operation names, and those that they were made from.
    fn used_by(&self, op: &Op) -> Vec<Name> {
        let mut used = Vec::from_iter(op.names().cloned());
        used.extend(op.names().flat_map(|name| self.sources_of(name)).cloned());
        used
    }

    fn admits(&self, call: &Call) -> bool {
        let (batch, op, thread) = (&self.batch, &call.step.op, call.thread);
        let others = batch.freed_bytes.iter().filter(|(it, _)| **it != thread);
        let overtakes = || others.map(|(_, &bytes)| bytes).sum::<u64>() > MOST_OVERTAKEN_BYTES;
        let depends = (self.used_by(op).iter()).any(|it| batch.changed.has_others(it, thread))
            || op
                .changed_names()
                .any(|it| batch.used.has_others(it, thread))
            || match op {
                Op::Map(keys) => batch.unmapped.has_others(&keys.at.name, thread),
                Op::Alloc(_) | Op::Create(_) => overtakes(),
                // Memory is counted when the threads end, and this would release any that an unmap kept.
                Op::Unreserve(keys) => batch.unmapped.0.contains_key(&keys.name.name),
                _ => false,
            };
        !depends && (batch.threads.len() < MOST_THREADS || batch.threads.contains(&thread))
    }

    fn add(&mut self, call: Call) {
        let (op, thread) = (&call.step.op, call.thread);
        for name in self.used_by(op) {
            self.batch.used.add(&name, thread);
        }
        for name in op.changed_names() {
            self.batch.changed.add(name, thread);
            if op.destroys() {
                let bytes = self.bytes_of(name).min(MOST_OVERTAKEN_BYTES + 1);
                *self.batch.freed_bytes.entry(thread).or_default() += bytes;
            }
            if let Op::Unmap(_) = op {
                for source in self.sources_of(name).to_vec() {
                    self.batch.unmapped.add(&source, thread);
                }
            }
        }
        if !self.batch.threads.contains(&thread) {
            self.batch.threads.push(thread);
        }
        self.batch.calls.push(call);
    }

    fn end_batch(&mut self, notes: &mut Notes) {
        let Batch { calls, threads, .. } = std::mem::take(&mut self.batch);
        let is_main = |call: &Call| self.main_threads[&call.process] == call.thread;
        if calls.iter().all(is_main) {
            return (self.lines).extend(calls.into_iter().map(|it| Line::Call(Box::new(it))));
        }
        notes.count(Note::Threads);
        self.lines.push(Line::OpenThreads(threads.len()));
        for mut call in calls {
            let place = threads.iter().position(|&it| it == call.thread);
            call.step.thread = place.map(|place| place as u32);
            self.lines.push(Line::Call(Box::new(call)));
        }
        self.lines.push(Line::Close);
    }
}
