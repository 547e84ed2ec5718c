//! The cluster key and its text form.

use std::{fmt, io::Write, path::Path, str::FromStr, sync::Arc};

use aws_lc_rs::digest::{SHA256, digest};
use zeroize::Zeroizing;

use super::{derive, file};
use crate::{Error, ErrorKind, Result, secrets::CLUSTER_KEY_PREFIX as PREFIX};

const VERSION: u32 = 1;
/// Room for hundreds of keys; stops a wrong path from loading a model into memory.
const MAX_FILE_BYTES: usize = 64 << 10;

/// A 256-bit secret that all nodes of a cluster share. Whoever holds it is a member.
///
/// The secret is wiped when the last clone is dropped, and `Debug` shows only the
/// [fingerprint](Self::fingerprint).
///
/// ```
/// use tensorduct::ClusterKey;
///
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("cluster.key");
/// let key = ClusterKey::generate()?;
/// key.save(&path)?;
/// assert_eq!(ClusterKey::load(&path)?.fingerprint(), key.fingerprint());
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone)]
pub struct ClusterKey(Arc<Inner>);

struct Inner {
    secret: Zeroizing<[u8; 32]>,
    public_key: Vec<u8>,
    fingerprint: String,
}

impl ClusterKey {
    /// Makes a new key from the system's random source.
    pub fn generate() -> Result<Self> {
        let mut secret = Zeroizing::new([0; 32]);
        aws_lc_rs::rand::fill(&mut *secret)
            .map_err(|_| Error::new(ErrorKind::Io, "the system's random source failed"))?;
        Self::from_secret(secret)
    }

    /// Reads a file that holds one key. [`Credentials::from_key_file`] reads several.
    ///
    /// [`Credentials::from_key_file`]: crate::Credentials::from_key_file
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        load_with(path.as_ref(), str::parse)
    }

    /// Writes a new file that only its owner can read. The file appears whole or not at all, and
    /// if the path is taken this fails with [`ErrorKind::AlreadyExists`].
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        let write = || {
            // Temporary files are created with mode 0600, and removed when dropped.
            let mut file = tempfile::NamedTempFile::new_in(directory.unwrap_or(Path::new(".")))?;
            file.write_all(self.to_line().as_bytes())?;
            file.as_file().sync_all()?;
            file.persist_noclobber(path).map(drop).map_err(|failure| failure.error)
        };
        write().map_err(|error| match error.kind() {
            std::io::ErrorKind::AlreadyExists => Error::new(
                ErrorKind::AlreadyExists,
                format!("{path:?} exists, and a key never overwrites a file; choose another path"),
            ),
            _ => Error::io(format_args!("cannot write the cluster key file {path:?}"), error),
        })
    }

    /// Sixteen hex digits that tell keys apart and reveal nothing of the secret.
    pub fn fingerprint(&self) -> &str {
        &self.0.fingerprint
    }

    pub(super) fn secret(&self) -> &[u8; 32] {
        &self.0.secret
    }

    /// The derived public key, as a DER `SubjectPublicKeyInfo`.
    pub(super) fn public_key(&self) -> &[u8] {
        &self.0.public_key
    }

    /// Reads a file of one or more keys: the first, and the others.
    pub(super) fn load_all(path: &Path) -> Result<(Self, Vec<Self>)> {
        load_with(path, parse_all)
    }

    fn from_secret(secret: Zeroizing<[u8; 32]>) -> Result<Self> {
        let public_key = derive::public_key(&secret)?;
        let fingerprint = derive::fingerprint(&public_key);
        Ok(Self(Arc::new(Inner { secret, public_key, fingerprint })))
    }

    fn to_line(&self) -> Zeroizing<String> {
        let mut digits = Zeroizing::new([0; 64]);
        hex::encode_to_slice(self.secret(), &mut *digits).expect("two digits for each byte");
        let mut line = Zeroizing::new(String::with_capacity(128));
        line.push_str(&format!("{PREFIX}{VERSION}-"));
        line.extend(digits.iter().copied().map(char::from));
        let checksum = checksum(&line);
        line.extend(["-", &checksum, "\n"]);
        line
    }
}

