"""Each method under the name that `gcl.NAME()`, model files and the command line use."""

from jaxgcl.methods.base import Method
from jaxgcl.methods.graph_level.adgcl import ADGCL
from jaxgcl.methods.graph_level.graphcl import GraphCL
from jaxgcl.methods.graph_level.infograph import InfoGraph
from jaxgcl.methods.hop.method import Hop
from jaxgcl.methods.link_level.lightgcn import LightGCN
from jaxgcl.methods.link_level.links import Links
from jaxgcl.methods.link_level.simgcl import SimGCL
from jaxgcl.methods.node_level.asp import ASP
from jaxgcl.methods.node_level.bgrl import BGRL
from jaxgcl.methods.node_level.cca_ssg import CCASSG
from jaxgcl.methods.node_level.dgi import DGI
from jaxgcl.methods.node_level.gca import GCA, GRACE
from jaxgcl.methods.node_level.graphmae import GraphMAE
from jaxgcl.methods.node_level.mvgrl import MVGRL
from jaxgcl.settings import match_name

hop = Hop
gca = GCA
grace = GRACE
asp = ASP
dgi = DGI
mvgrl = MVGRL
bgrl = BGRL
cca_ssg = CCASSG
graphmae = GraphMAE
graphcl = GraphCL
infograph = InfoGraph
adgcl = ADGCL
links = Links
lightgcn = LightGCN
simgcl = SimGCL

BY_NAME: dict[str, type[Method]] = {
    name: method_class
    for name, method_class in dict(globals()).items()
    if name.islower() and type(method_class) is type
}


def named(name: str) -> type[Method]:
    """Look up a method, whatever the letter case, and with `-` or `_`."""
    if (match := match_name(name, BY_NAME)) is None:
        raise ValueError(f"There is no method {name!r}. The methods are {', '.join(BY_NAME)}.")
    return BY_NAME[match]


def name_of(method: Method) -> str | None:
    """Return a built-in method's name, or None for any other."""
    return next(
        (name for name, method_class in BY_NAME.items() if type(method) is method_class), None
    )
