//! Our functions in ROCr's tables. Each logs a call, passes it on unchanged, and logs its end.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use hsa_sys::*;

use crate::arguments::{Array, Made, access, file, ipc_handle, svm_attributes, without};
use crate::table::Position::{Amd, Core};
use crate::table::Tables;
use crate::{log, origin};

/// Puts a function in a table. Its body makes the call that it stands for by `$original()`.
macro_rules! hook {
    ($tables:ident, $position:expr => fn $function:ident($($argument:ident: $type:ty),*),
     |$original:ident| $body:expr) => {{
        static ORIGINAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

        unsafe extern "C" fn $function($($argument: $type),*) -> hsa_status_t {
            type Function = unsafe extern "C" fn($($type),*) -> hsa_status_t;
            let original = ORIGINAL.load(Ordering::Acquire);
            // SAFETY: this hook is in the table only once `ORIGINAL` holds the function that
            // it stands for, and the arguments are those that the program meant for it.
            let $original = || unsafe {
                std::mem::transmute::<*mut c_void, Function>(original)($($argument),*)
            };
            $body
        }

        if let Some(original) = $tables.get($position) {
            ORIGINAL.store(original, Ordering::Release);
            // SAFETY: the hook has the signature of the function at this position.
            unsafe { $tables.set($position, $function as *mut c_void) };
        }
    }};
}

/// Declares hooks that log: the position, the C signature, the argument that receives what the call
/// makes, and the name and arguments to log. Addresses are `usize`, since we never follow one.
macro_rules! hooks {
    ($install:ident: $(
        $position:expr => fn $function:ident($($argument:ident: $type:ty),*) $(-> *$result:ident)?,
        $name:literal, |$topology:pat_param| $arguments:expr;
    )*) => {
        fn $install(tables: &Tables) {$(
            hook!(tables, $position => fn $function($($argument: $type),*), |original| {
                let origin = origin::member(stringify!($function));
                log::begin($name, &origin, |$topology| Some($arguments));
                let status = original();
                let result = None$(.or((status == HSA_STATUS_SUCCESS).then(|| {
                    // SAFETY: a call that succeeded has written its result there.
                    unsafe { $result.read_unaligned() }.members()
                })))?;
                log::end(status, result);
                status
            });
        )*}
    };
}

pub(crate) fn install(tables: &Tables) {
    install_replayed(tables);
    install_sharing(tables);
    install_unsupported(tables);
    if origin::is_wanted() {
        install_scopes(tables);
    }
}

