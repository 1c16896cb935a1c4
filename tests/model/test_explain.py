import re
from dataclasses import replace

import numpy as np
import polars as pl

import waylore as wl
from tests.asking import first
from waylore.engines.base import Explanation


def test_explain_gives_the_row_of_predict(simulation, helsinki):
    matched = wl.match(first(simulation.trips, 40), helsinki)
    model = wl.fit("travel-time", matched, engine="classic")
    trip = matched.trips.ids[7]
    explained = model.explain(matched, trip=trip)
    assert explained.answer.equals(model.predict(matched).filter(trip_id=trip))
    assert explained.html().count("data:image/jpeg") == 1


def test_anchor_words_are_listed_and_drawn(simulation, helsinki):
    trips = first(simulation.trips, 1)
    shares = {"slow": [0.5, 0.1], "turn": [0.2, 0.4], "trained anchors": [0.3, 0.5]}
    words = pl.DataFrame({"lon": trips.lon[[2, 5]], "lat": trips.lat[[2, 5]], **shares})
    plain = wl.unfitted("anomaly").explain(trips, helsinki, trip=trips.ids[0])
    explained = replace(plain, _details=Explanation(words=words))
    assert repr(explained).endswith("1  slow 50%, turn 20%\n   2  turn 40%, slow 10%")
    page = explained.html()
    shades = [float(shade) for shade in re.findall(r"/ ([\d.]+)\)", page)]
    np.testing.assert_allclose(shades, [1, 0.25, 0, 0.75])
    pictures = [re.search(r'src="data:image[^"]*', html)[0] for html in (page, plain.html())]
    assert pictures[0] != pictures[1]
