"""The classes of sharded collections that the first release pickled whole."""

from typing import Any

from serrate.distributed.tables.collections import ShardedLookup
from serrate.distributed.tables.shards import load_own_part
from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.embedding.collections import Collection


class ShardedCollection(Collection):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self.sharded_lookup is None:
            several_hosts = any(feature.several_hosts for feature in state["_outputs"])
            settings = state["number"], state["replicas"], state["_dtype"]
            self.sharded_lookup = ShardedLookup(self, *settings, several_hosts)
            for shard in self.tables():
                shard.register_load_state_dict_pre_hook(load_own_part)


class ShardedEmbeddingBagCollection(ShardedCollection, EmbeddingBagCollection):
    pass


class ShardedEmbeddingCollection(ShardedCollection, EmbeddingCollection):
    pass
