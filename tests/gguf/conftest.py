import tarfile
from pathlib import Path

import pytest

from tests.cli.conftest import cli

__all__ = ["cli"]


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The folder of the files that make_fixtures.py made with llama.cpp's tools."""
    folder = tmp_path_factory.mktemp("fixtures")
    with tarfile.open(Path(__file__).with_name("fixtures.tar.xz")) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder
