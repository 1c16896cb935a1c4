"""Road embeddings: HetSemNet, SaRNSAGE, the context gate, and their evaluation.

    encoder = Encoder.fit([city], Settings(), seed=0)
    encoder.embed(other_city)            # float32 [pieces, width]
    gate = Gate.fit(encoder, [city])     # for road class, unless labels are given
    gate.weights(city)                   # which POIs mattered for which road
    evaluate_encoder(city, {"other": other_city}, samples=[1, 8])

`Encoder` and `Gate` each `save` to and `load` from a folder of their own. They write straight into
it, so a caller that needs an atomic write provides one.
"""

from waylore.errors import missing_extra

try:
    import torch  # noqa: F401
except ImportError as error:
    raise missing_extra("neural", "Road embeddings need") from error

from waylore.roads.semantic.encoder import Encoder
from waylore.roads.semantic.evaluation import evaluate_encoder
from waylore.roads.semantic.gate import Gate
from waylore.roads.semantic.inputs import Settings

__all__ = ["Encoder", "Gate", "Settings", "evaluate_encoder"]
