from pathlib import Path

import pytest

from ratejax.runs.outputs import Outputs


def shown(folder):
    return {x.name: x.read_bytes() for x in folder.glob("[!.]*")}


def test_a_command_refreshes_and_prunes_only_its_own_unchanged_files(tmp_path):
    Outputs(tmp_path, "report").write({"a": b"1", "stale": b"1", "edited": b"1"})
    Outputs(tmp_path, "demo").write({"x.png": b"1"})
    Outputs(tmp_path, "demo").write({"x.pdf": b"1"})
    (tmp_path / "edited").write_bytes(b"mine")
    (tmp_path / "notes").write_bytes(b"mine")
    Outputs(tmp_path, "report", ["a"]).write({"a": b"2"}, prune=True)
    Outputs(tmp_path, "demo", ["x.png"]).write({"x.png": b"2"})
    ours = {"a": b"2", "x.png": b"2", "x.pdf": b"1"}
    assert shown(tmp_path) == ours | {"edited": b"mine", "notes": b"mine"}


@pytest.mark.parametrize("kind", ["edited", "unrecorded", "link", "dangling link", "folder"])
def test_a_user_s_file_stops_the_command_before_and_after_its_work(kind, tmp_path):
    outputs, path = Outputs(tmp_path, "report", "ab"), tmp_path / "b"
    outputs.write({"a": b"1"} | ({} if kind == "unrecorded" else {"b": b"1"}))
    path.unlink(missing_ok=True)
    if kind.endswith("link"):
        path.symlink_to("a" if kind == "link" else "nowhere")
    elif kind == "folder":
        path.mkdir()
    else:
        path.write_bytes(b"mine")
    before = path.lstat().st_ino
    with pytest.raises(FileExistsError, match="would replace b in"):
        Outputs(tmp_path, "report", "ab")
    with pytest.raises(FileExistsError, match="would replace b in"):
        outputs.write({"a": b"2", "b": b"2"})
    assert ((tmp_path / "a").read_bytes(), path.lstat().st_ino) == (b"1", before)


@pytest.mark.parametrize("renames", range(4))
def test_files_stay_ours_wherever_a_write_ends(renames, tmp_path, monkeypatch):
    outputs, allowed, replace = Outputs(tmp_path, "report"), [None] * renames, Path.replace
    outputs.write({"a": b"1", "stale": b"1"})
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *x: allowed.pop() or replace(*x))
        with pytest.raises(IndexError):
            outputs.write({"a": b"2", "b": b"2"}, prune=True)
    Outputs(tmp_path, "report", "ab").write({"a": b"3"}, prune=True)
    assert shown(tmp_path) == {"a": b"3"}


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "Upgrade"), ("[", "damaged")])
def test_a_record_that_cannot_be_read_says_why(text, message, tmp_path):
    (tmp_path / ".ratejax-demo.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        Outputs(tmp_path, "demo")


@pytest.mark.parametrize("address", ["gs://bucket/run", Path("s3://bucket/run")])
def test_an_address_makes_no_folder(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is an address"):
        Outputs(address, "demo")
    assert not list(tmp_path.iterdir())
