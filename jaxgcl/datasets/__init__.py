"""Public graphs by name, generated graphs, and the TU format."""

import zipfile

from jaxgcl.datasets import readers, tu
from jaxgcl.datasets.dataset import Dataset
from jaxgcl.datasets.synthetic import planted
from jaxgcl.datasets.tu import read_tu
from jaxgcl.settings import match_name

_READERS = {
    "cora": (readers.planetoid, "cora"),
    "citeseer": (readers.planetoid, "citeseer"),
    "pubmed": (readers.planetoid, "pubmed"),
    "texas": (readers.geom_gcn, "texas"),
    "cornell": (readers.geom_gcn, "cornell"),
    "wisconsin": (readers.geom_gcn, "wisconsin"),
    "actor": (readers.geom_gcn, "film"),
    "amazon-photo": (readers.gnn_benchmark, "amazon_electronics_photo"),
    "amazon-computers": (readers.gnn_benchmark, "amazon_electronics_computers"),
    "coauthor-cs": (readers.gnn_benchmark, "ms_academic_cs"),
    "coauthor-physics": (readers.gnn_benchmark, "ms_academic_phy"),
    "wiki-cs": (readers.wiki_cs, "data.json"),
    "chameleon-filtered": (readers.heterophilous, "chameleon_filtered"),
    "minesweeper": (readers.heterophilous, "minesweeper"),
}
NAMES = tuple(_READERS)
_COLLECTIONS = {
    "mutag": "MUTAG",
    "proteins": "PROTEINS_full",
    "nci1": "NCI1",
    "imdb-binary": "IMDB-BINARY",
}
COLLECTIONS = tuple(_COLLECTIONS)
_READERS |= {name: (tu.named, folder) for name, folder in _COLLECTIONS.items()}


def load(name: str, *, directed: bool = False) -> Dataset:
    """Load a graph in `NAMES`, or a union of graphs in `COLLECTIONS`.

    It comes from the folder `JAXGCL_DATA`, or else by a verified, cached download.
    With `directed`, edges keep the direction in which the files list them.
    """
    if (known := match_name(name, _READERS)) is None:
        raise ValueError(f"There is no data set {name!r}. The names are {', '.join(_READERS)}.")
    reader, upstream = _READERS[known]
    try:
        return reader(upstream, directed)
    except (zipfile.BadZipFile, EOFError, KeyError) as error:
        raise ValueError(
            f"A file of {name} ({upstream}) in JAXGCL_DATA is damaged: {error}. Replace it."
        ) from None


__all__ = ["COLLECTIONS", "NAMES", "Dataset", "load", "planted", "read_tu"]
