import pytest

from . import running


@pytest.fixture(scope="package")
def stock():
    return running.decoder()


@pytest.fixture(scope="package")
def folder(stock, tmp_path_factory):
    return running.save(tmp_path_factory.mktemp("served"), stock)


@pytest.fixture(scope="module")
def server(folder):
    with running.serving(folder) as clients:
        yield clients
