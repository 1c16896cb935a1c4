"""Plain Dijkstra, and random towns to compare the router with it."""

import heapq
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tests.maps import Map
from waylore._core import ragged
from waylore.city import Access, read_city
from waylore.routing.graph import list_turns


def random_city(path, random, size=7, block_m=150):
    """A broken grid with one-way and private streets, loops, banned turns and banned paths."""
    town = Map()
    shift = random.integers(-40, 40, (size, size, 2))
    at = {cell: tuple(np.multiply(cell, block_m) + shift[cell]) for cell in np.ndindex(size, size)}
    for (x, y), point in at.items():
        for other, share in (((x + 1, y), 0.85), ((x, y + 1), 0.85), ((x + 1, y + 1), 0.1)):
            if other in at and random.random() < share:
                tags = {"oneway": random.choice(["no", "no", "yes", "-1"])}
                tags["access"] = "private" if random.random() < 0.05 else "yes"
                town.road([point, at[other]], tags)
        if random.random() < 0.05:
            town.road([point, (point[0] + 30, point[1] + 9), (point[0] + 9, point[1] + 30), point])
    city = read_city(town.write(path))
    turns = list_turns(city)
    paths = []
    for _ in range(4 * size * size):
        chain = paths[-1][random.integers(2) :][:2] if paths and random.random() < 0.5 else []
        chain = chain or [int(random.integers(len(city)))]
        for _ in range(random.integers(3, 6) - len(chain)):
            chain.append(int(random.choice(turns.target[turns.source == chain[-1]])))
        paths.append(chain)
    banned = random.random(len(turns.source)) < 0.1
    network = city.network._replace(
        banned_turns=np.column_stack([turns.source, turns.target])[banned].astype(np.int32),
        banned_path_offsets=ragged.offsets_from([len(chain) for chain in paths]),
        banned_path_segments=np.concatenate(paths).astype(np.int32),
    )
    return replace(city, network=network)


class Reference:
    """Dijkstra's algorithm over the recent segments of a route, sharing no code with the router."""

    def __init__(self, city, seconds, turn_s):
        network, turns = city.network, list_turns(city)
        self.seconds, self.length_m = seconds, network.length_m
        self.exits = {segment: {} for segment in range(len(city))}
        for source, target, banned, cost in zip(
            turns.source.tolist(), turns.target.tolist(), turns.banned, turn_s, strict=True
        ):
            if not banned and network.access[target] == Access.OPEN:
                self.exits[source][target] = cost
        self.banned = {
            tuple(network.banned_path_segments[start:end].tolist())
            for start, end in pairwise(network.banned_path_offsets)
        }
        self.beginnings = {path[:end] for path in self.banned for end in range(1, len(path))}

    def is_legal(self, path):
        lengths = {len(banned) for banned in self.banned}
        stretches = {tuple(path[i : i + n]) for i in range(len(path)) for n in lengths}
        return all(b in self.exits[a] for a, b in pairwise(path)) and not stretches & self.banned

    def stretch_s(self, segment, metres):
        if np.isinf(self.seconds[segment]):
            return np.inf
        return self.seconds[segment] * metres / self.length_m[segment]

    def arrivals(self, origin):
        """The least cost, with the origin's penalty, to the start of each segment."""
        queue = [
            (penalty_s + self.stretch_s(segment, self.length_m[segment] - offset_m), (segment,))
            for segment, offset_m, _, penalty_s in origin.tolist()
            if segment >= 0
        ]
        heapq.heapify(queue)
        arrivals, settled = np.full(len(self.seconds), np.inf), set()
        while queue:
            cost, recent = heapq.heappop(queue)
            if recent in settled:
                continue
            settled.add(recent)
            for segment, turn_s in self.exits[recent[-1]].items():
                path = (*recent, segment)
                if not any(path[start:] in self.banned for start in range(len(path))):
                    arrivals[segment] = min(arrivals[segment], cost + turn_s)
                    while len(path) > 1 and path not in self.beginnings:
                        path = path[1:]
                    heapq.heappush(queue, (cost + turn_s + self.seconds[segment], path))
        return arrivals

    def least_costs(self, origin, destinations):
        """The least sum of a route's time and the penalties of its two places, to each point."""
        arrivals = self.arrivals(origin)
        return [self._least_cost(origin, arrivals, destination) for destination in destinations]

    def _least_cost(self, origin, arrivals, destination):
        costs = [np.inf]
        for segment, to_m, _, penalty_s in destination[destination["segment"] >= 0].tolist():
            costs.append(arrivals[segment] + self.stretch_s(segment, to_m) + penalty_s)
            for start, from_m, _, start_penalty_s in origin.tolist():
                if start == segment and from_m <= to_m:
                    ahead_s = self.stretch_s(segment, to_m - from_m)
                    costs.append(start_penalty_s + ahead_s + penalty_s)
        return min(costs)

    def route_s(self, route):
        driving_s = sum(map(self.stretch_s, route.segment, route.metres))
        return driving_s + sum(self.exits[a][b] for a, b in pairwise(route.segment))


def penalty_s(places, segment):
    """The penalty of a point's place on a segment."""
    return places["penalty_s"][places["segment"] == segment].item()
