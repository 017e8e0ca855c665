import csv
import json
import random

import datasets
import pytest

from flax_clm import DataError, DataTrainingArguments, ModelArguments
from flax_clm.data.sources import open_sources

AWKWARD = [
    "NA",
    "null",
    "007",
    "2024-01-02",
    'say "hi", then; go',
    "two\nlines\r\n",
    '"quoted',
    "tab\there",
    "é😀\u2028",
]


def documents(source):
    return [text for text in map("".join, source.documents()) if text]


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return documents(open_sources(DataTrainingArguments(train_file=path, **options), ModelArguments())[0])


def test_a_text_file_is_one_document_with_its_line_ends(tmp_path):
    assert read(tmp_path / "a.TXT", "\ufeffone\r\n\ntwo\n") == ["one\r\n\ntwo\n"]
    assert read(tmp_path / "a.TXT", keep_linebreaks=False) == ["onetwo"]


@pytest.mark.parametrize("seed", range(10))
def test_any_text_comes_back_unchanged_from_every_format(tmp_path, seed):
    rng = random.Random(seed)
    texts = AWKWARD + ["x" + "".join(rng.choices(AWKWARD + list(" ,;|\n"), k=5)) for _ in range(20)]
    rng.shuffle(texts)
    rows = [{"id": index, "text": text} for index, text in enumerate(texts)]
    lines = "\n".join(json.dumps(row, ensure_ascii=bool(seed % 2)) for row in rows)
    for name, content in [("a.jsonl", lines), ("a.json", lines), ("b.json", json.dumps(rows, indent=seed % 2 or None))]:
        assert read(tmp_path / name, content) == texts
    for name, delimiter in [("a.csv", ","), ("b.csv", ";"), ("a.tsv", "\t")]:
        with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=delimiter).writerows([["id", "text"], *enumerate(texts)])
        assert read(tmp_path / name) == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text\none\ntwo\n"),
        ("a.csv", "Export of May\n\nid;  TEXT \r\n1;one\r\n;\r\n\r\n2;two"),
        ("a.csv", "Text,\nid,text\n1,one\n2,two\n"),
        ("a.csv", "My notes\ntext\none\n\ntwo\n"),
        ("a.csv", "id,body\n1,one\n2,two\n"),
        ("a.csv", "title,Content\nx,one\ny,\nz,two\n"),
        ("a.jsonl", '{"Text": "one", "by": "x"}\n\n{"Text": null}\n{"text": "two"}\n'),
        ("a.jsonl", '{"n": 1, "code": "one"}\n{"n": 2, "code": "two"}'),
        ("a.json", '["one", "two"]'),
        ("a.json", '{"version": "1.0", "data": [{"text": "one"}, {"text": "two"}]}'),
        ("a.json", '{"id": {"0": 1, "1": 2}, "text": {"0": "one", "1": "two"}}'),
        ("a.csv", "Reviews\n\nid;body\n1;one\n2;two\n"),
        ("a.csv", "My export\nid,body\n1,one\n2,two\n"),
        ("a.csv", ",text\n0,one\n1,two\n"),
        ("a.csv", ",body\n0,one\n1,two\n"),
        ("a.json", '{\n "data": [{"text": "one"}, {"text": "two"}]\n}'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path / name, content) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nwhy,because\n", "no column 'text'.*--text_column_name: 'question', 'answer'"),
        ("a.csv", "the first of the documents\nthe second\n", "no column 'text'"),
        ("a.csv", "id,text\n1,one\n2,two, and more\n", "line 3 has 3 cells"),
        ("a.csv", 'id,text\n1,"one\n2,two\n', "line 2 has a stray or unclosed quote"),
        ("a.csv", "body,type\nfirst,text\nsecond,image\n", "no column 'text'"),
        ("a.csv", "1,Hello there\n2,Good morning\n", "no column 'text'"),
        ("a.csv", "text\none, and more\ntwo, and more\n", "line 2 has 2 cells"),
        ("a.jsonl", '{"id": "a1", "messages": []}\n{"id": "a2", "messages": []}', "no column 'text'"),
        ("a.csv", "text,text\none,two\n", "several columns"),
        ("a.jsonl", '{"text": "one"}\n{"text": \n', "line 2 isn't valid JSON"),
        ("a.jsonl", '{"text": "one"}\n{"text": 7}\n', "line 2: 'text' must be a string"),
        ("a.jsonl", '{"text": "one"}\n{"body": "two"}\n', "line 2: there is no 'text'"),
        ("a.jsonl", '{"text": "\\ud800"}\n', "surrogate"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.txt", "caf\xe9".encode("latin-1"), "isn't UTF-8"),
        ("a.txt", "", "is empty"),
        ("a.docx", "x", "Can't tell the format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_read_faithfully_is_an_error(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_dataset_gives_its_splits_unaltered(tmp_path, format):
    for split, texts in (("train", AWKWARD), ("validation", ["007"])):
        write = getattr(datasets.Dataset.from_dict({"content": texts}), f"to_{format}")
        write(tmp_path / "dataset" / f"{split}.{format}")
    model = ModelArguments(cache_dir=tmp_path / "cache")
    train, validation = open_sources(DataTrainingArguments(dataset_name=tmp_path / "dataset"), model)
    assert (documents(train), documents(validation)) == (AWKWARD, ["007"])


def test_a_cell_that_reads_like_a_header_is_a_row(tmp_path):
    assert read(tmp_path / "a.csv", "sentence\nfirst\ncontent\nlast\n") == ["first", "content", "last"]


@pytest.mark.parametrize("texts", [['"Open', "middle", 'close"'], ['"Hi," she said', "next"]])
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, texts):
    assert read(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts


@pytest.mark.parametrize("names", [["a.md", "b.txt", "c.txt"], ["one.txt", "the_test.txt"]])
def test_no_file_of_a_dataset_folder_is_silently_left_out(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("words")
    with pytest.raises(DataError, match=f"{names[0]} would be left out"):
        open_sources(DataTrainingArguments(dataset_name=tmp_path), ModelArguments())
