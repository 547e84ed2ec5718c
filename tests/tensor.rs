//! Tensors, as a user of the crate sees them.

use std::sync::atomic::{AtomicBool, Ordering};

use tensorduct::{
    DType, Element, ErrorKind, F8E4M3, F8E5M2, Released, Tensor, TensorMut, TensorSpec,
    bytes::Bytes,
    half::{bf16, f16},
    ndarray::{Array, Array2, ArrayD, Ix1, Ix2, IxDyn, array, s},
};
use tokio_test::{assert_pending, assert_ready, task};

fn address(tensor: &Tensor) -> usize {
    tensor.as_bytes().unwrap().as_ptr().addr()
}

fn grid() -> Array2<i32> {
    Array::from_iter(0..40).into_shape_with_order((10, 4)).unwrap()
}

#[test]
fn handles_cross_threads_and_debug_hides_the_data() {
    fn shared<T: Send + Sync>() {}
    shared::<(Tensor, TensorMut, Released)>();
    assert_eq!(format!("{:?}", Tensor::from(vec![7u8, 7])), "Tensor(u8[2])");
}

#[test]
fn every_element_type_keeps_its_allocation() {
    fn check<T: Element + Default>() {
        let elements = vec![T::default(); 3];
        let start = elements.as_ptr();
        let tensor = Tensor::from(elements);
        assert_eq!(tensor.as_slice::<T>().unwrap().as_ptr(), start);
        assert_eq!(tensor.to_bytes().unwrap().as_ptr(), start.cast());
        assert_eq!(tensor, Tensor::zeros(T::DTYPE, &[3]).unwrap());
    }
    macro_rules! check { ($($t:ty)*) => { $(check::<$t>();)* } }
    check!(bool u8 i8 u16 i16 u32 i32 u64 i64 f16 bf16 f32 f64 F8E4M3 F8E5M2);
}

#[test]
fn scalars_and_empty_shapes_can_be_viewed() {
    for (shape, len) in [(&[][..], 1), (&[0], 0), (&[0, 128], 0), (&[3, 0, 5], 0)] {
        let tensor = Tensor::from_bytes(DType::F64, shape, vec![0; len * 8].into()).unwrap();
        let array = tensor.to_array::<f64, IxDyn>().unwrap();
        assert_eq!((array.shape(), tensor.len()), (shape, len));
        assert_eq!(Tensor::try_from(array.view()).unwrap(), tensor);
        assert_eq!(Tensor::try_from(array).unwrap(), tensor);
    }
}

#[test]
fn limits_on_size_and_rank_hold_from_both_sides() {
    let max = isize::MAX as usize;
    assert_eq!(TensorSpec::new(DType::U8, &[max]).unwrap().byte_len(), max);
    assert_eq!(TensorSpec::new(DType::U8, &[1; 32]).unwrap().len(), 1);
    let empty = Tensor::zeros(DType::U16, &[0, max / 2]).unwrap();
    assert!(empty.view::<u16, Ix2>().unwrap().is_empty());
    for shape in [&[max / 2 + 1][..], &[max, max], &[0, max, max], &[max, 0], &[1; 33]] {
        assert_eq!(Tensor::zeros(DType::U16, shape).unwrap_err().kind(), ErrorKind::TooLarge);
    }
    let deep = ArrayD::<u8>::zeros(IxDyn(&[1; 33]));
    assert_eq!(Tensor::try_from(deep).unwrap_err().kind(), ErrorKind::TooLarge);
}

#[test]
fn a_refused_allocation_is_an_error_with_the_size() {
    let len = isize::MAX as usize;
    let error = TensorMut::zeros(DType::U8, &[len]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains(&len.to_string()), "{error}");
}

#[test]
fn buffers_are_zeroed_on_both_sides_of_the_mapping_threshold() {
    for len in [1, (2 << 20) - 1, 2 << 20, (2 << 20) + 1] {
        let mut tensor = TensorMut::zeros(DType::U8, &[len]).unwrap();
        assert!(*tensor.as_bytes_mut().unwrap() == *vec![0; len]);
        tensor.view_mut::<u8, Ix1>().unwrap()[len - 1] = 9;
        assert_eq!(tensor.freeze().to_bytes().unwrap().last(), Some(&9));
    }
}

#[test]
fn every_half_precision_bit_pattern_survives() {
    let bits = Tensor::from(Vec::from_iter(0..=u16::MAX)).to_bytes().unwrap();
    let halves = Tensor::from_bytes(DType::F16, &[1 << 16], bits.clone()).unwrap();
    assert!(halves.as_slice::<f16>().unwrap().iter().map(|x| x.to_bits()).eq(0..=u16::MAX));
    let brains = Array::from_iter((0..=u16::MAX).map(bf16::from_bits));
    assert!(Tensor::try_from(&brains).unwrap().to_bytes().unwrap() == bits);
}

#[test]
fn a_stray_byte_is_carried_but_never_becomes_a_bool() {
    let mut tensor = TensorMut::from_vec(&[2], vec![true, false]).unwrap();
    tensor.as_bytes_mut().unwrap()[1] = 0xfe;
    assert!(tensor.as_mut_slice::<bool>().is_err());
    let tensor = tensor.freeze();
    assert_eq!(tensor.as_bytes().unwrap(), [1, 0xfe]);
    let error = tensor.view::<bool, Ix1>().unwrap_err().to_string();
    assert!(error.contains("element 1") && error.contains("0xfe"), "{error}");
}

