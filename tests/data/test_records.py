import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from myelin.common.errors import UserError
from myelin.data import records, sources
from tests.support.corpora import documents, framed, opened, stored, write_lines

TEXTS = ["NA", "2024-01-02", 'a, "b"; c\n\nd', "naïve 東京 🙂", " 007 ", "one\u2028line"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header="text"):
    out = io.StringIO()
    rows = [["id", header], *enumerate(TEXTS)]
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()


def as_windows_saves(text):
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()


def through_arrow(open_writer):
    out, rows = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with open_writer(out, rows.schema) as writer:
        writer.write_table(rows)
    return out.getvalue()


SAVED = {
    "plain.jsonl": LINES.encode(),
    "my données.JSONL": as_windows_saves("\n" + LINES.replace("}\n", "}\n  \n")),
    "escaped.ndjson": "\n".join(map(json.dumps, ROWS)).encode(),
    "lines [1].json": LINES.encode(),
    "array.json": as_windows_saves(json.dumps(ROWS, indent=2)),
    "strings.json": json.dumps(TEXTS).encode(),
    "indented.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "a.jsonl.GZ": gzip.compress(LINES.encode()),
    "a.json.bz2": bz2.compress(LINES.encode()),
    "a.csv.xz": lzma.compress(table().encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.csv.zst": pa.compress(table().encode(), "zstd", asbytes=True),
    "excel.CSV": as_windows_saves("\n" + table(";", " Text") + ";\n\n"),
    "a.tsv": table("\t", "content").encode(),
    "commas.tsv": table().encode(),
    "a.parquet": through_arrow(parquet.ParquetWriter),
    "stream.arrow": through_arrow(pa.ipc.new_stream),
    "file.arrow": through_arrow(pa.ipc.new_file),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("read_size", [3, 2**20])
def test_every_way_of_saving_gives_the_same_tokens(name, read_size, monkeypatch):
    monkeypatch.setattr(records, "_READ", read_size)
    Path(name).write_bytes(SAVED[name])
    assert stored(name) == framed(TEXTS)


def test_a_folder_is_read_in_order_with_each_text_file_a_document():
    Path("my texts/sub/.git").mkdir(parents=True)
    Path("my texts/sub/.git/HEAD").write_text("hidden")
    Path("my texts/b.TXT").write_bytes(as_windows_saves("é\n\nb\n"))
    Path("my texts/a.py").write_text("a")
    Path("my texts/sub/c.txt.gz").write_bytes(gzip.compress(b"c"))
    assert stored("my texts") == stored("my*") == framed(["a", "é\n\nb\n", "c"])
    assert stored("my texts/**/*.gz") == framed(["c"])


def test_a_folder_that_datasets_saved_is_read():
    import datasets

    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"text": "changed"})  # leaves its cache there
    assert stored("saved") == framed(TEXTS)


def test_a_test_split_is_never_trained_on_unasked():
    import datasets

    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows, test=rows).save_to_disk("saved")
    with pytest.raises(UserError, match="Name one, such as saved/train"):
        stored("saved")


