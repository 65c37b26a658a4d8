"""A recommender's stored description, from which its model is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.errors import SerrateError
from serrate.models import HSTU, SASRec, Tower, TwoTower
from serrate.models.base import Device, Spec, find_model
from serrate.objectives.retrieval.judging import WithLists
from serrate.objectives.retrieval.lists.blend import Blend
from serrate.sparse import KeyedJaggedTensor

MODELS: dict[str, Callable[..., nn.Module]] = {
    "hstu": HSTU,
    "sasrec": SASRec,
    "two_tower": TwoTower,
}
_UNFITTED_WEIGHT = 1.0


@dataclass(frozen=True)
class RetrieverSpec(Spec):
    """The model is called as `(tables, dense_in_features, **options)`, with those of the items.

    If users have features, it also gets their tower as `users`.
    """

    objective, traceable = "retrieval", False

    options: Mapping[str, Any] = field(default_factory=dict)
    user_features: Sequence[str] = ()
    user_dense_width: int = 0
    init_std: float = 0.02
    weighted: bool = False
    max_length: int = 200  # how many of a user's last events it reads
    repeats: bool = False  # whether users take items again, so that metrics keep the seen ones
    blend: float | None = None  # the neighbours' weight; None if validation is to fit their blend

    @property
    def outputs(self) -> dict[str, int]:
        return {"vectors": max(table.width for table in self.tables)}

    def build(self, device: Device = None) -> nn.Module:
        place = None if device is None else torch.device(device)

        def tables(of_users: bool) -> EmbeddingBagCollection:
            own = [t for t in self.tables if (t.features[0] in self.user_features) == of_users]
            configs = [table.pooled(self.init_std) for table in own]
            return EmbeddingBagCollection(configs, self.weighted, place)

        options = dict(self.options)
        if options.get("temperature") == 0:  # TOML has no None.
            options["temperature"] = None
        if self.user_features:
            options["users"] = Tower(tables(of_users=True), self.user_dense_width)
        make = find_model(self.model, MODELS)
        try:
            model = make(tables(of_users=False), self.dense_width, **options)
        except TypeError as error:
            raise SerrateError(
                f"model {self.model!r} cannot be built with the options {dict(self.options)}:"
                f" {error}. Check them under [model]."
            ) from error
        model.blend = Blend(_UNFITTED_WEIGHT)
        return model if place is None or place.type == "meta" else model.to(place)

    def blend_of(self, model: Any) -> Blend:
        fitted: Blend = model.blend
        return fitted if self.blend is None else Blend(self.blend)

    def with_loss(self, model: Any) -> WithLists:
        return WithLists(model, self)

    def infer(
        self, model: Any, dense: Tensor, sparse: KeyedJaggedTensor, **fields: Any
    ) -> tuple[Tensor]:
        return (model.items(dense, sparse).float(),)
