"""One suite for every kind of store, and what keeps a store to one fleet."""

import secrets
import sys

import pytest

from support import s3
from tunefleet import FleetError, InputError
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.store import FolderStore, StoreError, store_of
from tunefleet_common.store.archive import read_log
from tunefleet_common.system.settings import Settings
from tunefleet_controller.persistence.store_ownership import StoreOwnership


def open_store(url, folder):
    return store_of(Settings(home=folder / "home", store=url))


@pytest.fixture(params=["folder", "object store", "file system"])
def store(request, tmp_path, s3_port):
    urls = {"object store": f"s3://{s3.BUCKET}/{secrets.token_hex(4)}/", "file system": f"local://{tmp_path}/store"}
    return open_store(urls.get(request.param, f"file://{tmp_path}/store"), tmp_path)


def test_what_is_not_there(store):
    assert (store.find("a/b"), store.exists("a/b"), store.names("a"), store.files("a")) == (None, False, [], {})
    store.remove("a")
    for read in (
        store.read,
        store.local_folder,
        lambda name: list(store.blocks(name)),
        lambda name: store.copy(name, "c"),
    ):
        with pytest.raises(FileNotFoundError):
            read("a/b")
    with pytest.raises(FileNotFoundError), store.local_file("a/b"):
        pass


def test_a_file_is_replaced_whole_or_not_at_all(store):
    store.write("a/b", b"old")
    with pytest.raises(ZeroDivisionError), store.writing("a/b") as path:
        path.write_bytes(b"half")
        raise ZeroDivisionError
    assert (store.read("a/b"), store.names("a")) == (b"old", ["b"])
    store.write("a/b", b"one\ntwo\n")
    with store.reading("a/b") as file, store.local_file("a/b") as path:
        assert (list(file), path.read_bytes(), store.read("a/b", 4)) == ([b"one\n", b"two\n"], b"one\ntwo\n", b"two\n")
    assert not list(store.workspace.rglob(".partial*"))


def test_a_copy_outlives_its_source_and_removing_spares_names_that_only_begin_alike(store):
    with store.writing("runs/1") as folder:
        (folder / "base").mkdir(parents=True)
        (folder / "base" / "é [1].bin").write_bytes(b"12")
        (folder / "empty").touch()
    store.copy("runs/1", "runs/10")
    store.copy("runs/1/empty", "runs/11")
    store.remove("runs/1")
    assert (store.files("runs/10"), store.read("runs/11")) == ({"base/é [1].bin": 2, "empty": 0}, b"")
    assert (store.files("runs/1"), store.names("runs")[-2:]) == ({}, ["10", "11"])
    assert (store.local_folder("runs/10") / "base" / "é [1].bin").read_bytes() == b"12"
    assert store.location_of(store.url_of("runs/10")) == "runs/10"


def test_a_log_is_read_in_the_order_of_its_tasks(store):
    for piece, text in (("01-z", "one\n"), ("02-a", ""), ("03-b", "two\nthree\n")):
        (path := store.log_path(RunKey("s", 1), piece)).parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(text)
        store.publish(path)
    assert read_log(store, RunKey("s", 1), None) == "one\ntwo\nthree\n"
    assert [read_log(store, RunKey("s", 1), tail).split("\n")[1:] for tail in (8, 12)] == [
        ["three", ""],
        ["two", "three", ""],
    ]


def test_a_store_that_refuses_is_not_taken_for_an_empty_one(s3_port, tmp_path, monkeypatch):
    system = (store := open_store(f"s3://{s3.BUCKET}/x", tmp_path))._opened[0]
    monkeypatch.setitem(store.__dict__, "_opened", (type(system)(key="tests", secret="wrong"), f"{s3.BUCKET}/x"))
    for ask in (store.find, store.exists, store.names, store.files, store.remove, lambda name: store.write(name, b"")):
        with pytest.raises(StoreError, match="the credentials"):
            ask("a")


@pytest.mark.parametrize(
    ("url", "message"), [("gs://bucket", "its extra `gcs`"), ("s4://kim:secret@bucket", "Protocol not known")]
)
def test_a_url_that_cannot_be_opened_says_why(url, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match=message) as refusal:
        open_store(url, tmp_path).check_format()
    assert "secret" not in str(refusal.value)


def test_a_store_passes_to_a_new_fleet_only_when_the_last_has_ended_and_never_back(tmp_path):
    store = FolderStore(tmp_path)
    with pytest.raises(InputError, match="holds nothing of this fleet's"):
        StoreOwnership(store, 60).take("first", has_sweeps=True)
    (first := StoreOwnership(store, 60)).take("first", has_sweeps=False)
    with pytest.raises(FleetError, match="did not stop in order"):
        (second := StoreOwnership(store, 60)).take("second", has_sweeps=False)
    StoreOwnership(store, 60).take("first", has_sweeps=True)
    with pytest.raises(InputError, match="Another fleet is using"):
        second.take("second", has_sweeps=False)
    first.leave()
    StoreOwnership(store, 60).take("second", has_sweeps=False)
    with pytest.raises(InputError, match="belongs to another fleet"):
        StoreOwnership(store, 60).take("first", has_sweeps=True)