GOOD = b'{"text": "a"}\n'
BROKEN = [
    ("a.jsonl", GOOD + b'\n{"text": "b\n' + GOOD, "line 3: this is not valid JSON"),
    ("a.jsonl", GOOD + b'{"text": "caf\xe9"}\n', "line 2: this is not UTF-8"),
    ("a.jsonl", GOOD + b'{"text": "\\ud83d"}\n', "line 2: the text has half a surrogate"),
    ("a.jsonl", GOOD + b'{"text": 5}\n', "line 2: 'text' holds 5"),
    ("a.jsonl", GOOD + b"[1]\n", "line 2: a row must be an object"),
    ("a.jsonl", b'\n{"q": "a", "r": "b"}\n', r"line 2: .*\['q', 'r'\].*data.column"),
    ("a.jsonl", GOOD + b'{"code": "404"}\n', "line 2: there is no column 'text'"),
    ("a.jsonl", b'{"title": "a b"}\n{"title": "b", "text": "c"}\n', "line 2: there is no obvious"),
    ("a.csv", b"id\n1\n2\n", r"line 2: there is no obvious text column.*\['id'\]"),
    ("a.jsonl", b'{"url": "https://a.b/c"}\n', "line 1: there is no obvious text column"),
    ("a.csv", b"No header here\nNor here\n", "line 2: there is no obvious text column"),
    ("a.jsonl", GOOD + b'{"text": "%s"}' % (b"a" * 200), "line 2: the row is over the limit"),
    ("a.jsonl.gz", gzip.compress(GOOD * 9)[:-9], "could not be read"),
    ("a.json", b'[\n{"text": "a"},\n{"text":\n oops}]', "line 4: this is not valid JSON"),
    ("a.json", b'[\n{"text": "a"},\n', "line 3: the array never ends"),
    ("a.json", b'[\n{"text": "%s"}]' % (b"a" * 900), "line 2: the row is over the limit"),
    ("a.csv", b'id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 fields"),
    ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3: unexpected end of data"),
    ("a.csv", b"text,id,text,,\na,1,b,,\n", "line 1: two columns are named 'text'"),
    ("a.jsonl", b'[\n{"text": "a"}]', "line 1: this is not valid JSON.*must be named .json"),
    ("a.txt", b"one\ntwo\ncaf\xe9\n", "line 3: this is not UTF-8"),
    ("a.txt", "text".encode("utf-16"), "line 1: this is not UTF-8"),
    ("a.txt", "text".encode("utf-16-le"), "line 1: this is not UTF-8"),
    ("a.parquet", SAVED["a.parquet"][:-20], "could not be read"),
    ("a.parquet", b"", "could not be read"),
    ("a.jsonl", b"\n\n", "holds no text"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_file_is_named_with_its_line(name, content, message, monkeypatch):
    monkeypatch.setattr(records, "ROW_LIMIT", 100)
    monkeypatch.setattr(records, "_READ", 7)
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name},? {message}"):
        opened(name)


@pytest.mark.parametrize("part_bytes", [7, 64, 301])
def test_a_file_split_into_parts_keeps_every_row_and_its_line_numbers(part_bytes, monkeypatch):
    monkeypatch.setattr(sources, "PART_BYTES", part_bytes)
    texts = documents(12, words=3)
    assert stored(write_lines("a.jsonl", texts)) == framed(texts)
    with Path("a.jsonl").open("a") as file:
        file.write("broken\n")
    with pytest.raises(UserError, match="line 13"):
        stored("a.jsonl")


def test_the_column_can_be_named_and_empty_documents_are_counted():
    write_lines("corpus/a.jsonl", ["a a", "", None, " \n", "b"], column="story")
    write_lines("corpus/b.jsonl", ["c c"], column="poem")
    Path("corpus/c.txt").write_text("d")
    expected = framed(["a a", "b", "c c", "d"])
    assert stored("corpus") == stored("corpus", column="story,poem") == expected
    assert "3 empty documents left out" in opened("corpus", column="story,poem").description
    with pytest.raises(UserError, match=r"b.jsonl, line 1: there is no column 'story'.*'poem'"):
        opened("corpus", column="story")


@pytest.mark.parametrize(
    "path", ["corpus", "/no/corpus", "./a/b", "here/corpus", "no/a.jsonl", "no/*", "a/b/c", "here"]
)
def test_a_missing_path_is_refused_without_asking_the_hub(path):
    Path("here").mkdir()
    with pytest.raises(UserError, match=r"matches no file|is an empty folder"):
        sources.find_source([path], "data.path")


def test_nested_objects_in_parquet_keep_only_their_own_keys():
    rows = [{"calls": [{"arguments": arguments}]} for arguments in ({"city": "Oslo"}, {"n": 0})]
    parquet.write_table(pa.Table.from_pylist(rows), "a.parquet")
    with Path("a.parquet").open("rb") as raw:
        read = records.read_records(Path("a.parquet"), raw, 0, 0)
        assert [record.fields for record in read] == rows
