//! Choosing a device, and saying why one cannot be used.
