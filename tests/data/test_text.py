import pytest

from etude.core.errors import EtudeError
from etude.data import text
from etude.data.text import read_text


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_every_unicode_encoding_reads_alike(tmp_path, mark, encoding, ending):
    path = tmp_path / "a.toml"
    path.write_bytes(f"{mark}a = 'é𝄞'{ending}b = 2{ending}".encode(encoding))
    assert read_text(path) == "a = 'é𝄞'\nb = 2\n"


def test_an_older_encoding_is_refused_by_line(tmp_path):
    path = tmp_path / "a.toml"
    path.write_bytes(("plain\n" * 5000 + "café\n").encode("cp1252"))
    with pytest.raises(EtudeError, match=r"a\.toml, line 5001, is not UTF-8.*Save it as UTF-8"):
        read_text(path)


@pytest.mark.parametrize("name", ["absent", "."])
def test_what_is_not_a_file_is_named(tmp_path, name):
    with pytest.raises(EtudeError, match="Cannot read"):
        read_text(tmp_path / name)


def test_a_huge_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT", 10)
    (tmp_path / "a").write_text("x" * 11)
    with pytest.raises(EtudeError, match="more than 10 characters"):
        read_text(tmp_path / "a")
