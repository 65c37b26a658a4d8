"""Deep Interest Network (Zhou et al. 2018), over histories of any length with no padding."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.errors import SerrateError
from serrate.models.layers import MLP, Fields, HoldsTables, Linear, Stack, in_turn, join
from serrate.models.retrieval.hstu import HSTUEncoder
from serrate.models.retrieval.retriever import Encoder
from serrate.models.retrieval.sasrec import SASRecEncoder
from serrate.sparse import JaggedTensor, KeyedJaggedTensor
from serrate.sparse.bags import row_of_each

_ENCODERS: dict[str, Callable[..., Encoder]] = {
    "hstu": partial(HSTUEncoder, timed=False),
    "sasrec": SASRecEncoder,
}


class DIN(HoldsTables):
    """Pools the `history` feature with weights that depend on the `target` feature.

    `sequences` looks up those two, usually in one table, and `tables` pools any other features.
    With `attention=False` the same model takes the history's plain mean. With `weighted`, each
    row of the history is also multiplied by its id's weight. With an `encoder`, "hstu" or
    "sasrec", each event is first given the state that its past leads to.
    """

    weighted = False  # for a module that an earlier release pickled whole

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_in_features: int,
        out_features: int = 1,
        *,
        sequences: EmbeddingCollection,
        target: str,
        history: str,
        attention: bool = True,
        attention_layer_sizes: Sequence[int] = (32,),
        layer_sizes: Sequence[int] = (128, 64),
        dropout: float = 0.0,
        batch_norm: bool = False,
        weighted: bool = False,
        encoder: str | None = None,
    ) -> None:
        super().__init__()
        configs = sequences.embedding_configs()
        widths = {name: table.embedding_dim for table in configs for name in table.feature_names}
        if {target, history} != set(widths) or widths[target] != widths[history]:
            raise SerrateError(
                f"DIN's unpooled tables must look up {target!r} and {history!r} at one width, and"
                f" nothing else; they hold {widths}. Give the two features one shared table."
            )
        self.fields, self.sequences = Fields(tables), sequences
        self.target, self.history, self.weighted = target, history, weighted
        width = widths[target]
        self.attention = None
        if attention:
            hidden = MLP(3 * width, attention_layer_sizes)
            self.attention = Stack(hidden, Linear(hidden.out_size, 1))
        if encoder is not None and encoder not in _ENCODERS:
            raise SerrateError(f"there is no encoder {encoder!r}. Choose 'hstu' or 'sasrec'.")
        self.encoder = _ENCODERS[encoder](width, dropout=dropout) if encoder else None
        size = self.fields.size + dense_in_features + 3 * width
        self.deep = MLP(size, layer_sizes, dropout=dropout, batch_norm=batch_norm)
        self.head = Linear(self.deep.out_size, out_features)

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        looked_up = self.sequences(sparse_features)
        targets, history = looked_up[self.target], looked_up[self.history]
        target_BD = _mean(targets.values(), _rows(targets), targets.lengths())
        seen_ND, rows_N = history.values(), _rows(history)
        if (encoder := getattr(self, "encoder", None)) is not None:  # An old pickle has none.
            seen_ND = encoder.states(history, None, None)
        if self.attention is not None:
            target_ND = target_BD.index_select(0, rows_N)
            # The weights need not sum to 1, so that they can say how strong the interest is.
            seen_ND = seen_ND * (1 + self.attention(join(seen_ND, target_ND, seen_ND * target_ND)))
        if self.weighted:
            seen_ND = seen_ND * sparse_features.expanded()[self.history].weights().unsqueeze(1)
        interest_BD = _mean(seen_ND, rows_N, history.lengths())
        match_BD = target_BD * interest_BD
        others = self.fields(dense_features, sparse_features)
        x = join(target_BD, interest_BD, match_BD, others, dense_features)
        logits = in_turn(x, self.deep, self.head) + match_BD.sum(1, keepdim=True)
        return logits.to(self.head.weight.dtype)


def _rows(jagged: JaggedTensor) -> Tensor:
    return row_of_each(jagged.offsets(), jagged.values().shape[0])


def _mean(values: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    sums = values.new_zeros(lengths.shape[0], values.shape[1]).index_add(0, rows, values)
    return sums / lengths.clamp(min=1).unsqueeze(1)
