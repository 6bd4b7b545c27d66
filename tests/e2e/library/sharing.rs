use std::fs::File;

use hsa_mem::sharing::Dmabuf;
use hsa_mem::{DmabufFlags, Error, Memory, Runtime, Status};

use super::{assert_error, assert_status, in_emulator, library_minor, on};

#[test]
fn a_dmabuf_maps_only_the_exported_allocation() {
    on(&["radeon"], |runtime| {
        let gpu = runtime.gpu()?;
        let pool = gpu.default_pool()?;
        let (_neighbour, mut block) = (pool.allocate(4096)?, pool.allocate(6)?);
        block.write_at(0, b"before")?;
        if !runtime.api().has("hsa_amd_portable_export_dmabuf") {
            assert_error!(block.export_dmabuf(), Error::Unsupported { .. });
            return Ok(());
        }
        let dmabuf = block.export_dmabuf()?;
        assert_ne!(dmabuf.offset(), 0);
        let mut imported = dmabuf.map(gpu)?;
        assert_eq!(imported.to_vec()?, b"before");
        imported.write_at(0, b"after!")?;
        imported.unmap()?;
        drop(dmabuf);
        assert_eq!(block.to_vec()?, b"after!");

        let mut host = runtime.cpu()?.default_pool()?.allocate(4096)?;
        assert_status(host.export_dmabuf(), Status::INVALID_AGENT);
        Ok(())
    });
}

#[test]
fn an_export_for_pcie_needs_a_large_bar() {
    in_emulator(&["radeon", "small-bar"], |profile| {
        let runtime = Runtime::new()?;
        let mut block = runtime.gpu()?.default_pool()?.allocate(4)?;
        block.write_at(0, b"pcie")?;
        let dmabuf = block.export_dmabuf_with(DmabufFlags::PCIE);
        if library_minor(&runtime) < 18 {
            assert_error!(dmabuf, Error::Unsupported { .. });
        } else if profile == "small-bar" {
            assert_status(dmabuf, Status::NOT_SUPPORTED);
        } else {
            assert_eq!(dmabuf?.map(runtime.gpu()?)?.to_vec()?, b"pcie");
        }
        Ok(())
    });
}

#[test]
fn what_cannot_be_shared_is_an_error() {
    on(&["radeon"], |runtime| {
        // SAFETY: the range is empty.
        let not_a_dmabuf =
            unsafe { Dmabuf::from_fd(File::open("/dev/null").unwrap().into(), 0, 0) };
        assert_status(not_a_dmabuf.map(runtime.gpu()?), Status::ERROR);
        assert_error!(not_a_dmabuf.map(runtime.cpu()?), Error::NeedsAgent(_));

        let host = runtime.cpu()?.default_pool()?.allocate(4096)?;
        assert_error!(host.export_ipc(), Error::NeedsAgent(_));
        let vram = runtime.gpu()?.default_pool()?.allocate(100)?;
        match (library_minor(runtime), vram.export_ipc()) {
            // These need a request that the mainline kernel, which the emulator follows, lacks.
            (..18, refused) => assert_eq!(
                refused.unwrap_err().call(),
                Some("hsa_amd_ipc_memory_create")
            ),
            (_, exported) => assert_eq!(exported?.1, 100),
        }
        Ok(())
    });
}
