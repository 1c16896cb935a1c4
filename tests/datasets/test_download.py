from functools import partial

import httpx2
import pytest

import waylore as wl
from waylore.datasets.download import connect


def test_an_encrypted_download_stays_so(monkeypatch):
    asked = []

    def answer(request):
        asked.append(str(request.url))
        return httpx2.Response(302, headers={"Location": "http://localhost/file"})

    client = partial(httpx2.Client, transport=httpx2.MockTransport(answer))
    monkeypatch.setattr(httpx2, "Client", client)
    with (
        connect("https://localhost", None) as site,
        pytest.raises(wl.UnavailableError, match="unencrypted"),
    ):
        site.read("https://localhost/file", 10)
    assert asked == ["https://localhost/file"]


def test_a_proxy_that_cannot_be_used_is_named_and_spares_a_local_mirror(server, monkeypatch):
    monkeypatch.setenv("all_proxy", "gopher://localhost")
    with pytest.raises(wl.UnavailableError, match="proxy"), connect("https://site.invalid", None):
        pass
    server.files["/file"] = b"here"
    with connect("https://site.invalid", server.url) as site:
        assert site.read(f"{site.home}/file", 10) == b"here"
