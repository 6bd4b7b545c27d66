use hsa_mem::managed::{Access, Flag, Managed};
use hsa_mem::{Error, Memory, copy};

use super::{MIB, assert_error, on, pattern};

#[test]
fn attributes_read_back() {
    on(&["radeon"], |runtime| {
        let gpu = runtime.gpu()?;
        let mut managed = Managed::new(runtime, MIB + 1)?;
        assert_eq!(managed.access(gpu)?, Access::Migrating);
        for access in [Access::None, Access::InPlace] {
            managed.set_access(gpu, access)?;
            assert_eq!(managed.access(gpu)?, access);
        }
        for flag in [
            Flag::CoarseGrained,
            Flag::ReadOnly,
            Flag::ReadMostly,
            Flag::HiveLocal,
        ] {
            for on in [true, false] {
                managed.set_flag(flag, on)?;
                assert_eq!(managed.flag(flag)?, on, "{flag:?}");
            }
        }
        for location in [Some(gpu), Some(runtime.cpu()?), None] {
            managed.set_preferred_location(location)?;
            assert_eq!(managed.preferred_location()?, location);
        }
        assert_error!(Managed::new(runtime, 0), Error::Os { .. });
        assert_error!(Managed::new(runtime, usize::MAX), Error::Os { .. });
        Ok(())
    });
}

#[test]
fn a_prefetch_keeps_the_contents() {
    on(&["radeon"], |runtime| {
        let bytes = pattern(MIB, 5);
        let mut managed = Managed::new(runtime, MIB)?;
        managed.write_at(0, &bytes)?;
        assert_eq!(managed.prefetch_location()?, None);
        for agent in [runtime.cpu()?, runtime.gpu()?] {
            managed.prefetch(agent)?;
            assert_eq!(managed.prefetch_location()?, Some(agent));
        }
        let mut vram = runtime.gpu()?.default_pool()?.allocate(MIB)?;
        copy(vram.slice_mut(), managed.slice())?;
        assert!(vram.to_vec()? == bytes);
        Ok(())
    });
}
