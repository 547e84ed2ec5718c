//! NVIDIA's driver, which is loaded at run time.
//!
//! All of the driver's calls may be made from any thread.

#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ptr::null_mut,
    sync::{Mutex, mpsc},
    thread,
};

use cudarc::driver::{
    DriverError,
    sys::{self, CUevent_flags, CUresult, CUstream_flags, CUstreamCaptureMode},
};

use super::{
    device::Device,
    driver::{BUFFER_BYTES, Direction, Driver, Mark, PinnedBuffer},
};
use crate::{Error, ErrorKind, Result, per_process::PerProcess, sync::lock};

/// They stay open, with their contexts and their pinned memory, for as long as the process runs.
static OPEN: PerProcess<Mutex<BTreeMap<usize, Device>>> = PerProcess::new();

/// A GPU's primary context. Handles are kept as numbers, which can go to other threads.
#[derive(Clone, Copy)]
struct Context(usize);

struct Nvidia {
    context: Context,
    /// Freeing waits for all work on the GPU, so a thread does it. That thread also allocates, so
    /// that memory which has been dropped is free by then.
    memory: mpsc::Sender<MemoryRequest>,
}

enum MemoryRequest {
    Allocate(usize, mpsc::Sender<Result<u64>>),
    Free(u64),
}

struct Event {
    context: Context,
    handle: usize,
}

struct Buffer {
    address: usize,
    /// The streams of all buffers' copies, by their direction. The two can run at once.
    streams: [usize; 2],
    /// Recorded after its copy.
    event: Event,
    is_in_flight: bool,
}

impl Device {
    /// The GPU with this number, from 0. The first call for it can block for a second, pins 32 MiB of
    /// host memory and starts two threads. Later calls give the same device.
    ///
    /// Fails with [`NotFound`](ErrorKind::NotFound) if there is no driver, or no such GPU.
    pub fn open(ordinal: usize) -> Result<Self> {
        match lock(OPEN.get()).entry(ordinal) {
            Entry::Occupied(open) => Ok(open.get().clone()),
            Entry::Vacant(place) => {
                let driver = Nvidia::new(Context::primary(ordinal)?)?;
                Ok(place.insert(Self::new(ordinal, Box::new(driver))?).clone())
            }
        }
    }
}

impl Context {
    fn primary(ordinal: usize) -> Result<Self> {
        let absent = |text: String| Err(Error::new(ErrorKind::NotFound, text));
        // SAFETY: It only loads the driver's library, which every later call needs.
        if !unsafe { sys::is_culib_present() } {
            return absent("there is no CUDA driver; install NVIDIA's, which has libcuda".into());
        }
        let mut count = 0;
        // SAFETY: The library is there, and 0 is the only flag.
        match unsafe { sys::cuInit(0) } {
            CUresult::CUDA_ERROR_NO_DEVICE => {}
            started => {
                check(started, "start")?;
                // SAFETY: The pointer is to a local.
                check(unsafe { sys::cuDeviceGetCount(&mut count) }, "count its devices")?;
            }
        }
        let Some(number) = i32::try_from(ordinal).ok().filter(|&number| number < count) else {
            return absent(format!("there is no CUDA device {ordinal}; this process sees {count}"));
        };
        let mut device = 0;
        let mut context = null_mut();
        // SAFETY: The pointers are to locals.
        unsafe {
            check(sys::cuDeviceGet(&mut device, number), "find the device")?;
            check(sys::cuDevicePrimaryCtxRetain(&mut context, device), "open the device")?;
        }
        Ok(Self(context as usize))
    }

    /// Runs `work` in this context, and then gives the thread its own back.
    fn enter<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: The context was retained, and is never released.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.0 as _) }, "use the device")?;
        // Otherwise our calls would fail, and spoil the capture, while any thread captures a CUDA graph.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: The pointer is to a local.
        let mut swap_mode = || _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        swap_mode();
        let result = work();
        swap_mode();
        // SAFETY: It pops what was pushed above, into a local.
        let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        result
    }

    fn new_stream(self) -> Result<usize> {
        let mut stream = null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: The pointer is to a local.
        self.enter(|| check(unsafe { sys::cuStreamCreate(&mut stream, flags) }, "make a stream"))?;
        Ok(stream as usize)
    }

    /// Memory that `stream`, which has no other work, has zeroed.
    fn allocate(self, len: usize, stream: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: The pointer is to a local, and the bytes that are zeroed or freed are the new ones.
        self.enter(|| unsafe {
            check(sys::cuMemAlloc_v2(&mut address, len), &format!("allocate {len} bytes"))?;
            check(sys::cuMemsetD8Async(address, 0, len, stream as _), "zero memory")
                .and_then(|()| check(sys::cuStreamSynchronize(stream as _), "zero memory"))
                .inspect_err(|_| _ = sys::cuMemFree_v2(address))
        })?;
        Ok(address)
    }
}

impl Nvidia {
    fn new(context: Context) -> Result<Self> {
        let stream = context.new_stream()?;
        let (memory, requests) = mpsc::channel();
        let serve = move |request| match request {
            MemoryRequest::Allocate(len, reply) => _ = reply.send(context.allocate(len, stream)),
            MemoryRequest::Free(address) => {
                // SAFETY: It came from `allocate`, and no tensor or copy refers to it any more.
                _ = context.enter(|| check(unsafe { sys::cuMemFree_v2(address) }, "free memory"));
            }
        };
        thread::Builder::new()
            .name("tensorduct-cuda-memory".into())
            .spawn(move || requests.into_iter().for_each(serve))
            .map_err(|error| Error::io("cannot start a thread for CUDA's memory", error))?;
        Ok(Self { context, memory })
    }
}

