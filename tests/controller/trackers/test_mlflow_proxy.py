"""MLFLOW_PUBLIC_URL, as MLflow's own checks read the result. tests/docker/ tries it on a running server."""

import pytest
from mlflow.server.security_utils import is_allowed_host_header, should_block_cors_request

from tunefleet import InputError
from tunefleet_controller.trackers.mlflow_ui import proxy_variables


def is_answered(environment, host, origin):
    variables = proxy_variables(environment)
    hosts = variables["MLFLOW_SERVER_ALLOWED_HOSTS"].split(",")
    origins = variables["MLFLOW_SERVER_CORS_ALLOWED_ORIGINS"].split(",")
    return is_allowed_host_header(hosts, host) and not should_block_cors_request(origin, "POST", origins)


@pytest.mark.parametrize(
    ("url", "host", "origin"),
    [
        ("https://MLflow.example.com:443/", "mlflow.example.com", "https://mlflow.example.com"),
        ("https://a.example.com, http://box:8080", "box:8080", "http://box:8080"),
        ("http://box:8080", "box", "http://box:8080"),
    ],
)
def test_a_public_url_is_answered_beside_the_local_ones(url, host, origin):
    environment = {"MLFLOW_PUBLIC_URL": url}
    assert is_answered(environment, host, origin)
    assert is_answered(environment, "127.0.0.1:5000", "http://127.0.0.1:5000")
    assert not is_answered(environment, "other.example.com", origin)
    assert not is_answered(environment, host, "https://other.example.com")


def test_mlflows_own_variables_still_count():
    environment = {"MLFLOW_SERVER_ALLOWED_HOSTS": "old", "MLFLOW_SERVER_CORS_ALLOWED_ORIGINS": "https://old"}
    assert is_answered(environment | {"MLFLOW_PUBLIC_URL": "https://new"}, "old", "https://old")
    assert proxy_variables(environment) == {}


def test_a_name_without_a_scheme_is_refused():
    with pytest.raises(InputError, match="Write it as in a browser"):
        proxy_variables({"MLFLOW_PUBLIC_URL": "mlflow.example.com"})
