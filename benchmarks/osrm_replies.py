"""Record the codes and fields of `osrm-routed`'s replies, with which the tests compare ours.

    python benchmarks/osrm_replies.py PACKAGE

PACKAGE is the `osrm` folder of the wheel `osrm-bindings`. OSRM is asked on 127.0.0.1.
"""

import json
import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path

import osrm_peer

from waylore.workflows.demo.simulator import HELSINKI

sys.path.append(str(Path(__file__).parents[1]))
from tests.serve.osrm.recorded import FILE, URLS, fields


def main(package):
    replies, lines = {}, []
    with tempfile.TemporaryDirectory() as folder:
        base = osrm_peer.prepared(package, HELSINKI, Path(folder))
        with osrm_peer.routed(package, base) as (_, port):
            for url in URLS:
                connection = HTTPConnection("127.0.0.1", port)
                connection.request("GET", url)
                content = json.load(reply := connection.getresponse())
                form = reply.status, content["code"], tuple(sorted(fields(content)))
                replies.setdefault(form, []).append(url)
    for (status, code, found), urls in replies.items():
        lines.append(json.dumps({"status": status, "code": code, "urls": urls, "fields": found}))
    FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
