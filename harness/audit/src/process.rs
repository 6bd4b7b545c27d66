//! Follows the calls of one process, and the objects that they make and end.
//!
//! An object leaves the table as the call that ends it begins, since another thread may be given its
//! address from then on. It uses its buffers until that call returns.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use hsa_stress_model::PAGE_BYTES;
use hsa_stress_model::ledger::Ledger;
use hsa_stress_protocol::observed::Observed;
use hsa_stress_protocol::results::Reference;
use hsa_stress_replay::entry::{OUT_OF_MEMORY, Origin, Record, Request};
use hsa_stress_scenario::op::ImportVia;
use hsa_stress_scenario::{Call, Status};

use crate::Device;
use crate::buffers::{BufferId, Buffers, Owner, Size};
use crate::summary::ObjectKind::{self, *};
use crate::summary::{During, Flaw};

/// A kind, and an address or a handle.
type Key = (ObjectKind, u64);

struct Object {
    origin: Origin,
    bytes: u64,
    buffers: BTreeSet<BufferId>,
}

/// A call that has not returned.
struct InFlight {
    request: Request,
    origin: Origin,
    /// Those of the object that it makes or exports.
    buffers: BTreeSet<BufferId>,
    ends: Vec<(Key, Object)>,
}

#[derive(Default)]
pub(crate) struct Process {
    is_running: bool,
    /// Whether it has made a call whose arguments are unknown, and so may hold objects that are too.
    has_unknown_objects: bool,
    /// By thread. A callback can make a call within a call.
    in_flight: HashMap<u64, Vec<InFlight>>,
    /// Several locks, imports or retained handles may have one key.
    objects: BTreeMap<Key, Vec<Object>>,
    /// Of blocks and reservations.
    addresses: Ledger,
    buffers: Buffers,
}

/// The kind of object that a call makes, its size if that is known, and its address if the program chose it.
fn made_by(request: &Request) -> Option<(ObjectKind, Option<u64>, Option<u64>)> {
    Some(match *request {
        Request::Alloc { size, .. } => (Block, Some(size), None),
        Request::Reserve { size, .. } => (Reservation, Some(size), None),
        Request::Create { size, .. } => (Handle, Some(size), None),
        Request::Lock { address, size, .. } => (Lock, Some(size), Some(address)),
        Request::Map { address, size, .. } => (Mapping, Some(size), Some(address)),
        Request::IpcAttach { size, .. } => (Import, Some(size), None),
        Request::Import { via, .. } if via != ImportVia::Vmem => (Import, None, None),
        Request::Import { .. } | Request::Retain { .. } => (Handle, None, None),
        _ => return None,
    })
}

fn is_export(request: &Request) -> bool {
    matches!(
        request,
        Request::Export { .. } | Request::ExportHandle { .. }
    )
}

impl Process {
    pub fn record(&mut self, device: &mut Device, mut record: Record) {
        match (record.call.take(), record.origin.take()) {
            (Some(Request::Init { .. }), _) => {
                // After `exec`, it starts without having stopped.
                self.abandon_objects(device);
                self.is_running = true;
                device.summary.processes.insert(record.process);
            }
            (Some(Request::ShutDown), _) => {
                self.abandon_objects(device);
                self.is_running = false;
            }
            (Some(_), _) if !self.is_running => device.summary.unfollowed_calls += 1,
            (Some(request), Some(origin)) => {
                let call = self.begin(device, request, origin);
                self.in_flight.entry(record.thread).or_default().push(call);
            }
            _ => {
                if let Some(call) = self.in_flight.get_mut(&record.thread).and_then(Vec::pop) {
                    self.finish(device, call, record);
                }
            }
        }
    }

    fn begin(&mut self, device: &mut Device, request: Request, origin: Origin) -> InFlight {
        device.summary.calls += 1;
        if let Request::Other = request {
            device.summary.unfollowed_calls += 1;
            self.has_unknown_objects = true;
        }
        let ends = self.take_ended(device, &request, &origin);
        let buffers = self.inherited(device, &request);
        if made_by(&request).is_some() {
            buffers.iter().for_each(|&id| self.buffers.add_user(id));
        }
        InFlight {
            request,
            origin,
            buffers,
            ends,
        }
    }

