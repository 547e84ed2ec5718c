//! The writable shared tensor.

use std::{
    fmt,
    ops::Add,
    os::fd::{BorrowedFd, OwnedFd},
    sync::Arc,
};

use bytemuck::{Pod, bytes_of, cast, pod_read_unaligned};
use half::{bf16, f16};
use rustix::fs::SealFlags;

use super::{
    mapping::{Word, Writable},
    segment::Segment,
};
use crate::{DType, Error, Result, Tensor, TensorMut, TensorSpec};

/// A tensor in memory that other processes on this host read and write too.
///
/// Each element is read, written or added atomically, but a row is not: a read that races with a
/// write may see part of it. To see another process's writes whole, wait for a message or a
/// barrier that follows them.
///
/// Clones are cheap and share the memory, which stays valid after the process that made it exits.
///
/// ```
/// use tensorduct::{Result, SharedTensor, Tensor};
///
/// fn count_visits(counts: &SharedTensor, nodes: &[i64]) -> Result<Tensor> {
///     counts.add_rows(nodes, &Tensor::from(vec![1_u32; nodes.len()]))?;
///     counts.read_rows(nodes)
/// }
/// ```
#[derive(Clone)]
pub struct SharedTensor(Arc<Inner>);

struct Inner {
    spec: TensorSpec,
    segment: Segment,
    mapping: Writable,
}

impl SharedTensor {
    /// Makes a tensor of zeros, with all its memory reserved.
    pub(crate) fn zeros(spec: TensorSpec) -> Result<Self> {
        Self::map(Segment::create(&spec, &[], SealFlags::empty())?, spec)
    }

    /// Copies `tensor` into a new segment.
    pub(crate) fn from_tensor(tensor: &Tensor) -> Result<Self> {
        let spec = tensor.spec().clone();
        Self::map(Segment::create(&spec, tensor.as_bytes()?, SealFlags::empty())?, spec)
    }

    /// Maps another process's segment, if it is sealed at the size of `spec`.
    pub(crate) fn attach(fd: OwnedFd, spec: TensorSpec) -> Result<Self> {
        Self::map(Segment::verify(fd, &spec)?, spec)
    }

    fn map(segment: Segment, spec: TensorSpec) -> Result<Self> {
        let mapping = Writable::new(&segment, &spec)?;
        Ok(Self(Arc::new(Inner { spec, segment, mapping })))
    }

    /// The dtype and shape.
    pub fn spec(&self) -> &TensorSpec {
        &self.0.spec
    }

    /// The size of each dimension. The first counts the rows.
    pub fn shape(&self) -> &[usize] {
        self.spec().shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.spec().dtype()
    }

