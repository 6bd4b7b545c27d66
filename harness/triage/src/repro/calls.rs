//! One call as a statement: its arguments, and what is made of its status.

use std::time::Duration;

use hsa_stress_model::machine::{AgentId, Place};
use hsa_stress_model::plan::Context;
use hsa_stress_model::signature::{Flaw, Mismatch};
use hsa_stress_scenario::{
    AgentKind, Amount, Argument, Call, Check, Mistake, Size, Status, Via, Whole,
};

use super::code::{number, status};
use super::objects::{Bytes, Member};
use super::probes::Moment;
use super::{NoForm, Program};

/// The worker's limit on a call of a step that sets none.
const DEFAULT_LATENCY: Duration = Duration::from_secs(1);

impl Program<'_> {
    /// A call as an expression whose value is its status. It is checked if the finding is its.
    fn checked(
        &mut self,
        call: Call,
        arguments: &str,
        context: Option<&Context>,
    ) -> (String, bool) {
        let plain = format!("{call}({arguments})");
        let blamed = self.signature.call == Some(call);
        let allowed = context
            .and_then(|context| context.expect)
            .unwrap_or(&[Status::SUCCESS]);
        match self.signature.mismatch {
            // A race may show in any of the threads' calls, or in those that tidy up after them.
            Mismatch::Returned(_) if blamed || (self.has_threads && call != Call::Init) => {
                self.probes += 1;
                let names: Vec<String> = allowed.iter().copied().map(status).collect();
                (format!("EXPECT({plain}, {})", names.join(", ")), true)
            }
            _ if blamed && self.signature.check == Check::Latency => {
                self.probes += 1;
                let limit = context.and_then(|context| context.max_latency);
                let limit = limit.unwrap_or(DEFAULT_LATENCY).as_millis();
                (format!("WITHIN_MS({limit}, {plain})"), false)
            }
            _ => (plain, false),
        }
    }

    /// Writes a call. Without a context it must succeed.
    pub(super) fn call(&mut self, call: Call, arguments: &str, context: Option<&Context>) {
        let certain = context.is_none_or(is_certain);
        let line = match self.checked(call, arguments, context) {
            (text, false) if certain => format!("SETUP({text});"),
            (text, _) => format!("{text};"),
        };
        self.code.line(line);
    }

    /// Writes a call that makes `member`, and what follows if it does.
    pub(super) fn making(
        &mut self,
        call: Call,
        arguments: &str,
        context: &Context,
        member: &Member,
    ) {
        if is_certain(context) || !(context.may_succeed() || self.seeks(Flaw::NullResult)) {
            self.call(call, arguments, Some(context));
            if context.may_succeed() {
                self.watch(Moment::Made, member);
            }
            return;
        }
        let (text, _) = self.checked(call, arguments, Some(context));
        let (field, absent) = member.batch.kind.presence(&member.value);
        self.code
            .line(format!("if ({text} != HSA_STATUS_SUCCESS) {{"));
        self.code.line(format!("{field} = {absent};"));
        let (checks, ()) = self.nested(|this| this.watch(Moment::Made, member));
        if !checks.is_empty() {
            self.code.line("} else {");
            self.code.append(checks);
        }
        self.code.line("}");
    }

    /// A size, for the memory of `place`.
    pub(super) fn bytes(&mut self, size: Size, place: Place) -> Bytes {
        let owner = self.machine.memories[place.memory].owner;
        let agent = &self.machine.agents[owner];
        let free = agent.free_bytes.unwrap_or(self.machine.host_budget_bytes);
        let here = self.machine.bytes(size, place.memory, free);
        let mut info = |attribute| {
            let pool = self.pool(place.memory);
            format!("pool_info({pool}, HSA_AMD_MEMORY_POOL_INFO_{attribute})")
        };
        let share =
            |hundredths: u32, whole| format!("percent({}, {whole})", f64::from(hundredths) / 100.0);
        let main = match size.amount {
            Amount::Max => info("ALLOC_MAX_SIZE"),
            Amount::Share(hundredths, Whole::Pool) => share(hundredths, info("SIZE")),
            Amount::Share(hundredths, Whole::Free) if agent.is_gpu() => {
                share(hundredths, format!("free_bytes({})", self.agent(owner)))
            }
            _ => {
                return Bytes {
                    c: number(here),
                    here,
                };
            }
        };
        let main = match size.adjust_bytes {
            0 => main,
            adjust => format!("({main} + {adjust})"),
        };
        if !size.follows_free_memory() {
            return Bytes { c: main, here };
        }
        // What is free changes, so this needs a variable, which outlives any loop around the step.
        let c = self.identifiers.like("size");
        let storage = self.threads.map_or("", |_| "_Thread_local ");
        self.globals.line(format!("static {storage}size_t {c};"));
        self.code.line(format!("{c} = {main};"));
        Bytes { c, here }
    }

    /// A list of agents, as a pointer to it and its length.
    pub(super) fn agent_list(&mut self, agents: &[AgentId]) -> (String, usize) {
        let names: Vec<String> = agents.iter().map(|&agent| self.agent(agent)).collect();
        let list = match &names[..] {
            [] => "NULL".to_owned(),
            [only] => format!("&{only}"),
            _ => format!("((hsa_agent_t[]){{{}}})", names.join(", ")),
        };
        (list, names.len())
    }

    /// The usual pool of the first agent of a kind.
    fn usual(&self, kind: AgentKind) -> Result<Place, NoForm> {
        let place = self
            .machine
            .agent(kind, 0)
            .and_then(|agent| self.machine.place(agent, Via::Pool, None));
        place.map_err(|unmet| NoForm::new(format!("it {unmet}")))
    }

    pub(super) fn misuse(&mut self, mistake: Mistake, context: &Context) -> Result<(), NoForm> {
        let (call, arguments, statuses) = mistake.form();
        let (cpu, gpu) = (self.usual(AgentKind::Cpu)?, self.usual(AgentKind::Gpu)?);
        let arguments: Vec<String> = arguments
            .iter()
            .map(|&a| self.argument(a, cpu, gpu))
            .collect();
        let mut context = *context;
        context.expect = context.expect.or(Some(statuses));
        let (call, ()) = self.nested(|this| this.call(call, &arguments.join(", "), Some(&context)));
        let (mut body, ()) = self.nested(|this| {
            if call.mentions("page") {
                let pool = this.pool(cpu.memory);
                this.code.line("char *page;");
                this.code.line(format!(
                    "SETUP(hsa_amd_memory_pool_allocate({pool}, 4096, 0, (void **)&page));"
                ));
            }
        });
        let frees = !body.is_empty();
        body.append(call);
        if frees {
            body.line("SETUP(hsa_amd_memory_pool_free(page));");
        }
        self.code.block("", body);
        Ok(())
    }

    fn argument(&mut self, argument: Argument, cpu: Place, gpu: Place) -> String {
        match argument {
            Argument::Null => "NULL".into(),
            Argument::Number(number) => number.to_string(),
            Argument::ReservedFlags => Argument::RESERVED_FLAGS.to_string(),
            Argument::Out => "(void *)(uint64_t[16]){0}".into(),
            Argument::Cpu => self.agent(cpu.agent),
            Argument::Gpu => self.agent(gpu.agent),
            Argument::NoAgent => "(hsa_agent_t){0}".into(),
            Argument::GpuList => self.agent_list(&[gpu.agent]).0,
            Argument::NoAgentList => "&(hsa_agent_t){0}".into(),
            Argument::Region => format!("REGION({})", self.pool(cpu.memory)),
            Argument::NoRegion => "(hsa_region_t){0}".into(),
            Argument::HostPool => self.pool(cpu.memory),
            Argument::GpuPool => self.pool(gpu.memory),
            Argument::NoPool => "(hsa_amd_memory_pool_t){0}".into(),
            Argument::Block(offset) => format!("page + {offset}"),
            Argument::Foreign => "map_pages(4096)".into(),
            Argument::Signal => "new_signal()".into(),
            Argument::NoSignal => "(hsa_signal_t){0}".into(),
            Argument::NoHandle => "(hsa_amd_vmem_alloc_handle_t){0x1000}".into(),
            Argument::Callback => "(void *)do_nothing".into(),
        }
    }
}

/// Whether a step's calls must succeed.
pub fn is_certain(context: &Context) -> bool {
    context.expect.is_none_or(|list| list == [Status::SUCCESS])
}