impl FromStr for ClusterKey {
    type Err = Error;

    /// Parses the contents of a file that holds one key.
    fn from_str(text: &str) -> Result<Self> {
        match parse_all(text)? {
            (key, others) if others.is_empty() => Ok(key),
            (_, others) => Err(Error::invalid(format!(
                "expected one cluster key but found {}; Credentials::from_key_file reads several",
                others.len() + 1
            ))),
        }
    }
}

impl fmt::Debug for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterKey").field("fingerprint", &self.fingerprint()).finish()
    }
}

fn load_with<T>(path: &Path, parse: fn(&str) -> Result<T>) -> Result<T> {
    let bytes = file::read(path, "cluster key", MAX_FILE_BYTES)?;
    file::decode(&bytes)
        .and_then(|text| parse(&text))
        .map_err(|error| error.context(format_args!("cluster key file {path:?}")))
}

fn parse_all(text: &str) -> Result<(ClusterKey, Vec<ClusterKey>)> {
    if text.lines().any(|line| line.trim_start().starts_with("-----BEGIN")) {
        return Err(Error::invalid(
            "this is PEM, not a cluster key; pass it with its certificate and CA, or make a \
             cluster key with `tensorduct keygen`",
        ));
    }
    // Joining key files leaves a byte order mark at the start of any line.
    let lines =
        text.lines().map(|l| l.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}'));
    let mut keys = lines
        .zip(1usize..)
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, n)| parse_line(line).map_err(|error| error.context(format_args!("line {n}"))));
    let first = keys.next().ok_or_else(|| {
        Error::invalid("there is no cluster key here; make one with `tensorduct keygen`")
    })??;
    Ok((first, keys.collect::<Result<_>>()?))
}

fn parse_line(line: &str) -> Result<ClusterKey> {
    let damaged = |how| Error::invalid(format!("the cluster key {how}; copy it again"));
    let Some(rest) = line.strip_prefix(PREFIX) else {
        return Err(Error::invalid(if line.contains(PREFIX) {
            "there is text before the cluster key; put the key alone on its line, without quotes"
        } else if line.len() >= 32 && line.bytes().all(|b| b.is_ascii_hexdigit()) {
            "bare hex is not a cluster key; copy the whole line that `tensorduct keygen` wrote"
        } else {
            "a cluster key starts with \"tensorduct-key-v1-\", and a passphrase will not do; make \
             one with `tensorduct keygen`"
        }));
    };
    let (version, rest) = rest.split_once('-').ok_or_else(|| damaged("is cut short"))?;
    // Parsed as a byte, so that the message cannot quote more than a version number.
    match version.parse::<u8>().map(u32::from) {
        Ok(VERSION) => {}
        Ok(newer) if newer > VERSION => {
            return Err(Error::invalid(format!(
                "the cluster key has version {newer}, but this build reads version {VERSION}; \
                 upgrade tensorduct"
            )));
        }
        _ => return Err(damaged("has a mistyped version")),
    }
    let (digits, sum) = rest
        .split_once('-')
        .filter(|(digits, sum)| digits.len() == 64 && sum.len() == 8)
        .ok_or_else(|| damaged("has missing or extra characters"))?;
    let mut secret = Zeroizing::new([0; 32]);
    let body = &line[..line.len() - sum.len() - 1];
    if hex::decode_to_slice(digits, &mut *secret).is_err() || checksum(body) != sum {
        return Err(damaged("fails its checksum, so it has a typo"));
    }
    ClusterKey::from_secret(secret)
}

