import pytest
from support import tasks_in_this_process

from feedbench.orchestrator.cluster import connection


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.setattr(connection, "connect", lambda: pytest.fail("a unit test started Ray"))
    with tasks_in_this_process():
        yield
