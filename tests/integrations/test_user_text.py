"""Reading text for calibration, in the forms in which people keep it."""

import bz2
import csv
import gzip
import importlib.util
import io
import json
import lzma
import tracemalloc
from pathlib import Path

import pytest

pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")

from sparsetensor.integrations.huggingface.calibration.user_text import TextReader  # noqa: E402
from tests.cli.tiny_folders import tiny_tokenizer  # noqa: E402

TEXTS = [f'Größe {n} is "big";\nreally, it is.' for n in range(30)]
RECORDS = [{"id": n, "url": f"https://example.org/{n}", "text": text} for n, text in enumerate(TEXTS)]
PARAGRAPHS = "\n\n".join(TEXTS)
MESSAGES = [{"role": "user", "content": "Add.\n\n1 2"}, {"role": "assistant", "content": "3"}]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def read(source, *columns, rows=4, template=True):
    """Return the text of the rows, which must each start with BOS."""
    tokenizer = tiny_tokenizer() if template else tiny_tokenizer(None)
    ids = TextReader(tokenizer, 32, columns).rows(str(source), rows)
    assert ids.shape == (rows, 32) and (ids[:, 0] == 1).all() and (ids[:, 1] != 1).all()
    return tokenizer.decode(ids[:, 1:].flatten())


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def table(records, encoding="utf-8", **options):
    writer = csv.DictWriter(content := io.StringIO(), records[0], **options)
    writer.writeheader()
    writer.writerows(records)
    return content.getvalue().encode(encoding)


def written(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    return name


FILES = {
    "plain.txt": PARAGRAPHS.encode(),
    "windows": PARAGRAPHS.replace("\n", "\r\n").encode("utf-8-sig"),
    "plain.txt.gz": gzip.compress(PARAGRAPHS.encode()),
    "plain.bz2": bz2.compress(PARAGRAPHS.encode()),
    "data [1].jsonl": lines(RECORDS),
    "bom.JSONL": b"\xef\xbb\xbf" + lines(RECORDS).replace(b"}\n", b"}\r\n\r\n"),
    "data.jsonl.gz": gzip.compress(lines(RECORDS)),
    "data.jsonl.xz": lzma.compress(lines(RECORDS)),
    "array.json": json.dumps(RECORDS, indent=1).encode(),
    "gaps.jsonl": lines([{"id": 0, "body": None}, *({"id": 1, "body": text} for text in TEXTS)]),
    "data.csv": table(RECORDS),
    "excel.csv": table(RECORDS, "utf-8-sig", delimiter=";"),
    "data.tsv.gz": gzip.compress(table(RECORDS, delimiter="\t")),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_its_text(name):
    assert PARAGRAPHS.startswith(read(written(name, FILES[name]))[:-1])


def test_parquet_and_saved_data_sets_give_their_text():
    data = datasets.Dataset.from_list(RECORDS)
    data.to_parquet("data.parquet")
    data.save_to_disk("saved")
    datasets.DatasetDict(test=data.select([5, 6]), train=data).save_to_disk("splits")
    for source in ("data.parquet", "saved", "splits"):
        assert PARAGRAPHS.startswith(read(source)[:-1])


def test_a_name_is_streamed_with_its_subset(monkeypatch):
    """`datasets` reads a local copy of a data set's repository here, as it would the hub's."""
    subsets = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("de", "en"))
    card = f"---\nconfigs:\n{subsets}---\n"
    written("hub/owner/corpus/README.md", card.encode())
    written("hub/owner/corpus/en.jsonl", lines(RECORDS))
    written("hub/owner/corpus/de.jsonl", lines([{"text": "nein"}]))
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *a, **k: load(f"hub/{name}", *a, **k))
    assert PARAGRAPHS.startswith(read("owner/corpus:en")[:-1])