fn checksum(body: &str) -> String {
    hex::encode(&digest(&SHA256, body.as_bytes()).as_ref()[..4])
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const GOLDEN: &str = "tensorduct-key-v1-000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f-0dea0e76";

    #[test]
    fn the_format_and_derivation_match_the_golden_vector() {
        let key: ClusterKey = GOLDEN.parse().unwrap();
        assert_eq!(*key.secret(), std::array::from_fn(|i| i as u8));
        assert_eq!(key.to_line().trim_end(), GOLDEN);
        assert_eq!(
            hex::encode(&key.public_key()[12..]),
            "e5a5c441d0fe8b2e0c48d9824e23da558d646987519c9c8f492421eeddbd7e00"
        );
        assert_eq!(format!("{key:?}"), r#"ClusterKey { fingerprint: "05086e65f3fce0ff" }"#);
        let (certificate, _) = derive::certificate(key.secret()).unwrap();
        assert_eq!(
            hex::encode(digest(&SHA256, &certificate)),
            "8eef4227cfec5ff457500afccf8e4a0694ec8c93b2e25d15ffb122f31ee6b662"
        );
    }

    #[test]
    fn every_typo_and_truncation_is_refused_without_quoting_the_secret() {
        for at in 0..GOLDEN.len() {
            let typos = ["", "0", "f", "A", "-", "é"]
                .map(|typo| format!("{}{typo}{}", &GOLDEN[..at], &GOLDEN[at + 1..]));
            for text in typos.iter().map(String::as_str).chain([&GOLDEN[..at]]) {
                if text != GOLDEN {
                    let error = format!("{:?}", text.parse::<ClusterKey>().unwrap_err());
                    assert!(!error.contains("0102") && !error.contains("1d1e"), "{error}");
                }
            }
        }
    }

    #[test]
    fn each_other_kind_of_text_has_its_own_message() {
        for (text, hint) in [
            ("# nothing\n", "no cluster key"),
            ("\nopen sesame", "line 2: a cluster key starts with"),
            ("-----BEGIN PRIVATE KEY-----", "PEM"),
            (&GOLDEN[18..82], "bare hex"),
            (&format!("KEY={GOLDEN}"), "alone on its line"),
            (&GOLDEN.replace("v1", "v2"), "upgrade"),
            (&GOLDEN.replace("0a0b", "0b0a"), "checksum"),
            (&format!("{GOLDEN}\n{GOLDEN}"), "found 2"),
        ] {
            let error = text.parse::<ClusterKey>().unwrap_err().to_string();
            assert!(error.contains(hint), "{error}");
        }
    }

    #[test]
    fn what_editors_add_is_harmless() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = format!("\u{feff}# staging\r\n\r\n \t{GOLDEN} \r\n\r\n");
        let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [utf16, text.into_bytes()] {
            fs::write(&file, bytes).unwrap();
            assert_eq!(ClusterKey::load(&file).unwrap().to_line().trim_end(), GOLDEN);
        }
    }

    #[test]
    fn the_size_of_a_file_is_bounded() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (size, fits) in [(MAX_FILE_BYTES, true), (MAX_FILE_BYTES + 1, false)] {
            fs::write(&file, GOLDEN.to_owned() + &" ".repeat(size - GOLDEN.len())).unwrap();
            assert_eq!(ClusterKey::load(&file).is_ok(), fits);
        }
    }

    #[test]
    fn a_key_given_in_place_of_its_path_is_not_repeated() {
        let error = ClusterKey::load(GOLDEN).unwrap_err().to_string();
        assert!(error.contains("expected the path") && !error.contains("0102"), "{error}");
    }

    #[test]
    fn saving_is_private_and_never_overwrites() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("cluster.key");
        let key = ClusterKey::generate().unwrap();
        key.save(&path).unwrap();
        let error = ClusterKey::generate().unwrap().save(&path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AlreadyExists);
        assert_eq!(ClusterKey::load(&path).unwrap().secret(), key.secret());
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
        #[cfg(unix)]
        {
            use std::os::unix::fs::PermissionsExt;
            assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        }
    }
}
