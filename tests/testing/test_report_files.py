"""Reports and recordings lose nothing, whatever kind of path they are written to."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import rand

from triton_ops.__main__ import _main
from triton_ops.testing import destinations, record


@pytest.fixture
def calls(tmp_path):
    (path := tmp_path / "calls.jsonl").write_text(
        json.dumps({"op": "aten.neg", "args": [{"shape": [3], "dtype": "int8"}]})
    )
    return str(path)


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log").write_text("earlier\n")
    return path


@contextlib.contextmanager
def redirected(number, path, mode):
    """As a shell would, with buffered printing."""
    saved = os.dup(number)
    try:
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
        with open(number, "w", closefd=False) as stream, contextlib.redirect_stdout(stream):
            yield
    finally:
        os.dup2(saved, number)
        os.close(saved)


@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize(
    ("number", "name"),
    [
        (1, "/dev/stdout"),
        (2, "/dev/stderr"),
        (1, "/dev/fd/1"),
        (1, "/proc/self/fd/1"),
        (1, "link"),
        (2, "log"),
    ],
)
def test_a_redirected_stream_keeps_everything_in_order(calls, log, monkeypatch, number, name, mode):
    monkeypatch.chdir(log.parent)
    os.symlink("/dev/stdout", "link")
    with redirected(number, log, mode):
        status = _main(["check", calls, "--json", name, "--junit", name])
        print("later")
    text = log.read_text()
    places = [text.index(part) for part in ("Running", "1 passed, 0 failed", '"ok": true', "<?xml", "later")]
    assert status == 0 and places == sorted(places)
    assert text.startswith("earlier\n") == (mode == "a")


def test_recordings_follow_each_other_in_a_descriptor(log):
    x = rand(3)
    with open(log, "a") as file:
        for step in (x.neg, x.abs):
            with record(f"/dev/fd/{file.fileno()}"):
                step()
    earlier, *lines = log.read_text().splitlines()
    assert earlier == "earlier"
    assert [json.loads(line)["op"] for line in lines] == ["aten.neg.default", "aten.abs.default"]


def test_the_stream_of_another_process_is_added_to(log):
    wait = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with open(log, "a") as file, subprocess.Popen(wait, stdin=subprocess.PIPE, stdout=file) as child:
        destinations.write(f"/proc/{child.pid}/fd/1", "report\n")
    assert log.read_text() == "earlier\nreport\n"


def test_a_named_pipe_gets_one_report(calls, tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert _main(["check", calls, "--json", str(pipe), "--junit", str(pipe)]) == 2
    assert "named twice" in capsys.readouterr().err
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_text)
        assert _main(["check", calls, "--json", str(pipe)]) == 0
    assert json.loads(received.result())["ok"] and pipe.is_fifo()


def test_a_path_through_a_linked_folder_means_what_it_does_to_the_system(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "a/b")
    (tmp_path / "calls.jsonl").write_text("another file")
    with record(tmp_path / "link/../calls.jsonl"):
        rand(3)
    assert (tmp_path / "calls.jsonl").read_text() == "another file"
    assert "aten.randn" in (tmp_path / "a/calls.jsonl").read_text()


@pytest.mark.parametrize("command", ["check", "bench"])
def test_what_cannot_be_written_is_refused_before_the_work(calls, log, capsys, command):
    (loop := log.with_name("loop")).symlink_to("loop")
    with open(log) as read_only, open(calls, "a") as source:
        for path, words in [
            (f"/dev/fd/{read_only.fileno()}", "Bad file descriptor"),
            ("/dev/fd/987", "Bad file descriptor"),
            (f"/dev/fd/{source.fileno()}", "named twice"),
            (str(loop), "symbolic links"),
            (f"{log.parent}/folder/", "Is a directory"),
            ("", "No such file"),
        ]:
            assert _main([command, calls, "--json", path]) == 2
            printed = capsys.readouterr()
            assert words in printed.err and path in printed.err and not printed.out
    assert log.read_text() == "earlier\n" and len(os.listdir(log.parent)) == 3


def test_a_report_does_not_replace_the_file_that_the_other_goes_to(calls, log, capsys):
    with open(log, "a") as file:
        assert _main(["check", calls, "--json", f"/dev/fd/{file.fileno()}", "--junit", str(log)]) == 2
    assert "named twice" in capsys.readouterr().err and log.read_text() == "earlier\n"
