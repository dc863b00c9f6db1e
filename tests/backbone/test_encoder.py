import numpy as np
import pytest
import torch

from tabtransformer.backbone.encoder import ColumnEmbedding, Encoders, Layer
from tabtransformer.backbone.ids import FIRST_VALUE, MISSING, UNSEEN
from tabtransformer.errors import UserError
from tabtransformer.heads.mlp import mlp
from tabtransformer.settings import PAPER, ModelSettings
from tests.support import categorical_spec, numeric_spec

CATEGORY, NUMBER = categorical_spec((0, 0, 5, 5)), numeric_spec((3, 0, *[1] * 1000))
PAPER_MODEL = ModelSettings(**PAPER["model"])


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_a_layer_computes_what_torchs_own_does(norm):
    torch.manual_seed(0)
    ours = Layer(ModelSettings(norm=norm), torch.default_generator)
    theirs = torch.nn.TransformerEncoderLayer(
        32, 8, 128, 0, batch_first=True, norm_first=norm == "pre"
    )
    theirs.self_attn.in_proj_weight = ours.attention.project.weight
    theirs.self_attn.in_proj_bias = ours.attention.project.bias
    theirs.self_attn.out_proj = ours.attention.combine
    theirs.linear1, _, theirs.linear2 = ours.feed_forward
    x = torch.randn(5, 7, 32)
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_number_has_even_bins_and_a_clipped_normal_score():
    assert set(np.bincount(NUMBER.tokens[FIRST_VALUE:])[1:]) == {62, 63}
    scores = NUMBER.scores
    assert scores[[MISSING, FIRST_VALUE, FIRST_VALUE + 841, -1]] == pytest.approx(
        [0, -2.576, 1.0, 2.576], abs=0.002
    )


def test_missing_unseen_and_masked_are_three_tokens_but_two_in_the_paper():
    ids = torch.tensor([[MISSING], [UNSEEN], [FIRST_VALUE]])
    masked = torch.tensor([[False], [False], [True]])
    assert (
        len(
            ColumnEmbedding([CATEGORY], ModelSettings(), torch.default_generator)(
                ids, masked
            ).unique(dim=0)
        )
        == 3
    )
    missing, unseen, hidden = ColumnEmbedding([CATEGORY], PAPER_MODEL, torch.default_generator)(
        ids, masked
    )
    assert missing.equal(hidden)
    assert not missing.equal(unseen)
    assert missing[0, :4].equal(unseen[0, :4])  # the column identifier


def test_a_masked_number_gives_nothing_away():
    vectors = ColumnEmbedding([NUMBER], ModelSettings(), torch.default_generator)(
        torch.tensor([[2], [900]]), torch.tensor(True)
    )
    assert vectors[0].equal(vectors[1])


def test_the_papers_network_passes_numbers_around_the_encoder():
    encoders = Encoders([CATEGORY, NUMBER, CATEGORY], PAPER_MODEL, ["rtd"], seed=0)
    head = mlp(encoders.feature_width, encoders.feature_width, 2, torch.Generator())
    linear = [tuple(m.weight.shape) for m in head if isinstance(m, torch.nn.Linear)]
    assert linear == [(4 * 65, 65), (2 * 65, 4 * 65), (2, 2 * 65)]
    with pytest.raises(UserError, match="embeds only categories"):
        Encoders([NUMBER], PAPER_MODEL, ["rtd"], seed=0)
