import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from waylore.engines.trajcogn.backbone import load_backbone
from waylore.engines.trajcogn.config import Hyperparameters
from waylore.language import decoding, embedding
from waylore.language.pretrained import load_pretrained

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_each_kind():
    load_backbone(Hyperparameters())
    embedding._load(embedding.TEXT_MODEL, "")
    load_pretrained(CHAT_MODEL, CHAT_MODEL, decoding._load)


def test_models_on_this_machine_are_loaded_without_contacting_the_hub():
    load_each_kind()
    heard = []

    class Hub(BaseHTTPRequestHandler):
        def parse_request(self):
            heard.append(self.raw_requestline)
            return False

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        names = [name for name in os.environ if not name.endswith(("TELEMETRY", "OFFLINE"))]
        settings = {name: os.environ[name] for name in names}
        settings["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        code = "from tests.language.test_pretrained import load_each_kind; load_each_kind()"
        subprocess.run([sys.executable, "-c", f"import waylore; {code}"], env=settings, check=True)
        hub.shutdown()
    assert heard == []