hooks! {
    install_replayed:

    Core(33) => fn hsa_memory_allocate(region: u64, size: usize, block: *mut u64) -> *block,
    "alloc", |names| format!(
        r#""place":{},"via":"region","size":{size},"flags":0"#, names.pool(region)?
    );

    Core(34) => fn hsa_memory_free(address: usize),
    "free", |_| format!(r#""address":{address}"#);

    Amd(13) => fn hsa_amd_memory_pool_allocate(
        pool: u64, size: usize, flags: u32, block: *mut u64
    ) -> *block,
    "alloc", |names| format!(
        r#""place":{},"via":"pool","size":{size},"flags":{flags}"#, names.pool(pool)?
    );

    Amd(14) => fn hsa_amd_memory_pool_free(address: usize),
    "free", |_| format!(r#""address":{address}"#);

    Amd(19) => fn hsa_amd_agents_allow_access(
        count: u32, agents: Array<hsa_agent_t>, flags: usize, address: usize
    ),
    "allow-access", |names| format!(
        r#""address":{address},"agents":{}"#, names.agents(agents.first(count))?
    );

    Amd(22) => fn hsa_amd_memory_lock(
        address: usize, size: usize, agents: Array<hsa_agent_t>, count: c_int, alias: usize
    ),
    "lock", |names| format!(
        r#""address":{address},"size":{size},"agents":{}"#, names.agents(agents.first(count))?
    );

    Amd(23) => fn hsa_amd_memory_unlock(address: usize),
    "unlock", |_| format!(r#""address":{address}"#);

    Amd(42) => fn hsa_amd_memory_lock_to_pool(
        address: usize, size: usize, agents: Array<hsa_agent_t>, count: c_int, pool: u64,
        flags: u32, alias: usize
    ),
    "lock", |names| without(flags.into(), format!(
        r#""address":{address},"size":{size},"agents":{},"place":{}"#,
        names.agents(agents.first(count))?, names.pool(pool)?
    ))?;

    Amd(46) => fn hsa_amd_svm_attributes_set(
        address: usize, size: usize, list: Array<hsa_amd_svm_attribute_pair_t>, count: usize
    ),
    "svm-set", |names| format!(
        r#""address":{address},"size":{size},"attributes":{}"#,
        svm_attributes(names, list.first(count))?
    );

    Amd(48) => fn hsa_amd_svm_prefetch_async(
        address: usize, size: usize, agent: hsa_agent_t, count: u32, signals: usize, completion: u64
    ),
    "prefetch", |names| format!(
        r#""address":{address},"size":{size},"agent":{}"#, names.agent(agent)?
    );

    Amd(55) => fn hsa_amd_vmem_address_reserve(
        range: *mut u64, size: usize, hint: u64, flags: u64
    ) -> *range,
    "reserve", |_| format!(r#""size":{size},"flags":{}"#, u32::try_from(flags).ok()?);

    Amd(56) => fn hsa_amd_vmem_address_free(address: usize, size: usize),
    "unreserve", |_| format!(r#""address":{address},"size":{size}"#);

    Amd(57) => fn hsa_amd_vmem_handle_create(
        pool: u64, size: usize, kind: hsa_amd_memory_type_t, flags: u64, handle: *mut u64
    ) -> *handle,
    "create", |names| format!(
        r#""place":{},"size":{size},"flags":{},"pinned":{}"#,
        names.pool(pool)?, u32::try_from(flags).ok()?, kind == MEMORY_TYPE_PINNED
    );

    Amd(58) => fn hsa_amd_vmem_handle_release(handle: u64),
    "release", |_| format!(r#""handle":{handle}"#);

    Amd(59) => fn hsa_amd_vmem_map(address: usize, size: usize, offset: usize, handle: u64, flags: u64),
    "map", |_| without(flags, format!(
        r#""address":{address},"size":{size},"offset":{offset},"handle":{handle}"#
    ))?;

    Amd(60) => fn hsa_amd_vmem_unmap(address: usize, size: usize),
    "unmap", |_| format!(r#""address":{address},"size":{size}"#);

    Amd(61) => fn hsa_amd_vmem_set_access(
        address: usize, size: usize, list: Array<hsa_amd_memory_access_desc_t>, count: usize
    ),
    "set-access", |names| format!(
        r#""address":{address},"size":{size},"access":{}"#, access(names, list.first(count))?
    );

    Amd(65) => fn hsa_amd_vmem_retain_alloc_handle(handle: *mut u64, address: usize) -> *handle,
    "retain", |_| format!(r#""address":{address}"#);

    Amd(69) => fn hsa_amd_vmem_address_reserve_align(
        range: *mut u64, size: usize, hint: u64, align: u64, flags: u64
    ) -> *range,
    "reserve", |_| format!(
        r#""size":{size},"align":{align},"flags":{}"#, u32::try_from(flags).ok()?
    );
}

hooks! {
    install_sharing:

    Amd(25) => fn hsa_amd_interop_map_buffer(
        count: u32, agents: Array<hsa_agent_t>, descriptor: c_int, flags: u32, size: usize,
        block: *mut u64, metadata_size: usize, metadata: usize
    ) -> *block,
    "import", |names| without(flags.into(), format!(
        r#""identity":{},"via":"interop","agents":{}"#,
        file(descriptor)?, names.agents(agents.first(count))?
    ))?;

    Amd(26) => fn hsa_amd_interop_unmap_buffer(address: usize),
    "detach", |_| format!(r#""address":{address},"via":"interop""#);

    Amd(30) => fn hsa_amd_ipc_memory_create(
        address: usize, size: usize, handle: *mut hsa_amd_ipc_memory_t
    ) -> *handle,
    "ipc-create", |_| format!(r#""address":{address},"size":{size}"#);

    Amd(31) => fn hsa_amd_ipc_memory_attach(
        handle: Array<hsa_amd_ipc_memory_t>, size: usize, count: u32, agents: Array<hsa_agent_t>,
        block: *mut u64
    ) -> *block,
    "ipc-attach", |names| format!(
        r#""identity":{},"size":{size},"agents":{}"#,
        ipc_handle(handle.first(1).first()?), names.agents(agents.first(count))?
    );

    Amd(32) => fn hsa_amd_ipc_memory_detach(address: usize),
    "detach", |_| format!(r#""address":{address},"via":"ipc""#);

    Amd(53) => fn hsa_amd_portable_export_dmabuf(
        address: usize, size: usize, descriptor: *mut c_int, offset: usize
    ) -> *descriptor,
    "export", |_| format!(r#""address":{address},"size":{size}"#);

    Amd(54) => fn hsa_amd_portable_close_dmabuf(descriptor: c_int),
    "close", |_| format!(r#""descriptor":{}"#, u32::try_from(descriptor).ok()?);

    Amd(63) => fn hsa_amd_vmem_export_shareable_handle(
        descriptor: *mut c_int, handle: u64, flags: u64
    ) -> *descriptor,
    "export-handle", |_| without(flags, format!(r#""handle":{handle}"#))?;

    Amd(64) => fn hsa_amd_vmem_import_shareable_handle(descriptor: c_int, handle: *mut u64) -> *handle,
    "import", |_| format!(r#""identity":{},"via":"vmem","agents":[]"#, file(descriptor)?);

    Amd(73) => fn hsa_amd_portable_export_dmabuf_v2(
        address: usize, size: usize, descriptor: *mut c_int, offset: usize, flags: u64
    ) -> *descriptor,
    "export", |_| format!(
        r#""address":{address},"size":{size},"flags":{}"#, u32::try_from(flags).ok()?
    );
}

/// Declares hooks for the calls that change memory and that a replay never makes. Only the name and
/// the purpose are logged, for a note on what was left out.
macro_rules! unsupported {
    ($($purpose:literal { $($position:expr => fn $function:ident $arguments:tt;)* })*) => {
        hooks! {
            install_unsupported:
            $($(
                $position => fn $function $arguments,
                "unsupported", |_| format!(
                    r#""function":"{}","purpose":"{}""#, stringify!($function), $purpose
                );
            )*)*
        }
    };
}

unsupported! {
    "registering memory" {
        Core(31) => fn hsa_memory_register(address: usize, size: usize);
        Core(32) => fn hsa_memory_deregister(address: usize, size: usize);
    }
    "moving memory" {
        Core(36) => fn hsa_memory_assign_agent(address: usize, agent: u64, access: u32);
        Amd(21) => fn hsa_amd_memory_migrate(address: usize, pool: u64, flags: u32);
    }
}

/// Declares hooks for the calls in which the runtime takes memory for itself. They are frequent, so
/// they log nothing, and only tell the emulated driver whose work it does. Each argument fits a register.
macro_rules! scopes {
    ($($position:expr => fn $function:ident($($argument:ident),*);)*) => {
        fn install_scopes(tables: &Tables) {$(
            hook!(tables, $position => fn $function($($argument: u64),*), |original| {
                origin::in_scope(concat!(stringify!($function), "\0"), original)
            });
        )*}
    };
}

scopes! {
    Core(7) => fn hsa_queue_create(agent, size, kind, callback, data, private, group, queue);
    Core(35) => fn hsa_memory_copy(to, from, size);
    Core(37) => fn hsa_signal_create(value, count, consumers, signal);
    Core(86) => fn hsa_executable_freeze(executable, options);
    Core(120) => fn hsa_executable_load_agent_code_object(executable, agent, reader, options, loaded);
    Amd(15) => fn hsa_amd_memory_async_copy(to, to_agent, from, from_agent, size, count, after, done);
    Amd(24) => fn hsa_amd_memory_fill(address, value, count);
    Amd(33) => fn hsa_amd_signal_create(value, count, consumers, attributes, signal);
    Amd(40) => fn hsa_amd_memory_async_copy_rect(
        to, to_offset, from, from_offset, range, agent, direction, count, after, done
    );
    Amd(16) => fn hsa_amd_memory_async_copy_on_engine(
        to, to_agent, from, from_agent, size, count, after, done, engine, force
    );
}
