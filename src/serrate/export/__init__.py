"""Any module as a graph of standard operators that takes any batch size."""

from serrate.export.containers import graph_inputs
from serrate.export.examples import dynamic_shapes
from serrate.export.module import export_module

__all__ = ["dynamic_shapes", "export_module", "graph_inputs"]