    /// Takes the objects that a call gives back out of the table.
    fn take_ended(
        &mut self,
        device: &mut Device,
        request: &Request,
        origin: &Origin,
    ) -> Vec<(Key, Object)> {
        let (kind, address, bytes) = match *request {
            Request::Free { address } => (Block, address, 1),
            Request::Unlock { address } => (Lock, address, 1),
            Request::Unreserve { address, .. } => (Reservation, address, 1),
            Request::Release { handle } => (Handle, handle, 1),
            Request::Unmap { address, size } => (Mapping, address, size),
            Request::Detach { address, .. } => (Import, address, 1),
            _ => return Vec::new(),
        };
        let keys = (kind, address)..(kind, address.saturating_add(bytes));
        let stacks = self.objects.range_mut(keys);
        let ended = Vec::from_iter(stacks.filter_map(|(&key, stack)| Some((key, stack.pop()?))));
        for (key, _) in &ended {
            if self.objects[key].is_empty() {
                self.objects.remove(key);
            }
            if matches!(kind, Block | Reservation) {
                self.addresses.remove(address);
            }
        }
        // A free of null is allowed.
        if ended.is_empty() && address != 0 && !self.has_unknown_objects {
            device.summary.flag(Flaw::NotLive, origin, address);
        }
        ended
    }

    /// The buffers of the object from which a call derives another.
    fn inherited(&self, device: &Device, request: &Request) -> BTreeSet<BufferId> {
        let (kind, address) = match request {
            Request::Import { identity, .. } | Request::IpcAttach { identity, .. } => {
                let buffers = device.exports.get(identity);
                return buffers.into_iter().flatten().copied().collect();
            }
            &Request::Map { handle, .. } | &Request::ExportHandle { handle } => (Handle, handle),
            &Request::Retain { address } => (Mapping, address),
            &Request::IpcCreate { address, .. } | &Request::Export { address, .. } => {
                (Block, address)
            }
            _ => return BTreeSet::new(),
        };
        let nearest = self.objects.range((kind, 0)..=(kind, address)).next_back();
        let holding = nearest.into_iter().flat_map(|(&(_, start), stack)| {
            let is_within = move |it: &&Object| kind != Handle && address - start < it.bytes;
            (stack.iter()).filter(move |it| start == address || is_within(it))
        });
        holding.flat_map(|it| &it.buffers).copied().collect()
    }

    fn finish(&mut self, device: &mut Device, mut call: InFlight, end: Record) {
        let status = end.status.unwrap_or(Status::SUCCESS);
        let function = &call.origin.function;
        for (key, object) in call.ends {
            if status != Status::SUCCESS {
                self.insert(key, object);
                continue;
            }
            self.stop_using(device, key, object.buffers, function);
        }
        if let Some(identity) = end.identity {
            let buffers = call.buffers.iter().copied().collect();
            device.exports.insert(identity, buffers);
        }
        let Some((kind, bytes, chosen)) = made_by(&call.request) else {
            return;
        };
        if status != Status::SUCCESS {
            self.stop_using(device, (kind, chosen.unwrap_or(0)), call.buffers, function);
            if OUT_OF_MEMORY.contains(&status) && matches!(kind, Block | Handle | Lock) {
                let tally = device.summary.refusals.entry((call.origin, status));
                tally.or_default().add(bytes.unwrap_or(0));
            }
            return;
        }
        let address = chosen.unwrap_or(end.result);
        let carved = self.buffers.containing(device, address);
        if let Some(id) = carved.filter(|&id| kind == Block && call.buffers.insert(id)) {
            self.buffers.add_user(id);
        }
        let sizes = call.buffers.iter().filter_map(|id| device.sizes.get(id));
        let object = Object {
            origin: call.origin.clone(),
            bytes: bytes.unwrap_or_else(|| sizes.map(|it| it.bytes).sum()),
            buffers: call.buffers,
        };
        let alignment = match call.request {
            Request::Reserve { align, .. } => align.unwrap_or(0).max(PAGE_BYTES),
            Request::Alloc { .. } => PAGE_BYTES,
            _ => 1,
        };
        let flaws = [
            (Flaw::NullResult, address == 0),
            (Flaw::Misaligned, !address.is_multiple_of(alignment)),
            (Flaw::Overlap, !self.insert((kind, address), object)),
        ];
        for (flaw, _) in flaws.into_iter().filter(|&(_, is_there)| is_there) {
            device.summary.flag(flaw, &call.origin, address);
        }
    }

