"""How OpenMP's way of waiting changes torch and LightGBM, alone and beside a job that holds a core.

Usage: python benchmarks/busy_core.py
"""

import argparse
import os
import subprocess
import sys
import time

WAYS = {
    "OpenMP's default": {},
    "300 spins": {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "300"},
    "passive": {"OMP_WAIT_POLICY": "PASSIVE"},
}
SPAN_S = 3


def rate(step):
    step()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < SPAN_S:
        step()
        count += 1
    return count / (time.perf_counter() - start)


def measure():
    """Steps of a small transformer layer a second, and trees. Waylore would set the policy."""
    import lightgbm as lgb
    import numpy as np
    import torch

    layer, tokens = torch.nn.TransformerEncoderLayer(256, 4, 512, 0.0), torch.randn(10, 64, 256)
    table = np.random.default_rng(0).normal(size=(20_000, 30))
    trees = lgb.Booster({"verbose": -1, "force_col_wise": True}, lgb.Dataset(table, table.sum(1)))
    steps = (lambda: layer(tokens).sum().backward(), trees.update)
    rates = [rate(step) for step in steps]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            rates += [rate(step) for step in steps]
        finally:
            other.kill()
    print(*(f"{found:16.1f}" for found in rates), sep="")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().child:
        return measure()
    plain = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    columns = ("torch", "LightGBM", "torch, busy", "LightGBM, busy")
    print(f"{'A second':18}", *(f"{name:>16}" for name in columns), sep="")
    for name, way in WAYS.items():
        print(f"{name:18}", end="", flush=True)
        subprocess.run([sys.executable, __file__, "--child"], env=plain | way, check=True)
    return None


if __name__ == "__main__":
    main()
