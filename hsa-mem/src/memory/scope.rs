//! Copies that run while the program does something else.

use std::{cell::RefCell, rc::Rc, time::Duration};

use super::{Completion, Slice, SliceMut, Span, copy, dma, staged::check_sizes};
use crate::{Result, raw};

/// Runs `body`, which may start copies, and then waits for all of them.
///
/// As with [`std::thread::scope`], the memory stays borrowed until then, so neither a panic nor
/// [`std::mem::forget`] can free it under a copy.
///
/// ```no_run
/// # use hsa_mem::{Memory, Runtime, copy_scope};
/// # let runtime = Runtime::new()?;
/// let mut vram = runtime.gpu()?.default_pool()?.allocate(4096)?;
/// let mut host = runtime.cpu()?.default_pool()?.allocate(4096)?;
/// host.allow_all_gpus()?;
/// copy_scope(|scope| {
///     let upload = scope.start(vram.slice_mut(), host.slice())?;
///     println!("done already: {}", upload.is_done()?);
///     Ok(())
/// })?;
/// # Ok::<(), hsa_mem::Error>(())
/// ```
///
/// Memory that would be freed before the scope ends is refused:
///
/// ```compile_fail,E0597
/// # use hsa_mem::{Memory, Runtime, copy_scope};
/// # let runtime = Runtime::new()?;
/// let pool = runtime.gpu()?.default_pool()?;
/// let source = pool.allocate(4096)?;
/// copy_scope(|scope| {
///     let mut short_lived = pool.allocate(4096)?;
///     std::mem::forget(scope.start(short_lived.slice_mut(), source.slice())?);
///     Ok(())
/// })?;
/// # Ok::<(), hsa_mem::Error>(())
/// ```
pub fn copy_scope<'env, T>(body: impl FnOnce(&CopyScope<'env>) -> Result<T>) -> Result<T> {
    let scope = CopyScope {
        running: RefCell::default(),
    };
    let value = body(&scope)?;
    scope.wait()?;
    Ok(value)
}

/// Starts copies between memory that outlives a [`copy_scope`].
#[derive(Debug)]
pub struct CopyScope<'env> {
    /// The cell also makes `'env` invariant, so that it cannot shrink to fit a shorter borrow.
    running: RefCell<Vec<Rc<Completion<'env>>>>,
}

/// A copy that has been started in a [`copy_scope`].
#[derive(Debug)]
pub struct Transfer<'scope, 'env> {
    scope: &'scope CopyScope<'env>,
    output: Span<'env>,
    /// `None` for a copy that had ended when it was returned.
    completion: Option<Rc<Completion<'env>>>,
}

impl<'env> CopyScope<'env> {
    /// `hsa_amd_memory_async_copy`. Only a GPU with access to both sides can copy in the
    /// background; any other copy is made by [`copy`] before this returns.
    pub fn start(&self, to: SliceMut<'env>, from: Slice<'env>) -> Result<Transfer<'_, 'env>> {
        self.launch(to, from, None)
    }

    fn launch(
        &self,
        to: SliceMut<'env>,
        from: Slice<'env>,
        earlier: Option<&Completion<'_>>,
    ) -> Result<Transfer<'_, 'env>> {
        check_sizes(&to, from)?;
        let output = to.0;
        let engine = dma::engine(output, from.0).filter(|_| output.size_bytes > 0);
        let after = match earlier {
            Some(earlier) if Some(earlier.agent) == engine => Some(earlier.signal),
            Some(earlier) => earlier.wait().map(|()| None)?,
            None => None,
        };
        if engine.is_none() {
            return copy(to, from).map(|()| Transfer {
                scope: self,
                output,
                completion: None,
            });
        }
        // SAFETY: the slices outlive the scope, which holds every signal and waits for every copy.
        let completion = Rc::new(unsafe { dma::start(output, from.0, after.as_slice()) }?);
        self.running.borrow_mut().push(Rc::clone(&completion));
        Ok(Transfer {
            scope: self,
            output,
            completion: Some(completion),
        })
    }

    /// Waits for every copy, even after one has failed.
    fn wait(&self) -> Result<()> {
        let running = self.running.take();
        let results: Vec<_> = running.iter().map(|completion| completion.wait()).collect();
        results.into_iter().collect()
    }
}

impl Drop for CopyScope<'_> {
    fn drop(&mut self) {
        // Copies are left only if the body failed or panicked, which is the failure to report.
        _ = self.wait();
    }
}

impl<'env> Transfer<'_, 'env> {
    /// Starts a copy of what this one writes, to run once it has.
    ///
    /// A copy can wait only for an earlier one: an engine left waiting for a signal that never
    /// came would stall every later copy.
    pub fn then_copy_to(&self, to: SliceMut<'env>) -> Result<Self> {
        self.scope
            .launch(to, Slice(self.output), self.completion.as_deref())
    }

    /// Whether the copy has ended.
    pub fn is_done(&self) -> Result<bool> {
        self.completion
            .as_ref()
            .map_or(Ok(true), |completion| completion.poll(Duration::ZERO))
    }

    /// Waits for the copy to end, and returns what it wrote.
    pub fn wait(&self) -> Result<Slice<'_>> {
        self.completion
            .iter()
            .try_for_each(|completion| completion.wait())?;
        Ok(Slice(self.output))
    }

    /// The signal that drops to 0 when the copy ends, for a kernel to wait on. It is live until
    /// the scope ends. There is none if the copy was not made in the background.
    pub fn signal(&self) -> Option<raw::Signal> {
        self.completion.as_ref().map(|completion| completion.signal)
    }
}
