//! Checks that what was granted works and what was not is refused, without making anything fault.

use hsa_stress_model::Discrepancy;
use hsa_stress_model::machine::AgentId;
use hsa_stress_model::object::{Block, Extent, Mapping};
use hsa_stress_model::signature::{Circumstance, Flaw, MemoryKind};
use hsa_stress_scenario::{AgentKind, Call, Check, Permission, Status};

use crate::cpu::{self, Rights};
use crate::lock;
use crate::runner::{Runner, Site};

/// What `get_access` may answer where an agent has no access, or nothing is mapped.
const NOT_MAPPED: Status = Status::INVALID_ALLOCATION;

fn describe(rights: Rights) -> &'static str {
    match (rights.read, rights.write) {
        (true, true) => "the CPU can read and write",
        (true, false) => "the CPU can only read",
        (false, true) => "the CPU can only write",
        (false, false) => "the CPU has no access",
    }
}

impl Runner<'_> {
    /// Probes both ends of a range. Returns whether the CPU has exactly `permission` there.
    fn probe(&self, site: Site, range: Extent, permission: Permission) -> bool {
        let last = (range.bytes > 4096).then(|| range.end() - 1);
        [range.address].into_iter().chain(last).all(|address| {
            let actual = self.world.prober.rights(address, self.thread);
            // A page that x86 can write, it can read.
            let read = if permission == Permission::WriteOnly {
                actual.read
            } else {
                permission.reads()
            };
            let expected = Rights {
                read,
                write: permission.writes(),
            };
            if actual != expected {
                let too_much = (actual.read && !expected.read) || (actual.write && !expected.write);
                let flaw = if too_much {
                    Flaw::Allowed
                } else {
                    Flaw::Denied
                };
                let wrong = Discrepancy::new(
                    flaw,
                    format!("{} at {address:#x}", describe(expected)),
                    describe(actual),
                );
                self.flag(Check::Access, site, wrong);
            }
            actual == expected
        })
    }

    /// Checks that a new block is there at all, and if not, marks it as not to be touched.
    pub fn check_usable(&self, site: Site, block: &mut Block) {
        if !self.world.runs(Check::Access) || !block.sound {
            return;
        }
        if !cpu::is_held(block.extent) {
            let actual = format!(
                "part of the block at {:#x} is not mapped in the process",
                block.extent.address
            );
            self.flag(
                Check::Status,
                site,
                Discrepancy::new(
                    Flaw::UnusableResult,
                    "a block of the size asked for",
                    actual,
                ),
            );
            block.sound = false;
        } else if block.kind == MemoryKind::Host {
            self.check_cpu_reaches(site, block);
        }
    }

    /// Checks a block that the CPU has been given.
    pub fn check_cpu_reaches(&self, site: Site, block: &mut Block) {
        if self.world.runs(Check::Access) && !self.probe(site, block.extent, Permission::ReadWrite)
        {
            block.sound = false;
        }
    }

    /// Checks that part of a reservation is still held. A hole is plugged, or else this process's
    /// own next `mmap` could land in it and turn one finding into a string of crashes.
    pub fn check_whole(&self, site: Site, range: Extent) {
        if !cpu::is_held(range) {
            cpu::plug(range);
            let actual = format!(
                "there is a hole in {:#x}..{:#x}, where any mmap can land",
                range.address,
                range.end()
            );
            self.flag(
                Check::Access,
                site,
                Discrepancy::new(Flaw::Hole, "the reservation stays whole", actual),
            );
        }
    }

    /// Checks that the CPU has no access to a new reservation. If it has, that is one finding, and
    /// not one more for each mapping that is later made there.
    pub fn check_only_addresses(&self, site: Site, range: Extent) {
        let backed = &self.world.state.backed_reservations;
        if !backed.is_set() && !self.probe(site, range, Permission::None) {
            backed.set(true);
        }
    }

    /// Whether what the CPU can do at a mapping is down to the mapping, and not its reservation.
    fn shows_to_cpu(&self, mapping: &Mapping) -> bool {
        let within = self.world.reservation_at(mapping.extent.address);
        let only_addresses = within.is_none_or(|within| within.registered)
            && !self.world.state.backed_reservations.is_set();
        mapping.seen_by_cpu || only_addresses
    }

    /// Checks that the CPU has no access to a mapping that is gone.
    pub fn check_closed(&self, site: Site, mapping: &Mapping) {
        // An unregistered reservation may rightly become ordinary memory again.
        let within = self.world.reservation_at(mapping.extent.address);
        let registered = within.is_none_or(|within| within.registered);
        if self.world.runs(Check::Access) && registered && self.shows_to_cpu(mapping) {
            self.probe(site, mapping.extent, Permission::None);
        }
    }

    /// Checks every agent's permission on a mapping after the call at `site`, which named `listed`.
    /// The model loses track of an agent for which the runtime differs, and never uses it again.
    pub fn check_permissions(&mut self, site: Site, mapping: &mut Mapping, listed: &[AgentId]) {
        let world = self.world;
        if ![Check::Query, Check::Access, Check::Content]
            .iter()
            .any(|&check| world.runs(check))
        {
            return;
        }
        let unlisted = |agent| site.call == Call::SetAccess && !listed.contains(&agent);
        for &gpu in &world.demand.gpus {
            let ends = [mapping.extent.address, mapping.extent.end() - 1];
            let agrees = |permission| {
                ends.iter()
                    .all(|&address| self.get_access(address, gpu, permission, unlisted(gpu)))
            };
            mapping.access[gpu] = mapping.access[gpu].filter(|&permission| agrees(permission));
        }
        if !self.shows_to_cpu(mapping) {
            return;
        }
        // All CPUs share the process's one mapping, so their permissions must agree to be known.
        let cpus: Vec<AgentId> = world.machine.agents_of(AgentKind::Cpu).collect();
        let mut given = cpus
            .iter()
            .filter(|&&cpu| mapping.access[cpu] != Some(Permission::None) || listed.contains(&cpu));
        let first = given.next().copied().unwrap_or(world.cpu.0);
        let agreed = mapping.access[first]
            .filter(|_| given.all(|&cpu| mapping.access[cpu] == mapping.access[first]));
        if !agreed.is_some_and(|permission| {
            self.probe(
                site.under(Circumstance::Unlisted, unlisted(first)),
                mapping.extent,
                permission,
            )
        }) {
            cpus.into_iter().for_each(|cpu| mapping.access[cpu] = None);
        }
    }

    /// Whether the runtime reports `permission` for a GPU at a mapped address.
    fn get_access(
        &self,
        address: u64,
        gpu: AgentId,
        permission: Permission,
        unlisted: bool,
    ) -> bool {
        let site = Site::new(Call::GetAccess, MemoryKind::Vmem, [address, 0], 0)
            .under(Circumstance::Unlisted, unlisted);
        let actual = match self.showing(site, |hsa| hsa.get_access(address, gpu)) {
            Ok(given) if given == Some(permission) => return true,
            Err(NOT_MAPPED) if permission == Permission::None => return true,
            Ok(given) => given
                .map_or("an unknown permission", Permission::word)
                .to_owned(),
            Err(status) => status.to_string(),
        };
        let expected = format!("{permission} for {}", self.world.machine.agents[gpu].label);
        self.flag(
            Check::Query,
            site,
            Discrepancy::new(Flaw::WrongPermission, expected, actual),
        );
        false
    }

    /// Checks that `get_access` knows nothing of the bytes on either side of a mapping.
    pub fn check_edges(&self, mapping: &Mapping) {
        if let Some(gpu) = self.world.gpu_of(mapping.backing.memory) {
            self.check_unmapped(
                mapping.extent.end(),
                gpu,
                Flaw::PastEnd,
                "the first byte past a mapping",
            );
            self.check_unmapped(
                mapping.extent.address - 1,
                gpu,
                Flaw::BeforeStart,
                "the last byte before a mapping",
            );
        }
    }

    /// Checks that `get_access` refuses an address, unless another mapping lies there.
    pub fn check_unmapped(&self, address: u64, gpu: AgentId, flaw: Flaw, what: &str) {
        if !self.world.runs(Check::Query)
            || !self.is_alone()
            || lock(&self.world.state.mapped).holds(address)
        {
            return;
        }
        let site = Site::new(Call::GetAccess, MemoryKind::Vmem, [address, 0], 0);
        if let Ok(given) = self.showing(site, |hsa| hsa.get_access(address, gpu)) {
            let actual = format!(
                "SUCCESS, with permission {}",
                given.map_or("unknown", Permission::word)
            );
            self.flag(
                Check::Query,
                site,
                Discrepancy::new(flaw, format!("{NOT_MAPPED} for {what}"), actual),
            );
        }
    }
}
