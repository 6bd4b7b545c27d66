//! Steps that act on the runtime as a whole: restarts, references, injected faults and mistakes.

use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_model::attributes::same_shape;
use hsa_stress_model::object::Extent;
use hsa_stress_model::plan::{Context, Planned};
use hsa_stress_model::signature::{Circumstance, MemoryKind};
use hsa_stress_model::table::Table;
use hsa_stress_scenario::op::Inject;
use hsa_stress_scenario::{AgentKind, Argument, Call, Mistake, Op, Status, Via};

use crate::hsa::{Hsa, Props};
use crate::resources::lacks_debug_firmware;
use crate::runner::{Runner, Site};
use crate::{Flow, Stop, cpu};

const NOT_INITIALIZED: &[Status] = &[Status::NOT_INITIALIZED];

impl Runner<'_> {
    /// Drops the references that `init` steps have left.
    pub fn drop_extra_references(&mut self) {
        for _ in 0..self.world.state.extra_references.swap(0, Relaxed) {
            self.aside(Site::bare(Call::ShutDown), Hsa::shut_down);
        }
    }

    pub(super) fn reinit(&mut self, table: &mut Table, step: &Planned) -> Flow {
        let world = self.world;
        self.tidy(table);
        self.drop_extra_references();
        self.close_channel();
        world.board.record(Circumstance::Reinit);
        world.state.first_use.set(true);
        self.call(&step.context, Site::bare(Call::ShutDown), Hsa::shut_down)
            .map_err(|_| Stop::Spent)?;
        let surplus = Context::tidying(self.line).expecting(NOT_INITIALIZED);
        let _ = self.call(&surplus, Site::bare(Call::ShutDown), Hsa::shut_down);
        let restart =
            Site::bare(Call::Init).under(Circumstance::NoDebugFirmware, lacks_debug_firmware());
        self.call(&step.context, restart, Hsa::init)
            .map_err(|_| Stop::Spent)?;
        let survey = self
            .aside(Site::bare(Call::PoolInfo), Hsa::survey_again)
            .ok_or(Stop::Spent)?;
        // A start during which a driver call failed may rightly have lost a GPU.
        if !self.injected {
            self.query_attributes(&survey);
        }
        if !same_shape(world.machine, &survey.machine) {
            return Err(Stop::Spent);
        }
        world.hsa.renew(&survey);
        self.prepare();
        Ok(())
    }

    /// `init` and `shut-down`. The worker's own reference is never dropped here.
    pub(super) fn count_reference(&mut self, step: &Planned) -> Flow {
        let extra = &self.world.state.extra_references;
        if matches!(step.step.op, Op::Init(_)) {
            if self
                .call(&step.context, Site::bare(Call::Init), Hsa::init)
                .is_ok()
            {
                extra.fetch_add(1, Relaxed);
            }
        } else if extra
            .fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1))
            .is_ok()
        {
            let _ = self.call(&step.context, Site::bare(Call::ShutDown), Hsa::shut_down);
        }
        Ok(())
    }

    pub(super) fn inject(&mut self, keys: &Inject) -> Flow {
        if !self
            .world
            .hooks
            .as_ref()
            .is_some_and(|hooks| hooks.inject(&keys.spec()))
        {
            return Err(self.invalid(format!("the device knows no fault `{}`", keys.spec())));
        }
        self.world.state.armed.set(true);
        Ok(())
    }

    /// Ends every injected fault.
    pub fn recover(&mut self) {
        if let Some(hooks) = self
            .world
            .hooks
            .as_ref()
            .filter(|_| self.world.state.armed.is_set())
        {
            hooks.disarm();
            self.world.state.armed.set(false);
        }
    }

    pub(super) fn misuse(&mut self, step: &Planned, mistake: Mistake) -> Flow {
        const PAGE: u64 = 4096;
        let (world, (call, arguments, documented)) = (self.world, mistake.form());
        let ((cpu, host_pool), gpu) = (world.cpu, world.machine.agent(AgentKind::Gpu, 0)?);
        let gpu_pool = world.machine.place(gpu, Via::Pool, None)?.memory;
        let (Some(signal), Ok(foreign)) = (self.channel.spare_signal(), cpu::map_pages(PAGE))
        else {
            return Err(Stop::skip(
                "needs a signal and a page to make a mistaken call with".into(),
            ));
        };
        let site = |call, first| Site::new(call, MemoryKind::Host, [first, 0], PAGE);
        if let Some(block) = self.aside(site(Call::PoolAllocate, PAGE), |hsa| {
            hsa.pool_allocate(host_pool, PAGE, 0)
        }) {
            let props = Props {
                cpu,
                gpu,
                host_pool,
                gpu_pool,
                block,
                foreign,
                signal,
            };
            let context = step
                .context
                .expecting(step.context.expect.unwrap_or(documented));
            let flagged = arguments.contains(&Argument::ReservedFlags);
            let mistaken = Site::bare(call).under(Circumstance::ReservedFlags, flagged);
            let _ = self.call(&context, mistaken, |hsa| hsa.misuse(mistake, &props));
            self.aside(site(Call::PoolFree, block), |hsa| hsa.pool_free(block));
        }
        cpu::unmap_pages(Extent {
            address: foreign,
            bytes: PAGE,
        });
        Ok(())
    }
}
