import waylore as wl
from tests.asking import first


def test_explain_gives_the_row_of_predict(simulation, helsinki):
    matched = wl.match(first(simulation.trips, 40), helsinki)
    model = wl.fit("travel-time", matched, engine="classic")
    trip = matched.trips.ids[7]
    explained = model.explain(matched, trip=trip)
    assert explained.answer.equals(model.predict(matched).filter(trip_id=trip))
    assert explained.html().count("data:image/jpeg") == 1
