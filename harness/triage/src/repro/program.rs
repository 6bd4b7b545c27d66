//! What surrounds the steps in a program: its settings, its rounds, its variables and its threads.

use hsa_stress_model::plan::Planned;
use hsa_stress_model::signature::{Flaw, Mismatch, Resource, Signature};
use hsa_stress_model::{Stop, run};
use hsa_stress_scenario::{Call, Check, Limit, Need, Offset, Op, Step, walk};

use super::bodies::with_functions;
use super::code::{indented, number, prelude, string, words};
use super::devices::find_devices;
use super::printer::Printer;
use super::{NoForm, Program, fatal};
use crate::Failure;

/// The calls with which a worker describes the machine. It reports a failure of any as of one.
const SURVEY: [Call; 6] = [
    Call::IterateAgents,
    Call::AgentInfo,
    Call::IteratePools,
    Call::PoolInfo,
    Call::AgentPoolInfo,
    Call::RegionInfo,
];
/// How long a program waits for a call that hung.
const HANG_SECONDS: u64 = 20;
/// The most lines that a program's steps may take.
const MOST_LINES: usize = 5000;

pub fn write(mut printer: Printer, plan: &[Planned]) -> Result<Program, NoForm> {
    let (world, failure, sought) = (printer.world, printer.failure, printer.sought);
    if sought.check == Check::Expect {
        return Err(NoForm::new(
            "`[expect]` is about the scenario's totals, and no call",
        ));
    } else if walk(&world.scenario.steps).any(races_for_places) {
        return Err(NoForm::new("its threads race for places in a reservation"));
    }
    printer.attach();
    let start = printer.take_code();
    let done = run::plan(world, &mut printer, plan);
    let has_faulted = done == Err(Stop::Faulted);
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
    // A GPU that has faulted is of no further use, not even for shutting down.
    if printer.shuts_down() && !has_faulted {
        printer.stop_runtime();
    }
    let end = printer.take_code();
    let may_race = world.demand.threads > 0 || world.demand.processes > 1;
    let steps = printer.count_around(world, &steps);
    let (steps, counting) = match printer.leak.take() {
        Some(leak) => (steps, leak.functions(&mut printer) + "\n"),
        None if may_race && !has_faulted => (
            format!(
                "for (int attempt = 0; attempt < ROUNDS; attempt++) {{\n{}{steps}}}\n",
                alarm(failure)
            ),
            String::new(),
        ),
        None => (steps, String::new()),
    };
    let (devices, hooks) = (find_devices(&mut printer), printer.injection.set_up());
    let mut calls = format!("{start}{steps}{end}");
    if devices.is_none() {
        calls = calls.replace("find_devices();\n", "");
    }
    let mut set_up = hooks.clone().unwrap_or_default();
    for (used, statement) in [
        ("reload_runtime", "load_runtime();\n"),
        ("run_processes", "work_if_spawned();\n"),
    ] {
        set_up.extend(words(&calls).any(|word| word == used).then_some(statement));
    }
    let uses_ipc = world.demand.has(Need::Ipc);
    let set_up = settings(failure, uses_ipc) + &set_up;
    let main = main(failure, &set_up, &calls, has_faulted);
    let (variables, code) = printer
        .symbols
        .finish(with_functions(main, printer.symbols.names()));
    let gap = if variables.is_empty() { "" } else { "\n" };
    let devices = devices.unwrap_or_default();
    let body = indented(&format!("{devices}{counting}{variables}{gap}{code}"));
    let (prelude, helper_checks) =
        prelude(&body, &fatal::marks(&failure.finding), &must_work(sought));

    let is_seen = sought.check.is_fatal() || matches!(sought.mismatch, Mismatch::Holds(_));
    if printer.checks + helper_checks == 0 && !is_seen {
        return Err(NoForm::new(format!(
            "only the worker can check for {sought}"
        )));
    }
    let (code, loads_runtime) = (prelude + "\n" + &body, set_up.contains("load_runtime"));
    Ok(Program {
        code: if loads_runtime {
            through_dlsym(&code)
        } else {
            code
        },
        loads_runtime,
        // A stop races the runtime's thread that serves IPC handles.
        may_race: may_race || uses_ipc,
        injects: hooks.is_some(),
    })
}

