"""Any module as a graph of standard operators that takes any batch size."""

from typing import TYPE_CHECKING

from serrate.lazy import lazy_getattr

if TYPE_CHECKING:
    from serrate.export.containers import graph_inputs
    from serrate.export.examples import dynamic_shapes
    from serrate.export.module import export_module

__all__ = ["dynamic_shapes", "export_module", "graph_inputs"]
__getattr__ = lazy_getattr(
    __name__,
    {"containers": ["graph_inputs"], "examples": ["dynamic_shapes"], "module": ["export_module"]},
)
