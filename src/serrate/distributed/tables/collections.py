"""The lookup of a collection whose tables are spread over the ranks.

    route         each rank checks its features, and makes buckets for the ranks with their rows
    input dist    splits, then ids (see input_dist.py)
    look_up       each rank pools the buckets that it was sent, and starts the output distribution
    finish        each rank makes its batch's output from the answers

`forward` does all four. The pipeline starts the first three early.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple, cast

import torch

from serrate.distributed import ranks
from serrate.distributed.comm.collectives import RowAllToAll
from serrate.distributed.comm.control import SharedError
from serrate.distributed.tables.bucketize import Bucketizer, Route, ShardedFeature, extremes
from serrate.distributed.tables.data_parallel import Replicas
from serrate.distributed.tables.host_reduce import Answer, reduce_within_host, reducing_rank
from serrate.distributed.tables.input_dist import IdsAllToAll, LookupContext, SplitsAllToAll
from serrate.distributed.tables.lookup import Bags, Read, answer, request_for
from serrate.distributed.tables.output_dist import Answers, Block, one_by_one, side_by_side
from serrate.distributed.tables.output_dist_cpu import copy_into_columns
from serrate.distributed.tables.shards import Shard
from serrate.embedding import EmbeddingBagCollection
from serrate.embedding.collections import Collection, expand_rows
from serrate.embedding.configs import TableConfig
from serrate.errors import SerrateError
from serrate.kernels.faults import outside_table
from serrate.kernels.request import Request
from serrate.kernels.transfers import HostReads
from serrate.sparse import JaggedTensor, KeyedTensor, maybe_td_to_kjt
from serrate.sparse.keyed import position_of


class HeldShard(NamedTuple):
    """A rank's shard for one output: which of the table's parts it is, and its columns."""

    output: int
    part: int
    column: int
    width: int


class PendingOutput(NamedTuple):
    context: LookupContext
    coming: tuple[RowAllToAll, list[Block]] | None
    replicated: list[Answers]  # from the tables that every rank holds

    def answers(self) -> list[Answers]:
        coming = self.coming
        return [(coming[0].wait(), coming[1]), *self.replicated] if coming else self.replicated


class ShardedLookup:
    """What `shard` gives a collection. Every rank must call it, and in the same order.

    It is handed the collection where needed: a cycle would keep a dropped model's memory.
    """

    def __init__(
        self,
        collection: Collection,
        number: int,
        replicas: Replicas,
        dtype: torch.dtype,
        several_hosts: bool,
    ) -> None:
        self._number, self._replicas, self._dtype = number, replicas, dtype
        self._wiring, self._tables = collection.wiring, cast(list[Shard], collection.tables())
        self._keys = list(dict.fromkeys(self._wiring.features))
        self._pooled = isinstance(collection, EmbeddingBagCollection)
        placements = [table.placement for table in self._tables]
        self._features: list[ShardedFeature] = []  # one an output
        self._held: list[list[HeldShard]] = [[] for _ in range(ranks.world_size())]
        for index, table in enumerate(self._wiring.tables):
            placement, mean = placements[table], self._wiring.means[table]
            reduced = several_hosts and self._pooled and placement.kind == "table_row_wise"
            self._features.append(ShardedFeature(placement, mean, reduced, several_hosts))
            for part, rank in enumerate(() if placement.replicated else placement.ranks):
                (_, column), (_, width) = placement.region(rank)
                self._held[rank].append(HeldShard(index, part, column, width))
        # Tables of which this rank holds nothing are shards too, so that all ranks get gradients.
        self._shards: list[Shard] = []
        self._copies: list[Shard] = []
        self._places = []  # each table's, in its list
        for shard in self._tables:
            alike = self._copies if shard.placement.replicated else self._shards
            self._places.append(len(alike))
            alike.append(shard)
        self._dynamic = any(placement.table.dynamic for placement in placements)
        wide = self._dynamic or any(placement.table.rows >= 2**31 for placement in placements)
        self._rank, self._id_words = ranks.rank(), 1 + wide

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not all(isinstance(table, Shard) for table in self._tables):
            raise SerrateError(
                "a sharded model cannot be quantized. Save it with save_state, load that into a"
                " plain model, and quantize that."
            )

    def configs(self) -> list[TableConfig]:
        return [table.whole for table in self._tables]

    def forward(self, collection: Collection, features: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(collection, features)
        context = self.route(collection, features)
        _, (ids,) = SplitsAllToAll(self._replicas.control, [context]).send_ids()
        if ids is None:
            messages = ranks.gather(context.error and str(context.error))
            rank = next(rank for rank, message in enumerate(messages) if message is not None)
            raise SharedError(f"{messages[rank]} (Found on rank {rank}.)") from context.error
        return self.finish(self.look_up(ids))

    def route(self, collection: Collection, features: Any) -> LookupContext:
        """An error is kept in the context, for the other ranks must hear of it first."""
        context = LookupContext(
            collection, self._number, len(self._held[self._rank]), self._id_words
        )
        try:
            for table in self._tables:
                table.check_weight()
            context.routes = routes = self._routes(features, context)
            context.pack([[routes[h.output].buckets[h.part] for h in held] for held in self._held])
        except Exception as error:
            context.error = error
        return context

    def prefetch(self, ids: IdsAllToAll) -> None:
        """Only ids that have arrived say which of this rank's rows are needed."""
        if any(table.cache for table in self._shards):
            from serrate.embedding.remapping import prefetch

            prefetch(self._shards, self._request(ids))

    def look_up(self, ids: IdsAllToAll) -> PendingOutput:
        coming = self._start_output_dist(ids) if any(self._held) else None
        return PendingOutput(ids.context, coming, self._look_up_copies(ids.context))

    def pick_up(self, ids: IdsAllToAll, pending: PendingOutput | None, matches: bool) -> Any:
        """Finish work that was started early; or give None, unless it `matches` on every rank."""
        topic = f"a lookup in collection {self._number} that was started early"
        misses = self._replicas.control.send(topic, not matches)
        # The vote travels beside the rows, unless a lookup in vain would change an id map.
        if pending is None and not (self._dynamic and misses.total()):
            pending = self.look_up(ids)
        return None if pending is None or misses.total() else self.finish(pending)

    def finish(self, pending: PendingOutput) -> KeyedTensor | dict[str, JaggedTensor]:
        context, coming, replicated = pending
        for flat in [flat for flat, _ in replicated] + ([coming[0].sent] if coming else []):
            if flat.requires_grad:
                flat.register_hook(self._replicas.notice)
        if context.skipped is not None:
            context.collection.count_skipped(context.skipped)
        return self._pooled_output(pending) if self._pooled else self._sequence_output(pending)

    def _routes(self, given: Any, context: LookupContext) -> list[Route]:
        """Each output's buckets, checked. The host reads a card once."""
        collection, features = context.collection, maybe_td_to_kjt(given, self._keys)
        if features.values().is_cpu:
            features.validate()
        else:
            features.require_valid()  # Features that came from the host were checked there.
        if not self._pooled:
            features = features.expanded()
        elif len(set(features.stride_per_key())) > 1:
            features.inverse_indices()  # Missing, they would fail later, and on this rank alone.
        weights = features.weights() if self._pooled and collection.is_weighted() else None
        values, device = features.values(), collection.device
        if values.dim() != 1 or values.is_floating_point() or values.device != device:
            raise SerrateError(
                f"ids must be one flat tensor of integers on {device}, but are {values.dtype} of"
                f" shape {tuple(values.shape)} on {values.device}. Convert them with .to()."
            )
        context.features, counts, reads = features, features.length_per_key(), HostReads()
        keys = [position_of(feature, features.keys()) for feature in self._wiring.features]
        ids = (values := values.long()).split_with_sizes(counts)
        strides = features.stride_per_key()
        lengths = features.lengths().split_with_sizes(strides)
        scales = [None] * len(ids) if weights is None else weights.float().split_with_sizes(counts)
        inputs = [Bags(ids[k], lengths[k] if self._pooled else None, scales[k]) for k in keys]
        spans, sizes = extremes(values, counts, reads), extremes(features.lengths(), strides, reads)

        skips = collection.out_of_range != "raise"
        if values.is_cpu:
            self._check_ids(inputs, context, self._suspects(keys, spans()))
        elif skips:  # A card does this for all, where the host would have to wait to choose.
            self._check_ids(inputs, context, range(len(keys)))
        bucketizer = Bucketizer(self._features, inputs, reads)
        if not (values.is_cpu or skips):
            self._check_ids(inputs, context, self._suspects(keys, spans()))
        longest = sizes()[1::2]
        for index, key in enumerate(keys):
            if longest[key] <= 1 and counts[key] == strides[key]:
                inputs[index] = Bags(inputs[index].ids, None, scales[key])
        return bucketizer.routes(inputs)

    def _suspects(self, keys: list[int], spans: list[int]) -> list[int]:
        """The outputs that have ids outside their tables, given each key's least and most."""
        return [
            index
            for index, (key, feature) in enumerate(zip(keys, self._features, strict=True))
            if spans[2 * key] < 0 or spans[2 * key + 1] >= feature.placement.table.rows
        ]

    def _check_ids(self, inputs: list[Bags], context: LookupContext, among: Iterable[int]) -> None:
        """Raise for an id outside its table, or put -1 in its place."""
        for index in among:
            table, ids = self._features[index].placement.table, inputs[index].ids
            if table.dynamic:
                continue
            outside = (ids < 0) | (ids >= table.rows)
            if context.collection.out_of_range == "raise":
                found = int(ids[outside][0])
                raise outside_table(self._wiring.features[index], found, table.name, table.rows)
            inputs[index] = inputs[index]._replace(ids=ids.masked_fill(outside, -1))
            context.skipped = outside.sum() + (0 if context.skipped is None else context.skipped)

    def _request(self, ids: IdsAllToAll) -> Request:
        """Ids run feature by feature, as in one process; answers run rank by rank."""
        if ids.request is None:
            held, end = self._held[self._rank], 0
            reads: list[list[Read]] = [[] for _ in held]
            for buckets in ids.wait():
                for of_output, bucket, (index, *_, width) in zip(reads, buckets, held, strict=True):
                    placement, mean, *_ = self._features[index]
                    whole_bags = placement.cut != "rows" or placement.table.dynamic
                    table = self._places[self._wiring.tables[index]]
                    of_output.append(Read(table, mean and whole_bags, bucket, end, width))
                    end += bucket.num_bags * width
            device = self._tables[0].device
            ids.request = request_for(self._shards, list(chain(*reads)), (end,), device)
        return ids.request

    def _start_output_dist(self, ids: IdsAllToAll) -> tuple[RowAllToAll, list[Block]]:
        """Send this rank's answers, and say what is coming from all ranks."""
        flat, world = answer(self._shards, self._request(ids)), len(self._held)
        holders = [feature.placement.ranks for feature in self._features]
        answers = [
            Answer(asker, bucket.num_bags * h.width, holders[h.output] * bucket.host_reduced)
            for asker, buckets in enumerate(ids.wait())
            for bucket, h in zip(buckets, self._held[self._rank], strict=True)
        ]
        if any(feature.host_reduced for feature in self._features):
            flat, answers = reduce_within_host(flat, answers, self._dtype)
        sending, receiving, blocks = [0] * world, [0] * world, []
        for asker, size, _ in answers:
            sending[asker] += size
        for rank, held in enumerate(self._held):
            for index, part, column, width in held:
                bucket = ids.context.routes[index].buckets[part]
                if not bucket.host_reduced or rank == reducing_rank(holders[index], self._rank):
                    blocks.append(Block(index, column, bucket.num_bags, width))
                    receiving[rank] += bucket.num_bags * width
        # A shard's gradient is the mean over ranks, as every other gradient is.
        return RowAllToAll(flat, sending, receiving, self._dtype, 1 / world, self._meet), blocks

    def _look_up_copies(self, context: LookupContext) -> list[Answers]:
        if not self._copies:
            return []
        reads, blocks, end = [], [], 0
        for index, (placement, mean, *_) in enumerate(self._features):
            if placement.replicated:
                (bags,), width = context.routes[index].buckets, placement.table.width
                reads.append(Read(self._places[self._wiring.tables[index]], mean, bags, end, width))
                blocks.append(Block(index, 0, bags.num_bags, width))
                end += bags.num_bags * width
        request = request_for(self._copies, reads, (end,), self._tables[0].device)
        return [(answer(self._copies, request), blocks)]

    def _meet(self) -> None:
        """A rank whose loss does not depend on this lookup would never join the exchange."""
        self._replicas.control.send(f"the gradient of collection {self._number}").wait()

    def _pooled_output(self, pending: PendingOutput) -> KeyedTensor:
        context, coming, replicated = pending
        features, routes, widths = context.features, context.routes, self._wiring.output_widths
        as_they_are = all(route.gather is None and route.divisor is None for route in routes)
        if not routes:
            pooled = torch.zeros(features.row_count(), 0, device=features.device())
        elif features.inverse_indices_or_none():
            blocks = one_by_one(pending.answers(), routes, widths)
            pooled = expand_rows(blocks, self._wiring.features, features)
        elif coming and as_they_are and coming[0].sent.is_cpu and self._dtype == torch.float32:
            pooled = copy_into_columns(coming, replicated, widths, features.row_count())
        else:
            pooled = side_by_side(pending.answers(), routes, widths, features.row_count())
        return KeyedTensor(list(self._wiring.names), list(widths), pooled)

    def _sequence_output(self, pending: PendingOutput) -> dict[str, JaggedTensor]:
        context, answers, wiring = pending.context, pending.answers(), self._wiring
        inputs = context.features.to_dict(compute_offsets=False)
        blocks = one_by_one(answers, context.routes, wiring.output_widths) if answers else []
        with_ids = context.collection.need_indices()
        return {
            name: JaggedTensor(
                rows, inputs[key].values() if with_ids else None, inputs[key].lengths()
            )
            for name, key, rows in zip(wiring.names, wiring.features, blocks, strict=True)
        }
