import pytest

from tests.data import speech


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return speech.write_corpus(tmp_path_factory.mktemp("speech"))
