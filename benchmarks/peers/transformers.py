"""Each package's TabTransformer at the paper's shape, with one linear output.

Every peer gets its lightest settings: no dropout, and ReLU and one residual stream where it has
a choice.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.peers.contender import VALUES, Contender, Forward
from tabtransformer.backbone.encoder import TabTransformer
from tabtransformer.backbone.ids import FIRST_VALUE, ColumnSpec
from tabtransformer.settings import PAPER, ModelSettings

SHAPE = ModelSettings(**PAPER["model"])
WIDTH, LAYERS, HEADS = SHAPE.width, SHAPE.layers, SHAPE.heads
OURS = "tabtransformer"


def _with_head(tokens: int, *modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(*modules, nn.Flatten(), nn.Linear(tokens * WIDTH, 1))


def ours(tokens: int) -> Contender:
    ids = np.arange(FIRST_VALUE + VALUES)
    columns = [ColumnSpec(counts=np.ones_like(ids), tokens=ids)] * tokens
    network = _with_head(tokens, TabTransformer(columns, SHAPE, torch.default_generator))
    return Contender(network, lambda values: partial(network, values + FIRST_VALUE))


def torch_encoder(tokens: int) -> Contender:
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
    network = _with_head(tokens, nn.Embedding(tokens * VALUES, WIDTH), encoder)
    return Contender(network, lambda v: partial(network, v + VALUES * torch.arange(tokens)))


def tab_transformer_pytorch(tokens: int) -> Contender:
    from tab_transformer_pytorch import TabTransformer

    network = TabTransformer(
        categories=(VALUES,) * tokens,
        num_continuous=0,
        dim=WIDTH,
        depth=LAYERS,
        heads=HEADS,
        dim_head=WIDTH // HEADS,
        mlp_hidden_mults=(),
        num_residual_streams=1,
    )
    return Contender(network, lambda values: partial(network, values, values[:, :0].float()))


def pytorch_frame(tokens: int) -> Contender:
    from torch_frame import TensorFrame, stype
    from torch_frame.data.stats import StatType
    from torch_frame.nn import TabTransformer

    names = {stype.categorical: [str(index) for index in range(tokens)]}
    counts = {StatType.COUNT: (list(range(VALUES)), [1] * VALUES)}
    statistics = dict.fromkeys(names[stype.categorical], counts)
    network = TabTransformer(
        WIDTH, 1, LAYERS, HEADS, SHAPE.column_id_width, 0, 0, statistics, names
    )
    network.decoder = nn.Linear(tokens * WIDTH, 1)
    return Contender(
        network, lambda v: partial(network, TensorFrame({stype.categorical: v}, names))
    )


def pytorch_tabular(tokens: int) -> Contender:
    from omegaconf import OmegaConf
    from pytorch_tabular.models.tab_transformer import TabTransformerBackbone, TabTransformerConfig

    config = TabTransformerConfig(
        task="regression",
        input_embed_dim=WIDTH,
        num_heads=HEADS,
        num_attn_blocks=LAYERS,
        transformer_activation="ReLU",
        attn_dropout=0.0,
        add_norm_dropout=0.0,
        ff_dropout=0.0,
        batch_norm_continuous_input=False,
    )
    columns = {"categorical_dim": tokens, "categorical_cardinality": [VALUES] * tokens}
    backbone = TabTransformerBackbone(
        OmegaConf.create(vars(config) | columns | {"continuous_dim": 0})
    )
    for block in backbone.transformer_blocks:  # the backbone ignores `transformer_head_dim`
        block.mha = type(block.mha)(WIDTH, HEADS, WIDTH // HEADS, dropout=0, keep_attn=False)
    embedding, head = backbone._build_embedding_layer(), nn.Linear(tokens * WIDTH, 1)

    def on_rows(values: Tensor) -> Forward:
        return lambda: head(backbone(embedding({"categorical": values}), None))

    return Contender(nn.ModuleList([embedding, backbone, head]), on_rows)


def deeptab(tokens: int) -> Contender:
    from deeptab.architectures import TabTransformer
    from deeptab.configs import TabTransformerConfig

    config = TabTransformerConfig(
        d_model=WIDTH,
        n_layers=LAYERS,
        n_heads=HEADS,
        transformer_dim_feedforward=4 * WIDTH,
        transformer_activation=nn.ReLU(),
        attn_dropout=0.0,
        ff_dropout=0.0,
        head_layer_sizes=[],
        head_dropout=0.0,
    )
    columns = {str(index): {"dimension": 1, "categories": VALUES} for index in range(tokens)}
    network = TabTransformer(({}, columns, {}), 1, config)
    return Contender(network, lambda v: partial(network, [], list(v.split(1, dim=1)), []))


TRANSFORMERS: dict[str, Callable[[int], Contender]] = {
    OURS: ours,
    "torch.nn.TransformerEncoder": torch_encoder,
    "tab-transformer-pytorch": tab_transformer_pytorch,
    "pytorch-frame": pytorch_frame,
    "pytorch-tabular": pytorch_tabular,
    "DeepTab": deeptab,
}