    /// `function` has ended the object `key`, or has failed to make it.
    fn stop_using(
        &mut self,
        device: &mut Device,
        key: Key,
        buffers: BTreeSet<BufferId>,
        function: &str,
    ) {
        for id in buffers {
            if !self
                .other_lock(key)
                .is_some_and(|buffers| buffers.insert(id))
            {
                self.buffers.remove_user(device, id, key.0, function);
            }
        }
    }

    /// Locks of one address may share a buffer, which only the first is seen to take. So one that ends
    /// leaves its buffers to another that is live, being made or being ended. This gives that one's.
    fn other_lock(&mut self, key @ (kind, address): Key) -> Option<&mut BTreeSet<BufferId>> {
        if kind != Lock {
            return None;
        }
        let live = self.objects.get_mut(&key).into_iter().flatten();
        let in_flight = self.in_flight.values_mut().flatten();
        let in_flight = in_flight.filter_map(|call| match call.request {
            Request::Lock { address: own, .. } if own == address => Some(&mut call.buffers),
            _ => (call.ends.iter_mut()).find_map(|it| (it.0 == key).then_some(&mut it.1.buffers)),
        });
        live.map(|it| &mut it.buffers).chain(in_flight).next()
    }

    /// Adds a live object, and says whether its addresses were vacant.
    fn insert(&mut self, key @ (kind, address): Key, object: Object) -> bool {
        let range = address..address.saturating_add(object.bytes.max(1));
        self.objects.entry(key).or_default().push(object);
        !matches!(kind, Block | Reservation) || self.addresses.insert(range).is_ok()
    }

    pub fn observe(&mut self, device: &mut Device, thread: u64, scope: &str, event: Observed) {
        let call = (self.in_flight.get_mut(&thread)).and_then(|calls| calls.last_mut());
        let function = match scope {
            "" => (!self.is_running).then_some(Call::Init.word()),
            _ => Some(scope),
        };
        let during: During = call.as_ref().map(|it| it.origin.clone()).or_else(|| {
            function.map(|function| Origin {
                function: function.to_owned(),
                caller: None,
            })
        });
        match event {
            Observed::Reference(change) => {
                let is_descriptor = change.kind == Reference::Dmabuf;
                let owner = match call.as_ref().map(|it| &it.request) {
                    Some(request) if is_descriptor && is_export(request) => Owner::Program,
                    // The driver may first notice there a descriptor that came from another process.
                    Some(Request::Import { .. }) if is_descriptor => Owner::Unknown,
                    Some(Request::Alloc { .. } | Request::AllowAccess { .. }) => Owner::Allocator,
                    Some(_) => Owner::Runtime,
                    None => Owner::Unknown,
                };
                if let Some(call) = call.filter(|it| made_by(&it.request).is_some())
                    && change.count > 0
                    && call.buffers.insert(change.buffer)
                {
                    self.buffers.add_user(change.buffer);
                }
                self.buffers.change(device, change, owner, during);
            }
            Observed::Buffer {
                buffer,
                bytes,
                address,
                gpu,
            } => {
                device.sizes.insert(buffer, Size { place: gpu, bytes });
                if address != 0 {
                    self.buffers.place_at(buffer, address);
                }
            }
            Observed::Usage {
                host_bytes,
                gpu,
                vram_bytes,
                vram_limit_bytes,
            } => {
                device.summary.reach(None, host_bytes, &during);
                let peak = device.summary.reach(Some(gpu), vram_bytes, &during);
                peak.limit_bytes = Some(vram_limit_bytes);
            }
            Observed::Fault { gpu, address } => device.summary.faults.push((gpu, address)),
            Observed::SkippedKernel => device.summary.skipped_kernels += 1,
        }
    }

    /// Lists the live objects as never freed. They go on using their buffers.
    fn abandon_objects(&mut self, device: &mut Device) {
        self.addresses = Ledger::default();
        for ((kind, _), stack) in std::mem::take(&mut self.objects) {
            for object in stack {
                let size = object.buffers.iter().find_map(|id| device.sizes.get(id));
                let key = (kind, size.map(|it| it.place), Some(object.origin));
                let tally = device.summary.never_freed.entry(key);
                tally.or_default().add(object.bytes);
            }
        }
    }

    pub fn end(mut self, device: &mut Device) {
        self.abandon_objects(device);
        let unfinished = self.in_flight.into_values().flatten();
        (device.summary.never_returned).extend(unfinished.map(|call| call.origin));
        self.buffers.end(device);
    }
}
