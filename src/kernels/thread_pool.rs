//! Shares a kernel's tasks among the cores.
//!
//! A step runs thousands of kernels that each take well under a millisecond. rayon's workers sleep
//! between those, and the system tends to wake them on the caller's core, where they add nothing.
//! These stay awake for a moment after each kernel, and only then sleep.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{LazyLock, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// A waiting thread spins for this long, then offers its core to others, and a worker finally sleeps.
const SPIN: Duration = Duration::from_micros(50);
const STAY_AWAKE: Duration = Duration::from_millis(3);

type Work<'a> = &'a (dyn Fn() + Sync);

/// Points at the caller's [`Work`] while workers may join it.
static WORK: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
static ROUND: AtomicUsize = AtomicUsize::new(0);
/// Workers that may be using [`WORK`].
static JOINED: AtomicUsize = AtomicUsize::new(0);
static PANICKED: AtomicBool = AtomicBool::new(false);
/// Locked by the one caller that the workers serve.
static WORKERS: LazyLock<Mutex<Vec<Thread>>> =
    LazyLock::new(|| Mutex::new((1..size()).map(|_| thread::spawn(serve).thread().clone()).collect()));

/// The threads that share tasks, the caller included.
pub fn size() -> usize {
    rayon::current_num_threads()
}

/// Runs `task` on every item, in no particular order.
pub fn each<T>(items: impl ExactSizeIterator<Item = T> + Send, task: impl Fn(T) + Sync) {
    let workers = (items.len() > 1).then(|| WORKERS.try_lock().ok()).flatten();
    let Some(workers) = workers else { return items.for_each(task) };
    let queue = Mutex::new(items);
    let next = || queue.lock().ok()?.next();
    let work: Work = &|| std::iter::from_fn(next).for_each(&task);

    WORK.store((&raw const work).cast_mut().cast(), SeqCst);
    ROUND.fetch_add(1, SeqCst);
    workers.iter().for_each(Thread::unpark);
    let ours = catch_unwind(AssertUnwindSafe(work));
    // A worker joins before it reads `WORK`, so once none has joined, none can still reach `work`.
    WORK.store(std::ptr::null_mut(), SeqCst);
    wait(|| JOINED.load(SeqCst) == 0, Duration::MAX);
    let theirs = PANICKED.swap(false, SeqCst);
    drop(workers);
    assert!(ours.is_ok() && !theirs, "a kernel's task panicked");
}

/// Like [`each`], with the results in the items' order.
pub fn map<T, R: Send>(items: impl ExactSizeIterator<Item = T> + Send, task: impl Fn(T) -> R + Sync) -> Vec<R> {
    let mut results: Vec<Option<R>> = (0..items.len()).map(|_| None).collect();
    each(items.zip(&mut results), |(item, result)| *result = Some(task(item)));
    results.into_iter().flatten().collect()
}

fn wait(is_over: impl Fn() -> bool, sleep_after: Duration) {
    let started = Instant::now();
    while !is_over() {
        match started.elapsed() {
            waited if waited < SPIN => std::hint::spin_loop(),
            waited if waited < sleep_after => thread::yield_now(),
            _ => thread::park(),
        }
    }
}

fn serve() {
    let mut round = 0;
    loop {
        wait(|| ROUND.load(SeqCst) != round, STAY_AWAKE);
        round = ROUND.load(SeqCst);
        JOINED.fetch_add(1, SeqCst);
        // SAFETY: `each` keeps what `WORK` points at alive until `JOINED` is 0.
        if let Some(work) = unsafe { WORK.load(SeqCst).cast::<Work>().as_ref() }
            && catch_unwind(AssertUnwindSafe(work)).is_err()
        {
            PANICKED.store(true, SeqCst);
        }
        JOINED.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_done_once_even_when_nested_or_after_a_panic() {
        assert!(catch_unwind(|| each(0..100, |item| assert_ne!(item, 50))).is_err());
        for count in 0..300 {
            let sums = map(0..count, |item: usize| map(0..3, |part: usize| item * part).iter().sum::<usize>());
            assert_eq!(sums, Vec::from_iter((0..count).map(|item| 3 * item)));
        }
    }
}
