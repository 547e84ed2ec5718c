//! Turns a failed handshake into a line that says what is wrong and what to do.
//!
//! QUIC carries only the alert and the text of the rustls error. Alerts are stable but coarse, so
//! the text refines them, and the tests pin every phrase that is matched here.

use rustls::AlertDescription as Alert;

use super::ClusterKey;

/// A peer chooses the text, so it is quoted only up to this many characters.
const MAX_QUOTED: usize = 300;

/// `keys` are this end's cluster keys, the presented one first; empty if it uses certificates.
pub(super) fn failure(keys: &[ClusterKey], alert: u8, detail: &str, by_peer: bool) -> String {
    let alert = Alert::from(alert);
    let detail: String = detail.chars().take(MAX_QUOTED).collect();
    let says = |phrase| detail.contains(phrase);
    let quoted = match detail.trim_start_matches("invalid peer certificate: ") {
        "" => String::new(),
        text => format!(" ({text})"),
    };
    let (judge, judged) = if by_peer { ("the peer", "this end") } else { ("this end", "the peer") };
    let mixed = |on_key, on_certificates| {
        format!(
            "{on_key} uses a cluster key but {on_certificates} uses certificates; give both ends \
             the same kind of credentials"
        )
    };
    let certificate = format!("{judged}'s certificate");

    match alert {
        Alert::NoApplicationProtocol => {
            "the peer speaks QUIC but is not a tensorduct peer; check the address and port".into()
        }
        Alert::CertificateRequired => format!(
            "{judged} sent no client certificate; every node needs a cluster key or a certificate"
        ),
        _ if says("not valid for name") || says("NotValidForName") => format!(
            "{certificate} has the wrong name{quoted}; connect by a name that it carries, or set \
             one with Address::expect_name"
        ),
        _ if says("UntrustedClusterKey") => different_key(keys, &detail, by_peer),
        _ if says("ExpectedClusterKey") => mixed(judge, judged),
        _ if says("ExpectedCaCertificate") => mixed(judged, judge),
        Alert::CertificateExpired if says("not valid yet") || says("NotValidYet") => {
            format!("{certificate} is not yet valid{quoted}; check the clocks of both hosts")
        }
        Alert::CertificateExpired => {
            format!("{certificate} has expired{quoted}; renew it, or check {judge}'s clock")
        }
        Alert::CertificateRevoked => format!("{certificate} has been revoked; issue a new one"),
        _ if says("revocation list") => format!(
            "{judge} cannot check {certificate} against its revocation list{quoted}; replace that \
             list with one that the CA has signed"
        ),
        Alert::UnknownCA => format!(
            "{certificate} is from an unknown CA; add that CA to {judge}'s CA file, and any \
             intermediates to {judged}'s chain"
        ),
        // What a CA that was made again under its old name looks like.
        _ if keys.is_empty() && (says("BadSignature") || says("AlgorithmForPublicKey")) => format!(
            "{certificate} has a bad signature, perhaps from an unknown CA with the name of a \
             trusted one; give both ends the same CA file"
        ),
        _ if says("extended key usage") || says("InvalidPurpose") => format!(
            "{certificate} is not allowed in this role{quoted}; issue it for both serverAuth and \
             clientAuth"
        ),
        _ if says("CaUsedAsEndEntity") => {
            format!("{certificate} is a CA's own; issue each node a certificate with CA:FALSE")
        }
        _ => format!(
            "{judge} refused the TLS handshake with alert {alert:?}{quoted}; check the \
             credentials of both ends"
        ),
    }
}

fn different_key(keys: &[ClusterKey], detail: &str, by_peer: bool) -> String {
    let ours: Vec<&str> = keys.iter().map(ClusterKey::fingerprint).collect();
    let which = if by_peer {
        format!("it does not trust this end's key {}", ours.first().unwrap_or(&"(none)"))
    } else {
        let theirs = detail.split('"').nth(1).unwrap_or("another");
        format!("it presents {theirs}, and this end trusts {}", ours.join(", "))
    };
    format!("the peer has a different cluster key: {which}; copy the same key file to both ends")
}
