"""llama.cpp's own server on loopback. The tests that use it skip if it is not on the PATH."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import time

import pytest

needed = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")


@contextlib.contextmanager
def serving(path):
    """Yield a function that posts JSON to the server, which computes in float32 where it can."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    exact = "--flash-attn off --cache-type-k f32 --cache-type-v f32 --jinja --threads 1 -np 1"
    place = f"--host 127.0.0.1 --port {port} --offline --ctx-size 256 --no-warmup"
    log = path.with_suffix(".log")

    def ask(route, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as to:
            to.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            return json.loads(to.getresponse().read())

    with log.open("w") as file:
        command = ["llama-server", "-m", path, *exact.split(), *place.split()]
        server = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        while True:
            assert server.poll() is None, log.read_text(errors="replace")[-2000:]
            with contextlib.suppress(OSError):
                if ask("/health").get("status") == "ok":
                    break
            time.sleep(0.02)
        yield ask
    finally:
        server.kill()
        server.wait()