#[test]
fn mismatches_name_both_sides() {
    let tensor = Tensor::from(vec![0f32; 6]);
    for (error, text) in [
        (tensor.as_slice::<u32>().unwrap_err(), "holds f32, not u32"),
        (tensor.view::<f32, Ix2>().unwrap_err(), "1 dimensions, not 2"),
        (tensor.reshape(&[7]).unwrap_err(), "f32[7] needs 7 elements, but the data has 6"),
        (tensor.rows(2..7).unwrap_err(), "within 0..6"),
        (Tensor::zeros(DType::U8, &[]).unwrap().rows(0..0).unwrap_err(), "scalar"),
        (Tensor::from_vec(&[2], vec![1u8]).unwrap_err(), "needs 2 elements"),
        (Tensor::from_bytes(DType::F32, &[1], Bytes::new()).unwrap_err(), "needs 4 bytes"),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(text), "{error}");
    }
}

#[test]
fn only_misaligned_bytes_are_copied_and_a_misaligned_owner_is_refused() {
    let bytes = Tensor::from(vec![u64::MAX; 2]).to_bytes().unwrap();
    let aligned = Tensor::from_bytes(DType::U64, &[1], bytes.slice(..8)).unwrap();
    assert_eq!(address(&aligned), bytes.as_ptr().addr());
    let copied = Tensor::from_bytes(DType::U64, &[1], bytes.slice(3..11)).unwrap();
    assert_eq!(copied.as_slice::<u64>().unwrap(), [u64::MAX]);
    let error = Tensor::from_owner(DType::U64, &[1], bytes.slice(3..11)).unwrap_err();
    assert!(error.to_string().contains("not aligned to 8 bytes"), "{error}");
}

#[test]
fn an_owner_cannot_change_its_answer() {
    struct Fickle(Bytes, AtomicBool);
    impl AsRef<[u8]> for Fickle {
        fn as_ref(&self) -> &[u8] {
            &self.0[usize::from(self.1.swap(true, Ordering::Relaxed))..]
        }
    }
    let owner = Fickle(Tensor::from(vec![5u32]).to_bytes().unwrap(), AtomicBool::new(false));
    let tensor = Tensor::from_owner(DType::U32, &[1], owner).unwrap();
    assert_eq!(tensor.as_slice::<u32>().unwrap(), [5]);
    assert!(tensor.try_into_mut().is_err());
}

#[test]
fn strided_arrays_keep_their_logical_order() {
    let (grid, row) = (grid(), array![1, 2]);
    let broadcast = row.broadcast((3, 2)).unwrap();
    for view in [grid.t(), grid.slice(s![..;-1, ..]), grid.slice(s![1..;3, ..;2]), broadcast] {
        assert_eq!(Tensor::try_from(view).unwrap().view::<i32, Ix2>().unwrap(), view);
    }
    let transposed = Tensor::try_from(grid.clone().reversed_axes()).unwrap();
    assert_eq!(transposed.view::<i32, Ix2>().unwrap(), grid.t());
}

#[test]
fn an_owned_array_is_copied_only_when_sliced_to_a_small_part() {
    for (first, kept) in [(0, true), (5, true), (6, false), (10, false)] {
        let array = grid().slice_move(s![first.., ..]);
        let start = array.as_ptr().addr();
        let tensor = Tensor::try_from(array).unwrap();
        assert_eq!(address(&tensor) == start, kept, "from row {first}");
        assert_eq!(tensor.view::<i32, Ix2>().unwrap(), grid().slice(s![first.., ..]));
    }
}

#[test]
fn rows_share_memory_and_can_be_written_once_alone() {
    let whole = Tensor::try_from(grid()).unwrap();
    let row = whole.rows(2..6).unwrap().rows(1..2).unwrap();
    assert_eq!(address(&row), address(&whole) + 48);
    assert_eq!(whole.rows(10..10).unwrap().shape(), [0, 4]);
    let bytes = whole.to_bytes().unwrap();
    drop(whole);
    let row = row.try_into_mut().unwrap_err();
    drop(bytes);
    assert_eq!(row.try_into_mut().unwrap().as_mut_slice::<i32>().unwrap(), [12, 13, 14, 15]);
}

#[test]
fn equality_is_by_spec_and_bits() {
    assert_eq!(Tensor::from(vec![f32::NAN]), Tensor::from(vec![f32::NAN]));
    assert_ne!(Tensor::from(vec![0f32]), Tensor::from(vec![-0f32]));
    assert_ne!(Tensor::from(vec![0f32]), Tensor::from(vec![0u32]));
}

#[test]
fn release_waits_for_every_clone_and_bytes() {
    for len in [0, 4] {
        let kept = Tensor::from(vec![1u8; len]);
        let (lent, released) = kept.clone().track();
        let mut released = task::spawn(released);
        let (clone, bytes) = (lent.clone(), lent.to_bytes().unwrap());
        drop((lent, clone));
        assert_pending!(released.poll());
        drop(bytes);
        assert!(released.is_woken());
        assert_ready!(released.poll());
        assert_ready!(released.poll());
        assert!(kept.try_into_mut().is_ok());
    }
}
