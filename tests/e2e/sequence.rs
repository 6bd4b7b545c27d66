//! Holds the worker and the printed C to the same HSA calls, with the same arguments and statuses.
//!
//! Both run on a real runtime, behind a library that logs what reaches it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hsa_stress_scenario::{Check, Op, Scenario, Source, find_files, walk};

use crate::support::{Run, Sandbox, has_left_archive, hsa_stress, repository};

mod log;

struct Rig {
    sandbox: Sandbox,
    logger: PathBuf,
    /// The compiler's options for the real runtime's headers and library.
    real: Vec<String>,
}

impl Rig {
    fn new(release: Option<&'static str>) -> Self {
        let runtime = Vec::from_iter(release.iter().flat_map(|it| ["--runtime", it]));
        let mut printenv = hsa_stress(["emulate"]);
        let library = printenv
            .args(&runtime)
            .args(["printenv", "HSA_RUNTIME_LIBRARY"])
            .exits(0)
            .stdout;
        let library = library.trim_end();
        let folder = Path::new(library).parent().unwrap().display();
        let real = vec![
            format!("-I{folder}/../include"),
            format!("-I{folder}/../../include"),
            format!("-Wl,-rpath,{folder},--no-as-needed,--allow-shlib-undefined"),
            library.to_owned(),
        ];
        let sandbox = Sandbox::new();
        let logger = sandbox.path("logger.so");
        // The logger must not offer a call that the runtime lacks.
        let symbols = Command::new("nm")
            .args(["--dynamic", "--defined-only", "--format=just-symbols"])
            .args(["--without-symbol-versions", library])
            .exits(0);
        let names = symbols.stdout.replace('\n', "; ");
        let exports = sandbox.write("exports", format!("{{ global: {names} local: *; }};"));
        Command::new("cc")
            .arg(format!("-Wl,--version-script={}", exports.display()))
            .args(["-D_GNU_SOURCE", "-w", "-shared", "-fPIC", "-o"])
            .args([&logger, &repository("tests/e2e/sequence/logger.c")])
            .args(&real)
            .exits(0);
        Self {
            sandbox,
            logger,
            real,
        }
    }

    fn logged(&self, subcommand: &str) -> Command {
        let mut command = self.sandbox.hsa_stress([subcommand, "--runtime"]);
        command.arg(&self.logger);
        command
    }

    /// Each thread's calls, as a command makes them, and what it printed.
    fn calls(&self, command: &mut Command) -> (Vec<Vec<String>>, String) {
        let log = self.sandbox.write("log", "");
        let ran = command.env("CALL_LOG", &log).run();
        (
            log::calls_by_thread(&fs::read_to_string(log).unwrap()),
            ran.stdout + &ran.stderr,
        )
    }

    /// Returns whether the scenario runs here and has a C form.
    fn compare(&self, name: &str, mut scenario: Scenario) -> bool {
        // A GPU fault ends the process early. After a driver's, a program cannot know all that the
        // worker did of which calls failed.
        let is_fault = |op: &Op| matches!(op, Op::Fault(_) | Op::Inject(_));
        let faults = walk(&scenario.steps).any(|step| is_fault(&step.op));
        if faults || scenario.has_tag("soak") || is_timing_dependent(&scenario) {
            return false;
        }
        // A worker has descriptors of its own, so it would meet a limit sooner.
        scenario.limits = None;
        // The other checks make calls of their own, which a program leaves out.
        scenario.checks = Some([Check::Status, Check::Overlap].into());
        self.sandbox.write("case.toml", scenario.to_string());
        let mut repro = self.logged("repro");
        repro.args([
            "case.toml",
            "--no-shrink",
            "--tries=1",
            "--signature=crash/exit/*/*",
        ]);
        // The program is built and run below, so `repro` need not do that too.
        let source = repro.envs([("CRASH_AT_EXIT", "1"), ("CC", "false")]).run();
        if source.code != Some(0) {
            // The last is said if a defect of the runtime ends the trial before its exit.
            let reasons = ["no C form", "needs ", "did not fail with that signature"];
            assert!(
                reasons.iter().any(|it| source.stderr.contains(it)),
                "{name}\n{source}"
            );
            eprintln!("{name}: {}", source.stderr.trim_end());
            return false;
        }

        // A program that unloads the library must not be linked to it.
        let unloads = source.stdout.contains("reload_runtime");
        let libraries = [self.logger.to_str().unwrap()]
            .into_iter()
            .chain(self.real.iter().map(String::as_str));
        let program = self.sandbox.path("repro");
        Command::new("cc")
            .args(["-Wall", "-Werror", "-pthread", "-DROUNDS=1", "-o"])
            .args([&program, &self.sandbox.write("repro.c", &source.stdout)])
            .args(libraries.filter(|word| !unloads || word.starts_with("-I")))
            .exits(0);
        // A race in ROCr may kill either side now and then, while a wrong program is wrong each time.
        let mut difference = None;
        for _ in 0..3 {
            let (in_worker, said) = self.calls(self.logged("run").arg("case.toml"));
            if is_beyond_a_program(&said) {
                return false;
            }
            let (in_c, by_program) = self.calls(self.logged("emulate").arg(&program));
            if is_beyond_a_program(&by_program) {
                return false;
            } else if in_worker == in_c {
                return true;
            }
            difference = Some((in_worker, in_c, said + &by_program));
        }
        let (in_worker, in_c, said) = difference.unwrap();
        for (worker, c) in in_worker.iter().zip(&in_c) {
            let same = worker.iter().zip(c).take_while(|(a, b)| a == b).count();
            let context = format!("call {same} of {name}\n{scenario}\n{said}");
            assert_eq!(worker.get(same), c.get(same), "{context}");
        }
        panic!("the threads of {name} differ\n{said}");
    }
}

