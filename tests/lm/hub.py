"""A function that plays the Hugging Face hub."""

import hashlib
import itertools
import json
import sys
import urllib.parse

import pytest


def http_library():
    """httpx or httpx2, depending on the version of huggingface_hub."""
    import huggingface_hub as hub

    return sys.modules[type(hub.get_session()).__module__.partition(".")[0]]


def answer_with(function, monkeypatch):
    httpx = http_library()
    monkeypatch.setattr(
        httpx.HTTPTransport, "handle_request", lambda _, request: function(request)
    )


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Gives a function that makes the folder of a repository on an in-process hub."""
    import huggingface_hub as hub

    httpx = http_library()
    folders = {}
    numbers = itertools.count()

    def answer(request):
        path = urllib.parse.unquote(request.url.path).removeprefix("/api/models")
        owner, name, *rest = path.strip("/").split("/")
        folder = folders.get(f"{owner}/{name}")
        if folder is None:
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        revision = rest[1] if len(rest) > 1 else "main"
        if revision not in folder:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        folder = folder[revision]
        commit = folder.name
        files = {
            x.relative_to(folder).as_posix(): x.read_bytes()
            for x in folder.rglob("*.*")
        }
        hashes = {x: hashlib.sha1(data).hexdigest() for x, data in files.items()}
        headers = {"X-Repo-Commit": commit}
        below = "/".join(rest[2:])
        if rest[:1] == ["tree"]:
            tree = [
                {"type": "file", "path": x, "size": len(data), "oid": hashes[x]}
                for x, data in files.items()
                if x.startswith(below)
            ]
            return httpx.Response(200, json=tree)
        if rest[:1] != ["resolve"]:
            listed = [{"rfilename": x} for x in files]
            info = {"id": f"{owner}/{name}", "sha": commit, "siblings": listed}
            return httpx.Response(200, json=info)
        if below not in files:
            return httpx.Response(
                404, headers=headers | {"X-Error-Code": "EntryNotFound"}
            )
        headers["ETag"] = hashes[below]
        return httpx.Response(200, headers=headers, content=files[below])

    def publish(name, inner, revision="main", **settings):
        """Each call is a new commit. The earlier ones stay."""
        commit = f"{next(numbers):040x}"
        folder = tmp_path / "hub" / name / commit
        folders.setdefault(name, {}).update({revision: folder, commit: folder})
        inner.save_pretrained(folder)
        (folder / "config.json").write_text('{"model_type": "llama"}')
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        return folder

    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    answer_with(answer, monkeypatch)
    return publish


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
