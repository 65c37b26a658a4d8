"""Collections whose tables are spread over the ranks.

    route      each rank checks its features, and makes lanes for the ranks that hold their rows
    send ids   sizes, then lanes (see messages.py)
    look_up    each rank pools the lanes that it was sent, and sends the answers back
    finish     each rank makes its batch's output from the answers

`forward` does all four. The pipeline starts the first three early.
"""

from functools import cache
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from serrate.distributed import ranks
from serrate.distributed.comm.collectives import RowTransfer, SharedError
from serrate.distributed.tables.bucketize import Output, Route, extremes, route
from serrate.distributed.tables.data_parallel import Replicas
from serrate.distributed.tables.host_reduce import Answer, relay, relay_rank
from serrate.distributed.tables.input_dist import Ids, Outbox, Sizes
from serrate.distributed.tables.lookup import Lane, Read, answer, request_for
from serrate.distributed.tables.output_dist import Answers, Block, one_by_one, side_by_side
from serrate.distributed.tables.output_dist_cpu import join
from serrate.distributed.tables.shards import Shard
from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.embedding.collections import Collection, expand_rows
from serrate.errors import SerrateError
from serrate.kernels.faults import outside_table
from serrate.kernels.request import Request
from serrate.sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor, maybe_td_to_kjt
from serrate.sparse.keyed import position_of


class Holding(NamedTuple):
    """A rank's shard for one output: which of the table's parts it is, and its columns."""

    output: int
    part: int
    column: int
    width: int


class Lookup(NamedTuple):
    outbox: Outbox
    coming: tuple[RowTransfer, list[Block]] | None
    copied: list[Answers]  # from the tables that every rank holds

    def answers(self) -> list[Answers]:
        coming = self.coming
        return [(coming[0].wait(), coming[1]), *self.copied] if coming else self.copied


