//! Resident threads that share out each command's items.
//!
//! The caller works too, and waits only for items that another thread has taken. A thread that the system has put
//! aside therefore holds nobody up between commands.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use crossbeam_utils::CachePadded;

use super::HostOptions;
use super::memory::Memory;
use super::worker::Worker;

/// An idle thread looks for work this many times, then yields this many times, then sleeps.
const SPINS: u32 = 2000;
const YIELDS: u32 = 2000;

#[derive(Default)]
struct Board {
    /// The command in the upper half, and in the lower how many of its items nobody has taken.
    ticket: CachePadded<AtomicU64>,
    finished: CachePadded<AtomicU32>,
    items: AtomicU32,
    /// Changes with every command that is run, and with every order to fill scratch memory.
    serial: AtomicU64,
    junk: AtomicU64,
    sleepers: AtomicU32,
    closing: AtomicBool,
    failed: AtomicBool,
    failure: Mutex<Option<String>>,
}

pub struct Pool {
    board: Arc<Board>,
    own: Worker,
    others: Vec<JoinHandle<()>>,
}

impl Board {
    /// Does some items, if any are left. Shares shrink towards the end, so that the threads finish together.
    fn work(&self, worker: &mut Worker, threads: u32) -> bool {
        let share = |left: u32| left.div_ceil(2 * threads - 1);
        let take = |ticket: u64| (ticket as u32 > 0).then(|| ticket - u64::from(share(ticket as u32)));
        let Ok(ticket) = self.ticket.fetch_update(AcqRel, Acquire, take) else { return false };
        let (first, count) = (self.items.load(Relaxed) - ticket as u32, share(ticket as u32));
        worker.take_junk(self.junk.load(Relaxed));
        if let Err(what) = worker.run((ticket >> 32) as usize, self.serial.load(Relaxed), first..first + count) {
            self.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(what);
            self.failed.store(true, Relaxed);
        }
        self.finished.fetch_add(count, Release);
        true
    }

    fn serve(&self, mut worker: Worker, threads: u32) {
        let mut idle = 0;
        while !self.closing.load(Relaxed) {
            idle = if self.work(&mut worker, threads) { 0 } else { idle + 1 };
            if idle > SPINS + YIELDS {
                self.sleepers.fetch_add(1, SeqCst);
                if self.ticket.load(SeqCst) as u32 == 0 {
                    std::thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                idle = 0;
            } else {
                pause(idle);
            }
        }
    }
}

fn pause(waited: u32) {
    if waited > SPINS { std::thread::yield_now() } else { std::hint::spin_loop() }
}

impl Pool {
    pub fn new(memory: Arc<Memory>, options: HostOptions) -> std::io::Result<Pool> {
        let threads = match options.threads {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            asked => asked,
        };
        let mut pool =
            Pool { board: Arc::default(), own: Worker::new(memory.clone(), options.portable), others: Vec::new() };
        for _ in 1..threads {
            let (board, worker) = (pool.board.clone(), Worker::new(memory.clone(), options.portable));
            pool.others.push(
                std::thread::Builder::new()
                    .name("vttc-host".into())
                    .spawn(move || board.serve(worker, threads as u32))?,
            );
        }
        Ok(pool)
    }

    pub fn run(&mut self, command: usize, items: u32) -> Result<(), String> {
        let board = &*self.board;
        board.serial.fetch_add(1, Relaxed);
        board.items.store(items, Relaxed);
        board.finished.store(0, Relaxed);
        board.ticket.store((command as u64) << 32 | u64::from(items), SeqCst);
        if board.sleepers.load(SeqCst) > 0 {
            self.others.iter().for_each(|other| other.thread().unpark());
        }
        while board.work(&mut self.own, self.others.len() as u32 + 1) {}
        let mut waited = 0u32;
        while board.finished.load(Acquire) != items {
            waited = waited.saturating_add(1);
            pause(waited);
        }
        if board.failed.swap(false, Relaxed) {
            return Err(board.failure.lock().unwrap_or_else(PoisonError::into_inner).take().unwrap_or_default());
        }
        Ok(())
    }

    /// Each worker does it before its next item.
    pub fn fill_scratch(&mut self, word: u32) {
        let order = self.board.serial.fetch_add(1, Relaxed) + 1;
        self.board.junk.store(order << 32 | u64::from(word), Relaxed);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closing.store(true, SeqCst);
        for other in self.others.drain(..) {
            other.thread().unpark();
            _ = other.join();
        }
    }
}
