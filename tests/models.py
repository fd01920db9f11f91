"""Our network on made-up documents, for the tests that call it directly."""

import numpy as np
import torch

from config.arguments import ModelArguments
from data.batch import collate
from data.tokens.lengths import Example
from model.attention import WithinDocuments
from model.weights import empty_model, fill
from runs.sources import open_folder

CPU = torch.device("cpu")
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
ROPES = {
    "plain": {"rope_type": "default", "rope_theta": 1000.0},
    "linear": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0},
    "llama3": LLAMA3,
}


def ours(folder, device=CPU, recompute=False):
    source = open_folder(str(folder), ModelArguments())
    stored = source.tensors()
    model = empty_model(source.config)
    model.model.recompute = recompute
    return fill(model, lambda name, _: stored(name), device, torch.float32)


def batch_of(documents, device=CPU, start=1):
    examples = [Example(np.array(ids), len(ids), [start, len(ids)]) for ids in documents]
    return collate(examples).to(device)


def logits(model, documents):
    batch = batch_of(documents, model.lm_head.weight.device)
    attends = [WithinDocuments(batch.lengths, batch.boundaries)] * model.config.n_layers
    return model.lm_head(model.model(batch.input_ids, batch.positions, attends))


def documents(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 258, length).tolist() for length in lengths]


def reference_logits(model, docs):
    return torch.cat([model(torch.tensor([ids])).logits[0] for ids in docs])


def related_documents():
    """Two levels of sharing, a twin, a document within another, and a stranger between them."""
    system, question, a, b, c, stranger = documents(12, 9, 7, 11, 5, 14)
    asked = system + question
    return [asked + a, stranger, system + c, asked + b, asked, asked + a]
