"""`sparsetensor prune`: from a dense language model and some text to a packed folder."""

import argparse
import importlib.util
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..base import text
from ..files import folders
from ..files.atomic import replacing
from ..model.summary import summary
from ..pruning.blockwise.entry import check_options, prune
from ..pruning.blockwise.one_block import METHODS
from ..pruning.sparsities import NOfM, parse_sparsity
from . import conversion, numbers

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_CONTEXT = 512
_DTYPES = ("auto", "bfloat16", "float16", "float32")
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class _Figures(NamedTuple):
    perplexity: float
    nbytes: int
    tokens_a_second: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, numbers.count(10**7, k=1024)
    add("model", help="a causal language model: its name on the Hugging Face hub, or its folder")
    add("folder", type=Path, help="a new folder, for the packed model and its tokenizer")
    add(
        "--sparsity", type=_sparsity, required=True, help="the fraction to prune, such as 0.5 or 50%%, or 2:4"
    )
    add(
        "--text",
        type=Path,
        required=True,
        metavar="FILE",
        help="UTF-8 text like that which the model will meet",
    )
    add("--eval-text", type=Path, metavar="FILE", help="other text, to measure the model on before and after")
    add("--rows", type=count, default=32, help="how many rows to take from the start of --text (default: 32)")
    add("--eval-rows", type=count, default=16, help="the most to take from --eval-text (default: 16)")
    add(
        "--context",
        type=count,
        help=f"tokens in a row (default: {_CONTEXT}, or the most that the model takes)",
    )
    add("--method", choices=list(METHODS), default="admm", help="default: admm, the most accurate")
    add("--tune", type=int, default=2, metavar="EPOCHS", help="epochs of tuning for each block (default: 2)")
    add(
        "--budget", choices=["uniform", "owl"], default="uniform", help="owl prunes blocks with outliers less"
    )
    add(
        "--include",
        action="append",
        metavar="NAME",
        help="layers to prune, in place of the default; repeatable",
    )
    add(
        "--exclude",
        action="append",
        metavar="NAME",
        help="layers to leave alone, such as 'layers.0'; repeatable",
    )
    add(
        "--dtype",
        type=lambda word: _SHORT_DTYPES.get(word, word),
        choices=_DTYPES,
        default="auto",
        help="default: that of the checkpoint",
    )
    add("--device", help="where to work (default: cuda if there is one, and else cpu)")
    add("--offload", action="store_true", help="keep the model on the host, and move one block at a time")


def _sparsity(word: str) -> float | str:
    if ":" not in word:
        return numbers.fraction()(word)
    try:
        return str(parse_sparsity(word))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(options: argparse.Namespace) -> None:
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    settings = {"method": options.method, "tune": options.tune, "budget": options.budget, "device": device}
    check_options(options.sparsity, **settings)
    conversion.check_new_folder(options.folder)
    calibration = _read(options.text)
    evaluation = None if options.eval_text is None else _read(options.eval_text)
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("this command needs Hugging Face's transformers: pip install transformers")
    try:
        from ..integrations.huggingface import save_pretrained
    except ImportError as error:
        raise ValueError(str(error)) from None
    with replacing(options.folder) as draft:
        draft.mkdir()
        tokenizer, context = _tokenizer_and_context(options)
        rows = _rows(tokenizer, calibration, options.text, context, least=options.rows, most=options.rows)
        if evaluation is not None:
            test_rows = _rows(
                tokenizer, evaluation, options.eval_text, context, least=1, most=options.eval_rows
            )
        model = _load(options, rows).to("cpu" if options.offload else device)
        tokenizer.save_pretrained(draft)
        _check_room(model, options.sparsity, draft)
        before = None if evaluation is None else _measure(model, test_rows, "dense")
        prune(model, options.sparsity, [rows], include=options.include, exclude=options.exclude, **settings)
        save_pretrained(model, draft)
    size = text.size(sum(file.stat().st_size for file in folders.weights_in(options.folder).files))
    print(f"wrote {text.printable(str(options.folder))}: {size} of weights", flush=True)
    if before is not None:
        print(_comparison(before, _measure(model, test_rows, "pruned")))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{str(path)!r} is not UTF-8 text: {error}") from None