class ShardedCollection(Collection):
    """What `shard` adds to a collection. Every rank must call it, and in the same order."""

    replicas: Replicas

    def connect(
        self, number: int, replicas: Replicas, dtype: torch.dtype, several_hosts: bool
    ) -> None:
        self.number, self.replicas, self._dtype = number, replicas, dtype
        self._pooled = isinstance(self, EmbeddingBagCollection)
        placements = [cast(Shard, table).placement for table in self.tables()]
        self._outputs: list[Output] = []
        self._held: list[list[Holding]] = [[] for _ in range(ranks.world_size())]
        for index, table in enumerate(self.wiring.tables):
            placement = placements[table]
            relays = several_hosts and self._pooled and placement.kind == "table_row_wise"
            self._outputs.append(Output(placement, self.wiring.means[table], relays, several_hosts))
            for part, rank in enumerate(() if placement.replicated else placement.ranks):
                (_, column), (_, width) = placement.region(rank)
                self._held[rank].append(Holding(index, part, column, width))
        self._places: tuple[dict[int, int], ...] = {}, {}  # as `_tables` gives them
        for table, placement in enumerate(placements):
            places = self._places[placement.replicated]
            places[table] = len(places)
        self._dynamic = any(placement.table.dynamic for placement in placements)
        wide = self._dynamic or any(placement.table.rows >= 2**31 for placement in placements)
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
        outbox = Outbox(self.number, len(self._held[self._rank]), self._id_words)
        try:
            outbox.routes = routes = route(self._outputs, self._read(features, outbox))
            outbox.pack([[routes[h.output].lanes[h.part] for h in held] for held in self._held])
        except Exception as error:
            outbox.error = error
        return outbox

    def prefetch(self, features: Any) -> None:
        """Only ids that have arrived say which of this rank's rows are needed."""
        if isinstance(features, Ids) and any(table.cache for table in self.tables()):
            from serrate.embedding.remapping import prefetch

            prefetch(self._tables(copied=False)[0], self._request(features))

    def look_up(self, ids: Ids) -> Lookup:
        coming = self._answer(ids) if any(self._held) else None
        return Lookup(ids.outbox, coming, self._look_up_copies(ids.outbox.routes))

    def pick_up(self, ids: Ids, lookup: Lookup | None, matches: bool) -> Any:
        """Finish work that was started early; or give None, unless it `matches` on every rank."""
        topic = f"a lookup in collection {self.number} that was started early"
        misses = self.replicas.notes.send(topic, not matches)
        # The vote travels beside the rows, unless a lookup in vain would change an id map.
        if lookup is None and not (self._dynamic and misses.total()):
            lookup = self.look_up(ids)
        return None if lookup is None or misses.total() else self.finish(lookup)

    def finish(self, lookup: Lookup) -> Any:
        outbox, coming, copied = lookup
        for flat in [flat for flat, _ in copied] + ([coming[0].sent] if coming else []):
            if flat.requires_grad:
                flat.register_hook(self.replicas.notice)
        if (skipped := outbox.skipped) is not None:
            self._skipped = skipped if self._skipped is None else self._skipped + skipped
        return self._output(lookup)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if not all(isinstance(table, Shard) for table in self.tables()):
            raise SerrateError(
                "a sharded model cannot be quantized. Save it with save_state, load that into a"
                " plain model, and quantize that."
            )

    def _output(self, lookup: Lookup) -> Any:
        raise NotImplementedError

    def _prepare(self, features: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, Tensor | None]:
        """The features to look up, and their ids' weights."""
        raise NotImplementedError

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
        ids = (values := values.long()).split_with_sizes(counts)
        strides = features.stride_per_key()
        lengths = features.lengths().split_with_sizes(strides)
        scales = [None] * len(ids) if weights is None else weights.float().split_with_sizes(counts)
        spans, sizes = extremes((values, counts), (features.lengths(), strides))
        lanes = []
        for index, key in enumerate(keys):
            table, own, (least, most) = self._outputs[index].placement.table, ids[key], spans[key]
            if not table.dynamic and (least < 0 or most >= table.rows):
                outside = (own < 0) | (own >= table.rows)
                if self.out_of_range == "raise":
                    found = int(own[outside][0])
                    raise outside_table(self.wiring.features[index], found, table.name, table.rows)
                own = own.masked_fill(outside, -1)
                outbox.skipped = outside.sum() + (0 if outbox.skipped is None else outbox.skipped)
            single = not self._pooled or (sizes[key][1] <= 1 and counts[key] == strides[key])
            lanes.append(Lane(own, None if single else lengths[key], scales[key]))
        return lanes

    def _tables(self, copied: bool) -> tuple[list[Shard], dict[int, int]]:
        """The tables that every rank holds, or the others; and their places in that list.

        Those of which this rank holds nothing are among them, so that all ranks get gradients.
        """
        tables, places = cast(list[Shard], self.tables()), self._places[copied]
        return [tables[index] for index in places], places

    def _request(self, ids: Ids) -> Request:
        """Ids run feature by feature, as in one process; answers run rank by rank."""
        if ids.request is None:
            (shards, places), held, end = self._tables(copied=False), self._held[self._rank], 0
            reads: list[list[Read]] = [[] for _ in held]
            for lanes in ids.wait():
                for of_output, lane, (index, *_, width) in zip(reads, lanes, held, strict=True):
                    placement, mean, *_ = self._outputs[index]
                    whole_bags = placement.cut != "rows" or placement.table.dynamic
                    table = places[self.wiring.tables[index]]
                    of_output.append(Read(table, mean and whole_bags, lane, end, width))
                    end += lane.bags * width
            ids.request = request_for(shards, list(chain(*reads)), (end,), self.device)
        return ids.request

    def _answer(self, ids: Ids) -> tuple[RowTransfer, list[Block]]:
        """Send this rank's answers, and say what is coming from all ranks."""
        flat, outputs = answer(self._tables(copied=False)[0], self._request(ids)), self._outputs
        answers = [
            Answer(asker, lane.bags * h.width, outputs[h.output].placement.ranks * lane.relayed)
            for asker, lanes in enumerate(ids.wait())
            for lane, h in zip(lanes, self._held[self._rank], strict=True)
        ]
        if any(output.relay for output in outputs):
            flat, answers = relay(flat, answers, self._dtype)
        world = len(self._held)
        sending, receiving, blocks = [0] * world, [0] * world, []
        for asker, size, _ in answers:
            sending[asker] += size
        for rank, held in enumerate(self._held):
            for index, part, column, width in held:
                lane, holders = ids.outbox.routes[index].lanes[part], outputs[index].placement.ranks
                if not lane.relayed or rank == relay_rank(holders, self._rank):
                    blocks.append(Block(index, column, lane.bags, width))
                    receiving[rank] += lane.bags * width
        # A shard's gradient is the mean over ranks, as every other gradient is.
        return RowTransfer(flat, sending, receiving, self._dtype, 1 / world, self._meet), blocks

    def _look_up_copies(self, routes: list[Route]) -> list[Answers]:
        (tables, places), reads, blocks, end = self._tables(copied=True), [], [], 0
        if not tables:
            return []
        for index, table in enumerate(self.wiring.tables):
            if table in places:
                lane, width = routes[index].lanes[0], self.wiring.widths[table]
                reads.append(Read(places[table], self._outputs[index].mean, lane, end, width))
                blocks.append(Block(index, 0, lane.bags, width))
                end += lane.bags * width
        return [(answer(tables, request_for(tables, reads, (end,), self.device)), blocks)]

    def _meet(self) -> None:
        """A rank whose loss does not depend on this lookup would never join the exchange."""
        self.replicas.notes.send(f"the gradient of collection {self.number}").wait()


