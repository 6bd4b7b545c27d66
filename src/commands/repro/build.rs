//! Building a C program against a stack's runtime, and running it on that stack.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, io};

use hsa_stress_scenario::Scenario;
use hsa_stress_supervisor::{Target, lock_gpus};
use hsa_stress_triage::repro::{Program, Provenance, Unproven};
use tempfile::TempDir;

use super::child::{self, Ended};
use crate::device::{Device, visible};
use crate::stack::Stack;

const SOURCE: &str = "repro.c";
const PROGRAM: &str = "repro";
/// Where to look for headers that did not come with the runtime, before the compiler's own folders.
const USUAL_HEADERS: &str = "/opt/rocm/include";
const BUILD_TIME: Duration = Duration::from_secs(120);

/// The commands that build and run a program on one stack. They are those of the program's header.
pub(super) struct Toolchain<'t> {
    stack: &'t Stack,
    target: &'t Target,
    pub(super) provenance: Provenance,
    has_headers: bool,
}

/// A built program, which is deleted when this is dropped.
pub(super) struct Built(TempDir);

impl<'t> Toolchain<'t> {
    pub(super) fn new(stack: &'t Stack, target: &'t Target) -> Self {
        let (runtime, wrapped) = (&stack.runtime, stack.loading.wrapped_by(&stack.runtime));
        let headers = wrapped.as_ref().unwrap_or(runtime).include_folder();
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let include = headers.as_deref().map_or(USUAL_HEADERS.into(), text);

        let mut compile = compiler();
        let options = [
            "-Wall", "-pthread", SOURCE, "-o", PROGRAM, "-I", &include, "-ldl",
        ];
        compile.extend(options.map(str::to_owned));
        // A sanitizer must be able to find the program's hook.
        compile.extend(stack.loading.sanitizer().map(|_| "-rdynamic".to_owned()));
        let mut link = match &wrapped {
            None => vec![text(&runtime.library)],
            // The wrapper comes first, so that its functions hide the runtime's.
            Some(inner) => {
                let [outer, library] = [runtime, inner].map(|it| text(&it.library));
                let folder = text(inner.folder());
                let words = [
                    "-Wl,--no-as-needed",
                    &outer,
                    &library,
                    "-Xlinker",
                    "-rpath",
                    "-Xlinker",
                    &folder,
                ];
                words.map(str::to_owned).into()
            }
        };
        link.push("-Wl,--allow-shlib-undefined".to_owned());
        let mut run = launcher(stack, target);
        run.push(format!("./{PROGRAM}"));
        Self {
            stack,
            target,
            provenance: Provenance {
                stack: stack.to_string(),
                compile,
                link,
                run,
            },
            has_headers: headers.is_some(),
        }
    }

    pub(super) fn build(&self, program: &Program) -> Result<Built, Unproven> {
        let folder = TempDir::with_prefix("hsa-stress-repro-").map_err(did_not_start)?;
        fs::write(folder.path().join(SOURCE), &program.code).map_err(did_not_start)?;
        let words = program.build_command(&self.provenance);
        let mut command = Command::new(&words[0]);
        // In this locale its errors can be told from its other remarks.
        command.args(&words[1..]).env("LC_ALL", "C");
        command.current_dir(folder.path());
        let ended = child::run(command, BUILD_TIME)
            .map_err(|_| Unproven::NoCompiler(words[0].clone()))?
            .ok_or_else(|| Unproven::DidNotBuild("the compiler took too long".into()))?;
        if ended.status.success() {
            return Ok(Built(folder));
        }
        let is_error = |line: &&str| line.contains("error") || line.contains("undefined");
        match ended.output.lines().find(is_error) {
            Some(error) if error.contains("hsa/hsa") && !self.has_headers => {
                Err(Unproven::NoHeaders)
            }
            Some(error) => Err(Unproven::DidNotBuild(error.to_owned())),
            None => Err(Unproven::DidNotBuild(format!(
                "the compiler gave {}",
                ended.status
            ))),
        }
    }

    /// Runs the program of `scenario`, under the locks that a trial of that takes.
    pub(super) fn run(
        &self,
        Built(folder): &Built,
        scenario: &Scenario,
        limit: Duration,
    ) -> Result<Ended, Unproven> {
        let _locks = lock_gpus(&self.target.device, scenario).map_err(did_not_start)?;
        let mut command = Command::new(folder.path().join(PROGRAM));
        command.envs(self.stack.env.iter().cloned());
        let ended = child::run(command, limit).map_err(did_not_start)?;
        ended.ok_or(Unproven::TimedOut(limit))
    }
}

fn did_not_start(error: io::Error) -> Unproven {
    Unproven::DidNotStart(error.to_string())
}

/// The words of `CC`, which may hold options, as it may for `make`.
fn compiler() -> Vec<String> {
    let words = env::var("CC").ok().and_then(|text| shlex::split(&text));
    let mut words = words
        .filter(|it| !it.is_empty())
        .unwrap_or(vec!["cc".into()]);
    // The compiler runs in another folder.
    if words[0].contains('/')
        && let Ok(path) = std::path::absolute(&words[0])
    {
        words[0] = path.to_string_lossy().into_owned();
    }
    words
}

/// The words to put before a program to run it on a stack.
fn launcher(stack: &Stack, target: &Target) -> Vec<String> {
    match stack.device {
        Device::Hardware => {
            let variables = stack.loading.variables();
            let settings = variables.map(|(name, value)| format!("{name}={}", value.display()));
            let chosen = stack
                .env
                .iter()
                .filter(|(name, _)| name == visible::VARIABLE);
            let gpus =
                chosen.map(|(name, value)| format!("{}={}", name.display(), value.display()));
            ["env".to_owned()]
                .into_iter()
                .chain(settings)
                .chain(gpus)
                .collect()
        }
        Device::Emulated(_) => {
            let chosen = target.replay_arguments.iter().map(String::as_str);
            let chosen = chosen.filter(|&word| word != "--disruptive");
            let words = ["hsa-stress", "emulate"]
                .into_iter()
                .chain(chosen)
                .chain(["--"]);
            words.map(str::to_owned).collect()
        }
    }
}
