"""The methods, one per file, by the names that files and the command line use."""

from jaxgcl.methods.base import Method
from jaxgcl.methods.graph_level.adgcl import ADGCL
from jaxgcl.methods.graph_level.base import WholeGraphs
from jaxgcl.methods.graph_level.graphcl import GraphCL
from jaxgcl.methods.graph_level.infograph import InfoGraph
from jaxgcl.methods.hop.method import Hop
from jaxgcl.methods.link_level.base import LinkMethod
from jaxgcl.methods.link_level.lightgcn import LightGCN
from jaxgcl.methods.link_level.links import Links
from jaxgcl.methods.link_level.simgcl import SimGCL
from jaxgcl.methods.node_level.asp import ASP
from jaxgcl.methods.node_level.bgrl import BGRL
from jaxgcl.methods.node_level.cca_ssg import CCASSG
from jaxgcl.methods.node_level.dgi import DGI
from jaxgcl.methods.node_level.gca import GCA, GRACE
from jaxgcl.methods.node_level.graphmae import GraphMAE
from jaxgcl.methods.node_level.message_passing import MessagePassing, corrupt
from jaxgcl.methods.node_level.mvgrl import MVGRL
from jaxgcl.methods.registry import BY_NAME, name_of, named

DEFAULT = Hop

__all__ = [
    "ADGCL",
    "ASP",
    "BGRL",
    "BY_NAME",
    "CCASSG",
    "DEFAULT",
    "DGI",
    "GCA",
    "GRACE",
    "MVGRL",
    "GraphCL",
    "GraphMAE",
    "Hop",
    "InfoGraph",
    "LightGCN",
    "LinkMethod",
    "Links",
    "MessagePassing",
    "Method",
    "SimGCL",
    "WholeGraphs",
    "corrupt",
    "name_of",
    "named",
]
