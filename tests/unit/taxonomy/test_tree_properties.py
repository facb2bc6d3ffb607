import pytest
from hypothesis import given, strategies as st

from kindof import KindofError, Taxonomy
from kindof.taxonomy import index_names, normalize_name


@given(st.text())
def test_indexed_spelling_normalizes_to_its_key(name):
    ((key, spelling),) = index_names([name]).items()
    assert normalize_name(spelling) == normalize_name(f" {name}\xa0") == key


@given(st.lists(st.integers(0, 8), min_size=1, max_size=7))
def test_parent_indices_form_a_tree_unless_they_contain_a_cycle(parents):
    groups = {}
    for index, parent in enumerate(parents):
        groups.setdefault(f"node{parent}", []).append(f"node{index}")
    paths = [[index] for index in range(len(parents))]
    for path in paths * (len(parents) + 1):
        path[:0] = parents[path[0] : path[0] + 1]
    if any(path[0] < len(parents) for path in paths):
        with pytest.raises(KindofError, match="cycle"):
            Taxonomy(groups)
        return
    tree = Taxonomy(groups)
    for path in paths:
        assert tree.path(f"Node {path[-1]}") == tuple(f"node{index}" for index in path)
    nodes = tree.list_nodes(tree.leaves)
    parent_names = [() if parent < 0 else (nodes[parent],) for parent in tree.get_parent_indices(tree.leaves)]
    assert parent_names == [tree.path(node)[-2:-1] for node in nodes]
