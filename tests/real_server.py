"""A real OpenAI-compatible server on loopback: `transformers serve`, with a small vision model.

with serving() as settings:
    Chat(settings).ask(...)  # or --llm settings.llm --base-url settings.base_url
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from waylore.language import ChatSettings

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@contextmanager
def serving(model=SMOLVLM):
    with tempfile.TemporaryDirectory() as scratch:
        folder, log = _without_tiling(model, Path(scratch)), Path(scratch, "log")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [Path(sys.executable).with_name("transformers"), "serve", folder]
        command += f"--host 127.0.0.1 --port {port} --device cpu --dtype float32".split()
        with (
            log.open("w") as output,
            subprocess.Popen(command, stdout=output, stderr=output) as server,
        ):
            try:
                _await(server, log)
                url = f"http://127.0.0.1:{port}/v1"
                yield ChatSettings(llm=str(folder), base_url=url, concurrency=1)
            finally:
                server.kill()


def _without_tiling(model, scratch):
    """The same weights, reading a picture as one tile, as in process, and not as 17."""
    from huggingface_hub import snapshot_download

    folder = scratch / model.rpartition("/")[2]
    folder.mkdir()
    files = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    for file in Path(files).iterdir():
        if file.name == "preprocessor_config.json":
            config = json.loads(file.read_text()) | {"do_image_splitting": False}
            (folder / file.name).write_text(json.dumps(config))
        else:
            (folder / file.name).symlink_to(file)
    return folder


def _await(server, log):
    deadline = time.monotonic() + 300
    while "running on" not in log.read_text():
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"transformers serve did not start:\n{log.read_text()}")
        time.sleep(0.1)
