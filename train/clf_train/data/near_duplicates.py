"""Near-duplicate detection, for images such as consecutive video frames."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from clf_train.data.sampling import Indices

_MIN_CORRELATION = 0.97
_BLOCK_SIZE = 512
_TREE_COUNT = 3


def normalize_thumbnails(thumbnails: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return zero-mean unit vectors, whose dot products are the thumbnails' correlations."""
    pixels = thumbnails.reshape(len(thumbnails), -1, 3).astype(np.float32)
    vectors = (pixels - pixels.mean(axis=1, keepdims=True)).reshape(len(pixels), -1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
    return np.asarray(vectors, np.float32)


def find_near_duplicate_groups(
    thumbnails: NDArray[np.uint8], group_names: Sequence[str | None] = ()
) -> Indices:
    """Return the first index of each image's group. Near-duplicates and equal names are linked."""
    vectors = normalize_thumbnails(thumbnails)
    first_indices: dict[str | int, int] = {}
    linked_indices = [
        first_indices.setdefault(name or index, index) for index, name in enumerate(group_names)
    ]
    edges = [np.array([range(len(linked_indices)), linked_indices], np.intp)]
    for block in _generate_blocks(vectors):
        # One edge per image replaces the block's edges, whose count can be quadratic.
        block_edges = np.argwhere(vectors[block] @ vectors[block].T >= _MIN_CORRELATION).T
        edges.append(np.stack([block, block[_find_component_roots(block_edges, len(block))]]))
    return _find_component_roots(np.hstack(edges), len(vectors))


def _generate_blocks(vectors: NDArray[np.float32]) -> Iterator[Indices]:
    """Yield runs of consecutive indices, then the leaves of random-projection trees.

    Images are compared only within a block, so the time is about linear in the image count.
    """
    indices, rng = np.arange(len(vectors)), np.random.default_rng(0)
    for start in range(0, len(vectors), _BLOCK_SIZE):
        yield indices[start : start + _BLOCK_SIZE + 1]
    pending_blocks = [indices] * _TREE_COUNT if len(vectors) > _BLOCK_SIZE else []
    while pending_blocks:
        block = pending_blocks.pop()
        if len(block) <= _BLOCK_SIZE:
            yield block
        else:
            direction = rng.standard_normal(vectors.shape[1:], np.float32)
            pending_blocks += np.array_split(block[np.argsort(vectors[block] @ direction)], 2)


def _find_component_roots(edges: Indices, node_count: int) -> Indices:
    """Return the lowest node of each node's connected component. `edges` has shape (2, n)."""
    # Imported lazily: `clf-export` loads this module and does not need SciPy.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(node_count, node_count))
    _, component_ids = connected_components(graph, directed=False)
    _, root_indices = np.unique(component_ids, return_index=True)
    return np.asarray(root_indices[component_ids], np.intp)
