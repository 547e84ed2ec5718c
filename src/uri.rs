//! URIs as the names of peers, such as `spiffe://example.org/scorer`.

use std::net::IpAddr;

/// The most that SPIFFE allows.
const MAX_BYTES: usize = 2048;

/// The one spelling of `text`, if it is a URI. Its scheme and host are in lower case, since only
/// those ignore case (RFC 5280, section 7.4).
pub(crate) fn canonical(text: &str) -> Option<String> {
    let (scheme, rest) = text.split_once(':')?;
    let is_scheme = scheme.starts_with(|c: char| c.is_ascii_alphabetic())
        && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    let is_plain = text.len() <= MAX_BYTES && text.chars().all(|c| c.is_ascii_graphic());
    // `node:80` and `fe80::1` have the form of URIs, and must never pass for other kinds of name.
    let is_address = rest.chars().all(|c| c.is_ascii_digit()) || text.parse::<IpAddr>().is_ok();
    if !is_scheme || !is_plain || is_address {
        return None;
    }
    let mut uri = text.to_owned();
    uri[..scheme.len()].make_ascii_lowercase();
    if let Some(after_slashes) = rest.strip_prefix("//") {
        let start = text.len() - after_slashes.len();
        let authority = after_slashes.split(['/', '?', '#']).next().unwrap_or_default();
        let host_start = authority.rfind('@').map_or(0, |at| at + 1);
        uri[start + host_start..start + authority.len()].make_ascii_lowercase();
    }
    Some(uri)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_scheme_and_the_host_ignore_case() {
        for (text, spelling) in [
            ("SPIFFE://Example.ORG/ns/Prod", "spiffe://example.org/ns/Prod"),
            ("https://Me@Host?Q", "https://Me@host?Q"),
            ("URN:Node:A", "urn:Node:A"),
        ] {
            assert_eq!(canonical(text).as_deref(), Some(spelling));
        }
    }

    #[test]
    fn other_names_and_unsafe_text_are_not_uris() {
        for text in ["node", "node:80", "node:", "fe80::1", "://x", "a://b c", "a://b\n", "a://é"]
        {
            assert_eq!(canonical(text), None, "{text}");
        }
    }
}
