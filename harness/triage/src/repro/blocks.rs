//! The steps that allocate, and those that act on memory, as C.

use hsa_stress_model::machine::AgentId;
use hsa_stress_model::plan::Planned;
use hsa_stress_model::signature::Flaw;
use hsa_stress_scenario::op::{Alloc, CopyKeys, HandleType, How, SvmSet};
use hsa_stress_scenario::{AgentKind, Call, Op, Permission, Sizes, Status, Via};

use super::calls::is_certain;
use super::objects::{Batch, Kind, MOST_OBJECTS, Member, Run, State};
use super::probes::Moment;
use super::{NoForm, Program};

impl Program<'_> {
    /// Declares what a step makes, and writes `make` for each member.
    pub(super) fn make_all(
        &mut self,
        planned: &Planned,
        (kind, sizes, count): (Kind, &Sizes, Option<u64>),
        make: impl FnOnce(&mut Self, &Member),
    ) -> Result<(), NoForm> {
        let (Some(place), Some(name)) = (planned.place, planned.step.op.makes()) else {
            return Ok(());
        };
        if let Sizes::Range(_) = sizes {
            return Err(NoForm::new("it draws sizes from a range"));
        }
        let sizes: Vec<_> = sizes
            .written()
            .into_iter()
            .map(|size| self.bytes(size, place))
            .collect();
        // Until refused: one more than can fit.
        let smallest = sizes
            .iter()
            .map(|size| size.here.max(4096))
            .min()
            .unwrap_or(1);
        let fits = self.machine.memories[place.memory].size_bytes / smallest;
        let doubtful = count.is_none() || !is_certain(&planned.context);
        let count = count.unwrap_or((fits + 1).min(MOST_OBJECTS));
        let (variable, origin) = (name.to_string(), usize::MAX);
        let batch = self.add_batch(Batch {
            variable,
            kind,
            place,
            count,
            sizes,
            doubtful,
            origin,
        })?;
        let member = self.batches[batch].member(if count == 1 { "0" } else { "i" });
        let (code, ()) = self.nested(|this| make(this, &member));
        match count {
            1 => self.code.append(code),
            _ => self
                .code
                .block(&format!("for (size_t i = 0; i < {count}; i++)"), code),
        }
        if planned.context.may_succeed() {
            self.join(planned.makes, batch);
        }
        Ok(())
    }

    pub(super) fn allocate(&mut self, planned: &Planned, keys: &Alloc) -> Result<(), NoForm> {
        let kind = match (&planned.step.op, keys.via) {
            (Op::Create(_), _) => Kind::Handle,
            (_, Some(Via::System)) => Kind::Pages,
            _ => Kind::Block,
        };
        let mut context = planned.context;
        if let Some(place) = planned.place.filter(|_| keys.until.is_some()) {
            if self.machine.owner(place.memory).uses_host_ram {
                return Err(NoForm::new(
                    "it fills the host's memory, which needs the memory budget",
                ));
            }
            context.expect = context
                .expect
                .or(Some(&[Status::SUCCESS, Status::OUT_OF_RESOURCES]));
        }
        self.make_all(
            planned,
            (kind, &keys.size, keys.objects()),
            |this, member| {
                let Member {
                    value, size, batch, ..
                } = member;
                if kind == Kind::Pages {
                    this.code.line(format!("{value} = map_pages({size});"));
                    return this.watch(Moment::Made, member);
                }
                let (pool, flags) = (this.pool(batch.place.memory), keys.flag_bits());
                let pinned = if keys.handle_type == Some(HandleType::Pinned) {
                    "PINNED"
                } else {
                    "NONE"
                };
                let (call, arguments) = match (kind, batch.place.via) {
                    (Kind::Handle, _) => (
                        Call::Create,
                        format!("{pool}, {size}, MEMORY_TYPE_{pinned}, {flags}, &{value}"),
                    ),
                    (_, Via::Region) => (
                        Call::RegionAllocate,
                        format!("REGION({pool}), {size}, &{value}"),
                    ),
                    _ => (
                        Call::PoolAllocate,
                        format!("{pool}, {size}, {flags}, &{value}"),
                    ),
                };
                this.making(call, &arguments, &context, member);
                if kind == Kind::Handle
                    && this.seeks(Flaw::WrongProperties)
                    && !batch.doubtful
                    && context.line == this.failure.finding.line
                {
                    this.probe(&format!(
                        "CHECK(properties_of({value}).pool.handle, ==, {pool}.handle);"
                    ));
                    this.probe(&format!(
                        "CHECK(properties_of({value}).type, ==, MEMORY_TYPE_{pinned});"
                    ));
                }
            },
        )?;
        if let (Some(least), Some(place), true) =
            (keys.at_least, planned.place, self.seeks(Flaw::RefusedEarly))
        {
            let least = self.bytes(least, place).c;
            self.probe(&format!("CHECK(granted_bytes, >=, {least});"));
        }
        Ok(())
    }

    /// Writes a step that makes one call for each of its objects, or only checks them.
    pub(super) fn act(&mut self, planned: &Planned) {
        for mut run in self.used(planned, 0) {
            if planned.context.may_succeed() {
                let gpus: Vec<AgentId> = self.machine.agents_of(AgentKind::Gpu).collect();
                self.change(&mut run, |state| follow(planned, &gpus, state));
            }
            self.each(&run, false, |this, member| {
                this.act_on(planned, member);
                let moment = if member.state.live {
                    Moment::Used
                } else {
                    Moment::Ended
                };
                this.watch(moment, member);
            });
        }
    }

    fn act_on(&mut self, planned: &Planned, member: &Member) {
        let Member { value, size, .. } = member;
        let (op, context) = (&planned.step.op, Some(&planned.context));
        let gpu = self.machine.agents_of(AgentKind::Gpu).next();
        let toward = planned.agents.first().copied().or(gpu).unwrap_or_default();
        let (call, arguments) = match op {
            Op::Write(_) => return self.stamp(member, planned.agents.first().copied()),
            Op::Unlock(_) => (Call::Unlock, value.clone()),
            Op::Register(_) => (Call::Register, format!("{value}, {size}")),
            Op::Deregister(_) => (Call::Deregister, format!("{value}, {size}")),
            Op::SetUserdata(_) => (Call::SetUserData, format!("{value}, {value}")),
            Op::Watch(_) => (Call::Watch, format!("{value}, on_free, NULL")),
            Op::Unwatch(_) => (Call::Unwatch, format!("{value}, on_free")),
            Op::Assign(_) => (
                Call::AssignAgent,
                format!("{value}, {}, HSA_ACCESS_PERMISSION_RW", self.agent(toward)),
            ),
            Op::SvmSet(keys) => (
                Call::SvmSet,
                format!("{value}, {size}, {}", self.svm_attributes(planned, keys)),
            ),
            Op::AllowAccess(_) => {
                let (list, count) = self.agent_list(&planned.agents);
                (Call::AllowAccess, format!("{count}, {list}, NULL, {value}"))
            }
            Op::Lock(_) => {
                let (list, count) = self.agent_list(&planned.agents);
                let (start, out) = (
                    format!("{value}, {size}, {list}, {count}"),
                    "&(void *){NULL}",
                );
                match planned.place {
                    Some(place) => (
                        Call::LockToPool,
                        format!("{start}, {}, 0, {out}", self.pool(place.memory)),
                    ),
                    None => (Call::Lock, format!("{start}, {out}")),
                }
            }
            Op::Prefetch(_) => {
                let arguments = format!("{value}, {size}, {}", self.agent(toward));
                return self.asynchronous(Call::SvmPrefetch, &arguments, planned);
            }
            Op::Fill(keys) => {
                let filled = keys
                    .size
                    .map_or(size.clone(), |size| self.bytes(size, member.batch.place).c);
                let arguments = format!("{value}, {:#x}, {filled} / 4", keys.value);
                self.call(Call::Fill, &arguments, context);
                return self.watch_fill(member, keys.value, &filled);
            }
            _ => return,
        };
        self.call(call, &arguments, context);
    }

    /// The list of attributes, and its length.
    fn svm_attributes(&mut self, planned: &Planned, keys: &SvmSet) -> String {
        let granted = keys.agents.as_ref().map_or(0, |agents| agents.len());
        let names = std::iter::repeat_n("AGENT_ACCESSIBLE", granted).chain(["PREFERRED_LOCATION"]);
        let pairs = names.zip(&planned.agents);
        let mut pairs: Vec<_> = pairs
            .map(|(name, &agent)| (name, self.agent(agent) + ".handle"))
            .collect();
        pairs.extend(
            keys.read_mostly
                .map(|mostly| ("READ_MOSTLY", u8::from(mostly).to_string())),
        );
        let list = pairs
            .iter()
            .map(|(name, value)| format!("{{HSA_AMD_SVM_ATTRIB_{name}, {value}}}"));
        let list = Vec::from_iter(list).join(", ");
        format!(
            "((hsa_amd_svm_attribute_pair_t[]){{{list}}}), {}",
            pairs.len()
        )
    }

    /// Writes a call whose last arguments are its signals, and waits for it.
    fn asynchronous(&mut self, call: Call, arguments: &str, planned: &Planned) {
        let done = self.identifiers.like("done");
        self.code
            .line(format!("hsa_signal_t {done} = new_signal();"));
        self.call(
            call,
            &format!("{arguments}, 0, NULL, {done}"),
            Some(&planned.context),
        );
        if self.seeks(Flaw::SignalFailed) {
            self.probe(&format!("CHECK(wait_for({done}), ==, 0);"));
        } else if planned.context.may_succeed() {
            self.code.line(format!("SETUP(wait_for({done}));"));
        }
    }

    pub(super) fn copy(&mut self, planned: &Planned, keys: &CopyKeys) {
        let sources: Vec<Run> = self.used(planned, 0);
        for (run, source) in self.used(planned, 1).iter().zip(sources.iter().cycle()) {
            self.each(run, false, |this, to| {
                let turn = match source.len() {
                    1 => "0".to_owned(),
                    count => format!("{} % {count}", to.turn),
                };
                let from = this.member(source, &turn);
                let size = match keys.size {
                    Some(size) => this.bytes(size, to.batch.place).c,
                    None if from.size == to.size => to.size.clone(),
                    None => format!("({0} < {1} ? {0} : {1})", from.size, to.size),
                };
                if keys.how == Some(How::Sync) {
                    let arguments = format!("{}, {}, {size}", to.value, from.value);
                    this.call(Call::Copy, &arguments, Some(&planned.context));
                } else {
                    let [into, out_of] = [to, &from].map(|side| {
                        format!("{}, {}", side.value, this.agent(side.batch.place.agent))
                    });
                    this.asynchronous(
                        Call::AsyncCopy,
                        &format!("{into}, {out_of}, {size}"),
                        planned,
                    );
                }
                this.watch_copy(&from, to, &size);
            });
        }
    }
}

/// What a step that works does to an object's state.
fn follow(planned: &Planned, gpus: &[AgentId], state: &mut State) {
    let grant = |agents: &[AgentId]| agents.iter().map(|&a| (a, Permission::ReadWrite)).collect();
    match &planned.step.op {
        Op::AllowAccess(_) => state.access = grant(&planned.agents),
        Op::Lock(_) => {
            state.locks += 1;
            state.access = grant(if planned.agents.is_empty() {
                gpus
            } else {
                &planned.agents
            });
        }
        Op::Unlock(_) => state.locks = state.locks.saturating_sub(1),
        Op::SetUserdata(_) => state.tagged = true,
        Op::Watch(_) => state.watched = true,
        Op::Unwatch(_) => state.watched = false,
        _ => {}
    }
}
