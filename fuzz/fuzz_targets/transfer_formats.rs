#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorduct::fuzzing::run("transfer_formats", data));
