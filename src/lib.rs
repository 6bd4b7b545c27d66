//! Finds memory bugs in AMD's HSA runtime (ROCr) and its driver.
