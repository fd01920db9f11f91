"""A beginning that documents share is computed once, and changes no result."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import batch_of, documents, ours, related_documents
from references import random_model
from torch.utils.flop_counter import FlopCounterMode

from data.batch import share_prefixes


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), max_size=8))
def test_one_token_is_computed_for_each_distinct_beginning(docs):
    beginnings = [tuple(ids[: end + 1]) for ids in docs for end in range(len(ids))]
    ids = np.array([token for ids in docs for token in ids])
    shared = share_prefixes(ids, np.cumsum([0, *map(len, docs)]).tolist())
    computed, rows = shared or [range(len(ids))] * 2
    assert len(computed) == len(set(beginnings))
    assert [beginnings[computed[row]] for row in rows] == beginnings


def test_a_lone_first_token_is_not_worth_sharing():
    assert batch_of([[256, *ids] for ids in documents(100, 100)]).shared is None


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("recompute", [False, True])
def test_log_probabilities_and_gradients_match_transformers(tmp_path, family, recompute):
    reference = random_model(family, head_dim=16)
    reference.save_pretrained(tmp_path)
    model, docs = ours(tmp_path, recompute=recompute), related_documents()
    batch, factors = batch_of(docs), torch.linspace(-1, 0.5, len(docs))
    assert batch.shared
    found = model(batch, "log_probabilities").float()
    rows = [torch.tensor([ids]) for ids in docs]
    expected = torch.stack([-reference(row, labels=row).loss * (row.shape[1] - 1) for row in rows])
    torch.testing.assert_close(found, expected)
    (found @ factors + model(batch, "loss")).backward()
    (expected @ factors - expected.sum()).backward()
    for name, parameter in reference.named_parameters():
        grad = model.get_parameter(name).grad
        torch.testing.assert_close(grad, parameter.grad, atol=1e-4, rtol=1e-4)


def test_shared_tokens_cost_no_matrix_products(tmp_path):
    random_model().save_pretrained(tmp_path)
    model, (prompt, *replies) = ours(tmp_path), documents(200, 5, 5, 5, 5)

    def products(docs):
        with FlopCounterMode(display=False) as counter:
            model(batch_of(docs, start=201), "loss").backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    alike, unlike = [prompt + reply for reply in replies], documents(205, 205, 205, 205)
    assert products(alike) < 0.33 * products(unlike)
