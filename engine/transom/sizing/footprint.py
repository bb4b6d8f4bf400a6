"""The memory that a model takes beside its cache, worked out before any weight is read."""

from dataclasses import dataclass, replace
from typing import cast

from transom.description.devices import DeviceProfile
from transom.description.shard import Shard
from transom.description.spec import ModelSizes
from transom.loading.checkpoint import Checkpoint, open_drafter
from transom.loading.codings import Codings, unquantised
from transom.loading.saved_codings import adapter_changes, saved_codings
from transom.loading.tensors import EMBEDDING, HEAD
from transom.loading.vision import describe_vision, tower_of
from transom.models.config import Config
from transom.models.decoder import Decoder
from transom.models.interface import Weights
from transom.models.registry import drafter_support
from transom.options import EngineOptions
from transom.sizing.tally import WeightTally
from transom.sizing.tower import tower_weight_bytes, tower_working_bytes

_LOGIT_COPIES = 3


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes on the rank that holds the most."""

    weight_bytes: int  # with any vision tower and drafter
    step_bytes: int  # an upper estimate of a step's activations and logits
    tower_working_bytes: int = 0
    largest_span: int = 0  # the most tokens that one step may have to take together

    @property
    def working_bytes(self) -> int:
        return self.step_bytes + self.tower_working_bytes


def step_tokens(options: EngineOptions, profile: DeviceProfile) -> int:
    return options.max_num_batched_tokens or max(profile.step_tokens, 2 * options.max_num_seqs)


def footprint_of(
    checkpoint: Checkpoint, options: EngineOptions, profile: DeviceProfile, codings: Codings | None = None
) -> Footprint:
    """The footprint of a model that can be served. `codings` takes the place of the checkpoint's own."""
    spec = replace(checkpoint.spec, tied_head=_stays_tied(checkpoint))
    codings = codings or saved_codings(checkpoint)
    ranks = options.tensor_parallel_size
    rank_bytes = []
    for rank in range(ranks):
        shard = Shard(rank, ranks)
        tally = WeightTally(vocab_size=spec.vocab_size, codings=codings, options=options, profile=profile, shard=shard)
        decoder = checkpoint.family.build(spec, cast(Weights, tally))
        rank_bytes.append(tally.nbytes + tally.head_copy_bytes)

    # The leader also holds any drafter and tower.
    if options.spec_model:
        rank_bytes[0] += _drafter_bytes(open_drafter(options.spec_model), decoder, options, profile)
    largest_span = 0
    tower_working = 0
    if vision := describe_vision(checkpoint, options):
        tower_config = Config(checkpoint.config["vision_config"])
        tower = tower_of(checkpoint).sizes(tower_config, spec.hidden_size, vision.most_tokens)
        rank_bytes[0] += tower_weight_bytes(
            tower,
            saved_itemsize=_saved_itemsize(checkpoint, options),
            activation_itemsize=profile.activation_itemsize or options.weight_itemsize,
        )
        tower_working = tower_working_bytes(tower)
        if spec.has_bidirectional_spans:  # otherwise an image is cut into chunks as text is
            largest_span = vision.most_tokens
    return Footprint(
        weight_bytes=max(rank_bytes),
        step_bytes=_step_bytes(spec, step_tokens(options, profile) + largest_span, profile),
        tower_working_bytes=tower_working,
        largest_span=largest_span,
    )


def outline_footprint(
    sizes: ModelSizes, options: EngineOptions, profile: DeviceProfile, codings: Codings | None = None
) -> Footprint:
    """The footprint of a model that no family can build. All its layers count as one matrix."""
    shard = Shard(0, options.tensor_parallel_size)
    tally = WeightTally(
        vocab_size=sizes.vocab_size, codings=codings or unquantised, options=options, profile=profile, shard=shard
    )
    tally.embedding_and_head(sizes.hidden_size, sizes.tied_head)
    tables = sizes.table_parameters * (1 if sizes.tied_head else 2)
    rows = (sizes.matrix_parameters - tables) // sizes.hidden_size
    tally.matrix({"layers": rows}, sizes.hidden_size, output_unit=1)
    return Footprint(
        weight_bytes=tally.nbytes + tally.head_copy_bytes,
        step_bytes=_step_bytes(sizes, step_tokens(options, profile), profile),
    )


def _stays_tied(checkpoint: Checkpoint) -> bool:
    adapter = checkpoint.adapter
    if adapter is None or adapter.config.get("ensure_weight_tying"):
        return checkpoint.spec.tied_head
    return checkpoint.spec.tied_head and not any(adapter_changes(adapter, name) for name in (EMBEDDING, HEAD))


def _drafter_bytes(drafter: Checkpoint, target: Decoder, options: EngineOptions, profile: DeviceProfile) -> int:
    spec = drafter.spec
    config = Config(drafter.config)
    support = drafter_support(drafter.config)
    support.match_layers(spec, config, target.spec)  # refuses a drafter that could not be built on this target
    codings = saved_codings(drafter)
    tally = WeightTally(vocab_size=spec.vocab_size, codings=codings, options=options, profile=profile, shard=Shard())
    support.build(spec, config, cast(Weights, tally), target)
    return tally.nbytes


def _saved_itemsize(checkpoint: Checkpoint, options: EngineOptions) -> int:
    saved_type = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return 4 if saved_type == "float32" and options.load_format != "dummy" else 2


def _step_bytes(sizes: ModelSizes, rows: int, profile: DeviceProfile) -> int:
    widest_layer = max(layer.query_heads * layer.kv.key_width for layer in sizes.layers)
    experts = sizes.experts.chosen * (5 * sizes.experts.width + 3 * sizes.hidden_size)
    per_layer = 5 * sizes.per_layer_width * len(sizes.layers)
    row = 3 * max(sizes.mlp_sizes) + 5 * sizes.hidden_size + 5 * widest_layer + experts + per_layer
    return 4 * (rows * row + _LOGIT_COPIES * profile.head_rows * sizes.vocab_size)
