import os

import pytest
import tensorduct as td

os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "cluster.key"
    td.generate_key(path)
    os.environ["TENSORDUCT_KEY_FILE"] = str(path)
    return path


@pytest.fixture
def endpoint():
    with td.Endpoint() as endpoint:
        yield endpoint


@pytest.fixture
def pipes(endpoint):
    """The two ends of a pipe."""
    listener = endpoint.listen("127.0.0.1:0")
    return endpoint.connect(listener.address), listener.accept()