    /// Copies the whole tensor into private memory.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let mut copy = TensorMut::to_overwrite(self.spec().clone())?;
        self.load(0, copy.as_bytes_mut()?);
        Ok(copy.freeze())
    }

    /// Copies the rows `ids`, in that order. Fails if an id is not a row.
    pub fn read_rows(&self, ids: &[i64]) -> Result<Tensor> {
        self.spec().check_ids(ids)?;
        let mut rows = TensorMut::to_overwrite(self.spec().with_rows(ids.len())?)?;
        let (out, width) = (rows.as_bytes_mut()?, self.spec().row_bytes());
        for (place, &id) in ids.iter().enumerate() {
            self.load(id as usize * width, &mut out[place * width..][..width]);
        }
        Ok(rows.freeze())
    }

    /// Replaces the rows `ids` with `rows`. If an id repeats, its last row wins.
    ///
    /// Fails, changing nothing, if an id is not a row or `rows` has the wrong dtype or shape.
    pub fn write_rows(&self, ids: &[i64], rows: &Tensor) -> Result<()> {
        self.place(ids, rows)?.for_each(|(offset, row)| self.store(offset, row));
        Ok(())
    }

    /// Adds `rows` to the rows `ids`. Repeated ids accumulate, concurrent adds are never lost,
    /// and integers wrap.
    ///
    /// Fails, changing nothing, if an id is not a row, `rows` has the wrong dtype or shape, or the
    /// dtype is bool or an 8-bit float.
    pub fn add_rows(&self, ids: &[i64], rows: &Tensor) -> Result<()> {
        let add = self.adder()?;
        self.place(ids, rows)?.for_each(|(offset, row)| add(self, offset, row));
        Ok(())
    }

    /// The descriptor to hand to another process.
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.0.segment.fd()
    }

    /// Fills `out`, which may be unaligned, from `byte_offset` on.
    ///
    /// Panics unless the range is whole elements within the tensor, as do `store` and `add`.
    pub(crate) fn load(&self, byte_offset: usize, out: &mut [u8]) {
        match self.dtype().size() {
            1 => self.load_words::<u8>(byte_offset, out),
            2 => self.load_words::<u16>(byte_offset, out),
            4 => self.load_words::<u32>(byte_offset, out),
            _ => self.load_words::<u64>(byte_offset, out),
        }
    }

    /// Replaces the elements from `byte_offset` on with those in `bytes`.
    pub(crate) fn store(&self, byte_offset: usize, bytes: &[u8]) {
        match self.dtype().size() {
            1 => self.apply(byte_offset, bytes, u8::store),
            2 => self.apply(byte_offset, bytes, u16::store),
            4 => self.apply(byte_offset, bytes, u32::store),
            _ => self.apply(byte_offset, bytes, u64::store),
        }
    }

    /// Adds the elements in `bytes` to those from `byte_offset` on.
    pub(crate) fn add(&self, byte_offset: usize, bytes: &[u8]) -> Result<()> {
        self.adder().map(|add| add(self, byte_offset, bytes))
    }

    /// Replaces the 16-bit element at `byte_offset` with `change` of it, as one atomic step.
    #[cfg(feature = "kv")]
    pub(crate) fn update_u16(&self, byte_offset: usize, change: impl Fn(u16) -> u16) {
        u16::update(&self.cells::<u16>(byte_offset, size_of::<u16>())[0], change);
    }

    pub(super) fn mapping(&self) -> &Writable {
        &self.0.mapping
    }

    /// Checks `ids` and `rows`, and pairs each row with its byte offset.
    fn place<'a>(
        &self,
        ids: &[i64],
        rows: &'a Tensor,
    ) -> Result<impl Iterator<Item = (usize, &'a [u8])>> {
        self.spec().check_ids(ids)?;
        self.spec().check_rows(ids.len(), rows)?;
        let width = self.spec().row_bytes();
        // Rows of no width have no bytes, and so give no chunks.
        let rows = rows.as_bytes()?.chunks_exact(width.max(1));
        Ok(ids.iter().map(move |&id| id as usize * width).zip(rows))
    }

    fn adder(&self) -> Result<fn(&Self, usize, &[u8])> {
        Ok(match self.dtype() {
            DType::U8 | DType::I8 => Self::add_integers::<u8>,
            DType::U16 | DType::I16 => Self::add_integers::<u16>,
            DType::U32 | DType::I32 => Self::add_integers::<u32>,
            DType::U64 | DType::I64 => Self::add_integers::<u64>,
            DType::F16 => Self::add_floats::<u16, f16>,
            DType::BF16 => Self::add_floats::<u16, bf16>,
            DType::F32 => Self::add_floats::<u32, f32>,
            DType::F64 => Self::add_floats::<u64, f64>,
            dtype => {
                let message = format!("cannot add {dtype} elements; write the rows instead");
                return Err(Error::invalid(message));
            }
        })
    }

    fn add_integers<W: Word>(&self, offset: usize, bytes: &[u8]) {
        self.apply(offset, bytes, W::add_wrapping);
    }

    fn add_floats<W: Word, F: Pod + Add<Output = F>>(&self, offset: usize, bytes: &[u8]) {
        self.apply(offset, bytes, |cell, value: W| {
            W::update(cell, |old| cast(cast::<W, F>(old) + cast::<W, F>(value)));
        });
    }

    fn load_words<W: Word>(&self, offset: usize, out: &mut [u8]) {
        let cells = self.cells::<W>(offset, out.len());
        for (cell, out) in cells.iter().zip(out.chunks_exact_mut(size_of::<W>())) {
            out.copy_from_slice(bytes_of(&W::load(cell)));
        }
    }

    fn apply<W: Word>(&self, offset: usize, bytes: &[u8], change: impl Fn(&W::Cell, W)) {
        let cells = self.cells::<W>(offset, bytes.len());
        for (cell, value) in cells.iter().zip(bytes.chunks_exact(size_of::<W>())) {
            change(cell, pod_read_unaligned(value));
        }
    }

    fn cells<W: Word>(&self, offset: usize, len: usize) -> &[W::Cell] {
        let size = size_of::<W>();
        assert!(offset.is_multiple_of(size) && len.is_multiple_of(size), "elements are whole");
        &self.mapping().cells::<W>()[offset / size..][..len / size]
    }
}

