"""Tiny teachers, their pruned students, and batches for them."""

import copy

import torch
import transformers
from torch import nn

import sparsetensor as st
from tests.reference import DEVICE

VOCABULARY = 50
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
_SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.3}
_T5 = {"vocab_size": VOCABULARY, "d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1}
KINDS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES)),
    "granite": lambda: transformers.GraniteForCausalLM(
        transformers.GraniteConfig(logits_scaling=4, **_SIZES)
    ),
    "masked": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**_SIZES)),
    "encoder": lambda: transformers.BertModel(transformers.BertConfig(**_SIZES)),
    "spans": lambda: transformers.BertForQuestionAnswering(transformers.BertConfig(**_SIZES)),
    # Its one output makes its last layer as wide as its table of token types.
    "reranker": lambda: transformers.BertForSequenceClassification(
        transformers.BertConfig(num_labels=1, type_vocab_size=1, **_SIZES)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(decoder_start_token_id=0, **_T5)
    ),
    "mlp": lambda: nn.Sequential(
        nn.Linear(16, 32), nn.Tanh(), nn.Dropout(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    ),
    "cnn": lambda: nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 2), nn.Flatten(), nn.Linear(8, 4)
    ),
}


def pair(kind, dtype=torch.float64, sparsity=0.5, **selectors):
    """Return a student that is pruned by magnitude, and its teacher."""
    torch.manual_seed(0)
    teacher = KINDS[kind]().to(DEVICE, dtype)
    student = copy.deepcopy(teacher)
    if sparsity:
        selectors = selectors or {"exclude": nn.Embedding}
        st.sparsify(student, st.pruning.magnitude(student, sparsity, budget="uniform", **selectors))
    return student, teacher


def batches_for(kind, count=21, examples=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if kind in ("mlp", "cnn"):
        shape = (16,) if kind == "mlp" else (1, 4, 4)
        return list(torch.randn(count, 4 * examples, *shape, generator=generator))
    rows = torch.randint(1, VOCABULARY, (count, examples, 6), generator=generator)
    return [{"input_ids": ids, "labels": ids[:, :4].contiguous() if kind == "t5" else ids} for ids in rows]


def distill(student, teacher, batches, **options):
    return st.distill(student, teacher, batches, progress=False, **options)


def assert_same_weights(model, other, tolerance=0):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        torch.testing.assert_close(ours.to_dense(), theirs.to_dense(), rtol=0, atol=tolerance)
