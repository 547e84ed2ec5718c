//! Safetensors files, whole and in pieces.
#![cfg(feature = "safetensors")]

use std::fs;

use tempfile::tempdir;
use tensorduct::{
    DType, ErrorKind, Tensor, TensorSpec,
    safetensors::{Header, Metadata, Reader, Writer, load, save},
};

fn file(json: &str, data: &[u8]) -> Vec<u8> {
    [&(json.len() as u64).to_le_bytes(), json.as_bytes(), data].concat()
}

/// An f64 after three bytes, in an unpadded header with spacing that we would not write.
fn foreign() -> Vec<u8> {
    let json = r#"{"z": {"dtype":"U8","shape":[3],"data_offsets":[0,3]}, "__metadata__": {"k":"v"},
        "a": {"dtype":"F64","shape":[],"data_offsets":[3,11]}}"#;
    file(json, &[&[1, 2, 3][..], &2.5f64.to_le_bytes()].concat())
}

fn refusal(contents: &[u8]) -> String {
    let dir = tempdir().unwrap();
    let path = dir.path().join("bad.safetensors");
    fs::write(&path, contents).unwrap();
    let error = load(&path).unwrap_err().to_string();
    assert!(error.contains("bad.safetensors"), "{error}");
    error
}

#[test]
fn every_dtype_of_the_format_is_loaded_as_its_bits_and_saved_again() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("model.safetensors");
    for (dtype, shape, spec, saved_shape) in [
        ("C64", "3", "c64[3]", "3"),
        ("F8_E8M0", "2,12", "f8e8m0[2, 12]", "2,12"),
        ("F8_E4M3FNUZ", "24", "f8e4m3fnuz[24]", "24"),
        ("F8_E5M2FNUZ", "24", "f8e5m2fnuz[24]", "24"),
        ("F4", "2,24", "packedf4[2, 12]", "2,24"),
        ("F4", "16,3", "packedf4[24]", "48"),
        ("F6_E2M3", "4,8", "packedf6e2m3[4, 6]", "4,8"),
        ("F6_E3M2", "32", "packedf6e3m2[24]", "32"),
    ] {
        let entry =
            |shape| format!(r#"{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[0,24]}}"#);
        let bits = Vec::from_iter(0..24);
        fs::write(&path, file(&format!(r#"{{"w":{}}}"#, entry(shape)), &bits)).unwrap();
        let (tensors, metadata) = load(&path).unwrap();
        let tensor = &tensors[0].1;
        assert_eq!((&*tensor.spec().to_string(), tensor.as_bytes().unwrap()), (spec, &bits[..]));
        save(&path, &tensors, &metadata).unwrap();
        assert!(String::from_utf8_lossy(&fs::read(&path).unwrap()).contains(&entry(saved_shape)));
    }
    let partial = [("w", Tensor::zeros(DType::PackedF6E2M3, &[4]).unwrap())];
    assert!(save(&path, &partial, &Metadata::new()).unwrap_err().to_string().contains("6-bit"));
}

#[test]
fn saving_keeps_order_and_metadata_and_aligns_the_data() {
    let mut tensors = Vec::new();
    for name in "u8 f64 bool i8 u16 i16 u32 i32 u64 i64 f16 bf16 f32 f8e4m3 f8e5m2".split(' ') {
        let dtype: DType = name.parse().unwrap();
        let bytes = (tensors.len() as u8..).take(3 * dtype.size()).collect();
        tensors.push((name.to_owned(), Tensor::from_bytes(dtype, &[3], bytes).unwrap()));
        tensors.push((format!("no \"{name}\""), Tensor::zeros(dtype, &[3, 0]).unwrap()));
    }
    let metadata = Metadata::from([("format".into(), "pt".into())]);
    let dir = tempdir().unwrap();
    let path = dir.path().join("model");
    save(&path, &tensors, &metadata).unwrap();

    let bytes = fs::read(&path).unwrap();
    let reference = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    for (name, tensor) in &tensors {
        let view = reference.tensor(name).unwrap();
        assert_eq!((view.shape(), view.data()), (tensor.shape(), tensor.as_bytes().unwrap()));
        assert_eq!(
            view.dtype().to_string().replace('_', "").parse::<DType>().unwrap(),
            tensor.dtype()
        );
        assert_eq!(
            (view.data().as_ptr().addr() - bytes.as_ptr().addr()) % tensor.dtype().size(),
            0
        );
    }
    assert_eq!(load(&path).unwrap(), (tensors, metadata));
}

#[test]
fn a_file_may_hold_no_tensors_or_ten_thousand() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("model");
    for count in [0, 10_000] {
        let tensors: Vec<_> = (0..count).map(|i| (i.to_string(), Tensor::from(vec![i]))).collect();
        save(&path, &tensors, &Metadata::new()).unwrap();
        assert!(load(&path).unwrap().0 == tensors);
    }
}

#[test]
fn a_streamed_copy_is_identical_and_has_ordinary_permissions() {
    let dir = tempdir().unwrap();
    let (from, to) = (dir.path().join("from"), dir.path().join("to"));
    fs::write(&from, foreign()).unwrap();
    let reader = Reader::open(&from).unwrap();
    assert_eq!(reader.read_tensor("a").unwrap().as_slice::<f64>().unwrap(), [2.5]);
    assert_eq!(reader.read_tensor("b").unwrap_err().kind(), ErrorKind::NotFound);
    for offset in [11, u64::MAX] {
        assert_eq!(reader.read_at(offset, &mut [0]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }

    let header = Header::parse(reader.header().as_bytes().clone()).unwrap();
    let mut writer = Writer::create(&to, &header).unwrap();
    for offset in 0..header.data_len() {
        let mut piece = [0];
        reader.read_at(offset, &mut piece).unwrap();
        writer.append(&piece).unwrap();
    }
    assert!(!to.exists());
    writer.commit().unwrap();
    assert_eq!(fs::read(&to).unwrap(), foreign());
    assert_eq!(to.metadata().unwrap().permissions(), from.metadata().unwrap().permissions());
}

#[test]
fn an_unfinished_writer_leaves_only_the_old_file() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("model");
    fs::write(&path, "old").unwrap();
    let spec = TensorSpec::new(DType::U8, &[4]).unwrap();
    let header = Header::new([("x", spec)], &Metadata::new()).unwrap();
    drop(Writer::create(&path, &header).unwrap());

    let mut writer = Writer::create(&path, &header).unwrap();
    assert!(writer.append(&[0; 5]).is_err());
    writer.append(&[0; 2]).unwrap();
    assert!(writer.commit().unwrap_err().to_string().contains("2 bytes of data are missing"));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    assert_eq!(fs::read(&path).unwrap(), b"old");
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let whole = foreign();
    for len in 0..whole.len() {
        assert!(refusal(&whole[..len]).contains("truncated"), "cut at {len}");
    }
    let dir = tempdir().unwrap();
    let path = dir.path().join("model");
    fs::write(&path, whole).unwrap();
    let reader = Reader::open(&path).unwrap();
    fs::write(&path, "").unwrap();
    assert!(reader.read_tensor("a").unwrap_err().to_string().contains("truncated"));
}

#[test]
fn other_formats_and_bad_headers_are_explained() {
    let entry = |name: &str, dtype: &str, shape: &str, offsets: &str| {
        format!(r#""{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offsets}]}}"#)
    };
    let listing = |entries: &[String]| file(&format!("{{{}}}", entries.join(",")), &[0; 8]);
    let first = entry("x", "F32", "1", "0,4");
    for (contents, text) in [
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "git lfs pull"),
        (b"PK\x03\x04\0\0\x08\x08\0\0".to_vec(), "zip"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9".to_vec(), "pickle"),
        (vec![0xff; 16], "not a safetensors file"),
        (file("[]", &[]), "malformed"),
        (file("{}", &[0; 2]), "2 bytes after"),
        (listing(&[entry("x", "F4", "3", "0,2")]), r#"tensor "x": 3 floats of 4 bits"#),
        (listing(&[entry("x", "Q9", "1", "0,8")]), "Q9"),
        (listing(&[entry("x", "F32", "1", "8,0")]), "needs 4 bytes"),
        (listing(&[entry("x", "F32", "4294967295,4294967295", "0,8")]), "overflows"),
        (listing(&[first.clone(), entry("y", "F32", "1", "2,6")]), "gap or overlap"),
        (listing(&[first, entry("x", "F32", "1", "4,8")]), "two tensors"),
    ] {
        let error = refusal(&contents);
        assert!(error.contains(text), "{error}");
    }
}

#[test]
fn a_length_that_starts_like_a_pickle_is_accepted() {
    assert!(Header::parse(file(&format!("{:640}", "{}"), &[])).unwrap().entries().is_empty());
}

#[test]
fn bad_paths_and_names_are_refused() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("model");
    let (one, none) = (Tensor::from(vec![1u8]), Metadata::new());
    assert_eq!(load(&path).unwrap_err().kind(), ErrorKind::NotFound);
    for (error, text) in [
        (load(&dir).unwrap_err(), "a directory"),
        (save(&dir, &[("x", one.clone())], &none).unwrap_err(), "a directory"),
        (save(dir.path().join("new/"), &[("x", one.clone())], &none).unwrap_err(), "a directory"),
        (save(&path, &[("__metadata__", one.clone())], &none).unwrap_err(), "reserved"),
        (save(&path, &[("x", one.clone()), ("x", one)], &none).unwrap_err(), "two tensors"),
    ] {
        assert!(error.to_string().contains(text), "{error}");
    }
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}