impl fmt::Debug for SharedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedTensor({})", self.spec())
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Barrier, thread};

    use super::*;
    use crate::Element;

    fn zeros(dtype: DType, shape: &[usize]) -> SharedTensor {
        SharedTensor::zeros(TensorSpec::new(dtype, shape).unwrap()).unwrap()
    }

    fn attach(to: &SharedTensor) -> SharedTensor {
        SharedTensor::attach(to.fd().try_clone_to_owned().unwrap(), to.spec().clone()).unwrap()
    }

    fn assert_sum<T: Element>(start: T, added: T, sum: T) {
        let shared = zeros(T::DTYPE, &[2]);
        shared.write_rows(&[1], &Tensor::from(vec![start])).unwrap();
        shared.add_rows(&[1], &Tensor::from(vec![added])).unwrap();
        assert_eq!(shared.read_rows(&[1]).unwrap(), Tensor::from(vec![sum]));
    }

    #[test]
    fn an_attached_tensor_sees_writes_and_outlives_its_owner() {
        let rows = |values: Vec<i32>| Tensor::from_vec(&[3, 2], values).unwrap();
        let owner = zeros(DType::I32, &[3, 2]);
        let other = attach(&owner);
        owner.write_rows(&[2, 0, 2], &rows(vec![1, 2, 3, 4, 5, 6])).unwrap();
        owner.add_rows(&[1, 1, 1], &rows(vec![1, 2, 3, 4, 5, 6])).unwrap();
        drop(owner);
        assert_eq!(other.to_tensor().unwrap(), rows(vec![3, 4, 9, 12, 5, 6]));
        assert_eq!(other.read_rows(&[2, 0, 2]).unwrap(), rows(vec![5, 6, 3, 4, 5, 6]));
    }

    #[test]
    fn integers_wrap_and_floats_add() {
        assert_sum(u8::MAX, 2, 1);
        assert_sum(i16::MAX, 1, i16::MIN);
        assert_sum(3_i32, -5, -2);
        assert_sum(u64::MAX, 2, 1);
        assert_sum(f16::ONE, f16::ONE, f16::from_f32(2.0));
        assert_sum(bf16::ONE, bf16::ONE, bf16::from_f32(2.0));
        assert_sum(1.5_f32, -0.25, 1.25);
        assert_sum(1.5_f64, -0.25, 1.25);
    }

    #[test]
    fn bools_and_8_bit_floats_cannot_be_added() {
        for dtype in [DType::Bool, DType::F8E4M3, DType::F8E5M2] {
            let (shared, none) = (zeros(dtype, &[1]), Tensor::zeros(dtype, &[0]).unwrap());
            assert!(shared.add(0, &[1]).unwrap_err().to_string().contains(&dtype.to_string()));
            assert!(shared.add_rows(&[], &none).is_err());
        }
    }

    #[test]
    fn concurrent_adds_through_separate_mappings_are_never_lost() {
        for (one, sum) in [
            (Tensor::from(vec![1_f32]), Tensor::from(vec![200_000_f32])),
            (Tensor::from(vec![1_i64]), Tensor::from(vec![200_000_i64])),
        ] {
            let (shared, start) = (zeros(one.dtype(), &[1]), Barrier::new(4));
            thread::scope(|scope| {
                for mine in [(); 4].map(|()| attach(&shared)) {
                    let (start, one) = (&start, &one);
                    scope.spawn(move || {
                        start.wait();
                        (0..50_000).for_each(|_| mine.add_rows(&[0], one).unwrap());
                    });
                }
            });
            assert_eq!(shared.to_tensor().unwrap(), sum);
        }
    }

    #[test]
    fn bad_ids_or_rows_change_nothing() {
        let (shared, two) = (zeros(DType::U8, &[2]), Tensor::from(vec![1_u8, 1]));
        let signed = Tensor::from(vec![1_i8]);
        for (ids, rows) in [(&[0, 2][..], &two), (&[0, -1], &two), (&[0], &two), (&[0], &signed)] {
            assert!(shared.write_rows(ids, rows).is_err());
            assert!(shared.add_rows(ids, rows).is_err());
        }
        assert!(shared.read_rows(&[i64::MAX]).is_err());
        assert_eq!(shared.to_tensor().unwrap(), Tensor::from(vec![0_u8, 0]));
    }

    #[test]
    fn empty_tensors_work() {
        for (shape, ids) in [([0, 3], &[][..]), ([3, 0], &[2, 0])] {
            let shared = attach(&zeros(DType::F32, &shape));
            let rows = shared.read_rows(ids).unwrap();
            assert_eq!(rows.shape(), [ids.len(), shape[1]]);
            shared.write_rows(ids, &rows).unwrap();
            shared.add_rows(ids, &rows).unwrap();
            assert_eq!(shared.to_tensor().unwrap().shape(), shape);
        }
    }

    #[test]
    fn the_callers_bytes_may_be_unaligned() {
        let (shared, mut words) = (zeros(DType::U64, &[2]), [0_u64; 2]);
        let bytes = &mut bytemuck::bytes_of_mut(&mut words)[1..9];
        bytes.copy_from_slice(&21_u64.to_le_bytes());
        shared.store(8, bytes);
        shared.add(8, bytes).unwrap();
        shared.load(8, bytes);
        assert_eq!(bytes, 42_u64.to_le_bytes());
    }
}
