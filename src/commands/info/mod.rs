//! `hsa-stress info`.

mod counters;

use std::fmt::Display;

use anyhow::{Context, Result};
use hsa_stress_model::machine::{self, Agent};
use hsa_stress_scenario::text::bytes;
use hsa_stress_supervisor::probe;

use super::{print, report_error};
use crate::device::{Device, DeviceSpec, Machine};
use crate::exit::{CannotTest, Exit};
use crate::note::note;
use crate::runtime::Runtime;
use crate::target::TargetArgs;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    target: TargetArgs,

    /// Be the child process that reads the counters
    #[arg(long, hide = true)]
    counters: bool,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    if args.counters {
        return counters::answer().map(|()| Exit::Clean);
    }
    let (options, host) = (&args.target.stack, Machine::current());
    let device = options.device(&host)?;
    let spec = options.runtime_spec()?;
    describe_device(&device, &options.device)?;

    // Both are looked into, so that one visit shows all that needs mending.
    let cards = options.cards(&device, &host).inspect_err(report_error);
    let runtime = options
        .runtime(spec, &device, &host)
        .inspect_err(report_error);
    if let Ok(runtime) = &runtime {
        describe_runtime(runtime)?;
    }
    let (Ok(cards), Ok(runtime)) = (cards, runtime) else {
        return Ok(Exit::CannotTest);
    };

    let stack = options
        .assemble(runtime, device, cards)
        .context(CannotTest)?;
    if let Some(folder) = stack.loading.newer_libc() {
        row(
            "C library",
            format!("{}, as the host's is too old", folder.display()),
        )?;
    }
    if let Some(sanitizer) = stack.loading.sanitizer() {
        row("Sanitizer", sanitizer)?;
    }
    let target = args.target.target(&stack)?;
    let machine = probe(&target)
        .inspect_err(|error| error.output.lines().for_each(note))
        .context(CannotTest)?;
    let offered = target.device.offers();
    let features = machine.features.union(&offered).map(|need| need.word());
    row("Version", &machine.version)?;
    if stack.runtime.library_version.is_none() {
        row("Release", machine.identity())?;
    }
    row("Offers", Vec::from_iter(features).join(", "))?;
    row("RAM", bytes(machine.ram_bytes))?;
    let counters = counters::read(&target).context("cannot read the GPUs' counters");
    let mut counters = counters.inspect_err(report_error).into_iter().flatten();
    for agent in &machine.agents {
        describe_agent(agent, &machine)?;
        if agent.is_gpu()
            && let Some(counters) = counters.next()
        {
            row("  sysfs", counters.sysfs)?;
            row("  SMI", counters.smi)?;
            row("  PCI", counters.address)?;
        }
    }
    Ok(Exit::Clean)
}

fn row(label: impl Display, value: impl Display) -> Result<()> {
    print(format!("{:10}{value}\n", label.to_string()))
}

fn describe_device(device: &Device, spec: &DeviceSpec) -> Result<()> {
    row("Device", device)?;
    if let Device::Emulated(emulated) = device {
        row("", emulated.launch.profile.description())?;
        if *spec == DeviceSpec::Auto {
            row(
                "",
                "Emulated, since there is no AMD GPU, no /dev/kfd and no /opt/rocm",
            )?;
        }
    }
    Ok(())
}

fn describe_runtime(runtime: &Runtime) -> Result<()> {
    row("Runtime", runtime)?;
    row("Library", runtime.library.display())?;
    match runtime.include_folder() {
        Some(folder) => row("Headers", folder.display()),
        None => row(
            "Headers",
            "none beside the library; C reproducers need them",
        ),
    }
}

fn describe_agent(agent: &Agent, machine: &machine::Machine) -> Result<()> {
    print("\n")?;
    row(
        agent.label,
        format!("{} ({}), node {}", agent.product, agent.name, agent.node),
    )?;
    for (index, &id) in agent.pools.iter().enumerate() {
        let pool = &machine.memories[id];
        let kind = pool.grain.map_or("other", |grain| grain.word());
        let terms = if pool.allocatable {
            format!("in granules of {}", bytes(pool.granule_bytes))
        } else {
            "not allocatable".to_owned()
        };
        row(
            format!("  pool {index}"),
            format!("{kind}, {}, {terms}", bytes(pool.size_bytes)),
        )?;
    }
    match agent.free_bytes.filter(|_| !agent.free_is_drivers) {
        Some(free) => row("  runtime", format!("{} free", bytes(free))),
        None if agent.is_gpu() => row("  runtime", "does not report free memory"),
        None => Ok(()),
    }
}
