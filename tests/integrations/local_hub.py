"""A server on loopback that takes uploads as the Hugging Face hub does, and writes them into folders."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextmanager
def local_hub(root):
    """Yield the address of a hub whose repository `user/name` is the folder `root / name`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self, content, status=200, **headers):
            body = json.dumps(content).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        def do_GET(self):
            self.answer({"error": "Entry not found"}, 404, **{"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def do_POST(self):
            body, parts = self.rfile.read(int(self.headers["Content-Length"])), self.path.split("/")
            if "create" in parts:
                self.answer({"url": f"{address}/user/{json.loads(body)['name']}"})
            elif "preupload" in parts:
                files = [
                    file | {"uploadMode": "regular", "shouldIgnore": False}
                    for file in json.loads(body)["files"]
                ]
                self.answer({"files": files})
            elif "commit" in parts:
                (folder := root / parts[4]).mkdir(parents=True, exist_ok=True)
                for file in (
                    line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"
                ):
                    (folder / file["path"]).write_bytes(base64.b64decode(file["content"]))
                self.answer(
                    {"commitUrl": f"{address}/user/{parts[4]}/commit/{'0' * 40}", "commitOid": "0" * 40}
                )
            else:
                self.answer({})

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield address
        finally:
            server.shutdown()
