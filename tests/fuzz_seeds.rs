//! Runs the fuzz targets' properties on their seeds and on random bytes, without a fuzzer.
#![cfg(feature = "fuzzing")]

use std::{fs, path::Path};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tensorduct::fuzzing::TARGETS;

#[test]
fn every_target_has_seeds_and_holds_on_them() {
    let fuzz = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz");
    for (name, target) in TARGETS {
        assert!(fuzz.join(format!("fuzz_targets/{name}.rs")).is_file(), "{name} has no binary");
        let seeds: Vec<_> =
            fs::read_dir(fuzz.join("seeds").join(name)).into_iter().flatten().collect();
        assert!(!seeds.is_empty(), "{name} has no seeds; add some to fuzz/seeds/{name}");
        for seed in seeds {
            let path = seed.unwrap().path();
            // Shown only after a failure, whose input is then the last line.
            println!("{}", path.display());
            target(&fs::read(path).unwrap());
        }
    }
}

#[test]
fn every_target_holds_on_random_bytes() {
    for (name, target) in TARGETS {
        for seed in 0..300 {
            let mut rng = StdRng::seed_from_u64(seed);
            // Small bytes are far more often valid kinds and lengths.
            let most = if seed % 2 == 0 { u8::MAX } else { 12 };
            let data: Vec<u8> = (0..2 * seed).map(|_| rng.random_range(0..=most)).collect();
            println!("{name}, seed {seed}");
            target(&data);
        }
    }
}
