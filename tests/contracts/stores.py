"""What every store must do. A subclass provides the `store` fixture."""

import os
import random
import time

import pytest

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.store import Attributes
from airflow_provider_kinetic.runtime.stores import Stores


class StoreContract:
    @pytest.mark.parametrize("key", ["plain", "a/b/c.json", "a b/é 模型 #1?%20.bin"])
    def test_write_read_and_delete(self, store, key):
        assert (store.read(key), store.exists(key)) == (None, False)
        store.write(key, b"one")
        store.write(key, b"\x00two")
        assert (store.read(key), store.exists(key)) == (b"\x00two", True)
        store.delete(key)
        store.delete(key)
        assert store.read(key) is None

    def test_first_create_wins(self, store):
        assert store.create("key", b"first")
        assert not store.create("key", b"second")
        assert store.read("key") == b"first"

    def test_list_takes_whole_folder_names(self, store):
        for key in ("a/1", "a/deep/2", "ab/3"):
            store.write(key, key.encode())
        assert store.list("a") == {"a/1": 3, "a/deep/2": 8}
        assert store.list("absent") == {}
        assert (store.folders("a"), store.folders("absent")) == ({"deep"}, set())
        assert len(store.list("")) == 3
        assert not store.exists("a")

    def test_children_are_one_level_of_a_folder(self, store):
        for key in ("a/1", "a/deep/2", "a/deep/3", "a/dot", "ab/3", "b"):
            store.write(key, key.encode())
        store.make_folder("a/empty")
        assert list(store.children("")) == [("a/", 0), ("ab/", 0), ("b", 1)]
        assert dict(store.children("a/")) == {"a/1": 3, "a/deep/": 0, "a/dot": 5, "a/empty/": 0}
        assert dict(store.children("a/d")) == {"a/deep/": 0, "a/dot": 5}
        assert dict(store.children("b")) == {"b": 1}
        assert [*store.children("a/empty/"), *store.children("absent/")] == []

    @pytest.mark.parametrize("size", [0, 5, 20 * 2**20])
    def test_file_goes_up_and_down(self, store, tmp_path, size):
        content = os.urandom(size)
        (tmp_path / "up").write_bytes(content)
        store.upload("file", tmp_path / "up")
        store.download("file", tmp_path / "new" / "down")
        assert (tmp_path / "new" / "down").read_bytes() == content

    def test_copy_replaces_only_if_it_may(self, store, tmp_path):
        local = Stores().open(str(tmp_path / "local"))
        local.write("file", b"from the disk")
        store.write("a b/é", b"from the store")
        for source, key, content in (
            (local, "file", b"from the disk"),
            (store, "a b/é", b"from the store"),
        ):
            store.write("taken", b"first")
            assert not store.copy("taken", source, key, replace=False)
            assert store.read("taken") == b"first"
            assert store.copy("taken", source, key, replace=True)
            assert store.copy(f"free/{key}", source, key, replace=False)
            assert store.read("taken") == store.read(f"free/{key}") == content
        assert (store.describe("taken").size, store.describe("absent")) == (14, None)
        with pytest.raises(KineticError, match="absent is gone"):
            store.copy("key", store, "absent", replace=True)

    @pytest.mark.parametrize("content", [b"", b"#!/bin/sh"])
    @pytest.mark.parametrize("replace", [False, True])
    def test_copy_has_the_attributes_that_it_is_given(self, store, tmp_path, content, replace):
        local, began = Stores().open(str(tmp_path / "local")), time.time()
        local.write("file", content)
        copies = [
            ("set/a", local, "file", Attributes((10**18 + 1,), is_executable=True)),
            ("set/b", store, "set/a", Attributes((0,))),
        ]
        for key, source, source_key, given in copies:
            assert store.copy(key, source, source_key, replace=replace, attributes=given)
        for listed, (key, *_, given) in zip(store.scan("set"), copies, strict=True):
            downloaded = store.download(key, tmp_path / "down")
            for found in (store.describe(key).attributes, listed.attributes or downloaded):
                assert (found.times[:1], found.is_executable) == (given.times, given.is_executable)
            assert listed.created_at > began - 2

    def test_peek_answers_only_for_the_listed_content(self, store):
        store.write("a/key", b"first")
        (listed,) = store.scan("a")
        assert store.peek(listed).is_executable is False
        store.delete("a/key")
        assert store.peek(listed) is None

    def test_download_of_a_missing_object_names_it(self, store, tmp_path):
        with pytest.raises(KineticError, match="absent is gone"):
            store.download("absent", tmp_path / "down")

    @pytest.mark.parametrize("size", [0, 9 * 2**20 + 1])
    def test_object_is_streamed_in_blocks(self, store, size):
        data = random.Random(1).randbytes(size)
        store.write("a/lr%2F1 #2?", data)
        blocks = list(store.stream("a/lr%2F1 #2?"))
        assert b"".join(blocks) == data
        assert all(len(block) <= 8 * 2**20 for block in blocks)
        with pytest.raises(KineticError, match="absent is gone"):
            list(store.stream("absent"))

    def test_scan_gives_a_folder_in_the_order_of_its_keys(self, store):
        for key in ("a/b/c", "a/b.txt", "a/A", "ab"):
            store.write(key, key.encode())
        found = [(each.key, each.size) for each in store.scan("a")]
        assert found == [("a/A", 3), ("a/b.txt", 7), ("a/b/c", 5)]
