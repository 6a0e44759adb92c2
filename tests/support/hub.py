"""A loopback server that answers as the Hugging Face Hub does, for one repository."""

import hashlib
import re
from urllib.parse import parse_qs, unquote, urlsplit

from prefect_finetune.store.artifacts import files_in
from tests.support.http import Handler, serving


class Hub:
    def __init__(self, name):
        self.name = name
        self.commits = {}
        self.downloads = []

    def commit(self, folder):
        self.head = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.head] = {name: file.read_bytes() for name, file in files_in(folder).items()}
        return self.head

    def serving(self):
        hub = self

        class Requests(Handler):
            def answer(self):
                self.reply(*hub.answer(self.command, urlsplit(self.path), parse_qs(self.body().decode())))

        return serving(Requests)

    def answer(self, method, url, form):
        pattern = rf"(?:/api)?/datasets/{self.name}(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(pattern, unquote(url.path))):
            return {}, 404, {"X-Error-Code": "RepoNotFound"}
        verb, revision, path = match.groups()
        commit = self.head if revision in (None, "main") else revision
        if (files := self.commits.get(commit)) is None:
            return {}, 404, {"X-Error-Code": "RevisionNotFound"}
        entries = {n: {"type": "file", "path": n, "size": len(c), "oid": _oid(c)} for n, c in files.items()}
        entries |= {n: {"type": "directory", "path": n, "oid": "0"} for n in {f.rpartition("/")[0] for f in files} if n}
        if verb == "tree":
            deep = "recursive=true" in url.query.lower()
            return ([e for n, e in entries.items() if (n.startswith(path) if deep else n.rpartition("/")[0] == path)],)
        if verb == "paths-info":
            return ([entries[name] for name in form["paths"] if name in entries],)
        if verb != "resolve":
            return ({"id": self.name, "sha": commit, "siblings": [{"rfilename": name} for name in files]},)
        if path not in files:
            return {}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        if method == "GET":
            self.downloads.append((revision, path))
        return files[path], 200, {"X-Repo-Commit": commit, "ETag": f'"{_oid(files[path])}"'}


def _oid(content):
    return hashlib.sha1(content).hexdigest()