/// The program for a runtime that crashed or hung before it had described the machine.
pub fn only_start(failure: &Failure) -> Program {
    let calls = "each_pool(read_attributes);\nSETUP(hsa_shut_down());\n";
    let body = indented(&main(failure, &settings(failure, false), calls, false));
    Program {
        code: prelude(&body, &fatal::marks(&failure.finding), &[]).0 + "\n" + &body,
        may_race: false,
        loads_runtime: false,
        injects: false,
    }
}

/// The function `main`. `calls` follow the start of the runtime.
fn main(failure: &Failure, set_up: &str, calls: &str, skips_exit_handlers: bool) -> String {
    let last = match skips_exit_handlers {
        true => Some("_exit(0);"),
        false => fatal::before_exit(&failure.finding, failure.finding.process.is_none()),
    };
    let leave = String::from_iter(last.map(|it| format!("{it}\n"))) + "return 0;";
    format!("int main(void) {{\n{set_up}SETUP(hsa_init());\n{calls}puts(\"ok\");\n{leave}\n}}\n")
}

/// The functions that a finding in `call` may be in.
pub fn functions_of(call: Call) -> Vec<&'static str> {
    match call {
        Call::PoolInfo => SURVEY.map(Call::word).into(),
        _ => vec![call.word()],
    }
}

/// The functions whose failure is the bug, even where a helper calls them.
fn must_work(sought: Signature) -> Vec<&'static str> {
    match (sought.mismatch, sought.call) {
        (Mismatch::Returned(_), Some(call)) => functions_of(call),
        (Mismatch::Flaw(Flaw::SignalFailed), _) => vec!["await_signal"],
        _ => Vec::new(),
    }
}

/// Where such threads map depends on their timing, which a program has no model to follow.
fn races_for_places(step: &Step) -> bool {
    let grows =
        |step: &Step| matches!(&step.op, Op::Map(keys) if keys.offset == Some(Offset::Next));
    matches!(&step.op, Op::Parallel(keys) if keys.threads > Some(1) && walk(&keys.steps).any(grows))
}

/// What must be in place before the runtime starts.
fn settings(failure: &Failure, uses_ipc: bool) -> String {
    let (scenario, sought) = (&failure.trial.scenario, failure.finding.signature);
    let mut code = "setbuf(stdout, NULL);\n".to_owned();
    for (name, value) in &scenario.env {
        let (name, value) = (string(name.word()), string(&value.to_string()));
        code += &format!("setenv({name}, {value}, 1);\n");
    }
    for (key, most) in scenario.limits.iter().flat_map(|limits| limits.each()) {
        let name = match key {
            Limit::Nofile => "NOFILE",
            Limit::AddressSpace => "AS",
            Limit::Memlock => "MEMLOCK",
        };
        code += &format!("limit(RLIMIT_{name}, {});\n", number(most));
    }
    let counts_host = matches!(
        sought.mismatch,
        Mismatch::Holds(Resource::AddressSpace | Resource::Mappings | Resource::Heap)
    );
    // An IPC handle may be its block's address. The thread that serves them would move later blocks.
    if counts_host || uses_ipc {
        code += "mallopt(M_ARENA_MAX, 1); /* Or a thread's first malloc takes 64 MiB. */\n";
    }
    code + &fatal::handlers(&failure.finding) + &alarm(failure)
}

/// The statement that gives a hang's steps their time, if the finding is one.
fn alarm(failure: &Failure) -> String {
    let timeout = failure
        .trial
        .scenario
        .timeout
        .map(|time| time.0.as_secs().max(1));
    match failure.finding.signature.check {
        Check::Timeout => format!("alarm({});\n", timeout.unwrap_or(HANG_SECONDS)),
        _ => String::new(),
    }
}

/// In a program that unloads the library, has each call look its function up.
fn through_dlsym(code: &str) -> String {
    const LOADER: &str = "static void *runtime;\n";
    let calls =
        words(code).filter(|word| word.starts_with("hsa_") && code.contains(&format!("{word}(")));
    let (mut marked, mut macros) = (code.to_owned(), String::new());
    for name in std::collections::BTreeSet::from_iter(calls) {
        match format!("BLAMED({name}(") {
            blamed if code.contains(&blamed) => {
                marked = marked.replace(&blamed, &format!("BLAMED(HSA({name})("))
            }
            _ => macros += &format!("#define {name}(...) HSA({name})(__VA_ARGS__)\n"),
        }
    }
    marked.replace(LOADER, &(macros + LOADER))
}
