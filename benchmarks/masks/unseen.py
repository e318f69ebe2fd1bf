"""Text and prompts that no calibration has seen, and by which no default was chosen."""

import inspect
from importlib import import_module
from pydoc_data.topics import topics

import torch
from transformers import PreTrainedTokenizerBase

from sparsetensor.integrations.huggingface.calibration.tokens import cut_into_rows, encode, first_tokens

ROWS, CONTEXT = 8, 512
_MODULES = ("argparse", "calendar", "shutil", "zipfile")
PROMPTS = (
    "How do I boil an egg?",
    "Name four planets of the solar system.",
    "hey, what's up?",
    "Summarize the story of Cinderella in two sentences.",
    "Is a tomato a fruit or a vegetable?",
    "Draft a short email that asks my landlord to fix the heating.",
    "17 + 26 = ?",
    "Translate 'good morning' into Spanish.",
    "Recommend a book for a ten-year-old.",
    "Show me a SQL query that counts the orders of each customer.",
    "I feel nervous about my exam tomorrow.",
    "Who wrote Pride and Prejudice?",
    "Correct the grammar: She don't like apples.",
    "Compose a haiku about winter.",
    "When did the Second World War end?",
    "Plan a weekend in Rome for me.",
    "What's the difference between a virus and a bacterium?",
    "Fix this code:\n\nfor i in range(10)\n    print(i)",
    "Thanks for your help!",
    "Should I rent or buy a house?",
    "Define photosynthesis.",
    "Pretend that you are a pirate, and greet me.",
    "Quelle est la capitale de l'Italie ?",
    "Suggest five names for a bakery.",
    "A train travels 120 km in 2 hours. How fast does it go?",
    "Classify the sentiment of this review: The film was far too long.",
    "Where do penguins live?",
    "Tell a joke.",
    "git: how to undo my last commit",
    "Are there benefits to walking every day?",
)


def unseen_rows(tokenizer: PreTrainedTokenizerBase, wikitext: str) -> dict[str, torch.Tensor]:
    """Return WikiText's first rows, and evenly spaced ones of Python's language reference and library."""

    def spread(text: str) -> torch.Tensor:
        rows = cut_into_rows(tokenizer, encode(tokenizer, text), CONTEXT)
        return rows[:: len(rows) // ROWS][:ROWS]

    return {
        "WikiText": cut_into_rows(tokenizer, first_tokens(tokenizer, wikitext, ROWS * CONTEXT), CONTEXT),
        "Prose": spread("\n".join(topics.values())),
        "Code": spread("\n".join(inspect.getsource(import_module(name)) for name in _MODULES)),
    }