@pytest.mark.parametrize(
    "record",
    [
        {"id": "a", "messages": MESSAGES},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]},
        {"conversations": [{"from": "human", "value": "Add.\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"instruction": "Add.", "input": "1 2", "output": "3", "text": "### Instruction: Add."},
        {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
    ],
)
def test_conversations_go_through_the_chat_template(record):
    source = written("chat.jsonl", lines([record] * 40))
    assert ("<user>Add.\n\n1 2</s><assistant>3</s>" * 9).startswith(read(source).replace("<s>", ""))
    assert ("Add.\n\n1 2\n\n3\n\n" * 40).startswith(read(source, template=False))


def test_messages_in_a_csv_cell():
    assert read(written("chat.csv", table([{"messages": json.dumps(MESSAGES)}] * 9))).startswith("<user>Add.")


def test_an_ambiguous_column_is_asked_for():
    source = written("news.csv", table([{"title": "Title", "body": text} for text in TEXTS]))
    for columns in ([], ["bdy"]):
        with pytest.raises(ValueError, match=r"'news\.csv': it has the columns 'title', 'body'.*--column"):
            read(source, *columns)
    assert PARAGRAPHS.startswith(read(source, "other", "body")[:-1])


def test_each_file_of_a_folder_contributes(capsys):
    written("data/a.txt", b"alpha " * 999)
    written("data/deep/b.jsonl.gz", gzip.compress(lines([{"text": "beta " * 999}])))
    written("data/c.py", b"gamma")
    written("data/.git/d.txt", b"delta " * 999)
    written("data/e.png", b"\x89PNG\0\0")
    content = read("data")
    assert all(word in content for word in ("alpha", "beta", "gamma")) and "delta" not in content
    assert "e.png': it is not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["large.txt", "large.jsonl"])
def test_only_the_start_of_a_large_file_is_read(name):
    with open(name, "wb") as file:
        file.write(PARAGRAPHS.encode() * 30 if name.endswith("txt") else lines(RECORDS) * 6000)
        file.truncate(2 * 10**9)  # The rest is NULs, which take no room and would be refused.
    read(written("first.jsonl", lines(RECORDS)))
    tracemalloc.start()
    try:
        assert PARAGRAPHS.startswith(read(name)[:-1])
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("nuls.txt", bytes(9999), "not usable text, since it holds NUL"),
        ("lines.txt", b"\n" * 9999, "not usable text, since it is empty or holds only white space"),
        ("empty.jsonl", b"", "not usable text, since it is empty"),
        ("wide.txt", ("plain text " * 99).encode("utf-16-le"), "not usable text.*Save it as UTF-8"),
        ("latin.txt", PARAGRAPHS.encode("latin-1"), "not UTF-8"),
        ("short.txt", b"a few words", r"has \d+ tokens, and one row takes 32"),
        ("records.txt", lines(RECORDS), r"must end in \.jsonl"),
        ("cut.txt.gz", FILES["plain.txt.gz"][:60], "ended before"),
        ("broken.jsonl", b'{"text": "a"}\n{"text": ', "cannot read 'broken.jsonl'"),
        ("broken.parquet", b"PAR1", "cannot read 'broken.parquet'"),
        ("tokens.jsonl", lines([{"input_ids": [1, 2]}]), "it has the columns 'input_ids'"),
        ("turns.jsonl", lines([{"messages": [{"who": "me"}]}]), "neither text nor a list of messages"),
        ("data.zip", b"PK", "unpack it"),
        ("images/a.png", b"\x89PNG", "none of its files is usable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_usable_text_is_refused(name, content, message):
    with pytest.raises(ValueError, match=message):
        read(Path(written(name, content)).parts[0])


def test_plain_text_needs_no_datasets_library(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "datasets" else find(name))
    assert PARAGRAPHS.startswith(read(written("plain.txt.gz", FILES["plain.txt.gz"]))[:-1])
    with pytest.raises(ValueError, match="pip install datasets"):
        read(written("data.csv", FILES["data.csv"]))


@pytest.mark.parametrize("change", [{"weight": 1}, {"content": [{"type": "text", "text": "3"}]}])
def test_messages_that_differ_in_their_keys_or_types_give_the_same_text(change):
    uneven = [{"messages": [MESSAGES[0], MESSAGES[1] | change]}] * 30
    assert read(written("uneven.jsonl", lines(uneven))) == read(
        written("even.jsonl", lines([{"messages": MESSAGES}] * 30))
    )


def test_a_column_of_images_is_not_decoded():
    data = datasets.Dataset.from_list(
        [{"text": text, "photo": {"bytes": b"no image", "path": None}} for text in TEXTS]
    )
    data.cast_column("photo", datasets.Image()).to_parquet("data.parquet")
    assert PARAGRAPHS.startswith(read("data.parquet")[:-1])
