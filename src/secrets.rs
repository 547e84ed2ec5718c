//! Finding keys in the text of an error, where a slip put one in place of a path or a host.

const HIDDEN: &str = "[hidden, as it may be a key]";

/// How the text of a cluster key starts, up to its version number.
pub(crate) const CLUSTER_KEY_PREFIX: &str = "tensorduct-key-v";

/// A key has 64 hex digits, and an error may quote only the start of a line. Git's hashes have 40.
const LEAST_HEX: usize = 48;

/// 32 bytes are 43 characters of base64.
const LEAST_BASE64: usize = 40;

/// `text`, without whatever in it looks like a cluster key or a private key: whole, as bare hex, or
/// as base64.
pub(crate) fn hide(text: &str) -> String {
    let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/=-_".contains(c);
    let text =
        hide_runs(&hide_pem(text), is_base64, |run| has_cluster_key(run) || looks_like_base64(run));
    hide_runs(&text, |c| c.is_ascii_hexdigit(), |run| run.len() >= LEAST_HEX)
}

/// Hides each private key up to its END line, or if that was cut off, to the end of the quotation.
fn hide_pem(mut text: &str) -> String {
    const LABEL: &str = "PRIVATE KEY-----";
    let mut shown = String::new();
    while let Some((before, body)) = text.split_once(LABEL) {
        shown.extend([before, LABEL]);
        text = body;
        if before.rfind("-----BEGIN") > before.rfind("-----END") {
            let end = [body.find("-----END"), body.find(['"', '\''])].into_iter().flatten().min();
            text = &body[end.unwrap_or(body.len())..];
            if text.len() < body.len() {
                shown += HIDDEN;
            }
        }
    }
    shown + text
}

/// Hides each longest run of characters that are `in_run`, if it `is_secret`.
fn hide_runs(
    mut text: &str,
    in_run: impl Fn(char) -> bool,
    is_secret: impl Fn(&str) -> bool,
) -> String {
    let mut shown = String::new();
    while let Some(start) = text.find(&in_run) {
        let (before, rest) = text.split_at(start);
        let (run, after) = rest.split_at(rest.find(|c| !in_run(c)).unwrap_or(rest.len()));
        shown.extend([before, if is_secret(run) { HIDDEN } else { run }]);
        text = after;
    }
    shown + text
}

/// Whether more than a version number follows the prefix of a cluster key.
fn has_cluster_key(run: &str) -> bool {
    run.split_once(CLUSTER_KEY_PREFIX).is_some_and(|(_, rest)| rest.len() > 4)
}

/// Paths have the same characters as base64, but they are words: few of their letters are capitals
/// inside a word, or stand next to a digit. In base64, 44% are, so less than 22% of 43 is a chance
/// of 1 in 3,000. Padding settles it where there is any, as for a key of 32 bytes.
fn looks_like_base64(run: &str) -> bool {
    let is_padded = run.ends_with('=') && run.len() >= LEAST_BASE64;
    let looks_random = |part: &[u8]| {
        let breaks_word = |pair: &&[u8]| {
            let kinds = [pair[0].is_ascii_digit(), pair[1].is_ascii_digit()];
            let both = pair.iter().all(u8::is_ascii_alphanumeric);
            (both && kinds[0] != kinds[1])
                || (pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase())
        };
        // Hashes and UUIDs in paths have no capitals.
        let capitals = part.iter().filter(|byte| byte.is_ascii_uppercase()).count();
        capitals >= 7 && part.windows(2).filter(breaks_word).count() >= 9
    };
    is_padded || run.as_bytes().windows(LEAST_BASE64).any(looks_random)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_key_is_hidden_and_the_words_around_it_stay() {
        let hex = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08";
        let base64 = "n4bQgYhMfWWaL+qgxVrQFaO/TxsrC4Is0V1sFbDwCgg";
        for secret in [
            hex,
            &hex.to_uppercase(),
            &format!("tensorduct-key-v1-{}", &hex[..20]),
            base64,
            &format!("{base64}="),
            &format!("-----BEGIN PRIVATE KEY-----\\n{}\\n-----END PRIVATE KEY-----", &base64[..20]),
            &format!("-----BEGIN EC PRIVATE KEY----- {} {}", &base64[..20], &base64[20..]),
        ] {
            let shown = hide(&format!("cannot read \"{secret}\": no such file"));
            assert!(
                shown.starts_with("cannot read \"") && shown.ends_with("\": no such file"),
                "{shown}"
            );
            for part in [&hex[4..12], &base64[4..12], &base64[24..32]] {
                assert!(!shown.to_lowercase().contains(&part.to_lowercase()), "{shown}");
            }
        }
    }

    #[test]
    fn ordinary_paths_and_advice_are_left_alone() {
        for text in [
            "/home/alice/Projects/GraphData/PapersLarge2024/EdgeListV2/part-00001.csv",
            "/var/lib/kubelet/pods/3f2b8c1e-9d4a-4e7b-b1a6-0c5d2e8f7a91/volumes/secret/cluster.key",
            "hub/models--Qwen--Qwen2-7B/snapshots/453ed1575b739b5b03ce3758b23befdb0967f40e/model.safetensors",
            "a cluster key starts with \"tensorduct-key-v1-\", and é is no key",
        ] {
            assert_eq!(hide(text), text);
        }
    }
}