impl Driver for Nvidia {
    fn allocate(&self, len: usize) -> Result<u64> {
        let (reply, answer) = mpsc::channel();
        let _ = self.memory.send(MemoryRequest::Allocate(len, reply));
        answer.recv().expect("the thread runs for as long as its driver lives")
    }

    fn free(&self, address: u64) {
        let _ = self.memory.send(MemoryRequest::Free(address));
    }

    fn new_stream(&self) -> Result<usize> {
        self.context.new_stream()
    }

    fn destroy_stream(&self, stream: usize) {
        // SAFETY: It came from `new_stream`, and its one owner is being dropped.
        let destroy = || check(unsafe { sys::cuStreamDestroy_v2(stream as _) }, "end a stream");
        let _ = self.context.enter(destroy);
    }

    fn mark(&self, stream: usize) -> Result<Box<dyn Mark>> {
        let event = Event::new(self.context)?;
        event.record(stream)?;
        Ok(Box::new(event))
    }

    fn pinned_buffers(&self, count: usize) -> Result<Vec<Box<dyn PinnedBuffer>>> {
        let streams = [self.new_stream()?, self.new_stream()?];
        let len = count * BUFFER_BYTES;
        let mut block = null_mut();
        // SAFETY: The pointer is to a local.
        let pin = || check(unsafe { sys::cuMemHostAlloc(&mut block, len, 0) }, "pin host memory");
        self.context.enter(pin)?;
        // SAFETY: The driver has given `len` bytes there, which it does not initialise.
        unsafe { block.cast::<u8>().write_bytes(0, len) };
        let buffer = |index| -> Result<Box<dyn PinnedBuffer>> {
            let address = block as usize + index * BUFFER_BYTES;
            let event = Event::new(self.context)?;
            Ok(Box::new(Buffer { address, streams, event, is_in_flight: false }))
        };
        (0..count).map(buffer).collect()
    }
}

impl Event {
    fn new(context: Context) -> Result<Self> {
        let mut event = null_mut();
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: The pointer is to a local.
        let create = || check(unsafe { sys::cuEventCreate(&mut event, flags) }, "make an event");
        context.enter(create)?;
        Ok(Self { context, handle: event as usize })
    }

    fn record(&self, stream: usize) -> Result<()> {
        // SAFETY: The event lives as long as `self`. The stream is ours, or `borrow_stream` was
        // promised that it lives.
        let record = || unsafe { sys::cuEventRecord(self.handle as _, stream as _) };
        self.context.enter(|| check(record(), "mark a stream"))
    }
}

impl Mark for Event {
    fn is_reached(&self) -> Result<bool> {
        // SAFETY: The event lives as long as `self`.
        self.context.enter(|| match unsafe { sys::cuEventQuery(self.handle as _) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            other => check(other, "finish a stream's work").map(|()| true),
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: Nothing else has the handle. The driver keeps an event that is not yet reached.
        let destroy = || unsafe { sys::cuEventDestroy_v2(self.handle as _) };
        let _ = self.context.enter(|| check(destroy(), "end an event"));
    }
}

impl PinnedBuffer for Buffer {
    fn bytes(&mut self) -> &mut [u8] {
        assert!(!self.is_in_flight, "the GPU is not using the buffer");
        // SAFETY: This part of the block is this buffer's alone, initialised and never freed.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, BUFFER_BYTES) }
    }

    fn start(&mut self, direction: Direction, address: u64, len: usize) -> Result<()> {
        let host = self.bytes()[..len].as_mut_ptr().cast();
        let stream = self.streams[direction as usize];
        let context = self.event.context;
        // SAFETY: The host's bytes are not touched until the copy is done, and the caller keeps the
        // GPU's allocated until then.
        let copy = || unsafe {
            match direction {
                Direction::ToHost => sys::cuMemcpyDtoHAsync_v2(host, address, len, stream as _),
                Direction::ToDevice => sys::cuMemcpyHtoDAsync_v2(address, host, len, stream as _),
            }
        };
        context.enter(|| check(copy(), "copy a tensor"))?;
        self.event.record(stream).inspect_err(|_| self.wait_for_streams())?;
        self.is_in_flight = true;
        Ok(())
    }

    fn is_done(&mut self) -> Result<bool> {
        let verdict = self.event.is_reached().inspect_err(|_| self.wait_for_streams());
        self.is_in_flight = matches!(verdict, Ok(false));
        verdict
    }
}

impl Buffer {
    /// For when its event cannot tell whether its copy has ended. If this fails too, so has all work
    /// in the context.
    fn wait_for_streams(&self) {
        for stream in self.streams {
            // SAFETY: The stream is never destroyed.
            let wait = || unsafe { sys::cuStreamSynchronize(stream as _) };
            let _ = self.event.context.enter(|| check(wait(), "copy a tensor"));
        }
    }
}

/// `what` follows "CUDA cannot".
fn check(result: CUresult, what: &str) -> Result<()> {
    let (kind, why) = match result {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            (ErrorKind::OutOfMemory, "it is out of memory".into())
        }
        // The driver names it, since it may know codes that are newer than the bindings.
        other => match DriverError(other).error_name() {
            Ok(name) => (ErrorKind::Io, name.to_string_lossy().into_owned()),
            Err(_) => (ErrorKind::Io, format!("error {}", other as u32)),
        },
    };
    Err(Error::new(kind, format!("CUDA cannot {what}: {why}")))
}
