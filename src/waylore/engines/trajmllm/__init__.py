"""Traj-MLLM: a vision-language model that is shown trips as map pictures and text."""

from waylore.engines.base import Engine
from waylore.engines.trajmllm.config import TrajMLLMConfig

ENGINE = Engine(
    "trajmllm",
    dict.fromkeys(
        ("travel-time", "destination", "anomaly", "mode", "toml"), f"{__name__}.estimator:TrajMLLM"
    ),
    TrajMLLMConfig,
    # A limit on cost holds for a whole run, and the cache of replies already resumes one.
    runs_in_partitions=False,
    costs_money=True,
    draws_map=True,
)
