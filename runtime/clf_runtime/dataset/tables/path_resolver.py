"""Resolution of a table's file cells to image paths."""

import os
from collections import defaultdict
from functools import cached_property
from itertools import chain
from pathlib import Path, PurePosixPath

from clf_runtime.dataset.directory_layout import parse_split
from clf_runtime.dataset.manifest import Split
from clf_runtime.name_matching import casefold_name


class _SuffixNode:
    """A node of a trie of paths, which is keyed by their components from last to first."""

    def __init__(self, paths: list[Path], root_depth: int, depth: int = 1) -> None:
        self.paths, self._root_depth, self._depth = paths, root_depth, depth

    @cached_property
    def children(self) -> dict[str | None, "_SuffixNode"]:
        """The key None has the paths with no further directory below the root."""
        groups = defaultdict(list)
        for path in self.paths:
            index = len(path.parts) - self._depth - 1
            key = casefold_name(path.parts[index]) if index >= self._root_depth else None
            groups[key].append(path)
        return {
            key: _SuffixNode(paths, self._root_depth, self._depth + 1)
            for key, paths in groups.items()
        }

    @cached_property
    def paths_by_ancestor(self) -> dict[Path, list[Path]]:
        groups = defaultdict(list)
        for path in self.paths:
            for ancestor in path.parents:
                groups[ancestor].append(path)
        return groups


class ImagePathResolver:
    """Matches the end of a path, case-insensitively and with or without the extension."""

    def __init__(self, root: Path, image_paths: list[Path]) -> None:
        self.root, self.image_paths = root, image_paths
        self._tries: dict[str, _SuffixNode] = {}

    @cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        paths_by_name = defaultdict(list)
        for path in self.image_paths:
            paths_by_name[casefold_name(path.name)].append(path)
            paths_by_name[casefold_name(path.stem)].append(path)
        return paths_by_name

    def has_image(self, cell: str) -> bool:
        return casefold_name(cell.replace("\\", "/").rpartition("/")[2]) in self._paths_by_name

    def find_paths(self, cell: str, table_directory: Path, split: Split | None) -> list[Path]:
        """More than one path means that `cell` is ambiguous."""
        cell_path = PurePosixPath(cell.replace("\\", "/"))
        exact_path = table_directory / cell_path
        if cell_path.name and os.path.isfile(exact_path):  # noqa: PTH113
            return [exact_path]
        nodes = self._find_nodes(cell_path)
        if sum(len(node.paths) for node in nodes) < 2:
            return [path for node in nodes for path in node.paths]
        groups = [node.paths_by_ancestor.get(table_directory, []) for node in nodes]
        paths = list(chain(*groups)) or [path for node in nodes for path in node.paths]
        # Kaggle datasets reuse the same file names in train/ and test/.
        return [path for path in paths if self.infer_split(path) == (split or "train")] or paths

    def infer_split(self, path: Path) -> Split | None:
        """Return the split named by a directory between the root and `path`."""
        names = path.parts[len(self.root.parts) : -1] if path.is_relative_to(self.root) else ()
        return next(filter(None, map(parse_split, names)), None)

    def _find_nodes(self, cell_path: PurePosixPath) -> list[_SuffixNode]:
        """Directories above the root are ignored, since the table may be from another machine."""
        name = casefold_name(cell_path.name)
        paths = self._paths_by_name.get(name, [])
        node = self._tries.get(name) or _SuffixNode(paths, len(self.root.parts))
        if len(paths) > 1:
            self._tries[name] = node
        nodes = []
        for key in map(casefold_name, reversed(cell_path.parts[:-1])):
            if None in node.children:
                nodes.append(node.children[None])
            if key not in node.children:
                return nodes
            node = node.children[key]
        return [*nodes, node]
