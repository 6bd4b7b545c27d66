//! `inject` steps as C. The program finds the emulated driver's hooks by name, as a worker does.
//!
//! Which call a fault will fail is known only to the driver. Where every call of a step failed in
//! the failing run, the program goes on as that did. Otherwise it looks at each result.

use hsa_stress_model::action::Site;
use hsa_stress_model::plan::Context;
use hsa_stress_protocol::DriverHooks;
use hsa_stress_scenario::Status;
use hsa_stress_scenario::op::Inject;

use super::code::string;
use super::printer::Printer;

pub struct Injection<'p> {
    hooks: Option<&'p DriverHooks>,
    is_armed: bool,
    was_armed: bool,
    /// Whether the latest call is taken to have met a fault.
    pub failed_latest: bool,
}

impl<'p> Injection<'p> {
    pub fn new(hooks: Option<&'p DriverHooks>) -> Self {
        Self {
            hooks,
            is_armed: false,
            was_armed: false,
            failed_latest: false,
        }
    }

    /// Says whether a fault is armed in the process being written, and returns whether one was.
    pub fn set_armed(&mut self, is_armed: bool) -> bool {
        std::mem::replace(&mut self.is_armed, is_armed)
    }

    /// The statement that finds the hooks, if the steps have used them.
    pub fn set_up(&self) -> Option<String> {
        let hooks = self.hooks.filter(|_| self.was_armed)?;
        let names = [&hooks.inject, &hooks.scope, &hooks.injected].map(|name| string(name));
        Some(format!("find_emulator({});\n", names.join(", ")))
    }
}

impl Printer<'_> {
    pub fn inject(&mut self, keys: &Inject) {
        if self.injection.hooks.is_none() {
            self.give_up("it needs the emulator to fail a driver call");
        }
        (self.injection.is_armed, self.injection.was_armed) = (true, true);
        self.write(&format!("SETUP(arm_fault({}));", string(&keys.spec())));
    }

    pub fn recover(&mut self) {
        if std::mem::take(&mut self.injection.is_armed) {
            self.write("arm_fault(NULL); /* The driver works again. */");
        }
    }

    /// Whether an armed fault counts, and may fail, the driver calls beneath a call.
    pub fn may_fault(&self, context: &Context) -> bool {
        self.injection.is_armed && context.is_written()
    }

    /// The error that a fault made a call return in the failing run, if that is known.
    pub fn injected_status(&mut self, context: &Context, site: Site) -> Option<Status> {
        self.injection.failed_latest = false;
        let record = self.failure.outcome.steps.get(context.index as usize);
        let seen = &record.filter(|_| self.may_fault(context))?.statuses;
        let &error = seen.keys().find(|&&status| status != Status::SUCCESS)?;
        if !seen.contains_key(&Status::SUCCESS) {
            self.injection.failed_latest = context.may_succeed();
            return Some(error).filter(|_| context.may_succeed());
        }
        // The object would then live on, and the program would take that for the leak.
        if self.leak.is_some() && site.call.gives_back() {
            self.give_up("a fault fails some of a step's frees, and it is not known which");
        }
        None
    }
}
