"""Collections whose tables are spread over the ranks.

    route      each rank checks its features, and makes lanes for the ranks that hold their rows
    send ids   sizes, then lanes (see messages.py)
    look_up    each rank pools the lanes that it was sent, and sends the answers back
    finish     each rank makes its batch's output from the answers

`forward` does all four. The pipeline starts the first three early.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from serrate.distributed import ranks
from serrate.distributed.exchange import RowTransfer, SharedError
from serrate.distributed.lanes import Lane, Read, answer, as_table, blocks_of, request_for
from serrate.distributed.messages import Ids, Outbox, Sizes
from serrate.distributed.placement import Placement
from serrate.distributed.relay import Answer, relay, relay_rank
from serrate.distributed.replicas import Replicas
from serrate.distributed.routing import Route, route
from serrate.distributed.shards import Shard
from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.embedding.collections import Collection, expand_rows
from serrate.errors import SerrateError
from serrate.kernels.faults import outside_table
from serrate.kernels.request import Request
from serrate.sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor, maybe_td_to_kjt
from serrate.sparse.keyed import position_of


class Lookup(NamedTuple):
    outbox: Outbox
    answers: RowTransfer | None
    shapes: list[tuple[int, int, int]]  # of the answers: the output, the bags and the width
    copies: list[Tensor]  # the blocks of the outputs whose tables every rank holds


class ShardedCollection(Collection):
    """What `shard` adds to a collection. Every rank must call it, and in the same order."""

    replicas: Replicas

    def connect(
        self, number: int, replicas: Replicas, dtype: torch.dtype, several_hosts: bool
    ) -> None:
        self.number, self.replicas, self._dtype = number, replicas, dtype
        placements = [cast(Shard, table).placement for table in self.tables()]
        self._pooled = isinstance(self, EmbeddingBagCollection)
        self._placements = [placements[table] for table in self.wiring.tables]  # one an output
        self._relays = [
            several_hosts and self._pooled and p.kind == "table_row_wise" and not p.table.dynamic
            for p in self._placements
        ]
        self._copied = [index for index, p in enumerate(self._placements) if p.replicated]
        # For each rank, the outputs that it holds a shard for, with the shard's number and width.
        self.held: list[list[tuple[int, int, int]]] = [[] for _ in range(ranks.world_size())]
        for index, placement in enumerate(self._placements):
            for part, rank in enumerate(() if placement.replicated else placement.ranks):
                self.held[rank].append((index, part, placement.region(rank).size[1]))
        wide = any(p.table.dynamic or p.table.rows >= 2**31 for p in placements)
        self._rank, self._id_words = ranks.rank(), 1 + wide

    def forward(self, features: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._forward)(features)
        return self._forward(features)

    def _forward(self, features: Any) -> Any:
        outbox = self.route(features)
        _, (ids,) = Sizes(self.replicas.notes, [outbox]).send_ids()
        if ids is None:
            messages = ranks.gather(outbox.error and str(outbox.error))
            rank = next(rank for rank, message in enumerate(messages) if message is not None)
            raise SharedError(f"{messages[rank]} (Found on rank {rank}.)") from outbox.error
        return self.finish(self.look_up(ids))

    def route(self, features: Any) -> Outbox:
        """An error is kept in the outbox, for the other ranks must hear of it first."""
        outbox = Outbox(self.number, len(self.held[self._rank]), self._id_words)
        try:
            for index, bags in enumerate(self._read(features, outbox)):
                placement, mean = self._placements[index], self._mean(index)
                if placement.replicated:
                    outbox.routes.append(Route([], bags, mean))
                else:
                    outbox.routes.append(route(placement, bags, mean, self._relays[index]))
            routes = outbox.routes
            outbox.pack([[routes[i].lanes[part] for i, part, _ in held] for held in self.held])
        except Exception as error:
            outbox.error = error
        return outbox

    def prefetch(self, features: Any) -> None:
        """Only ids that have arrived say which of this rank's rows are needed."""
        if isinstance(features, Ids) and any(table.cache for table in self.tables()):
            from serrate.embedding.growing import prefetch

            prefetch(self._shards()[0], self._request(features))

    def look_up(self, ids: Ids) -> Lookup:
        outbox, shapes, transfer = ids.outbox, [], None
        if any(self.held):
            flat = answer(self._shards()[0], self._request(ids))
            answers = [
                Answer(asker, lane.bags * width, self._placements[index].ranks * lane.relayed)
                for asker, lanes in enumerate(ids.wait())
                for lane, (index, _, width) in zip(lanes, self.held[self._rank], strict=True)
            ]
            if any(self._relays):
                flat, answers = relay(flat, answers, self._dtype)
            sending, receiving = [0] * len(self.held), [0] * len(self.held)
            for asker, size, _ in answers:
                sending[asker] += size
            for rank, held in enumerate(self.held):
                for index, part, width in held:
                    lane, holders = outbox.routes[index].lanes[part], self._placements[index].ranks
                    if not lane.relayed or rank == relay_rank(holders, self._rank):
                        shapes.append((index, lane.bags, width))
                        receiving[rank] += lane.bags * width
            # A shard's gradient is the mean over ranks, as every other gradient is.
            transfer = RowTransfer(flat, sending, receiving, self._dtype, 1 / len(self.held))
        tables = self.tables()
        copies = {index: tables[self.wiring.tables[index]] for index in self._copied}
        return Lookup(outbox, transfer, shapes, self._gather(copies, outbox.routes))

    def finish(self, lookup: Lookup) -> Any:
        routes, parts = lookup.outbox.routes, [list[Tensor]() for _ in self._placements]
        if lookup.answers is not None:
            flat = self._watched(lookup.answers.wait())
            pieces = flat.split_with_sizes([bags * width for _, bags, width in lookup.shapes])
            for (index, bags, width), piece in zip(lookup.shapes, pieces, strict=True):
                parts[index].append(piece.view(bags, width))
        blocks = {i: _join(self._placements[i], part) for i, part in enumerate(parts) if part}
        fetched = {i: as_table(block) for i, block in blocks.items() if routes[i].gather}
        blocks.update(zip(fetched, self._gather(fetched, routes), strict=True))
        blocks.update(zip(self._copied, lookup.copies, strict=True))
        if (skipped := lookup.outbox.skipped) is not None:
            self._skipped = skipped if self._skipped is None else self._skipped + skipped
        outputs = [
            blocks[index] if divisor is None else blocks[index] / divisor
            for index, (*_, divisor) in enumerate(routes)
        ]
        return self._output(outputs, lookup.outbox.features)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not all(isinstance(table, Shard) for table in self.tables()):
            raise SerrateError(
                "a sharded model cannot be quantized. Save it with save_state, load that into a"
                " plain model, and quantize that."
            )

    def _output(self, blocks: list[Tensor], features: KeyedJaggedTensor) -> Any:
        raise NotImplementedError

    def _prepare(self, features: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, Tensor | None]:
        """The features to look up, and their ids' weights."""
        raise NotImplementedError

    def _mean(self, index: int) -> bool:
        return self.wiring.means[self.wiring.tables[index]]

    def _read(self, given: Any, outbox: Outbox) -> list[Lane]:
        """Each output's bags, checked, with -1 for an id that is to be skipped."""
        features, weights = self._prepare(maybe_td_to_kjt(given, self._keys).validate())
        values, device = features.values(), self.device
        if values.dim() != 1 or values.is_floating_point() or values.device != device:
            raise SerrateError(
                f"ids must be one flat tensor of integers on {device}, but are {values.dtype} of"
                f" shape {tuple(values.shape)} on {values.device}. Convert them with .to()."
            )
        outbox.features, counts = features, features.length_per_key()
        keys = [position_of(feature, features.keys()) for feature in self.wiring.features]
        ids = values.long().split_with_sizes(counts)
        lengths = features.lengths().split_with_sizes(features.stride_per_key())
        scales = [None] * len(ids) if weights is None else weights.float().split_with_sizes(counts)
        # All that the host must know comes from the device in one read.
        zero = values.new_zeros((), dtype=torch.int64)
        facts = [
            fact
            for key in keys
            for fact in ((*ids[key].aminmax(), lengths[key].max()) if counts[key] else [zero] * 3)
        ]
        lanes = []
        for index, (key, (least, most, longest)) in enumerate(
            zip(keys, torch.stack([zero, *facts])[1:].view(-1, 3).tolist(), strict=True)
        ):
            table, own = self._placements[index].table, ids[key]
            if not table.dynamic and (least < 0 or most >= table.rows):
                outside = (own < 0) | (own >= table.rows)
                if self.out_of_range == "raise":
                    found = int(own[outside][0])
                    raise outside_table(self.wiring.features[index], found, table.name, table.rows)
                own = own.masked_fill(outside, -1)
                outbox.skipped = outside.sum() + (0 if outbox.skipped is None else outbox.skipped)
            single = not self._pooled or (longest <= 1 and counts[key] == len(lengths[key]))
            lanes.append(Lane(own, None if single else lengths[key], scales[key]))
        return lanes

    def _shards(self) -> tuple[list[Any], dict[int, int]]:
        """The tables that are not copied, and their places in that list.

        Those of which this rank holds nothing are among them, so that all ranks get gradients.
        """
        tables = cast(list[Shard], self.tables())
        indices = [index for index, table in enumerate(tables) if not table.placement.replicated]
        return [tables[i] for i in indices], {index: place for place, index in enumerate(indices)}

    def _request(self, ids: Ids) -> Request:
        """Ids run feature by feature, as in one process; answers run rank by rank."""
        if ids.request is None:
            (shards, places), by_rank, reads = self._shards(), ids.wait(), []
            held = self.held[self._rank]
            for number, (index, _, _) in enumerate(held):
                placement = self._placements[index]
                whole_bags = placement.cut != "rows" or placement.table.dynamic
                place, mean = places[self.wiring.tables[index]], whole_bags and self._mean(index)
                reads += [Read(place, mean, lanes[number]) for lanes in by_rank]
            world = len(by_rank)
            order = [n * world + asker for asker in range(world) for n in range(len(held))]
            ids.request = request_for(shards, reads, self.device, order)
        return ids.request

    def _gather(self, tables: dict[int, Any], routes: Sequence[Route]) -> list[Tensor]:
        """Pool some outputs here, each from the table given for it."""
        if not tables:
            return []
        distinct = list(dict.fromkeys(tables.values()))
        reads = [
            Read(distinct.index(table), routes[index].mean, cast(Lane, routes[index].gather))
            for index, table in tables.items()
        ]
        request = request_for(distinct, reads, self.device)
        return blocks_of(self._watched(answer(distinct, request)), request.layout)

    def _watched(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            tensor.register_hook(self.replicas.before_exchange)
        return tensor


class ShardedEmbeddingBagCollection(ShardedCollection, EmbeddingBagCollection):
    def embedding_bag_configs(self) -> list[Any]:
        return [cast(Shard, table).whole for table in self.tables()]

    def _prepare(self, features: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, Tensor | None]:
        if len(set(features.stride_per_key())) > 1:
            features.inverse_indices()  # Missing, they would fail later, and on this rank alone.
        return features, features.weights() if self._is_weighted else None

    def _output(self, blocks: list[Tensor], features: KeyedJaggedTensor) -> KeyedTensor:
        pooled = torch.zeros(features.stride(), 0, device=features.device())
        pooled = expand_rows(blocks, self.wiring.features, features) if blocks else pooled
        return KeyedTensor(list(self.wiring.names), list(self.wiring.output_widths), pooled)


class ShardedEmbeddingCollection(ShardedCollection, EmbeddingCollection):
    def embedding_configs(self) -> list[Any]:
        return [cast(Shard, table).whole for table in self.tables()]

    def _prepare(self, features: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, Tensor | None]:
        return features.expanded(), None

    def _output(self, blocks: list[Tensor], features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        inputs = features.to_dict()
        return {
            name: JaggedTensor(
                rows, inputs[key].values() if self._need_indices else None, inputs[key].lengths()
            )
            for name, key, rows in zip(self.wiring.names, self.wiring.features, blocks, strict=True)
        }


@cache
def sharded_class(plain: type[Collection]) -> type[ShardedCollection]:
    """A user's subclass keeps its methods, and its `super()` becomes the sharded collection."""
    pooled = issubclass(plain, EmbeddingBagCollection)
    ours = ShardedEmbeddingBagCollection if pooled else ShardedEmbeddingCollection
    return ours if issubclass(ours, plain) else type(f"Sharded{plain.__name__}", (plain, ours), {})


def _join(placement: Placement, parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if placement.cut == "columns":
        return torch.cat(parts, 1)
    # Each row shard of a dynamic table answers every bag, from the rows that it has.
    return torch.stack(parts).sum(0) if placement.table.dynamic else torch.cat(parts)
