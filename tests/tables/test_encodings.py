import gzip
import json

import pytest

from posttrain.core.errors import UserError
from posttrain.tables import read_rows, text

FILLER = "What is two and two?\n" * 10_000


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "a.csv").write_bytes(content)
        rows = read_rows(tmp_path / "a.csv", expected=["question"], **options)
        return [row.values["question"] for row in rows]

    return write_and_read


@pytest.mark.parametrize(
    "words", ["£5 or £bn", "naïve café", "¡Hola!", "¼ × ¾", "x³y at 20°C", "Søren’s œuvre"]
)
def test_western_text_is_read_and_said_to_be_a_guess(read, caplog, words):
    assert read(f"question\n{words}\n".encode("cp1252")) == [words]
    assert "Windows-1252" in caplog.text
    assert "--encoding" in caplog.text


@pytest.mark.parametrize(
    "words", ["√", "│×", "≤\u200b\u200b", "Ã©", "Łódź", "\x1b[0m é", "a+AGE-b", "\x01\x02é"]
)
def test_utf8_is_never_taken_for_anything_else(read, caplog, words):
    assert read(f"question\n{words}\n".encode()) == [words]
    assert not caplog.text


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("Łódź", "cp1250"),
        ("Lech Wałęsa", "windows-1250"),
        ("Příliš žluťoučký", "cp1250"),
        ("Сколько", "cp1251"),
        ("りんごは何個ですか", "shift_jis"),
        ("有多少个苹果", "gbk"),
    ],
)
def test_another_code_page_is_refused_until_it_is_named(read, caplog, words, encoding):
    content = f"question\nTwo?\n{words}\n".encode(encoding)
    with pytest.raises(UserError, match=r"a\.csv line 3: .*--encoding"):
        read(content)
    assert read(gzip.compress(content), encoding=encoding) == ["Two?", words]
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, encoding):
    assert read(f"question\n{FILLER}café\n".encode(encoding))[-1] == "café"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("block", [9, 10, 11, 12, 13, 14])
def test_a_block_may_end_within_a_character_or_a_line_end(read, monkeypatch, encoding, block):
    monkeypatch.setattr(text, "_BLOCK", block + 7 * (encoding == "utf-16"))
    assert read('question\r\n"a€\r\nb"\r\n€\r\n'.encode(encoding)) == ["a€\nb", "€"]


@pytest.mark.parametrize(("between", "line"), [("", 3), (FILLER, 10_003)], ids=["near", "far"])
@pytest.mark.parametrize("order", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_one_stray_byte_in_utf8_is_refused(read, between, line, order):
    with pytest.raises(UserError, match=f"line {line}: .*mixed"):
        read(f"question\ncafé\n{between}".encode(order[0]) + "thé noir\n".encode(order[1]))


@pytest.mark.parametrize("name", ["klingon", "hex", "rot13", "", "a\0"])
def test_an_unknown_name_is_refused(read, name):
    with pytest.raises(UserError, match="is not a known encoding"):
        read(b"question\nTwo?\n", encoding=name)


@pytest.mark.parametrize(("name", "line"), [("utf-8", 3), ("ascii", 3), ("shift_jis", 3), ("utf-16", 1)])
def test_bytes_that_do_not_fit_the_name_are_refused(read, name, line):
    with pytest.raises(UserError, match=f"line {line}: the text does not fit --encoding {name}"):
        read(b"question\nTwo?\ncaf\xe9 \n", encoding=name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_code_page_named_for_one_file_does_not_garble_another(read, caplog, encoding):
    assert read("question\nŁódź\n".encode(encoding), encoding="cp1250") == ["Łódź"]
    assert "--encoding is not used" in caplog.text


@pytest.mark.parametrize("shape", ["%s", "[%s]"])
def test_json_takes_the_named_encoding(tmp_path, shape):
    row = {"question": "表は何ですか"}  # In Shift JIS, the second byte of 表 is a backslash.
    (tmp_path / "a.json").write_bytes((shape % json.dumps(row, ensure_ascii=False)).encode("shift_jis"))
    assert [each.values for each in read_rows(tmp_path / "a.json", encoding="shift_jis")] == [row]
