//! Which ciphers are offered, and which library encrypts QUIC's packets.
//!
//! aws-lc does all of TLS. Its AES-GCM uses the vector AES instructions only together with AVX-512,
//! so on a CPU that has them without it, such as AMD's Zen 3 or Intel's recent desktop ones, ring's
//! is half again as fast. The cipher is the same, so the two ends need not choose alike.

use std::sync::{Arc, LazyLock};

use ring::aead;
use rustls::{
    CipherSuiteCommon, Error, SupportedCipherSuite, Tls13CipherSuite,
    crypto::{
        CryptoProvider,
        aws_lc_rs::{
            self as backend,
            cipher_suite::{
                TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256,
            },
        },
        cipher::{AeadKey, Iv, Nonce},
    },
    quic::{Algorithm, HeaderProtectionKey, PacketKey, Tag},
};

/// How many packets one key may seal, and how many forgeries it may meet (RFC 9001, section 6.6).
const CONFIDENTIALITY_LIMIT: u64 = 1 << 23;
const INTEGRITY_LIMIT: u64 = 1 << 52;

static WITH_RING: LazyLock<Tls13CipherSuite> = LazyLock::new(|| {
    let Tls13CipherSuite { common, hkdf_provider, aead_alg, .. } = aws_lc_suite();
    let common = CipherSuiteCommon { ..*common };
    Tls13CipherSuite {
        common,
        hkdf_provider: *hkdf_provider,
        aead_alg: *aead_alg,
        quic: Some(&RingPackets),
    }
});

/// Named explicitly, because the process-wide default panics in a program that links two.
pub(super) fn provider() -> Arc<CryptoProvider> {
    // AES-128 has the fewest rounds, and the cipher runs over every byte of every tensor.
    let cipher_suites =
        vec![aes_128_gcm(), TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..backend::default_provider() })
}

/// TLS_AES_128_GCM_SHA256, from the library that is faster on this CPU.
fn aes_128_gcm() -> SupportedCipherSuite {
    SupportedCipherSuite::Tls13(if ring_is_faster() { &WITH_RING } else { aws_lc_suite() })
}

#[cfg(target_arch = "x86_64")]
fn ring_is_faster() -> bool {
    use std::arch::is_x86_feature_detected as has;
    has!("vaes") && has!("vpclmulqdq") && has!("avx2") && !has!("avx512vl")
}

#[cfg(not(target_arch = "x86_64"))]
fn ring_is_faster() -> bool {
    false
}

fn aws_lc_suite() -> &'static Tls13CipherSuite {
    TLS13_AES_128_GCM_SHA256.tls13().expect("it is a suite of TLS 1.3")
}

fn aws_lc_packets() -> &'static dyn Algorithm {
    aws_lc_suite().quic.expect("QUIC's first packets use this suite")
}

/// Payloads by ring. A header takes a single block of AES, and stays with aws-lc.
struct RingPackets;

struct RingKey {
    key: aead::LessSafeKey,
    iv: Iv,
}

impl Algorithm for RingPackets {
    fn packet_key(&self, key: AeadKey, iv: Iv) -> Box<dyn PacketKey> {
        Box::new(RingKey::new(key.as_ref(), iv))
    }

    fn header_protection_key(&self, key: AeadKey) -> Box<dyn HeaderProtectionKey> {
        aws_lc_packets().header_protection_key(key)
    }

    fn aead_key_len(&self) -> usize {
        aead::AES_128_GCM.key_len()
    }
}

impl RingKey {
    fn new(key: &[u8], iv: Iv) -> Self {
        let key = aead::UnboundKey::new(&aead::AES_128_GCM, key);
        Self { key: aead::LessSafeKey::new(key.expect("rustls asks us for the key's length")), iv }
    }

    /// QUIC never uses a packet's number twice with one key.
    fn nonce(&self, packet: u64) -> aead::Nonce {
        aead::Nonce::assume_unique_for_key(Nonce::new(&self.iv, packet).0)
    }
}

impl PacketKey for RingKey {
    fn encrypt_in_place(&self, packet: u64, header: &[u8], body: &mut [u8]) -> Result<Tag, Error> {
        let header = aead::Aad::from(header);
        let tag = self.key.seal_in_place_separate_tag(self.nonce(packet), header, body);
        tag.map(|tag| Tag::from(tag.as_ref())).map_err(|_| Error::EncryptError)
    }

    fn decrypt_in_place<'a>(
        &self,
        packet: u64,
        header: &[u8],
        body: &'a mut [u8],
    ) -> Result<&'a [u8], Error> {
        let plain = self.key.open_in_place(self.nonce(packet), aead::Aad::from(header), body);
        plain.map(|plain| &*plain).map_err(|_| Error::DecryptError)
    }

    fn tag_len(&self) -> usize {
        aead::AES_128_GCM.tag_len()
    }

    fn confidentiality_limit(&self) -> u64 {
        CONFIDENTIALITY_LIMIT
    }

    fn integrity_limit(&self) -> u64 {
        INTEGRITY_LIMIT
    }
}

#[cfg(test)]
mod tests {
    use rustls::{
        Side,
        quic::{Keys, Version},
    };

    use super::*;

    fn keys(suite: &'static Tls13CipherSuite, side: Side) -> Keys {
        Keys::initial(Version::V1, suite, suite.quic.unwrap(), b"an id", side)
    }

    #[test]
    fn each_library_opens_what_the_other_seals_and_nothing_that_was_changed() {
        for (sealer, opener) in [(&*WITH_RING, aws_lc_suite()), (aws_lc_suite(), &*WITH_RING)] {
            let sealer = keys(sealer, Side::Client).local.packet;
            let opener = keys(opener, Side::Server).remote.packet;
            assert_eq!(sealer.confidentiality_limit(), opener.confidentiality_limit());
            assert_eq!(sealer.integrity_limit(), opener.integrity_limit());
            for len in [0, 1, 1420, 32_000] {
                let plain: Vec<u8> = (0..len).map(|index| index as u8).collect();
                let mut sealed = plain.clone();
                let tag = sealer.encrypt_in_place(7, b"header", &mut sealed).unwrap();
                sealed.extend(tag.as_ref());
                assert!(opener.decrypt_in_place(8, b"header", &mut sealed.clone()).is_err());
                assert!(opener.decrypt_in_place(7, b"Header", &mut sealed.clone()).is_err());
                assert_eq!(opener.decrypt_in_place(7, b"header", &mut sealed).unwrap(), plain);
            }
        }
    }
}