/// Whether a run's output shows something that a program cannot be held to.
fn is_beyond_a_program(output: &str) -> bool {
    let signs = [
        // A worker leaves out a call on an object that is gone if its address has been given out again.
        "may name another",
        // Only a worker has a time limit.
        "-hangs",
        // A refused prefetch aborts the runtime at any moment.
        "refused-prefetch-aborts",
        "KFD Prefetch failed",
        // Where a block lands decides this defect, and what the log takes a wrong length to cover.
        "odd-size-cannot-be-shared",
        "attach-takes-any-length",
        // A program stops when another of its processes is refused.
        "free-revokes-neighbours",
    ];
    signs.iter().any(|it| output.contains(it))
}

/// Whether two runs of a worker could differ: a step runs for a time, or it meets a race in ROCr, as
/// when threads share vmem handles or a restart follows IPC.
fn is_timing_dependent(scenario: &Scenario) -> bool {
    let shares = |op: &Op| matches!(op, Op::Retain(_) | Op::Export(_) | Op::Import(_));
    let mut threads = walk(&scenario.steps).filter(|step| matches!(step.op, Op::Parallel(_)));
    let has = |wanted: fn(&Op) -> bool| walk(&scenario.steps).any(|step| wanted(&step.op));
    !scenario.named_time().is_zero()
        || (has(|op| matches!(op, Op::Reinit(_))) && has(Op::is_ipc))
        || threads.any(|step| walk(step.op.body()).any(|inner| shares(&inner.op)))
}

fn built_in(release: Option<&'static str>, folder: &str) -> usize {
    let rig = Rig::new(release);
    let files = find_files(&repository(folder))
        .unwrap()
        .scenarios
        .into_iter();
    let trials =
        files.flat_map(|(name, path)| Source::read(name, &path).unwrap().trials().unwrap());
    trials
        .filter(|trial| rig.compare(&trial.name, trial.scenario.clone()))
        .count()
}

fn generated(release: Option<&'static str>, cases: u32) -> usize {
    let rig = Rig::new(release);
    let compare = |case: &u32| {
        let mut fuzz = rig.logged("fuzz");
        let text = fuzz
            .args(["--print", &format!("--case={case}")])
            .exits(0)
            .stdout;
        let trial = Source::new("case", text).trials().unwrap().remove(0);
        rig.compare(&format!("case {case}"), trial.scenario)
    };
    (1..=cases).filter(compare).count()
}

#[test]
fn a_program_makes_the_workers_calls() {
    assert!(built_in(None, "scenarios/lifecycle") >= 2);
    assert!(generated(None, 6) >= 3);
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn it_does_so_in_each_process() {
    assert!(built_in(Some("6.3.3"), "scenarios/processes") >= 10);
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn it_does_so_for_every_built_in_scenario_that_has_a_c_form() {
    if !has_left_archive("7.2.4") {
        let compared = built_in(Some("7.2.4"), "scenarios");
        assert!(compared >= 150, "only {compared} were compared");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn it_does_so_for_generated_scenarios() {
    let compared = generated(Some("6.3.3"), 80);
    assert!(compared >= 25, "only {compared} were compared");
}
