//! A GPU for tests, whose copies finish late and out of order. Outside the compatibility promise.
#![allow(missing_docs)]

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::{
    device::{Device, Stream},
    driver::{BUFFER_BYTES, Direction, Driver, Mark, PinnedBuffer},
};
use crate::{Error, ErrorKind, Result, sync::lock};

const CAPACITY: usize = 1 << 30;

/// A test's way into the GPU.
#[derive(Debug, Clone)]
pub struct Simulator(Arc<Mutex<Gpu>>);

/// Work on a stream, which runs until this is dropped.
#[derive(Debug)]
pub struct Kernel {
    _running: Arc<()>,
}

#[derive(Debug)]
struct Gpu {
    random: SmallRng,
    /// By address. No address is used twice.
    allocations: BTreeMap<u64, Vec<u8>>,
    next_address: u64,
    streams: Vec<Vec<Weak<()>>>,
    is_paused: bool,
    is_failing: bool,
    pinned_bytes: usize,
    copies_in_flight: usize,
    stray_copies: usize,
}

struct Kernels(Vec<Weak<()>>);

struct Buffer {
    gpu: Simulator,
    words: Vec<u64>,
    in_flight: Option<(Direction, u64, usize)>,
}

impl Simulator {
    pub fn start(seed: u64) -> (Device, Self) {
        let simulator = Self(Arc::new(Mutex::new(Gpu {
            random: SmallRng::seed_from_u64(seed),
            allocations: BTreeMap::new(),
            next_address: 256,
            streams: Vec::new(),
            is_paused: false,
            is_failing: false,
            pinned_bytes: 0,
            copies_in_flight: 0,
            stray_copies: 0,
        })));
        (Device::new(0, Box::new(simulator.clone())).expect("a thread can be started"), simulator)
    }

    pub fn launch(&self, stream: &Stream) -> Kernel {
        let running = Arc::new(());
        lock(&self.0).streams[stream.handle()].push(Arc::downgrade(&running));
        Kernel { _running: running }
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        lock(&self.0).memory(address, bytes.len()).expect("it is allocated").copy_from_slice(bytes);
    }

    pub fn read(&self, address: u64, len: usize) -> Vec<u8> {
        lock(&self.0).memory(address, len).expect("it is allocated").to_vec()
    }

    /// While it is paused, copies start and none finishes.
    pub fn set_paused(&self, is_paused: bool) {
        lock(&self.0).is_paused = is_paused;
    }

    pub fn set_failing(&self, is_failing: bool) {
        lock(&self.0).is_failing = is_failing;
    }

    pub fn allocations(&self) -> usize {
        lock(&self.0).allocations.len()
    }

    pub fn pinned_bytes(&self) -> usize {
        lock(&self.0).pinned_bytes
    }

    pub fn copies_in_flight(&self) -> usize {
        lock(&self.0).copies_in_flight
    }

    /// How many copies have touched memory that was not allocated.
    pub fn stray_copies(&self) -> usize {
        lock(&self.0).stray_copies
    }
}

impl Gpu {
    fn memory(&mut self, address: u64, len: usize) -> Option<&mut [u8]> {
        let (start, bytes) = self.allocations.range_mut(..=address).next_back()?;
        bytes.get_mut((address - start) as usize..)?.get_mut(..len)
    }
}

impl Driver for Simulator {
    fn allocate(&self, len: usize) -> Result<u64> {
        let mut gpu = lock(&self.0);
        if len > CAPACITY - gpu.allocations.values().map(Vec::len).sum::<usize>() {
            return Err(Error::new(ErrorKind::OutOfMemory, "the simulated CUDA device is full"));
        }
        let address = gpu.next_address;
        gpu.next_address += len.next_multiple_of(256) as u64;
        gpu.allocations.insert(address, vec![0; len]);
        Ok(address)
    }

    fn free(&self, address: u64) {
        lock(&self.0).allocations.remove(&address);
    }

    fn new_stream(&self) -> Result<usize> {
        let streams = &mut lock(&self.0).streams;
        streams.push(Vec::new());
        Ok(streams.len() - 1)
    }

    fn destroy_stream(&self, stream: usize) {
        lock(&self.0).streams[stream] = Vec::new();
    }

    fn mark(&self, stream: usize) -> Result<Box<dyn Mark>> {
        Ok(Box::new(Kernels(lock(&self.0).streams[stream].clone())))
    }

    fn pinned_buffers(&self, count: usize) -> Result<Vec<Box<dyn PinnedBuffer>>> {
        lock(&self.0).pinned_bytes += count * BUFFER_BYTES;
        let buffer = |_| -> Box<dyn PinnedBuffer> {
            let words = vec![0; BUFFER_BYTES / size_of::<u64>()];
            Box::new(Buffer { gpu: self.clone(), words, in_flight: None })
        };
        Ok((0..count).map(buffer).collect())
    }
}

impl Mark for Kernels {
    fn is_reached(&self) -> Result<bool> {
        Ok(self.0.iter().all(|kernel| kernel.strong_count() == 0))
    }
}

impl PinnedBuffer for Buffer {
    fn bytes(&mut self) -> &mut [u8] {
        assert_eq!(self.in_flight, None);
        bytemuck::cast_slice_mut(&mut self.words)
    }

    fn start(&mut self, direction: Direction, address: u64, len: usize) -> Result<()> {
        assert_eq!(self.in_flight.replace((direction, address, len)), None);
        lock(&self.gpu.0).copies_in_flight += 1;
        Ok(())
    }

    /// The bytes move only now, at one look in eight.
    fn is_done(&mut self) -> Result<bool> {
        let mut gpu = lock(&self.gpu.0);
        if gpu.is_paused || !gpu.random.random_ratio(1, 8) {
            return Ok(false);
        }
        let (direction, address, len) = self.in_flight.take().expect("a copy is in flight");
        gpu.copies_in_flight -= 1;
        if gpu.is_failing {
            return Err(Error::new(ErrorKind::Io, "the simulated CUDA device has failed"));
        }
        let host = &mut bytemuck::cast_slice_mut(&mut self.words)[..len];
        match (gpu.memory(address, len), direction) {
            (Some(device), Direction::ToHost) => host.copy_from_slice(device),
            (Some(device), Direction::ToDevice) => device.copy_from_slice(host),
            (None, _) => gpu.stray_copies += 1,
        }
        Ok(true)
    }
}
