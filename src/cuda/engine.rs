//! The thread that copies between one GPU and the host, through a fixed pool of pinned buffers.
//!
//! ```text
//!  submitted ─▶ waiting ─ its stream's work is done ─▶ ready ─ a buffer is free ─▶ in flight ─▶ done
//! ```
//!
//! Nothing else waits for the GPU. A job takes a buffer only once it can run, and the network never
//! holds one, so neither a slow kernel nor a stalled peer delays the copies of other tensors.

use std::{
    collections::{BTreeMap, VecDeque},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::Duration,
};

use super::{
    driver::{Direction, Driver, PinnedBuffer},
    memory::DeviceBytes,
};
use crate::{Error, ErrorKind, Result};

/// Together they take over a millisecond to cross PCIe 4.0, which outlasts many pauses between looks.
const BUFFERS: usize = 32;

/// The pause between looks at the GPU: while it copies, and while only other work is waited for. The
/// driver can wait for one event, but not for the first of several.
const WHILE_COPYING: Duration = Duration::from_micros(20);
const WHILE_WAITING: Duration = Duration::from_micros(200);

/// Reads what a copy has brought to the host, or writes what is to go to the GPU.
pub(super) type Access = Box<dyn FnOnce(&mut [u8]) -> Result<()> + Send>;

/// One copy, of at most a buffer's size.
pub(super) struct Job {
    pub(super) bytes: DeviceBytes,
    pub(super) direction: Direction,
    pub(super) access: Option<Access>,
    /// Once this is set, it fails if its stream's work is not done.
    pub(super) gives_up: Arc<AtomicBool>,
    /// Called once the job has let go of all memory.
    pub(super) on_end: Box<dyn FnOnce(Result<()>) + Send>,
}

struct Engine {
    submitted: Receiver<Job>,
    /// By their allocation.
    waiting: BTreeMap<usize, Vec<Job>>,
    /// By their direction. Those to the GPU go first, since they hold memory on the host.
    ready: [VecDeque<Job>; 2],
    in_flight: Vec<(Job, Box<dyn PinnedBuffer>)>,
    free: Vec<Box<dyn PinnedBuffer>>,
}

/// Starts the thread, which ends when the result is dropped.
pub(super) fn start(driver: &dyn Driver) -> Result<Sender<Job>> {
    let (sender, submitted) = mpsc::channel();
    let mut engine = Engine {
        submitted,
        waiting: BTreeMap::new(),
        ready: Default::default(),
        in_flight: Vec::new(),
        free: driver.pinned_buffers(BUFFERS)?,
    };
    thread::Builder::new()
        .name("tensorduct-cuda".into())
        .spawn(move || engine.run())
        .map_err(|error| Error::io("cannot start a thread for CUDA's copies", error))?;
    Ok(sender)
}

impl Engine {
    fn run(&mut self) {
        loop {
            while let Ok(job) = self.submitted.try_recv() {
                self.admit(job);
            }
            self.release_waiting();
            self.start_ready();
            if self.finish_done() {
                continue;
            }
            // Each job keeps its device, so the channel closes only when there is none.
            let next = if !self.in_flight.is_empty() {
                self.submitted.recv_timeout(WHILE_COPYING).ok()
            } else if !self.waiting.is_empty() {
                self.submitted.recv_timeout(WHILE_WAITING).ok()
            } else {
                let Ok(job) = self.submitted.recv() else { return };
                Some(job)
            };
            if let Some(job) = next {
                self.admit(job);
            }
        }
    }

    fn admit(&mut self, job: Job) {
        self.waiting.entry(job.bytes.allocation_id()).or_default().push(job);
    }

    fn release_waiting(&mut self) {
        self.waiting.retain(|_, jobs| {
            match jobs[0].bytes.is_ready() {
                Ok(false) => {
                    let text = "the operation was dropped or timed out while its CUDA stream had earlier work";
                    for job in jobs.extract_if(.., |job| job.gives_up.load(Relaxed)) {
                        job.end(Err(Error::new(ErrorKind::TimedOut, text)));
                    }
                }
                Ok(true) => jobs.drain(..).for_each(|job| self.ready[job.direction as usize].push_back(job)),
                Err(error) => jobs.drain(..).for_each(|job| job.end(Err(error.clone()))),
            }
            !jobs.is_empty()
        });
    }

    fn start_ready(&mut self) {
        while let Some(buffer) = self.free.last_mut()
            && let Some(mut job) = self.ready.iter_mut().find_map(VecDeque::pop_front)
        {
            let started = job
                .access_if(Direction::ToDevice, &mut **buffer)
                .and_then(|()| buffer.start(job.direction, job.bytes.address(), job.bytes.len()));
            match started {
                Ok(()) => self.in_flight.push((job, self.free.pop().expect("it was just used"))),
                Err(error) => job.end(Err(error)),
            }
        }
    }

    /// Ends the oldest copy that is done, if any is. One at a time, so that its buffer is soon busy again.
    fn finish_done(&mut self) -> bool {
        let mut verdicts =
            self.in_flight.iter_mut().map(|(_, buffer)| buffer.is_done()).enumerate();
        let Some((place, verdict)) = verdicts.find(|(_, done)| !matches!(done, Ok(false))) else {
            return false;
        };
        let (mut job, mut buffer) = self.in_flight.remove(place);
        let result = verdict.and_then(|_| job.access_if(Direction::ToHost, &mut *buffer));
        self.free.push(buffer);
        job.end(result);
        true
    }
}

impl Job {
    fn access_if(&mut self, direction: Direction, buffer: &mut dyn PinnedBuffer) -> Result<()> {
        let access = self.access.take_if(|_| self.direction == direction);
        access.map_or(Ok(()), |access| access(&mut buffer.bytes()[..self.bytes.len()]))
    }

    /// A tensor's owner and a waker are the application's code, whose panic must not end the thread.
    fn end(self, result: Result<()>) {
        let Self { bytes, access, on_end, .. } = self;
        let _ = catch_unwind(AssertUnwindSafe(|| drop((bytes, access))));
        let _ = catch_unwind(AssertUnwindSafe(|| on_end(result)));
    }
}
