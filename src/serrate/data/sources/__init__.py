"""From files and frames to chunks of Arrow columns.

`paths` finds the files, `formats` opens each with its reader, `parts` makes one table of them,
and `source` reads their columns.
"""

from serrate.data.sources.digests import fingerprint
from serrate.data.sources.formats import align_headerless, open_sources
from serrate.data.sources.parts import allow_absent, unite
from serrate.data.sources.paths import expand, natural_order
from serrate.data.sources.source import Source, find_jobs, parse_all

__all__ = [
    "Source",
    "align_headerless",
    "allow_absent",
    "expand",
    "find_jobs",
    "fingerprint",
    "natural_order",
    "open_sources",
    "parse_all",
    "unite",
]
