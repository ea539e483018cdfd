import pytest

from kernelhone.results.database import Database


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "results.db", create=True) as database:
        yield database
