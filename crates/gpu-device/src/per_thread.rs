//! Values of which each thread has its own.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::Result;

/// One `T` for each thread, dropped when that thread ends or when this is dropped.
///
/// A plain thread-local would keep a closed device's context alive until the thread ended, and so
/// keep other processes off a GPU in exclusive mode.
#[derive(Debug)]
pub(crate) struct PerThread<T>(Arc<Slots<T>>);

#[derive(Debug)]
struct Slots<T>(Mutex<Vec<(usize, T)>>);

trait Vacate {
    fn vacate(&self, thread: usize);
}

/// The slots that this thread must vacate when it ends.
struct Tenancies(RefCell<Vec<Weak<dyn Vacate>>>);

thread_local! {
    static TENANCIES: Tenancies = const { Tenancies(RefCell::new(Vec::new())) };
}

/// A number for this thread that is never reused, and can be read while its locals are destroyed.
fn this_thread() -> usize {
    use std::sync::atomic::{AtomicUsize, Ordering};
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = NEXT.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

impl<T> Slots<T> {
    fn lock(&self) -> MutexGuard<'_, Vec<(usize, T)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Vacate for Slots<T> {
    fn vacate(&self, thread: usize) {
        // The value is moved out, and dropped only after the lock is released, because its drop may
        // wait for the GPU.
        let _value: Vec<_> = self
            .lock()
            .extract_if(.., |slot| slot.0 == thread)
            .collect();
    }
}

impl Drop for Tenancies {
    fn drop(&mut self) {
        // A lock that another thread held at the fork is never released in the child.
        if crate::fork::is_forked() {
            return;
        }
        for slots in self.0.take().iter().rev().filter_map(Weak::upgrade) {
            slots.vacate(this_thread());
        }
    }
}

impl<T> Default for PerThread<T> {
    fn default() -> Self {
        Self(Arc::new(Slots(Mutex::default())))
    }
}

impl<T: Clone + 'static> PerThread<T> {
    pub(crate) fn get_or_make(&self, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let thread = this_thread();
        if let Some((_, value)) = self.0.lock().iter().find(|slot| slot.0 == thread) {
            return Ok(value.clone());
        }
        let value = make()?;
        self.0.lock().push((thread, value.clone()));
        // This fails only in a thread that is ending. The value then lasts as long as `self`.
        let _ = TENANCIES.try_with(|tenancies| {
            let mut tenancies = tenancies.0.borrow_mut();
            tenancies.retain(|slots| slots.strong_count() > 0);
            tenancies.push(Arc::<Slots<T>>::downgrade(&self.0));
        });
        Ok(value)
    }
}
