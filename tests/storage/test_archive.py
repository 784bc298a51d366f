"""A file keeps its permissions and its links, and damage to it is never read as numbers."""

import os
import stat

import numpy as np
import pytest

from numpyro_gvi import GVIError
from numpyro_gvi.foundation import archive
from numpyro_gvi.foundation.archive import read_archive, write_archive

# The zip module reads 4,096 bytes at once, and so reaches the checksum of any smaller member by chance.
CONTENT = {"large": np.arange(3000.0).reshape(30, 100), "small": np.arange(3), "text": "abc"}


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_any_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    path = tmp_path / "file"
    write_archive(path, "posterior", CONTENT)
    sound = path.read_bytes()
    start = sound.index(CONTENT["large"].tobytes())
    # Every bit but those in the midst of the large array's values.
    places = [*range(start + 8), *range(start + CONTENT["large"].nbytes - 8, len(sound))]
    with path.open("r+b", buffering=0) as file:
        for place in places:
            for bit in range(8):
                file.seek(place)
                file.write(bytes([sound[place] ^ 1 << bit]))
                try:
                    found = read_archive(path, "posterior")
                except GVIError:
                    continue
                assert found.keys() == CONTENT.keys()
                assert all(np.array_equal(found[name], CONTENT[name]) for name in CONTENT), (place, bit)
            file.seek(place)
            file.write(sound[place : place + 1])


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400], ids=oct)
def test_a_file_keeps_its_mode_and_its_draft_is_never_more_open(mode, tmp_path, monkeypatch):
    path, seen, share = tmp_path / "file", [], archive._share_as
    path.touch()
    path.chmod(mode)
    monkeypatch.setattr(archive, "_share_as", lambda *paths: (seen.append(mode_of(paths[1])), share(*paths)))
    write_archive(path, "posterior", CONTENT)
    assert mode_of(path) == mode and seen == [mode & 0o600]


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write_archive(tmp_path / "new", "posterior", CONTENT)
    assert mode_of(tmp_path / "new") == mode_of(tmp_path / "usual")


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_followed(exists, tmp_path):
    target, link = tmp_path / "store" / "file", tmp_path / "link"
    target.parent.mkdir()
    link.symlink_to("store/file")
    if exists:
        target.touch(0o600)
    write_archive(link, "posterior", CONTENT)
    assert link.is_symlink() and read_archive(target, "posterior")["text"] == "abc"
    assert not exists or mode_of(target) == 0o600


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(GVIError, match="a pipe, not a file"):
        write_archive(tmp_path / "pipe", "posterior", CONTENT)
    assert (tmp_path / "pipe").is_fifo()
