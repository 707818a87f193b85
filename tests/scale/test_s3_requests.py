"""Range requests that are copied from s3fs's first one go where it would send them, as its user."""

import json
import os
import re

import numpy as np
import pytest
from support.caches import cache_of
from support.object_stores import KEY, STORES, Proxy, client, options, s3_server

import tokenmill
from tokenmill import TokenmillError
from tokenmill.storage import s3_ranges
from tokenmill.storage.locations import open_folder

pytestmark = pytest.mark.filterwarnings("ignore:Reading .* is slow")
URL = "s3://corpus/a b+é%20/cache"
SETTINGS = {"seq_len": 16, "global_batch_size": 12, "steps": 2}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    documents = np.random.RandomState(0).randint(0, 50_000, (1000, 4096))
    folder = tmp_path_factory.mktemp("cache")
    cache_of(folder, list(documents), per_shard=400)
    return folder


@pytest.fixture(scope="module", params=STORES)
def port(request, tmp_path_factory, cache):
    with s3_server(request.param, tmp_path_factory.mktemp("s3")) as port:
        put = client(port).put_object
        for path in filter(os.path.isfile, cache.rglob("*")):
            key = f"{URL.removeprefix('s3://corpus/')}/{path.relative_to(cache)}"
            put(Bucket="corpus", Key=key, Body=path.read_bytes(), ACL="public-read")
        yield port


@pytest.fixture
def proxy(port, monkeypatch, tmp_path):
    """It keeps each request's headers. No setting of this machine's reaches the client."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    with Proxy(port) as proxy:
        proxy.seen = []
        proxy.screen = proxy.seen.append
        yield proxy


any_keys = pytest.mark.parametrize("port", ["moto"], indirect=True)  # it checks no signature


def assert_same_batches(cache, storage_options):
    fresh = storage_options | {"skip_instance_cache": True}
    found = tokenmill.Loader(URL, storage_options=fresh, **SETTINGS)
    for ours, local in zip(found, tokenmill.Loader(cache, **SETTINGS), strict=True):
        assert np.array_equal(ours["input_ids"], local["input_ids"])


def is_copy(headers):
    return "amz-sdk-invocation-id" not in headers


def signer(headers):
    """The key and the region of a request."""
    found = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", headers.get("Authorization", ""))
    return found and found.groups()


def test_most_requests_are_copies_and_none_is_repeated(cache, proxy):
    assert_same_batches(cache, options(proxy.port))
    of_tokens = [path for _, path, _ in proxy.log if path.endswith(".ds")]
    assert sum(map(is_copy, proxy.seen)) >= len(of_tokens) > 12
    assert sum("Range" in headers and not is_copy(headers) for headers in proxy.seen) <= 3


@any_keys
@pytest.mark.parametrize("given_by", ["options", "variables", "profile", "anon"])
def test_copies_have_the_users_credentials_and_endpoint(
    cache, proxy, monkeypatch, tmp_path, given_by
):
    endpoint = f"http://127.0.0.1:{proxy.port}"
    variables = {"ACCESS_KEY_ID": "variables", "SECRET_ACCESS_KEY": "x", "SESSION_TOKEN": "t"}
    variables |= {"DEFAULT_REGION": "eu-west-3", "ENDPOINT_URL_S3": endpoint}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    (tmp_path / "config").write_text(
        "[profile p]\naws_access_key_id=profile\naws_secret_access_key=x\naws_session_token=p"
    )
    given, expected = {
        "options": ({"key": "options", "secret": "x"}, (("options", "eu-west-3"), None)),
        "variables": ({}, (("variables", "eu-west-3"), "t")),
        "profile": ({"profile": "p"}, (("profile", "eu-west-3"), "p")),
        "anon": ({"anon": True}, (None, None)),
    }[given_by]
    assert_same_batches(cache, given)
    assert any(map(is_copy, proxy.seen))
    assert {(signer(each), each["X-Amz-Security-Token"]) for each in proxy.seen} == {expected}


@any_keys
def test_copies_follow_credentials_that_are_renewed(proxy, cache, tmp_path, monkeypatch):
    def issue(key):
        soon = f"{np.datetime64('now') + np.timedelta64(5, 'm')}Z"  # so it is asked each time
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "x", "Expiration": soon}
        (tmp_path / "keys").write_text(json.dumps(keys))

    monkeypatch.setattr(s3_ranges, "_SIGNATURE_SECONDS", -1)
    (tmp_path / "config").write_text(f"[default]\ncredential_process=cat {tmp_path}/keys")
    folder = open_folder(URL, {"endpoint_url": f"http://127.0.0.1:{proxy.port}"})
    for key in "first", "second", "third":
        issue(key)
        assert folder.read_range("manifest.json", 0, 1) == b"{"
        assert signer(proxy.seen[-1])[0] == key
    assert is_copy(proxy.seen[-1])


@any_keys
def test_copies_go_to_the_region_that_the_store_names(cache, proxy):
    def redirect(headers):
        proxy.seen.append(headers)
        moved = 301, [("x-amz-bucket-region", "ap-south-1")], b""
        return None if signer(headers)[1] == "ap-south-1" else moved

    proxy.screen = redirect
    assert_same_batches(cache, options(proxy.port))
    assert {signer(each) for each in proxy.seen if is_copy(each)} == {(KEY, "ap-south-1")}


@any_keys
def test_a_users_session_sees_every_request(cache, proxy):
    from aiobotocore.session import AioSession

    session = AioSession()
    session.register("before-send.s3", lambda request, **_: request.headers.update(Mine="yes"))
    assert_same_batches(cache, options(proxy.port) | {"session": session})
    assert all(headers["Mine"] for headers in proxy.seen)


@any_keys
def test_a_store_that_refuses_copies_gets_no_more(cache, proxy):
    def refuse(headers):
        proxy.seen.append(headers)
        return (403, [], b"") if is_copy(headers) else None

    proxy.screen = refuse
    assert_same_batches(cache, options(proxy.port))
    assert 0 < sum(map(is_copy, proxy.seen)) <= 3


@any_keys
@pytest.mark.parametrize("answer", [(503, [], b""), (206, [], b"short"), (206, [], bytes(2**14))])
def test_a_wrong_answer_to_a_copy_is_never_served(cache, proxy, answer):
    loader = tokenmill.Loader(URL, storage_options=options(proxy.port), **SETTINGS)
    loader[0]
    answers = iter([answer])
    proxy.screen = lambda headers: next(answers, None)
    expected = tokenmill.Loader(cache, **SETTINGS)[1]
    assert np.array_equal(loader[1]["input_ids"], expected["input_ids"])
    proxy.screen = lambda headers: (403, [], b"")
    with pytest.raises(TokenmillError, match=r"Cannot read s3://corpus/.*access was refused"):
        loader[1]
