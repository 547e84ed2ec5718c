//! What a node presents and trusts, and where that comes from.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    ClusterKey, Material, file,
    follow::{Followed, lasting_path},
    material::BadLists,
    pem,
    revocation::RevocationList,
};
use crate::{Error, Result};

/// Room for about 200,000 revoked certificates.
const MAX_LIST_BYTES: usize = 8 << 20;

/// What this node proves to its peers, and what it demands of them.
///
/// A [`ClusterKey`] needs no set-up and proves membership only. Certificates under your own CA
/// prove each node's name. Both ends must use the same kind. Clones are cheap, and `Debug` shows
/// no secret.
///
/// An endpoint follows the files that its credentials came from, and takes up a change within
/// 10 s. [`Endpoint::set_credentials`](crate::Endpoint::set_credentials) says what then happens.
///
/// ```
/// use tensorduct::{ClusterKey, Credentials};
///
/// let credentials = Credentials::from_key(ClusterKey::generate()?);
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone)]
pub struct Credentials(Arc<Recipe>);

/// How to make the credentials again, and the newest that it has made.
struct Recipe {
    base: Base,
    additions: Vec<Addition>,
    made: Followed<Material>,
}

#[derive(Clone)]
enum Base {
    Fixed(Material),
    KeyFile(PathBuf),
    PemFiles([PathBuf; 3]),
}

#[derive(Clone)]
enum Addition {
    Key(ClusterKey),
    Lists(Vec<RevocationList>),
    ListFile(PathBuf),
}

impl Credentials {
    /// Presents `key`, and trusts peers that hold it.
    pub fn from_key(key: ClusterKey) -> Self {
        Self::new(None, Material::from_key(key))
    }

    /// Reads a file of cluster keys, one a line. The first is presented, and all are trusted.
    ///
    /// ```no_run
    /// let credentials = tensorduct::Credentials::from_key_file("cluster.key")?;
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn from_key_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self::new(lasting_path(path).map(Base::KeyFile), Material::from_key_file(path)?))
    }

    /// Also trusts peers that present `key`, for rotation. Fails on certificate credentials.
    ///
    /// ```
    /// # use tensorduct::{ClusterKey, Credentials};
    /// let (old, new) = (ClusterKey::generate()?, ClusterKey::generate()?);
    /// let credentials = Credentials::from_key(old).trust(new)?;
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn trust(self, key: ClusterKey) -> Result<Self> {
        let material = self.material().trusting(key.clone())?;
        Ok(self.with(Addition::Key(key), material))
    }

    /// Presents a certificate, and trusts peers whose certificates a CA in `ca` issued.
    ///
    /// All three are PEM: this node's certificate followed by any intermediates, its unencrypted
    /// private key (PKCS #8, PKCS #1 or SEC1), and one or more CA certificates.
    ///
    /// ```no_run
    /// # let (chain, key, ca) = (String::new(), String::new(), String::new());
    /// let credentials = tensorduct::Credentials::from_pem(chain, key, ca)?;
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn from_pem(
        cert_chain: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
        ca: impl AsRef<[u8]>,
    ) -> Result<Self> {
        let material = Material::from_pem(
            pem::Input::new("the certificate chain", cert_chain.as_ref())?,
            pem::Input::new("the private key", key.as_ref())?,
            pem::Input::new("the CA", ca.as_ref())?,
            BadLists::Ignore,
        )?;
        Ok(Self::new(None, material))
    }

    /// Reads the three arguments of [`from_pem`](Self::from_pem) from files.
    ///
    /// ```no_run
    /// let credentials = tensorduct::Credentials::from_pem_files("a.pem", "a.key", "ca.pem")?;
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn from_pem_files(
        cert: impl AsRef<Path>,
        key: impl AsRef<Path>,
        ca: impl AsRef<Path>,
    ) -> Result<Self> {
        let paths = [cert.as_ref(), key.as_ref(), ca.as_ref()];
        let base = match paths.map(lasting_path) {
            [Some(cert), Some(key), Some(ca)] => Some(Base::PemFiles([cert, key, ca])),
            _ => None,
        };
        Ok(Self::new(base, Material::from_pem_files(paths, BadLists::Ignore)?))
    }

    /// Also refuses the certificates that `lists` revoke: any number of revocation lists in PEM, or
    /// one in DER. Of each CA's lists, the newest counts. Fails on a cluster key.
    pub fn with_crl(self, lists: impl AsRef<[u8]>) -> Result<Self> {
        let name = "the revocation list";
        let lists = RevocationList::read(name, lists.as_ref())?;
        let material = self.material().revoking(name, lists.clone())?;
        Ok(self.with(Addition::Lists(lists), material))
    }

    /// Reads the argument of [`with_crl`](Self::with_crl) from a file.
    ///
    /// ```no_run
    /// let credentials = tensorduct::Credentials::from_pem_files("a.pem", "a.key", "ca.pem")?
    ///     .with_crl_file("ca.crl")?;
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn with_crl_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (name, lists) = read_lists(path)?;
        let material = self.material().revoking(&name, lists.clone())?;
        Ok(self
            .with(lasting_path(path).map_or(Addition::Lists(lists), Addition::ListFile), material))
    }

    /// The same credentials, which stay as they are whatever becomes of their files.
    #[must_use]
    pub fn without_following_files(self) -> Self {
        Self::new(None, self.material())
    }

    /// What they are now.
    pub(crate) fn material(&self) -> Material {
        self.0.made.newest()
    }

    pub(crate) fn has_files(&self) -> bool {
        !paths(&self.0.base, &self.0.additions).is_empty()
    }

    /// Whether the caller is the one to [look at the files](Self::look_at_files) now.
    pub(crate) fn claim_look(&self) -> bool {
        self.0.made.claim_look()
    }

    /// Takes up any change that is whole and of use. It blocks.
    pub(crate) fn look_at_files(&self) {
        self.0.made.look(|old| {
            let made = self.0.make().and_then(|new| check_dates(old, new));
            // A revocation must not wait until this node's own files are mended.
            let new = made.clone().or_else(|_| self.0.add_to(old.clone())).ok();
            (new.filter(|new| !new.is_same_as(old)), made.map(drop))
        });
    }

    /// Without a `base`, the `material` is fixed.
    fn new(base: Option<Base>, material: Material) -> Self {
        Self::from_parts(base.unwrap_or(Base::Fixed(material.clone())), Vec::new(), material)
    }

    fn with(&self, addition: Addition, material: Material) -> Self {
        let additions = self.0.additions.iter().cloned().chain([addition]).collect();
        Self::from_parts(self.0.base.clone(), additions, material)
    }

    fn from_parts(base: Base, additions: Vec<Addition>, material: Material) -> Self {
        let made = Followed::new(paths(&base, &additions), material);
        Self(Arc::new(Recipe { base, additions, made }))
    }
}

