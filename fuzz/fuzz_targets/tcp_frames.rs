#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorduct::fuzzing::run("tcp_frames", data));
