"""The options of download, embed and neighbors."""

from typing import Any, Literal

from pydantic import Field

from shardmill.recipe.base import Location, NameOrLocation, Options, Size
from shardmill.samples.features import FeatureSpec

DEFAULT_MODEL = "facebook/dinov2-small"


class Download(Options):
    """How images at URLs are fetched."""

    timeout: float = Field(30, gt=0)
    """Seconds for one whole request."""
    max_bytes: Size = 64_000_000
    """The largest download, such as 64MB."""
    retries: int = Field(2, ge=0)
    """Further tries after a timeout, a 429 or a 5xx."""
    per_host: int = Field(16, ge=1)
    """Connections to one host at a time."""
    connections: int = Field(128, ge=1)
    """Connections in all."""
    allow_private: bool = False
    """Let URLs reach private, loopback and link-local addresses."""
    obey_robots: bool = True
    """Obey robots.txt and X-Robots-Tag opt-outs."""
    resize: int | None = Field(None, ge=1)
    """Shrink each download's shorter side to at most this."""


class OwnFeatures(Options):
    """Your own vectors, in place of a model."""

    uri: Location | None = Field(None, title="URI")
    """A .npy, HDF5 or Parquet file. Leave it out when the vectors are a column of a table source."""
    column: str | None = None
    """The HDF5 dataset or the column that holds the vectors."""
    key: str | None = None
    """The dataset or column of each row's key. For .npy, a text file with one key a line."""


class Embed(Options):
    """How each image becomes a vector."""

    model: NameOrLocation = DEFAULT_MODEL
    """A timm or transformers model on the Hugging Face hub, or a local weights file or folder."""
    size: int = Field(224, ge=14, le=2048)
    """Pixels a side of the model's input."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"
    """auto takes the fastest whose vectors keep a mean cosine of 0.99 to fp32."""
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """auto, cpu, mps, cuda or cuda:N. auto tries CUDA, then MPS, then the CPU."""
    features: OwnFeatures | Location | None = None
    """Your own vectors, in place of the model."""

    @property
    def own_features(self) -> OwnFeatures | None:
        return OwnFeatures(uri=self.features) if isinstance(self.features, str) else self.features

    @property
    def spec(self) -> FeatureSpec:
        return FeatureSpec(self.model, self.size, precision=self.precision)


class Neighbors(Options):
    """The nearest-neighbour graph."""

    k: int = Field(50, ge=1)
    """Neighbours of each image."""
    metric: Literal["cosine", "l2"] = "cosine"
    """The distance between two vectors."""
    exact: Literal["auto"] | bool = "auto"
    """false takes near-linear time, for a recall of 0.95 or more. auto is exact up to a million images."""

    @property
    def identity(self) -> dict[str, Any]:
        """For the names of versions, which stay as they are while `exact` is left out."""
        return self.model_dump(exclude={"exact"} if self.exact == "auto" else None)
