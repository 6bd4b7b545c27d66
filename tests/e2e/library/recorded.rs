//! The recorder on each release's table of functions, with the flags that newer ones added.

use std::{env, thread};

use hsa_mem::vmem::{Handle, Reservation};
use hsa_mem::{AllocFlags, MemoryType, ReserveFlags, Result, Runtime};

use super::{INSIDE, MIB};
use crate::support::{Run, Sandbox};

/// Passes each flag through the raw layer, so that it reaches releases that predate it too.
fn program() -> Result<()> {
    let runtime = Runtime::new()?;
    let (api, gpu) = (runtime.api(), runtime.gpu()?);
    let (vram, host) = (gpu.default_pool()?, runtime.cpu()?.default_pool()?);
    let pages = host.allocate(4096)?.into_raw();
    // SAFETY: the handles are live, and nothing is used or freed afterwards.
    unsafe {
        _ = api.pool_allocate(vram.raw(), 4096, AllocFlags::UNCACHED.bits());
        _ = api.lock_to_pool(pages, 4096, &[], host.raw(), AllocFlags::UNCACHED.bits());
        _ = api.vmem_address_reserve(6 * MIB, 0, ReserveFlags::NO_REGISTER.bits());
    }
    if api.has("hsa_amd_vmem_map") {
        println!("has vmem");
        Reservation::new(&runtime, 2 * MIB)?.map(0, &Handle::new(vram, MIB, MemoryType::NONE)?)?;
    }
    Ok(())
}

#[test]
fn a_flag_is_recorded_or_its_call_is_reported_as_left_out() {
    if env::var_os(INSIDE).is_some() {
        return program().unwrap();
    }
    let sandbox = Sandbox::new();
    let recorded = sandbox
        .hsa_stress(["record", "-o", "app.toml", "--"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env(INSIDE, "radeon")
        .exits(0);
    let scenario = sandbox.read("app.toml");
    assert!(scenario.contains(r#"flags = "uncached""#), "{scenario}");
    assert!(!scenario.contains(r#""lock""#), "{scenario}");
    recorded.says("1 call with arguments that no step can pass");
    if !recorded.stdout.contains("has vmem") {
        return;
    }
    assert!(
        scenario.contains(r#""6 MiB", flags = "no-register""#),
        "{scenario}"
    );
    for op in [
        "reserve",
        "create",
        "map",
        "set-access",
        "unmap",
        "release",
        "unreserve",
    ] {
        assert!(scenario.contains(&format!(r#"op = "{op}""#)), "{scenario}");
    }
}
