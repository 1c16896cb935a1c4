"""The graph of legal moves: open segments are its nodes, and permitted turns are its links.

A restriction through a way bans a chain of segments. A segment inside such a chain gets one more
node, which means "reached by the start of that chain" and lacks the link that would complete it.
These nodes are the states of an Aho-Corasick automaton, so chains may overlap.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore.city.model import Access, City
from waylore.routing.graph import list_turns

_Chain = tuple[int, ...]


class LegalGraph(NamedTuple):
    """Nodes are sorted by segment. A route begins at the first node of its segment."""

    first_node: Ints  # per segment, and one more; a closed segment has no node
    segment: Ints  # per node
    first_link: Ints  # per node, and one more
    source: Ints  # per link
    target: Ints
    turn: Ints
    """The link's index in `list_turns`."""


def build_legal_graph(city: City) -> LegalGraph:
    """Build the graph of a city's legal moves. Call it through `city.derived`."""
    network, turns = city.network, city.derived(list_turns)
    is_open = network.access == Access.OPEN
    chains = (
        network.banned_path_segments[start:end]
        for start, end in pairwise(network.banned_path_offsets)
    )
    banned = {tuple(chain.tolist()) for chain in chains if is_open[chain].all()}
    prefixes = {chain[:length] for chain in banned for length in range(2, len(chain))}
    node_counts, copies = is_open.astype(np.int64), {}
    for prefix in sorted(prefixes):
        copies[prefix] = int(node_counts[prefix[-1]])
        node_counts[prefix[-1]] += 1
    first_node = ragged.offsets_from(node_counts)
    node_of = {prefix: int(first_node[prefix[-1]]) + copy for prefix, copy in copies.items()}
    node_of |= {chain[:1]: int(first_node[chain[0]]) for chain in banned}

    segment = ragged.owners(first_node)
    offsets, turn = ragged.take(turns.offsets, segment)
    source, onto = ragged.owners(offsets), turns.target[turn]
    target, allowed = first_node[onto], is_open[onto] & ~turns.banned[turn]
    for prefix, node in node_of.items():
        for link in range(offsets[node], offsets[node + 1]):
            suffixes = _suffixes((*prefix, int(onto[link])))
            allowed[link] &= banned.isdisjoint(suffixes)
            target[link] = next((node_of[s] for s in suffixes if s in node_of), target[link])
    first_link = ragged.offsets_from(np.bincount(source[allowed], minlength=len(segment)))
    columns = first_node, segment, first_link, source[allowed], target[allowed], turn[allowed]
    return LegalGraph(*(column.astype(np.int32) for column in columns))


def _suffixes(chain: _Chain) -> list[_Chain]:
    """The chain's suffixes of two or more segments, the longest first."""
    return [chain[start:] for start in range(len(chain) - 1)]
