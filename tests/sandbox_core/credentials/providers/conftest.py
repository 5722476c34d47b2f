import pytest

from tests.support.issuing import IssuerHarness


@pytest.fixture
def harness(tmp_path):
    return IssuerHarness(tmp_path)
