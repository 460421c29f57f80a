import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns
from shardmill.sources.tables.parsing import parse_table
from shardmill.store import files
from support.sources import contents, rows, write_files, zip_bytes

HEADER = ["url", "label", "caption", "price"]
RECORDS = [
    ["http://h/w_10,h_20/a.jpg", "007", 'a café, "open"\nall night', "1.50"],
    ["http://h/b.jpg", "NA", "déjà vu; naïve", "02"],
    ["http://h/c.jpg", "", "", ""],
]
EXPECTED = [
    (url, label or None, [caption] if caption else None, price) for url, label, caption, price in RECORDS
]


def saved(header=HEADER, delimiter=",", ending="\n", before="", after=""):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *RECORDS])
    return (before + text.getvalue() + after).replace("\n", ending)


def parquet(columns):
    data = io.BytesIO()
    pq.write_table(pa.table(columns), data)
    return data.getvalue()


OBJECTS = [dict(zip(HEADER, record, strict=True)) for record in RECORDS]
JSONL = "\n".join(json.dumps(record, ensure_ascii=False) for record in OBJECTS)
FORMS = {
    "plain": saved(),
    "bom": saved().encode("utf-8-sig"),
    "utf-16": saved(delimiter="\t").encode("utf-16"),
    "windows-1252": saved(delimiter=";", ending="\r\n").encode("cp1252"),
    "old mac": saved(ending="\r"),
    "title": saved(before="Photos, by URL\n\nurl\n", after="\n,,,\n \n"),
    "sep line": saved(delimiter=";", before="sep=;\n"),
    "capitals": saved(header=[" URL", "Label ", "CAPTION", "price"]),
    "header again": saved(after="url,label,caption,price\n"),
    "unquoted commas": saved().replace(f'"{RECORDS[0][0]}"', RECORDS[0][0]),
    "short row": saved().replace("c.jpg,,,", "c.jpg"),
    "gzip": gzip.compress(saved().encode()),
    "jsonl": JSONL,
    "jsonl under a comment": f"// exported today\n{JSONL}",
    "jsonl in utf-16": (JSONL.replace("\n", "\r\n\r\n")).encode("utf-16"),
    "json": json.dumps(OBJECTS, indent=2).encode("utf-8-sig"),
    "parquet": parquet(pa.Table.from_pylist(OBJECTS)),
}


@pytest.fixture
def table(list_, data):
    def list_table(content, **options):
        return list_({"kind": "table", "uri": write_files(data, {"t.csv": content}) / "t.csv", **options})

    return list_table


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(table, form):
    listing = table(FORMS[form])
    assert rows(listing, "uri", "label", "captions", "user.price") == EXPECTED
    assert (listing.classes, set(rows(listing, "status", "stamp"))) == (["007", "NA"], {("kept", None)})


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=12), min_size=1, max_size=5
    ),
    st.sampled_from(",;\t|"),
)
def test_any_quoted_text_comes_back(notes, delimiter):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writerows([["note", "path"], *[[note, "a.jpg"] for note in notes]])
    assert parse_table(text.getvalue().encode("utf-8-sig"), "t", TableColumns())["note"].to_pylist() == notes


def test_columns_can_have_any_names_and_paths_a_root(table, data):
    write_files(data, {"img/a/1.jpg": "one", "img/2.jpg": "two", "secret.jpg": "no"})
    text = f"Image Key;Category;SKU;label\na\\1.jpg;cat;s1;x\n{data}/img/2.jpg;;s2;y\n"
    text += "../secret.jpg;cat;s3;z\n3.jpg;cat;s4;"
    listing = table(
        text, root=data / "img", columns={"path": "image_key", "label": "category", "group": "sku"}
    )
    assert rows(listing, "key", "label", "group", "user.label", "reason") == [
        ("a/1.jpg", "cat", "s1", "x", None),
        ("2.jpg", None, "s2", "y", None),
        ("../secret.jpg", "cat", "s3", "z", "its path leaves the source's root"),
        ("3.jpg", "cat", "s4", "", "the file is missing"),
    ]
    assert contents(listing) == [b"one", b"two"]


def test_a_local_table_without_a_root_may_name_any_file(table, data, tmp_path):
    write_files(tmp_path, {"a.jpg": "a", "b c.jpg": "b", "data/d.jpg": "d"})
    listing = table(f"../a.jpg\nhttp://h/1.jpg\n{(tmp_path / 'b c.jpg').as_uri()}\n./d.jpg\nftp://h/e.jpg\n")
    assert rows(listing, "uri") == [
        f"{tmp_path}/a.jpg",
        "http://h/1.jpg",
        f"{tmp_path}/b c.jpg",
        f"{data}/d.jpg",
        None,
    ]


