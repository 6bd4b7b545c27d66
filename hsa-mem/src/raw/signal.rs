//! Signals, and the handlers that the runtime's own thread calls.

use std::{ffi::c_void, ptr};

use hsa_sys as sys;

use super::{Api, Signal};
use crate::{Condition, Result};

/// Called with a signal's value and the registered data. Returning `true` keeps it registered.
pub type SignalHandler = unsafe extern "C" fn(value: i64, data: *mut c_void) -> bool;

/// Called for a GPU fault or error. Unless a handler returns success, the process aborts.
pub type EventHandler = unsafe extern "C" fn(
    event: *const sys::hsa_amd_event_t,
    data: *mut c_void,
) -> sys::hsa_status_t;

impl Api {
    /// `hsa_signal_create`, for any agent to wait on.
    ///
    /// # Safety
    /// Only the [common duties](super#safety).
    #[inline]
    pub unsafe fn signal_create(&self, value: i64) -> Result<Signal> {
        let mut signal = sys::hsa_signal_t::default();
        // SAFETY: no consumers are listed, and the output is a local.
        unsafe { call!(self, hsa_signal_create(value, 0, ptr::null(), &mut signal)) }?;
        Ok(signal.into())
    }

    /// `hsa_signal_destroy`
    ///
    /// # Safety
    /// `signal` must be live, and nothing may use it again.
    #[inline]
    pub unsafe fn signal_destroy(&self, signal: Signal) -> Result<()> {
        // SAFETY: the caller gives the signal up.
        unsafe { call!(self, hsa_signal_destroy(signal.into())) }
    }

    /// `hsa_signal_load_scacquire`
    ///
    /// # Safety
    /// `signal` must be live, and not 0.
    #[inline]
    pub unsafe fn signal_load(&self, signal: Signal) -> Result<i64> {
        let load = function!(self, hsa_signal_load_scacquire);
        // SAFETY: the signal is live.
        Ok(unsafe { load(signal.into()) })
    }

    /// `hsa_signal_store_screlease`
    ///
    /// # Safety
    /// `signal` must be live, and not 0.
    #[inline]
    pub unsafe fn signal_store(&self, signal: Signal, value: i64) -> Result<()> {
        let store = function!(self, hsa_signal_store_screlease);
        // SAFETY: the signal is live.
        unsafe { store(signal.into(), value) };
        Ok(())
    }

    /// `hsa_signal_wait_scacquire`, sleeping. Returns the last value seen, which need not meet
    /// the condition. The time-out counts ticks of `TIMESTAMP_FREQUENCY`; `u64::MAX` is none.
    ///
    /// # Safety
    /// `signal` must be live, and not 0, throughout the wait.
    #[inline]
    pub unsafe fn signal_wait(
        &self,
        signal: Signal,
        condition: Condition,
        value: i64,
        timeout_ticks: u64,
    ) -> Result<i64> {
        let wait = function!(self, hsa_signal_wait_scacquire);
        let condition = sys::hsa_signal_condition_t(condition.0);
        // SAFETY: the signal is live.
        Ok(unsafe {
            wait(
                signal.into(),
                condition,
                value,
                timeout_ticks,
                sys::HSA_WAIT_STATE_BLOCKED,
            )
        })
    }

    /// `hsa_amd_signal_async_handler`: calls `handler` once the signal meets the condition.
    ///
    /// # Safety
    /// `signal` must be live, and it must be sound to call `handler` with `data` on another thread.
    #[inline]
    pub unsafe fn signal_async_handler(
        &self,
        signal: Signal,
        condition: Condition,
        value: i64,
        handler: SignalHandler,
        data: *mut c_void,
    ) -> Result<()> {
        let (signal, condition) = (signal.into(), sys::hsa_signal_condition_t(condition.0));
        // SAFETY: the signal is live, and the caller vouches for the handler and its data.
        unsafe {
            call!(
                self,
                hsa_amd_signal_async_handler(signal, condition, value, Some(handler), data)
            )
        }
    }

    /// `hsa_amd_register_system_event_handler`. A handler stays until the runtime stops.
    ///
    /// # Safety
    /// Until then it must be sound to call `handler` with `data`, on any thread.
    #[inline]
    pub unsafe fn register_system_event_handler(
        &self,
        handler: EventHandler,
        data: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the handler and its data.
        unsafe {
            call!(
                self,
                hsa_amd_register_system_event_handler(Some(handler), data)
            )
        }
    }
}
