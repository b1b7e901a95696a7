import contextlib
import errno
import os
import stat

import pytest

from thalweg._io import atomic_write, check_target, claim_folder, read_versioned, write_json


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_json(path := tmp_path / "a.json", {"version": 1})
    with pytest.raises(OSError, match=r"a\.json.*No space"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert read_versioned(path, 1) == {"version": 1}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("content", "words"), [('{"version": 2}', "version 2"), ("[]", "no format"), ("{", "damaged")]
)
def test_a_file_that_we_cannot_read_is_refused_by_name(tmp_path, content, words):
    (path := tmp_path / "a.json").write_text(content)
    with pytest.raises(ValueError, match=rf"a\.json.*{words}"):
        read_versioned(path, 1)


def write(path, content=b"new", **options):
    with atomic_write(path, **options) as file:
        file.write(content)
        return stat.S_IMODE(os.fstat(file.fileno()).st_mode)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_two_writers_of_one_file_never_mix(tmp_path):
    with atomic_write(path := tmp_path / "out") as slow:
        slow.write(b"a" * 100_000)
        write(path, b"b" * 10)
        assert path.read_bytes() == b"b" * 10
        slow.write(b"a")
    assert path.read_bytes() == b"a" * 100_001
    assert list(tmp_path.iterdir()) == [path]


def test_without_force_the_first_to_finish_keeps_its_result(tmp_path):
    with (
        pytest.raises(ValueError, match="out: exists"),
        atomic_write(tmp_path / "out", force=False),
    ):
        write(tmp_path / "out", b"first", force=False)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_a_users_file_that_is_named_like_a_partial_one_stays(tmp_path):
    (theirs := tmp_path / ".out.partial").write_text("mine")
    write(tmp_path / "out")
    assert theirs.read_text() == "mine"


def test_a_killed_runs_partial_file_does_not_pile_up_in_its_folder(tmp_path):
    (tmp_path / ".out.partial").write_text("half")
    with claim_folder(tmp_path, tmp_path / "work"):
        write(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("content", ["", "another program's"])
def test_a_lock_file_that_is_not_ours_stays(tmp_path, content):
    (theirs := tmp_path / ".lock").write_text(content)
    refusal = pytest.raises(ValueError, match="in the way") if content else contextlib.nullcontext()
    with refusal, claim_folder(tmp_path, tmp_path / "work"):
        pass
    assert theirs.read_text() == content


@pytest.mark.parametrize("old", [0o600, 0o664, 0o444, 0o755])
def test_a_link_is_written_through_and_the_mode_is_kept(tmp_path, old):
    (real := tmp_path / "real").write_text("old")
    real.chmod(old)
    (link := tmp_path / "link").symlink_to("real")
    assert write(link) == old
    assert link.is_symlink() and real.read_text() == "new" and mode(real) == old


@pytest.mark.parametrize(
    ("folder", "data", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o640, 0o640), (0o755, 0o400, 0o600), (0o700, 0o644, 0o600)],
)
@pytest.mark.parametrize("exists", [False, True])
def test_a_file_is_never_more_readable_than_its_input(tmp_path, folder, data, expected, exists):
    (tmp_path / "in").mkdir(folder)
    (source := tmp_path / "in/data").touch(data)
    if exists:
        (tmp_path / "out").touch()
    assert write(tmp_path / "out", no_wider_than=[source]) == expected
    assert mode(tmp_path / "out") == expected


def test_a_pipe_receives_the_content_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write(check_target(pipe, force=False))
    assert os.read(reader, 10) == b"new" and pipe.is_fifo()
    os.close(reader)


def test_the_longest_name_can_be_written(tmp_path):
    write(path := tmp_path / ("x" * 255))
    assert path.read_text() == "new"