def test_a_table_in_an_archive_keeps_to_it(list_, data):
    members = {"set/metadata.csv": f"file_name,label\n1.jpg,cat\n{data}/out.jpg,cat\n", "set/1.jpg": "one"}
    write_files(data, {"set.zip": zip_bytes(members), "out.jpg": "no"})
    for uri in ("set.zip", "set.zip/set/metadata.csv"):
        listing = list_({"kind": "table", "uri": data / uri})
        assert (rows(listing, "status"), contents(listing)) == (["kept", "failed"], [b"one"])


def test_plain_lists(table):
    urls = ["http://h/a,b.jpg", "http://h/c?x=1,2"]
    assert rows(table("My links\n# a comment\n\n" + "\r\n".join(urls)), "uri") == urls
    assert rows(table("url\n" + "\n".join(urls)), "uri") == urls
    assert rows(table("a b.JPEG 10\nc.jpg 2\n"), "key", "label") == [("a b.JPEG", "10"), ("c.jpg", "2")]


def test_a_bad_row_fails_alone(table):
    text = 'url,caption,label\nhttp://h/1.jpg,"open quote,a\nhttp://h/2.jpg,one, two,b\n,lost,c\nhttp://h/4.jpg,"ok",d\n'
    listing = table(text)
    assert rows(listing, "status") == ["kept", "failed", "failed", "kept"]
    assert rows(listing, "captions", "label")[::3] == [(['"open quote'], "a"), (["ok"], "d")]
    assert "4 cells" in rows(listing, "reason")[1]
    assert rows(listing, "source")[2].endswith("t.csv, row 3")


def test_jsonl_with_bad_lines_and_mixed_types(table):
    lines = [
        '{"url": "http://h/1", "label": 7, "v": [1, 2]}',
        "{broken",
        '{"url": "http://h/2", "label": "x", "caption": "\\ud83d"}',
    ]
    listing = table("\n".join(lines))
    assert rows(listing, "status", "label", "captions", "user.v") == [
        ("kept", "7", None, [1, 2]),
        ("failed", None, None, None),
        ("kept", "x", ["\ufffd"], None),
    ]


def test_typed_parquet_columns(table):
    listing = table(parquet({"URL": ["http://h/1", "http://h/2"], "label": [3.0, float("nan")], "n": [1, 2]}))
    assert rows(listing, "label", "user.n") == [("3", 1), (None, 2)]


def test_several_labels(table):
    expected = [(None, ["a", "b"]), ("b", ["b"]), (None, None)]
    text = "url,label\nhttp://h/1,a; b\nhttp://h/2,b\nhttp://h/3,\n"
    assert rows(table(text, label_separator=";"), "label", "labels") == expected
    columns = {"url": ["http://h/1", "http://h/2", "http://h/3"], "labels": [["a", "b"], ["b"], []]}
    assert rows(table(parquet(columns)), "label", "labels") == expected


def test_a_repeated_image_has_ids_of_its_own_and_shares_its_captions(table):
    once = table("url,caption\nhttp://h/1,one\nhttp://h/2,other\n")
    listing = table("url,caption\nhttp://h/1,one\nhttp://h/2,other\nhttp://h/1,two\nhttp://h/1,one\n")
    assert rows(listing, "captions") == [["one", "two"], ["other"], ["two"], ["one"]]
    assert len(set(rows(listing, "id"))) == 4
    assert rows(listing, "id")[:2] == rows(once, "id")


@pytest.mark.parametrize(
    "column",
    [
        lambda url: pa.array([[url, None], None]),
        lambda url: pa.array([{"width": 3, "links": [url]}, None]),
        lambda url: pa.array([[("small", url)], []], pa.map_(pa.string(), pa.large_string())),
    ],
    ids=["list", "struct", "map"],
)
def test_secrets_leave_the_urls_inside_a_users_column(list_, data, column):
    table = pa.table({"path": ["a.jpg", "b.jpg"], "more": column("https://h/a.jpg?sig=hunter2")})
    pq.write_table(table, data / "t.parquet", row_group_size=1)
    listing = list_({"kind": "table", "uri": data / "t.parquet"})
    assert rows(listing, "user.more") == column("https://h/a.jpg?sig=***").to_pylist()


def test_secrets_stay_in_the_locator(table):
    def signed(secret):
        url = f"https://me:{secret}@h/a.jpg?v=2&X-Amz-Date={len(secret)}&X-Amz-Signature={secret}"
        return table(f"url,thumb\n{url},{url}\n")

    listing = signed("hunter2")
    assert "hunter2" in rows(listing, "uri")[0]
    assert "hunter2" not in str(
        [listing.samples.drop_columns("uri").to_pylist(), listing.notes, listing.counts]
    )
    assert rows(listing, "id") == rows(signed("new"), "id")
    assert rows(listing, "key") == ["https://h/a.jpg?v=2"]


def test_a_root_on_the_web_starts_each_url(table):
    listing = table("path\na b.jpg\n", root="https://h/img/?sig=abc")
    assert rows(listing, "key", "uri", "status") == [("a b.jpg", "https://h/img/a%20b.jpg?sig=abc", "kept")]


