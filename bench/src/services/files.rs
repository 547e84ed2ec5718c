//! The credential files that a case's processes share, and the steps that rotate them.

use std::fs;
use std::path::Path;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tensorduct::{ClusterKey, Credentials};

/// Each file's name and contents.
pub type Step = Vec<(&'static str, String)>;

pub struct Files(TempDir);

impl Files {
    pub fn new(first: &Step) -> Result<Self> {
        let files = Self(TempDir::new()?);
        files.write(first).map(|()| files)
    }

    pub fn with_key() -> Result<Self> {
        Self::new(&key_rotation()?[0])
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    /// Overwrites the files one by one, as a careless tool would.
    pub fn write(&self, step: &Step) -> Result<()> {
        Ok(step.iter().try_for_each(|(name, text)| fs::write(self.folder().join(name), text))?)
    }
}

/// The credentials in a folder that [`Files`] has written.
pub fn read(folder: &Path) -> Result<Credentials> {
    let [key, cert, cert_key, ca] =
        ["cluster.key", "node.pem", "node.key", "ca.pem"].map(|name| folder.join(name));
    Ok(match key.exists() {
        true => Credentials::from_key_file(key)?,
        false => Credentials::from_pem_files(cert, cert_key, ca)?,
    })
}

/// The start, and then: trust the new key, present it, drop the old one.
pub fn key_rotation() -> Result<Vec<Step>> {
    let line = || {
        let scratch = TempDir::new()?;
        let path = scratch.path().join("key");
        ClusterKey::generate()?.save(&path)?;
        anyhow::Ok(fs::read_to_string(path)?)
    };
    let (old, new) = (line()?, line()?);
    let texts = [old.clone(), format!("{old}{new}"), format!("{new}{old}"), new];
    Ok(texts.map(|text| vec![("cluster.key", text)]).into())
}

/// The same for certificates and their CA.
pub fn certificate_rotation() -> Result<Vec<Step>> {
    let issue = |name: &str| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let cert = CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &ca)?;
        anyhow::Ok((ca.pem(), vec![("node.pem", cert.pem()), ("node.key", key.serialize_pem())]))
    };
    let ((old_ca, mut start), (new_ca, renewed)) = (issue("old")?, issue("new")?);
    start.push(("ca.pem", old_ca.clone()));
    Ok(vec![start, vec![("ca.pem", old_ca + &new_ca)], renewed, vec![("ca.pem", new_ca)]])
}
