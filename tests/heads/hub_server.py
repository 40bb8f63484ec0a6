"""A stand-in for the Hugging Face Hub on loopback: enough of its API to upload a repository and to download it."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit


def handler_for(repositories):
    """`repositories` maps OWNER/NAME to {"private": bool, "files": {path: bytes}}."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self, content, status=200, **headers):
            body = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def locate(self):
            match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/[^/]+/?(.*)", unquote(urlsplit(self.path).path))
            return (*match.groups(), repositories.get(match[1], {}).get("files")) if match else (None,) * 4

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            name, action, _, files = self.locate()
            if self.path == "/api/repos/create":
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                repositories.setdefault(
                    name, {"private": asked.get("private") or asked.get("visibility") == "private", "files": {}}
                )
                return self.reply({"url": f"http://{self.headers['Host']}/{name}"})
            if action == "preupload":
                return self.reply(
                    {
                        "files": [
                            {**each, "uploadMode": "regular", "shouldIgnore": False}
                            for each in json.loads(body)["files"]
                        ]
                    }
                )
            if action != "commit":
                return self.reply({})
            for change in map(json.loads, body.splitlines()):
                if change["key"] == "file":
                    files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                elif change["key"] == "deletedFile":
                    del files[change["value"]["path"]]
            self.reply(
                {
                    "commitOid": commit_of(files),
                    "commitUrl": f"http://{self.headers['Host']}/{name}/commit/{commit_of(files)}",
                }
            )

        def do_GET(self):
            name, action, path, files = self.locate()
            if files is None or (action == "resolve" and path not in files):
                return self.reply({}, 404, X_Error_Code="RepoNotFound" if files is None else "EntryNotFound")
            if action == "resolve":
                return self.reply(
                    files[path], ETag=f'"{hashlib.sha1(files[path]).hexdigest()}"', X_Repo_Commit=commit_of(files)
                )
            if action == "tree":
                return self.reply(
                    [
                        {"type": "file", "path": path, "size": len(each), "oid": hashlib.sha1(each).hexdigest()}
                        for path, each in files.items()
                    ]
                )
            self.reply({"id": name, "sha": commit_of(files), "siblings": [{"rfilename": path} for path in files]})

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    return Handler


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
