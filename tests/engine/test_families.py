"""The rules that every family's entry keeps."""

import pkgutil
import subprocess
import sys
from dataclasses import replace

import pytest

from transom.description.cache_layout import CacheLayout
from transom.frontend.formats.format import ChatFormat
from transom.loading.checkpoint import built_in_shapes
from transom.models.registry import FAMILIES, describe
from transom.runner.encoders.encoder import Encoder


def test_torch_is_imported_only_for_annotations():
    """The import contracts let these modules name torch, and cannot tell whether they load it."""
    program = "import sys, transom.models.registry, transom.loading.tensors; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_what_an_entry_names_exists(family):
    if family.chat_format:
        assert issubclass(pkgutil.resolve_name(family.chat_format.class_name), ChatFormat)
    for tower in family.towers.values():
        assert issubclass(pkgutil.resolve_name(tower.encoder), Encoder)


def test_layers_that_share_a_cache_must_come_last():
    spec = describe(built_in_shapes()["gemma-4-e2b"])
    with pytest.raises(ValueError, match="must come after"):
        replace(spec, layers=(*spec.layers, spec.layers[0]))


def test_a_fixed_state_takes_pages_from_the_longest_sequence():
    layers = describe(built_in_shapes()["gemma-3-1b"]).layers
    plain = CacheLayout(layers, itemsize=2)
    with_state = CacheLayout(layers, itemsize=2, state_bytes=2 * plain.page_bytes + 1)
    assert with_state.pages_for(1000) == plain.pages_for(1000) + 3
    assert with_state.longest_sequence(pages=50, limit=10**6) == plain.longest_sequence(pages=47, limit=10**6)
