"""KHGT's recipes: sets of defaults, any of which a flag overrides."""

import dataclasses
from typing import Any, ClassVar

from khgt_tf.common.errors import UserError
from khgt_tf.config.options import option, override_default
from khgt_tf.config.settings import NetworkRecipe, Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class KhgtRecipe(NetworkRecipe):
    """The defaults here are those of KHGT's authors."""

    model: ClassVar[str] = "khgt"

    num_heads: int = option(2, "Model", "Attention heads.", minimum=1)
    num_bases: int = option(2, "Model", "Bases that the edge types share.", minimum=1)
    edge_attention: bool = option(
        True, "Model", "Off, a message is a uniform mean: the paper's -GA."
    )
    mutual_attention: bool = option(True, "Model", "Off, types do not attend to each other: -MR.")
    gated_fusion: bool = option(True, "Model", "Off, all types count the same: -BF.")
    time_encoding: bool = option(True, "Model", "Off, the network's edges have no time: -Ti.")
    item_relations: bool = option(True, "Model", "Off, the network has no item relations: -KG.")
    block: str = option("", "Model", "Your own subclass of khgt_tf.model.Block, as module.Class.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % self.num_heads:
            raise UserError(f"--dim={self.dim} is not a multiple of --num_heads={self.num_heads}.")

    def get_block_options(self) -> dict[str, Any]:
        """Returns the arguments of `build_block`."""
        return {
            "kind": self.block,
            "num_heads": self.num_heads,
            "num_bases": self.num_bases,
            "attend_edges": self.edge_attention,
            "attend_types": self.mutual_attention,
            "gate_types": self.gated_fusion,
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuned(KhgtRecipe):
    """A causal encoder with KHGT's block, and a ranker over it. It is not the published model."""

    name: ClassVar[str] = "tuned"
    revision: ClassVar[int] = 4
    fits_ranker: ClassVar[bool] = True
    reads_item_content: ClassVar[bool] = True
    continues_training: ClassVar[bool] = True
    search: ClassVar = {
        "learning_rate": (0.005, 0.01, 0.025),
        "dim": (32, 96, 128),
        "batch_size": (1024, 4096),
        "negatives": (256, 1024),
        "neighbours": (50, 100, 400),
    }

    epochs: int = override_default(NetworkRecipe, "epochs", 4)
    patience: int = override_default(NetworkRecipe, "patience", 2)
    batch_size: int = override_default(NetworkRecipe, "batch_size", 2048)
    learning_rate: float = override_default(NetworkRecipe, "learning_rate", 0.015)
    dim: int = override_default(NetworkRecipe, "dim", 64)
    negatives: int = option(512, "Training", "Negatives that a step's queries share.", minimum=1)
    neighbours: int = option(200, "Model", "Co-visitation neighbors kept for each item.", minimum=1)
    parts: str = option(
        "both",
        "Model",
        "What makes the score: the network, the log's statistics (evidence), or both.",
        choices=("both", "network", "evidence"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reference(KhgtRecipe):
    """The authors' released model, with their settings for Yelp."""

    name: ClassVar[str] = "reference"
    authors_split: ClassVar[str | None] = "none"
    as_released: ClassVar[bool] = True
    # Whoever chooses the published model wants it, even where item-kNN is more accurate.
    gate_baselines: ClassVar[tuple[str, ...]] = ("popularity",)
    search: ClassVar = {
        "learning_rate": (0.0003, 0.003, 0.01),
        "l2": (0.001, 0.005, 0.05, 0.1),
        "dim": (8, 32),
        "batch_size": (128, 512),
        "num_layers": (1, 3),
    }

    pairs_per_user: int = option(
        40, "Training", "Positives, and negatives, for each user.", minimum=1
    )
    users_per_epoch: int = option(
        10_000, "Training", "Users in an epoch, or all if fewer.", minimum=1
    )
    decay_rate: float = option(0.96, "Training", "What the rate is multiplied by.", minimum=0)
    decay_steps: int = option(312, "Training", "Steps between decays of the rate.", minimum=1)
    l2: float = option(0.01, "Training", "The weight of the L2 penalty.", minimum=0)
    num_layers: int = option(2, "Model", "Stacked layers.", minimum=1)
    slot_days: float = option(5.0, "Model", "The length of a time slot.", minimum=0.001)
    relation_pairs: int = option(100_000, "Model", "Pairs in each item relation.", minimum=1)
    subgraph_nodes: int = option(
        0,
        "Training",
        "Users, and items, that each of two rounds adds to a step's sub-graph. "
        "0 is the whole graph if it fits --memory_gib.",
        minimum=0,
    )
    memory_gib: float = option(
        4.0, "Training", "What a step may take before sub-graphs are sampled.", minimum=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Paper(Reference):
    """The paper's equations 1 to 10."""

    name: ClassVar[str] = "paper"
    as_released: ClassVar[bool] = False

    slot_days: float = override_default(Reference, "slot_days", 7.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaselineRecipe(Recipe):
    """A model without a network. The promotion gate holds it only to the served version."""

    model: ClassVar[str] = "khgt"
    gate_baselines: ClassVar[tuple[str, ...]] = ()


class Popularity(BaselineRecipe):
    """The items with the most target events."""

    name: ClassVar[str] = "popularity"


class Trending(BaselineRecipe):
    """The items with the most recent target events."""

    name: ClassVar[str] = "trending"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ItemKnn(BaselineRecipe):
    """The items that share the most users with those of the history."""

    name: ClassVar[str] = "item_knn"

    neighbours: int = override_default(Tuned, "neighbours", 200)
    max_events: int = option(
        2_000_000,
        "Training",
        "On a larger log, similarities come from a sample of the users with so many events.",
        minimum=1,
    )


# The first is the default.
RECIPES: dict[str, type[Recipe]] = {
    recipe.name: recipe for recipe in (Tuned, Reference, Paper, Popularity, Trending, ItemKnn)
}
