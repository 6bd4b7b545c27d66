//! What surrounds the steps in a program: its settings, its rounds, its variables and its threads.

use hsa_stress_model::action::{Executor, Site};
use hsa_stress_model::plan::Planned;
use hsa_stress_model::signature::{Flaw, MemoryKind, Mismatch, Resource};
use hsa_stress_model::world::World;
use hsa_stress_model::{Stop, run};
use hsa_stress_scenario::{AgentKind, AgentRef, Call, Check, Limit, Offset, Op, Step, walk};

use super::code::{THREAD_BODY, indented, number, prelude, words};
use super::printer::Printer;
use super::{NoForm, Program, Variant};
use crate::Failure;

/// How long a program waits for a call that hung.
const HANG_SECONDS: u64 = 20;
/// The most lines that a program's steps may take.
const MOST_LINES: usize = 5000;

pub fn write(
    world: &World,
    plan: &[Planned],
    failure: &Failure,
    variant: Variant,
) -> Result<Program, NoForm> {
    if walk(&world.scenario.steps).any(races_for_places) {
        return Err(NoForm::new("its threads race for places in a reservation"));
    }
    let mut printer = Printer::new(world, failure, variant);
    let _ = printer.call(None, &Site::bare(Call::Init), &[]);
    let start = settings(&printer) + &printer.take_code();
    let done = run::plan(world, &mut printer, plan);
    match (printer.no_form.take(), done) {
        (Some(no_form), _) => return Err(no_form),
        (_, Err(Stop::Skipped(why) | Stop::Invalid(why))) => return Err(NoForm::new(why)),
        _ => {}
    }
    let steps = printer.take_code();
    if steps.lines().count() > MOST_LINES {
        return Err(NoForm::new(format!(
            "its calls do not fold into {MOST_LINES} lines"
        )));
    }
    let _ = printer.call(None, &Site::bare(Call::ShutDown), &[]);
    let end = printer.take_code();
    let may_race = world.demand.threads > 0;
    let (steps, counting) = match printer.leak.take() {
        Some(leak) => (
            leak.around(&printer, &steps),
            leak.functions(&mut printer) + "\n",
        ),
        None if may_race => (
            format!("for (int attempt = 0; attempt < ROUNDS; attempt++) {{\n{steps}}}\n"),
            String::new(),
        ),
        None => (steps, String::new()),
    };
    let devices = find_devices(&mut printer);
    let sought = printer.sought;
    let is_seen = matches!(sought.check, Check::Crash | Check::Timeout)
        || matches!(sought.mismatch, Mismatch::Holds(_));
    if printer.checks == 0 && !is_seen {
        return Err(NoForm::new(format!(
            "only the worker can check for {sought}"
        )));
    }
    let main = format!(
        "int main(void) {{\n{start}find_devices();\n{steps}{end}puts(\"ok\");\nreturn 0;\n}}\n"
    );
    let (variables, code) = printer.symbols.finish(with_thread_functions(&main));
    let body = indented(&format!("{devices}\n{counting}{variables}\n{code}"));
    let code = prelude(&body) + "\n" + &body;
    Ok(Program { code, may_race })
}

/// Where such threads map depends on their timing, which a program has no model to follow.
fn races_for_places(step: &Step) -> bool {
    let grows =
        |step: &Step| matches!(&step.op, Op::Map(keys) if keys.offset == Some(Offset::Next));
    matches!(&step.op, Op::Parallel(keys) if keys.threads > 1 && walk(&keys.steps).any(grows))
}