impl Recipe {
    fn make(&self) -> Result<Material> {
        let base = match &self.base {
            Base::Fixed(material) => material.clone(),
            Base::KeyFile(path) => Material::from_key_file(path)?,
            Base::PemFiles(paths) => {
                Material::from_pem_files(paths.each_ref().map(|it| &**it), BadLists::Fail)?
            }
        };
        self.add_to(base)
    }

    fn add_to(&self, base: Material) -> Result<Material> {
        self.additions.iter().try_fold(base, |material, addition| match addition {
            Addition::Key(key) => material.trusting(key.clone()),
            Addition::Lists(lists) => material.revoking("the revocation list", lists.clone()),
            Addition::ListFile(path) => {
                let (name, lists) = read_lists(path)?;
                material.revoking(&name, lists)
            }
        })
    }
}

/// Refuses a `new` certificate that is not valid now, unless the `old` one is not either.
fn check_dates(old: &Material, new: Material) -> Result<Material> {
    let is_valid = |material: &Material| material.validity().is_none_or(|it| it.is_valid());
    match new.validity().filter(|_| is_valid(old) && !is_valid(&new)) {
        None => Ok(new),
        Some(dates) => Err(Error::invalid(format!(
            "the new certificate is valid only from {} to {}",
            dates.not_before, dates.not_after
        ))),
    }
}

fn paths(base: &Base, additions: &[Addition]) -> Vec<PathBuf> {
    let mut paths = match base {
        Base::Fixed(_) => Vec::new(),
        Base::KeyFile(path) => vec![path.clone()],
        Base::PemFiles(paths) => paths.to_vec(),
    };
    for addition in additions {
        if let Addition::ListFile(path) = addition {
            paths.push(path.clone());
        }
    }
    paths
}

/// What errors call the file, and its lists.
fn read_lists(path: &Path) -> Result<(String, Vec<RevocationList>)> {
    let bytes = file::read(path, "revocation list", MAX_LIST_BYTES)?;
    let name = format!("the revocation list file {path:?}");
    let lists = RevocationList::read(&name, &bytes)?;
    Ok((name, lists))
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.material().fmt(f)
    }
}
