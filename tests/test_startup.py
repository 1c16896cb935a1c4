import subprocess
import sys

import pytest

pytest.importorskip("pandas")

CHECK = (
    "import waylore.engines.classic.travel_time, sys; print('pandas' in sys.modules); import pandas"
)


@pytest.mark.parametrize(
    ("start", "imported"),
    [("", "True"), ("from waylore._core.startup import claim_process; claim_process(); ", "False")],
)
def test_only_the_command_keeps_pandas_from_lightgbm(start, imported):
    output = subprocess.check_output([sys.executable, "-c", start + CHECK], text=True)
    assert output.strip() == imported
