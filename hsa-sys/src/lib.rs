//! Bindings to AMD's HSA runtime (ROCr) and ROCm SMI, loaded at run time.
