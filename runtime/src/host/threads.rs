//! Resident threads that share out each command's items.
//!
//! Each thread gets one run of items, so that it reads weights in one stream, and helps with the others' when it is
//! done. The caller works too, and waits only for items that another thread has taken. A thread that the system has
//! put aside therefore holds nobody up between commands.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use crossbeam_utils::CachePadded;

use super::HostOptions;
use super::memory::Memory;
use super::worker::{Order, Worker};

/// An idle thread looks for work this many times, then yields this many times, then sleeps.
const SPINS: u32 = 2000;
const YIELDS: u32 = 2000;

/// Which of the threads one is.
#[derive(Clone, Copy)]
pub struct Place {
    thread: usize,
    threads: usize,
}

impl Place {
    /// The items that it starts with.
    pub fn share(self, items: u32) -> Range<u32> {
        let edge = |thread: usize| (thread as u64 * u64::from(items)).div_ceil(self.threads as u64) as u32;
        edge(self.thread)..edge(self.thread + 1)
    }
}

/// One thread's items, with all else that it needs to know in the same cache line.
#[derive(Default)]
struct Share {
    /// The first that nobody has taken, and in the upper half the end.
    items: AtomicU64,
    command: AtomicUsize,
    serial: AtomicU64,
    junk: AtomicU64,
}

fn pack(items: Range<u32>) -> u64 {
    u64::from(items.end) << 32 | u64::from(items.start)
}

fn unpack(items: u64) -> Range<u32> {
    items as u32..(items >> 32) as u32
}

impl Share {
    /// The owner takes from the front and others from the back, less each time, so that all finish together.
    fn take(&self, is_owner: bool) -> Option<(Order, Range<u32>)> {
        let split = |items: u64| {
            let Range { start, end } = unpack(items);
            let count = (end - start).div_ceil(3);
            if is_owner { (start..start + count, start + count..end) } else { (end - count..end, start..end - count) }
        };
        let before = self.items.fetch_update(AcqRel, Acquire, |items| {
            let (taken, left) = split(items);
            (!taken.is_empty()).then(|| pack(left))
        });
        let taken = split(before.ok()?).0;
        // The order cannot change before these items are finished.
        let (command, serial, junk) = (self.command.load(Relaxed), self.serial.load(Relaxed), self.junk.load(Relaxed));
        Some((Order { command, serial, junk }, taken))
    }
}

#[derive(Default)]
struct Board {
    shares: Vec<CachePadded<Share>>,
    /// Items that the other threads have done, ever.
    finished: CachePadded<AtomicU32>,
    sleepers: AtomicU32,
    closing: AtomicBool,
    failed: AtomicBool,
    failure: Mutex<Option<String>>,
}

pub struct Threads {
    board: Arc<Board>,
    own: Worker,
    others: Vec<JoinHandle<()>>,
    order: Order,
    /// What `Board::finished` comes to.
    expected: u32,
}

impl Board {
    /// Does a thread's own items and then any others, and returns how many.
    fn work(&self, worker: &mut Worker, thread: usize) -> u32 {
        let mut done = 0;
        for owner in (thread..self.shares.len()).chain(0..thread) {
            while let Some((order, items)) = self.shares[owner].take(owner == thread) {
                done += items.len() as u32;
                if let Err(what) = worker.run(order, items) {
                    self.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(what);
                    self.failed.store(true, Relaxed);
                }
            }
        }
        done
    }

    fn serve(&self, mut worker: Worker, thread: usize) {
        let has_work = || !unpack(self.shares[thread].items.load(SeqCst)).is_empty();
        let mut idle = 0;
        while !self.closing.load(Relaxed) {
            if has_work() {
                self.finished.fetch_add(self.work(&mut worker, thread), Release);
                idle = 0;
            } else if idle > SPINS + YIELDS {
                self.sleepers.fetch_add(1, SeqCst);
                if !has_work() {
                    std::thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                idle = 0;
            } else {
                idle += 1;
                pause(idle);
            }
        }
    }
}

fn pause(waited: u32) {
    if waited > SPINS { std::thread::yield_now() } else { std::hint::spin_loop() }
}

impl Threads {
    pub fn new(memory: Arc<Memory>, options: HostOptions) -> std::io::Result<Threads> {
        let threads = match options.threads {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            asked => asked,
        };
        let worker = |thread| Worker::new(memory.clone(), options.portable, Place { thread, threads });
        let board = Arc::new(Board { shares: (0..threads).map(|_| Default::default()).collect(), ..Board::default() });
        let mut all = Threads { board, own: worker(0), others: Vec::new(), order: Order::default(), expected: 0 };
        for thread in 1..threads {
            let (board, worker) = (all.board.clone(), worker(thread));
            all.others
                .push(std::thread::Builder::new().name("vttc-host".into()).spawn(move || board.serve(worker, thread))?);
        }
        Ok(all)
    }

    pub fn run(&mut self, command: usize, items: u32) -> Result<(), String> {
        self.order = Order { command, serial: self.order.serial + 1, ..self.order };
        let (items, is_brief) = self.own.weigh(command, items)?;
        if is_brief || self.others.is_empty() {
            return self.own.run(self.order, 0..items);
        }
        let board = &*self.board;
        for (thread, share) in board.shares.iter().enumerate().rev() {
            share.command.store(command, Relaxed);
            share.serial.store(self.order.serial, Relaxed);
            share.junk.store(self.order.junk, Relaxed);
            share.items.store(pack(Place { thread, threads: board.shares.len() }.share(items)), SeqCst);
        }
        if board.sleepers.load(SeqCst) > 0 {
            self.others.iter().for_each(|other| other.thread().unpark());
        }
        self.expected = self.expected.wrapping_add(items - board.work(&mut self.own, 0));
        let mut waited = 0u32;
        while board.finished.load(Acquire) != self.expected {
            waited = waited.saturating_add(1);
            pause(waited);
        }
        if board.failed.load(Relaxed) {
            board.failed.store(false, Relaxed);
            return Err(board.failure.lock().unwrap_or_else(PoisonError::into_inner).take().unwrap_or_default());
        }
        Ok(())
    }

    /// Each worker does it before its next item.
    pub fn fill_scratch(&mut self, word: u32) {
        self.order.serial += 1;
        self.order.junk = self.order.serial << 32 | u64::from(word);
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.board.closing.store(true, SeqCst);
        for other in self.others.drain(..) {
            other.thread().unpark();
            _ = other.join();
        }
    }
}
