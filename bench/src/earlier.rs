//! Turns a suite into a comparison with an earlier build of this program.

use std::path::Path;

use crate::case::{Bar, Case, Entry};
use crate::peers::{ACCEPTS_TCP, POSTED, SHARED};

/// No case may fall below this share of the earlier build's speed.
const AT_LEAST: f64 = 0.95;

/// Keeps only our own rows, and follows each with the same run by `program`.
pub fn compare(cases: &mut Vec<Case>, program: &Path) {
    // Flows that share a link have no speed of their own, and an earlier build may lack a setting.
    let is_left_out =
        |entry: &Entry| entry.joins || [ACCEPTS_TCP, POSTED, SHARED].contains(&entry.contender);
    cases.retain(|case| !case.entries.iter().any(is_left_out));
    for case in cases {
        case.bars.clear();
        for entry in std::mem::take(&mut case.entries) {
            if entry.contender.starts_with("tensorduct") {
                let label = format!("{}, earlier", entry.label).leak();
                case.bars.push(Bar::Speed {
                    of: entry.label,
                    over: label,
                    at_least: Some(AT_LEAST),
                });
                let earlier = Entry { label, program: Some(program.into()), ..entry };
                case.entries.extend([entry, earlier]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::peers::{INT8, LANES, SMALL_BUFFERS};
    use crate::suites::{pipes, rpc, wan};

    #[test]
    fn an_earlier_build_is_asked_only_for_the_contenders_of_the_first_release() {
        let mut cases =
            Vec::from_iter([pipes::cases(), rpc::cases(), wan::cases()].into_iter().flatten());
        compare(&mut cases, Path::new("earlier"));

        let entries = cases.iter().flat_map(|case| &case.entries);
        let asked = entries.filter(|entry| entry.program.is_some()).map(|entry| entry.contender);
        let released = ["tensorduct", "tensorduct rpc", INT8, LANES, SMALL_BUFFERS];
        assert_eq!(BTreeSet::from_iter(asked), BTreeSet::from(released));
    }
}
