//! Edge lists as people and their tools save them.
//!
//! A file that says what it is gets read as that. One that could be read in two ways is refused,
//! and the error names the option that settles it.

mod edges;
mod npy;
mod options;
mod text;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use flate2::read::MultiGzDecoder;
pub use options::EdgeListOptions;

use self::edges::Edges;
use super::Graph;
use crate::{Error, ErrorKind, Result};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// The edges of a file, and how it was read.
///
/// The file may be text with one edge on each line, Matrix Market, or a NumPy `.npy` array of shape
/// `(E, 2)` or `(2, E)`, and any of them may be gzipped. Its contents tell which, not its name.
/// `docs/graph.md` lists the forms.
///
/// ```no_run
/// use tensorduct::graph::{EdgeList, EdgeListOptions};
///
/// let options = EdgeListOptions::new().named_columns("citing", "cited").undirected(true);
/// let list = EdgeList::read("citations.csv.gz", &options)?;
/// println!("read as {}", list.description());
/// let graph = list.to_graph()?;
/// # Ok::<(), tensorduct::Error>(())
/// ```
#[derive(Clone)]
pub struct EdgeList {
    nodes: usize,
    sources: Vec<i64>,
    destinations: Vec<i64>,
    reverses: usize,
    reading: String,
}

impl EdgeList {
    /// Reads a file, or a pipe. An error names the line, and one for lack of memory is
    /// [`ErrorKind::OutOfMemory`].
    pub fn read(path: impl AsRef<Path>, options: &EdgeListOptions) -> Result<Self> {
        let path = path.as_ref();
        let list =
            File::open(path).map_err(Error::from).and_then(|file| Self::parse(file, options));
        list.map_err(|error| reading(path, error))
    }

    pub(crate) fn parse<'a>(input: impl Read + 'a, options: &EdgeListOptions) -> Result<Self> {
        let (mut start, mut input) = peek(input)?;
        if start.starts_with(GZIP_MAGIC) {
            (start, input) = peek(Gzip(MultiGzDecoder::new(input)))?;
        }
        let mut edges = Edges::new(options);
        let reading = if start.starts_with(npy::MAGIC) {
            npy::read(input, &start, options, &mut edges)?
        } else {
            text::read(input, options, &mut edges)?
        };
        let reverses = edges.add_reverses()?;
        let (nodes, sources, destinations) = edges.into_parts();
        Ok(Self { nodes, sources, destinations, reverses, reading })
    }

    /// The number of nodes: as the options or the file state it, or else the largest id plus 1.
    pub fn num_nodes(&self) -> usize {
        self.nodes
    }

    /// The source of each edge. The file's edges come first, in its order, and then the reverses.
    pub fn sources(&self) -> &[i64] {
        &self.sources
    }

    /// The destination of each edge, in the order of [`sources`](Self::sources).
    pub fn destinations(&self) -> &[i64] {
        &self.destinations
    }

    /// How many of the edges were added, as the reverses of undirected ones.
    pub fn num_reverses(&self) -> usize {
        self.reverses
    }

    /// Says, for people, what the file was taken to be.
    pub fn description(&self) -> &str {
        &self.reading
    }

    /// The graph of these edges, in which an edge's id is its position in this list.
    pub fn to_graph(&self) -> Result<Graph> {
        Graph::from_edges(self.nodes, &self.sources, &self.destinations)
    }
}

impl Graph {
    /// Reads an [`EdgeList`] with no option but the number of nodes. Without that, the graph ends at
    /// its largest id.
    ///
    /// ```no_run
    /// let graph = tensorduct::graph::Graph::load("edges.csv", None)?;
    /// # Ok::<(), tensorduct::Error>(())
    /// ```
    pub fn load(path: impl AsRef<Path>, nodes: Option<usize>) -> Result<Self> {
        let path = path.as_ref();
        let list = EdgeList::read(path, &EdgeListOptions { nodes, ..EdgeListOptions::new() })?;
        list.to_graph().map_err(|error| reading(path, error))
    }
}

impl std::fmt::Debug for EdgeList {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "EdgeList({} nodes, {} edges)", self.nodes, self.sources.len())
    }
}

fn reading(path: &Path, error: Error) -> Error {
    error.context(format!("cannot read the edge list {path:?}")).without_secrets()
}

/// The first bytes of `input`, and a reader that still gives all of it.
fn peek<'a>(mut input: impl Read + 'a) -> Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut start = Vec::new();
    input.by_ref().take(npy::PREFIX_BYTES as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(io::Cursor::new(start).chain(input))))
}

/// Says of a decompressor's errors whose they are.
struct Gzip<R>(R);

impl<R: Read> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.raw_os_error() {
            Some(_) => error,
            None => {
                let doing = "its gzip data is damaged or cut short";
                io::Error::other(Error::caused(ErrorKind::InvalidInput, doing, error))
            }
        })
    }
}