def test_s3_keys_cost_a_listing_and_no_request_each(table, bucket, monkeypatch):
    import s3fs

    fs, path = files.filesystem(bucket)
    fs.pipe({f"{path}/img/{number}.jpg": b"%d" % number for number in range(30)})
    calls, call = [], s3fs.S3FileSystem._call_s3
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", lambda *a, **k: calls.append(a[1]) or call(*a, **k))
    for start, options in ((f"{bucket}/img/", {}), ("", {"root": f"{bucket}/img"})):
        calls.clear()
        listing = table("path\n" + "".join(f"{start}{number}.jpg\n" for number in range(31)), **options)
        assert len(calls) < 6
        assert contents(listing) == [b"%d" % number for number in range(30)]
        assert rows(listing, "reason")[30] == "the file is missing"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("\n", {}, "is empty"),
        ("url,label\n", {}, "lists no images"),
        ("foto,art\na.jpg,cat\n", {}, "no column named path or url .*foto, art"),
        ("art,foto\ncat,a.jpg\n", {}, "no column named path or url"),
        ("http://h/a.jpg,cat,red\n", {}, "add a header row"),
        ('{"foto": "a.jpg"}', {}, "no column named path or url .*foto"),
        ("url,kind\nhttp://h/1,a\n", {"columns": {"label": "sort"}}, "no column 'sort'.*columns.label"),
        (zip_bytes({"xl/workbook.xml": ""}), {}, "save it as CSV"),
        (parquet({"url": ["x"]})[:-9], {}, "not a valid Parquet file"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(table, content, options, message):
    with pytest.raises(InputError, match=f"t.csv .*{message}"):
        table(content, **options)


def table_beside(root, text, *images):
    write_files(root, {"t.csv": text} | {name: name for name in images})
    return {"kind": "table", "uri": root / "t.csv"}


def test_a_path_may_lack_its_suffix_or_spell_an_accent_otherwise(list_, data):
    images = ["1.jpg", "2.png", "caf\xe9.jpg"]
    listing = list_(table_beside(data, "path\n1\n3\n2\ncafe\u0301.jpg\n1.png", *images))
    assert rows(listing, "status") == ["kept", "failed", "kept", "kept", "failed"]
    assert contents(listing) == [name.encode() for name in images]


@pytest.mark.parametrize(
    ("labels", "classes", "note"),
    [
        (["10.0", "", "2.0"], ["2", "10"], "no val split"),
        (["1.0", "1.5"], ["1.0", "1.5"], "no val split"),
        (["-1", "10", "2", "0"], ["0", "2", "10", "-1"], "if it means unlabelled, leave it blank"),
    ],
)
def test_numbers_as_pandas_writes_them(list_, data, labels, classes, note):
    text = "path,label\n" + "".join(f"{at}.jpg,{label}\n" for at, label in enumerate(labels))
    listing = list_(table_beside(data, text))
    assert listing.classes == classes and note in listing.notes[0]


def test_a_bad_row_leaves_no_class_behind(list_, data):
    listing = list_(table_beside(data, "path,label\n1.jpg,cat\n2.jpg,big,red\n,Total", "1.jpg", "2.jpg"))
    assert (rows(listing, "status"), listing.classes) == (["kept", "failed", "failed"], ["cat"])


def test_a_table_without_labels_says_how_to_name_their_column(list_, data):
    assert "another (breed) holds the classes" in list_(table_beside(data, "path,breed\n1.jpg,pug")).notes[0]


def test_urls_that_differ_only_in_a_hidden_key_stay_apart(table):
    urls = [f"http://h/get?key=hush{number}&w=1" for number in range(2)]
    both, second = (table("\n".join(["url", *chosen])) for chosen in (urls, urls[1:]))
    assert rows(both, "source", "uri") == [("http://h/get?key=***&w=1", url) for url in urls]
    assert rows(both, "id")[1:] == rows(second, "id") and "hush" not in str(rows(both, "key"))
    assert not any("earlier row" in note for note in both.notes)


def test_a_folder_of_tables_lists_as_one_table(list_, data):
    tables = {
        "1.csv": "path,label\na.jpg,cat\n,dog\n",
        "2.csv": "path\n",
        "3.jsonl": '{"path": "b.jpg", "n": 1}',
    }
    write_files(data, tables | {"more/4.csv": "path\na.jpg\n", "a.jpg": "a", "b.jpg": "b", "more/a.jpg": "c"})
    listing = list_({"kind": "table", "uri": data})
    assert contents(listing) == [b"a", b"b", b"c"] and listing.classes == ["cat"]
    assert rows(listing, "key", "user.n") == [("a.jpg", None), ("", None), ("b.jpg", 1), ("more/a.jpg", None)]
    assert rows(listing, "source", "reason")[1] == (f"{data}/1.csv, row 2", "the row names no image")