class ShardedEmbeddingBagCollection(ShardedCollection, EmbeddingBagCollection):
    def embedding_bag_configs(self) -> list[Any]:
        return [cast(Shard, table).whole for table in self.tables()]

    def _prepare(self, features: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, Tensor | None]:
        if len(set(features.stride_per_key())) > 1:
            features.inverse_indices()  # Missing, they would fail later, and on this rank alone.
        return features, features.weights() if self._is_weighted else None

    def _output(self, lookup: Lookup) -> KeyedTensor:
        outbox, coming, copied = lookup
        features, routes, widths = outbox.features, outbox.routes, self.wiring.output_widths
        as_they_are = all(route.gather is None and route.divisor is None for route in routes)
        if not routes:
            pooled = torch.zeros(features.stride(), 0, device=features.device())
        elif features.inverse_indices_or_none():
            blocks = one_by_one(lookup.answers(), routes, widths)
            pooled = expand_rows(blocks, self.wiring.features, features)
        elif coming and as_they_are and coming[0].sent.is_cpu and self._dtype == torch.float32:
            pooled = join(coming, copied, widths, features.stride())
        else:
            pooled = side_by_side(lookup.answers(), routes, widths, features.stride())
        return KeyedTensor(list(self.wiring.names), list(self.wiring.output_widths), pooled)


class ShardedEmbeddingCollection(ShardedCollection, EmbeddingCollection):
    def embedding_configs(self) -> list[Any]:
        return [cast(Shard, table).whole for table in self.tables()]

    def _prepare(self, features: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, Tensor | None]:
        return features.expanded(), None

    def _output(self, lookup: Lookup) -> dict[str, JaggedTensor]:
        outbox, answers = lookup.outbox, lookup.answers()
        inputs = outbox.features.to_dict(compute_offsets=False)
        blocks = one_by_one(answers, outbox.routes, self.wiring.output_widths) if answers else []
        return {
            name: JaggedTensor(
                rows, inputs[key].values() if self._need_indices else None, inputs[key].lengths()
            )
            for name, key, rows in zip(self.wiring.names, self.wiring.features, blocks, strict=True)
        }


@cache
def sharded_class(plain: type) -> type[ShardedCollection]:
    """A user's subclass keeps its methods, and its `super()` becomes the sharded collection."""
    pooled = issubclass(plain, EmbeddingBagCollection)
    ours = ShardedEmbeddingBagCollection if pooled else ShardedEmbeddingCollection
    return ours if issubclass(ours, plain) else type(f"Sharded{plain.__name__}", (plain, ours), {})
