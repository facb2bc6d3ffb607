"""Class names, and the tree that groups them."""

from kindof.portable.names import normalize_name
from kindof.taxonomy.builder import SenseCallback, build_taxonomy
from kindof.taxonomy.class_mapping import map_groups, match_classes, regroup_classes
from kindof.taxonomy.names import (
    OBJECT,
    check_class_limits,
    find_names,
    index_names,
    make_unused_name,
    parse_name_list,
)
from kindof.taxonomy.placement import add_classes, assign_senses_to_nodes
from kindof.taxonomy.selection import load_shipped_taxonomy, select_taxonomy, with_senses
from kindof.taxonomy.sense_ranking import select_senses
from kindof.taxonomy.tree import MAX_DEPTH, Taxonomy
from kindof.taxonomy.wordnet import load_wordnet