def _tokenizer_and_context(options: argparse.Namespace) -> tuple["PreTrainedTokenizerBase", int]:
    """Return the model's tokenizer, and the length of a row. Neither needs the weights."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

    if options.model.startswith((".", "/")) and not Path(options.model).is_dir():
        raise FileNotFoundError(f"there is no folder {options.model!r}")
    if folders.is_packed(Path(options.model)):
        raise ValueError(f"{options.model!r} is packed already: prune the dense model that it came from")
    try:
        config = AutoConfig.from_pretrained(options.model, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load {options.model!r}: {' '.join(str(error).split())}") from None
    kinds = config.architectures or ["ForCausalLM"]
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    if not (is_causal and kinds[0].endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))):
        raise ValueError(
            f"{options.model!r} is a {kinds[0]}, and this command takes causal language models: call "
            "sparsetensor.prune(model, sparsity, batches) from Python"
        )
    most = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    context = options.context or min(_CONTEXT, most)
    if not 2 <= context <= most:
        raise ValueError(f"--context must be at least 2, and this model takes at most {most:,} tokens")
    return tokenizer, context


def _rows(
    tokenizer: "PreTrainedTokenizerBase", content: str, path: Path, context: int, *, least: int, most: int
) -> torch.Tensor:
    """Return the first rows of the file's content, or say how much text `least` of them need."""
    from ..integrations.huggingface.measuring import first_tokens

    ids, needed = first_tokens(tokenizer, content, most * context), least * context
    if len(ids) < needed:
        characters = needed * (len(content) / len(ids) if len(ids) > 20 else 4)
        fewer = f"--rows {len(ids) // context}" if len(ids) >= context else "a shorter --context"
        raise ValueError(
            f"{str(path)!r} has {len(ids):,} tokens, and {least} x {context} takes {needed:,}, which is "
            f"about {round(characters, -2) or 100:,.0f} characters. Give more text, or else {fewer}"
        )
    return ids[: len(ids) // context * context].view(-1, context)


def _load(options: argparse.Namespace, rows: torch.Tensor) -> "PreTrainedModel":
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=options.dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{options.model!r} lacks the weights {text.some_names(missing)}")
    if rows.max() >= len(model.get_input_embeddings().weight):
        raise ValueError(f"the tokenizer of {options.model!r} gives tokens that its embedding lacks")
    return model  # type: ignore[no-any-return]


def _check_room(model: "PreTrainedModel", sparsity: float | str, folder: Path) -> None:
    """Raise if the disk cannot even hold the kept values."""
    parsed = parse_sparsity(sparsity)
    least = round(
        summary(model).dense_bytes * (parsed.n / parsed.m if isinstance(parsed, NOfM) else 1 - parsed)
    )
    if (free := shutil.disk_usage(folder).free) < least:
        raise OSError(
            f"the packed model needs over {text.size(least)}, and the disk has {text.size(free)} free"
        )


def _measure(model: "PreTrainedModel", rows: torch.Tensor, name: str) -> _Figures:
    from ..integrations.huggingface.measuring import perplexity, tokens_a_second

    print(f"measuring the {name} model on {len(rows)} x {rows.shape[1]} tokens", file=sys.stderr)
    nbytes = summary(model).packed_bytes
    return _Figures(perplexity(model, rows), nbytes, tokens_a_second(model, rows[0]))


def _comparison(before: _Figures, after: _Figures) -> str:
    def cells(name: str, figures: _Figures) -> list[str]:
        return [
            name,
            f"{figures.perplexity:,.2f}",
            text.size(figures.nbytes),
            f"{figures.tokens_a_second:.1f}",
        ]

    ratios = [f"{new / old:.2f}" for old, new in zip(before, after)]
    header = ["", "perplexity", "weights", "tokens a second"]
    return text.table(header, [cells("dense", before), cells("pruned", after)], ["ratio", *ratios])
