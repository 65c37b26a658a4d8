"""`state.json`, which says where each piece of each tensor lies, and reading regions by it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from serrate.checkpoint.files import DTYPES, Piece, check_file, mismatched, read_block
from serrate.distributed.tables.regions import Region
from serrate.errors import SerrateError
from serrate.storage import checksum_of, read_record, write_record

VERSION = 1
INDEX = "state.json"

_DTYPES = {code: getattr(torch, name) for name, code in DTYPES.items()}


def write_index(folder: Path, parts: Sequence[Mapping[str, Any]], optimizers: list[Any]) -> None:
    """Join what each rank wrote, once its file can be seen from here."""
    contents: dict[str, Any] = {"files": {}, "tensors": {}, "values": {}, "optimizers": optimizers}
    for part in parts:
        contents["files"] |= part["files"]
        contents["values"] = part["values"] | contents["values"]
        for name, tensor in part["tensors"].items():
            merged = contents["tensors"].setdefault(name, tensor | {"pieces": []})
            merged["pieces"] += tensor["pieces"]
    for name, check in contents["files"].items():
        check_file(folder / name, *check)
    record = {"checksum": checksum_of(contents), "contents": contents}
    write_record(folder / INDEX, "state", VERSION, record)


class Index:
    """Of a saved folder, whose files are all there and of the right size."""

    def __init__(self, folder: Path) -> None:
        if not (folder / INDEX).is_file():
            raise SerrateError(f"{folder} holds no saved state: it has no {INDEX}. Check the path.")
        record = read_record(folder / INDEX, "state", VERSION)
        contents = record.get("contents")
        if not contents or record.get("checksum") != checksum_of(contents):
            raise mismatched(folder / INDEX)
        for name, check in contents["files"].items():
            check_file(folder / Path(name).name, *check)
        self.folder = folder
        self.tensors: dict[str, Any] = contents["tensors"]
        self.values: dict[str, Any] = contents["values"]
        self.optimizers: list[list[dict[str, Any]]] = contents["optimizers"]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensors[name]["shape"])

    def dtype(self, name: str) -> torch.dtype:
        dtype: torch.dtype = _DTYPES[self.tensors[name]["dtype"]]
        return dtype

    def fill(self, name: str, tensor: Tensor, region: Region) -> Tensor:
        """Copy what was saved of `region` into a tensor of that region's size."""
        for part, block in self._blocks(name, region):
            tensor[part.index_in(region)] = block
        return tensor

    def verify(self, regions: Mapping[str, Region] | None = None) -> None:
        """Read these regions, or all that was saved, and raise if any of it is damaged."""
        if regions is None:
            regions = {name: Region.whole(self.shape(name)) for name in self.tensors}
        for name, region in regions.items():
            for _ in self._blocks(name, region):
                pass

    def _blocks(self, name: str, wanted: Region) -> Iterator[tuple[Region, Tensor]]:
        for piece in (Piece(**each) for each in self.tensors[name]["pieces"]):
            held = Region(tuple(piece.start), tuple(piece.size))
            for number, region in enumerate(held.split_rows(piece.block_rows)):
                if not (overlap := region & wanted).empty:
                    block = torch.empty(region.size, dtype=self.dtype(name), device="cpu")
                    read_block(self.folder, piece, number, block)
                    yield overlap, block[overlap.index_in(region)]
