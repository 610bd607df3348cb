"""A key goes only where the user sent it, and into no file, export or error."""

import json
import runpy

import pytest
from servers import refuses
from test_endpoint import KEY, imitate, learn, outputs

from morl_lib import Endpoint, load_run


@pytest.fixture(autouse=True)
def openai_variables(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-ours")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


def test_openais_key_goes_to_another_server_only_if_the_user_says_so(serve, monkeypatch):
    server = serve(imitate)
    outputs(Endpoint("m", server.url), ["a"])
    outputs(Endpoint("m", server.url, api_key_env="OPENAI_API_KEY"), ["a"])
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")
    outputs(Endpoint("m"), ["a"])
    assert [(request["key"], request["headers"]) for request in server.requests] == [
        ("Bearer no-key", {}),
        (f"Bearer {KEY}", {}),
        (f"Bearer {KEY}", {"openai-organization": "org-ours"}),
    ]


@pytest.mark.parametrize(
    ("address", "is_sent"),
    [
        (None, True),
        ("https://api.openai.com/v1/", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://api.openai.com@example.org/v1", False),
    ],
)
def test_which_addresses_are_openais(address, is_sent):
    assert (Endpoint("m", address).key() == KEY) == is_sent


def test_a_server_that_wants_a_key_is_explained(serve):
    with pytest.raises(ConnectionError, match="No key was sent: set `api_key`"):
        outputs(Endpoint("m", serve(lambda _: refuses("Who are you?", 401)).url), ["a"])


def test_the_export_asks_for_the_servers_own_secrets(serve, tmp_path, monkeypatch):
    server = serve(imitate)
    options = {"extra_headers": {"X-Tenant": "tenant-1"}}
    result = learn(Endpoint("m", server.url + "?code=query-1", api_key="other-1", options=options))
    code = result.choose().export(tmp_path / "prompt.py")
    assert not any(secret in code for secret in ("tenant-1", "query-1", "other-1", "OPENAI_API"))
    with pytest.warns(UserWarning, match="Set the environment variable SERVER_"):
        runpy.run_path(tmp_path / "prompt.py")
    monkeypatch.setenv("SERVER_API_KEY", "other-1")
    monkeypatch.setenv("SERVER_HEADER_X_TENANT", "tenant-1")
    monkeypatch.setenv("SERVER_QUERY_CODE", "query-1")
    assert runpy.run_path(tmp_path / "prompt.py")["generate"]("new", plan="a") == "NEW"
    sent = {(each["key"], each["path"], each["headers"]["x-tenant"]) for each in server.requests}
    assert sent == {("Bearer other-1", "/v1/chat/completions?code=query-1", "tenant-1")}


@pytest.mark.parametrize("is_of_0_2", [False, True])
def test_the_default_that_old_runs_saved_names_no_key(serve, tmp_path, is_of_0_2):
    learn(Endpoint("m", serve(imitate).url, api_key_env="OPENAI_API_KEY"), out=tmp_path)
    saved = json.loads((tmp_path / "params.json").read_text())
    if is_of_0_2:
        del saved["model"]["unsaved"]
    (tmp_path / "params.json").write_text(json.dumps(saved))
    assert ("OPENAI_API_KEY" in load_run(tmp_path).export()) != is_of_0_2


@pytest.mark.parametrize("status", [200, 400, 401, 500])
def test_an_error_that_quotes_the_request_shows_no_secret(serve, status):
    server = serve(lambda request: refuses(f"Bad: {request} password hunter2", status))
    options = {"extra_headers": {"X-Token": "Token header-1"}, "extra_query": {"code": "query-1"}}
    address = server.url.replace("//", "//me:hunter2@")
    with pytest.raises(ConnectionError, match="Bad: ") as raised:
        outputs(Endpoint("m", address, options=options | {"api_key": "body-1"}, retries=0), ["a"])
    login = server.requests[0]["key"].split()[1]
    for secret in ("header-1", "query-1", "body-1", "hunter2", login):
        assert secret not in str(raised.value)


def test_a_password_that_breaks_the_address_is_refused_and_not_shown():
    with pytest.raises(ValueError, match="percent-encode") as raised:
        Endpoint("m", "http://me:hunter/2@localhost/v1")
    assert "hunter" not in str(raised.value)


def test_a_key_is_found_in_a_list_and_in_its_escaped_forms(serve):
    server = serve(lambda request: refuses(f"{request['path']} {request['headers']['x-a']}", 404))
    options = {"fallbacks": [{"api_key": "hidden-1"}], "extra_query": {"key": "hidden-2/+="}}
    model = Endpoint(
        "m", server.url, options=options | {"extra_headers": {"X-A": '{"k":"hidden"}'}}
    )
    with pytest.raises(ConnectionError) as raised:
        outputs(model, ["a"])
    assert "hidden" not in f"{raised.value} {model.describe()}"


def test_a_key_in_the_place_of_its_variable_is_refused():
    with pytest.raises(ValueError, match="variable's name") as raised:
        Endpoint("m", api_key_env=KEY)
    assert KEY not in str(raised.value)


def test_the_export_of_a_run_with_its_own_key_never_reads_openais(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", serve(imitate).url)
    assert "OPENAI_API_KEY" not in learn(Endpoint("m", api_key="other-1")).export()