/// What must be in place before the runtime starts.
fn settings(printer: &Printer) -> String {
    let (scenario, sought) = (printer.world.scenario, printer.sought);
    let mut code = "setbuf(stdout, NULL);\n".to_owned();
    for (name, value) in &scenario.env {
        code += &format!("setenv(\"{name}\", \"{value}\", 1);\n");
    }
    for (key, most) in scenario.limits.iter().flat_map(|limits| limits.each()) {
        let name = match key {
            Limit::Nofile => "NOFILE",
            Limit::AddressSpace => "AS",
            Limit::Memlock => "MEMLOCK",
        };
        code += &format!("limit(RLIMIT_{name}, {});\n", number(most));
    }
    if let Mismatch::Holds(Resource::AddressSpace | Resource::Mappings | Resource::Heap) =
        sought.mismatch
    {
        code += "mallopt(M_ARENA_MAX, 1); /* Or a thread's first malloc takes 64 MiB. */\n";
    }
    if matches!(sought.check, Check::Crash | Check::Timeout) {
        code += "catch_signals();\n";
    }
    if sought.check == Check::Timeout {
        let timeout = scenario.timeout.map(|time| time.0.as_secs().max(1));
        code += &format!("alarm({});\n", timeout.unwrap_or(HANG_SECONDS));
    }
    code
}

/// The variables for agents and pools, and the function that sets them after each start. It also
/// checks the attributes that may not change, if the finding is that one did.
fn find_devices(printer: &mut Printer) -> String {
    let (machine, sought) = (printer.world.machine, printer.sought);
    let attributes: &[&str] = match sought.mismatch {
        Mismatch::Flaw(Flaw::MaxSizeChanged) => &["ALLOC_MAX_SIZE"],
        Mismatch::Flaw(Flaw::AttributeChanged) => {
            &["SIZE", "RUNTIME_ALLOC_GRANULE", "RUNTIME_ALLOC_ALIGNMENT"]
        }
        _ => &[],
    };
    let place = match sought.memory {
        Some(MemoryKind::Host) => Ok(printer.world.host),
        _ => machine.usual_pool(AgentKind::Gpu),
    };
    let (mut variables, mut agents, mut pools, mut checks) =
        <(String, String, String, String)>::default();
    for (name, place) in attributes.iter().zip(place.iter().cycle()) {
        let pool = printer.pool(place.memory);
        checks += &format!("UNCHANGED(pool_info({pool}, HSA_AMD_MEMORY_POOL_INFO_{name}));\n");
        printer.checks += 1;
    }
    for memory in printer.pools.clone() {
        let about = &machine.memories[memory];
        let grain = about.grain.map_or("group", |grain| grain.word());
        let grain = grain.to_uppercase().replace('-', "_");
        let (pool, owner) = (printer.pool(memory), printer.agent(about.owner));
        variables += &format!("static hsa_amd_memory_pool_t {pool};\n");
        pools += &format!("{pool} = find_pool({owner}, {grain});\n");
    }
    for agent in printer.agents.clone() {
        if let AgentRef::Nth(kind, index) = machine.agents[agent].label {
            let (name, kind) = (printer.agent(agent), kind.word().to_uppercase());
            variables += &format!("static hsa_agent_t {name};\n");
            agents += &format!("{name} = find_agent(HSA_DEVICE_TYPE_{kind}, {index});\n");
        }
    }
    format!("{variables}static void find_devices(void) {{\n{agents}{pools}{checks}}}\n")
}

/// Moves the body of each set of threads out of `main`, into a function.
fn with_thread_functions(main: &str) -> String {
    let laps = words(main).filter(|word| word.starts_with("lap") && !word.contains('_'));
    let laps = std::collections::BTreeSet::from_iter(laps);
    let mut functions = String::from_iter(laps.iter().map(|lap| format!("static size_t {lap};\n")));
    let mut rest = String::new();
    for (number, piece) in main.split(THREAD_BODY).enumerate() {
        let name = format!("work{}", number.div_ceil(2));
        if number % 2 == 1 {
            functions += &format!(
                "static void *{name}(void *argument) {{
size_t thread = (size_t)argument;
{piece}
return NULL;
}}

"
            );
        }
        rest += if number % 2 == 1 { &name } else { piece };
    }
    functions + &rest
}
