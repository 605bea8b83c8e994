import os
from dataclasses import dataclass

import pytest

from tvm_ep.errors import OptionError
from tvm_ep.runtime.storage import atomic, cache
from tvm_ep.runtime.storage.cache import Cache


@dataclass(frozen=True)
class Value:
    data: bytes


def get(folder, key, data=b"new"):
    return Cache(folder).get_or_make(key, Value, lambda: Value(data)).data


def entry(folder, key):
    return next(folder.rglob(f"{key}.tvmep"))


@pytest.mark.linux
def test_a_value_is_made_once_and_only_its_owner_can_touch_it(tmp_path):
    assert [get(tmp_path, "aa", b"old"), get(tmp_path, "aa")] == [b"old", b"old"]
    assert entry(tmp_path, "aa").stat().st_mode & 0o777 == 0o600
    assert entry(tmp_path, "aa").parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.linux
def test_what_others_could_have_written_is_not_read(tmp_path, caplog):
    get(tmp_path, "aa", b"old")
    entry(tmp_path, "aa").chmod(0o666)
    assert get(tmp_path, "aa", b"second") == b"second"
    entry(tmp_path, "aa").parent.chmod(0o777)
    assert get(tmp_path, "aa") == b"new"
    assert caplog.text.count("other users could write to it") == 2


def test_an_entry_under_another_key_is_not_used(tmp_path):
    get(tmp_path, "aa", b"old")
    entry(tmp_path, "aa").rename(entry(tmp_path, "aa").with_stem("bb"))
    assert get(tmp_path, "bb") == b"new"


@pytest.mark.parametrize("error", [OSError(28, "No space left"), OSError(30, "Read-only")])
def test_a_full_or_read_only_folder_warns_and_still_serves(tmp_path, monkeypatch, caplog, error):
    def refuse(*args, **kwargs):
        raise error

    get(tmp_path, "aa", b"old")
    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [get(tmp_path, "aa"), get(tmp_path, "bb")] == [b"old", b"new"]
    assert caplog.text.count(error.strerror) == 1


def test_the_least_recently_used_entries_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_EP_CACHE_LIMIT_MB", "1")
    for age, key in enumerate(["aa", "bb"]):
        get(tmp_path, key, bytes(400_000))
        os.utime(entry(tmp_path, key), (age, age))
    get(tmp_path, "aa")
    get(tmp_path, "cc", bytes(400_000))
    assert sorted(path.stem for path in tmp_path.rglob("*.tvmep")) == ["aa", "cc"]


def test_a_limit_of_zero_turns_it_off_and_a_bad_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_EP_CACHE_LIMIT_MB", "0")
    assert get(tmp_path, "aa") == b"new" and not list(tmp_path.iterdir())
    monkeypatch.setenv("TVM_EP_CACHE_LIMIT_MB", "1GB")
    with pytest.raises(OptionError, match="TVM_EP_CACHE_LIMIT_MB is '1GB'"):
        Cache(tmp_path)


def test_clear_removes_our_files_and_no_others(tmp_path):
    assert cache.info(tmp_path).entries == 0
    get(tmp_path, "aa", bytes(1000))
    (abandoned := entry(tmp_path, "aa").with_name(f".x{atomic.DRAFT_SUFFIX}")).touch()
    os.utime(abandoned, (0, 0))
    (tmp_path / "theirs.tvmep").touch()
    assert cache.info(tmp_path).bytes > 1000
    assert cache.clear(tmp_path).entries == 1
    assert cache.info(tmp_path).entries == 0
    assert (tmp_path / "theirs.tvmep").exists() and not abandoned.exists()


def test_space_around_an_environment_variable_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_EP_CACHE_LIMIT_MB", " 12 \r")
    monkeypatch.setenv("TVM_EP_CACHE_DIR", f"{tmp_path} ")
    assert (cache.info().folder, cache.info().limit_bytes) == (tmp_path, 12_000_000)


@pytest.mark.linux
def test_without_a_home_folder_it_lives_among_the_temporary_files(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "TVM_EP_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert [get(None, "aa", b"old"), get(None, "aa")] == [b"old", b"old"]
    assert cache.info().folder.parent == tmp_path
