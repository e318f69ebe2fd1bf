"""The planner's inputs: a training job, a cluster, and a layout of the job on the cluster's GPUs."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from .shapes import Transformer, Weight

# A mask is stored as a bit per entry and a count per block, or as an index per kept entry if that is smaller.
_MASK_BIT_BYTES, _INDEX_BYTES = 1 / 8 + 4 / 4096, 4
# bitsandbytes stores a byte per moment, and two scales per block. The moments of a small tensor stay in
# float32.
_EIGHT_BIT_BYTES, _MIN_QUANTIZED_SIZE = 2 + 2 * 4 / 256, 4096


@dataclass(frozen=True)
class Precision:
    """How weights, gradients and AdamW's two moments are stored.

    Attributes:
        itemsize: the bytes of a weight, of its gradient and of a moment: 4 or 2.
        eight_bit: whether the moments have 8 bits instead.
    """

    itemsize: int = 4
    eight_bit: bool = False

    def value_bytes(self, weight: Weight) -> float:
        """Return the bytes of the weight's values. Its gradient has the same size."""
        return weight.size * (1 if weight.density is None else weight.density) * self.itemsize

    def mask_bytes(self, weight: Weight) -> float:
        return (
            0 if weight.density is None else weight.size * min(_MASK_BIT_BYTES, _INDEX_BYTES * weight.density)
        )

    def state_bytes(self, weight: Weight) -> float:
        """Return the bytes of the weight's values, gradient and moments, without its mask."""
        values = self.value_bytes(weight) / self.itemsize
        moments = (
            (_EIGHT_BIT_BYTES if values >= _MIN_QUANTIZED_SIZE else 8)
            if self.eight_bit
            else 2 * self.itemsize
        )
        return values * (2 * self.itemsize + moments)


@dataclass(frozen=True)
class Job:
    """A transformer and its batch.

    Attributes:
        model: the transformer.
        context: the tokens in a sequence.
        batch: the sequences in a step, on all GPUs together.
        microbatch: the sequences in a microbatch.
        checkpoint: whether activations are recomputed in backward.
        activation_bytes: the size of one activation, 2 or 4.
        precision: how weights, gradients and optimizer state are stored.
    """

    model: Transformer
    context: int
    batch: int
    microbatch: int
    checkpoint: bool
    activation_bytes: int
    precision: Precision = Precision()


class Transport(Enum):
    """How the ranks are launched, which determines how tensors are sent. Values are the CLI's names."""

    NCCL = "torchrun"
    MPI = "mpi"
    CUDA_AWARE_MPI = "cuda-aware-mpi"


@dataclass(frozen=True)
class Cluster:
    """The GPUs and their links. Each bandwidth is one GPU's share, in each direction.

    Attributes:
        gpus: the total number of GPUs.
        gpus_per_node: the number of GPUs in one machine.
        memory: the bytes on each GPU.
        flops: the FLOP/s that one GPU sustains on the dense model.
        sparse_speed: the sparse model's speed on one GPU, relative to the dense model.
        link: the bytes per second between machines.
        node_link: the bytes per second inside a machine.
        host_link: the bytes per second between a GPU and its host's memory.
        latency: the seconds that any message takes.
        transport: what moves the tensors.
        shard_overhead: the seconds that DTensor adds to a layer's forward and backward pass together.
    """

    gpus: int
    gpus_per_node: int
    memory: float
    flops: float
    sparse_speed: float
    link: float
    node_link: float
    host_link: float
    latency: float
    transport: Transport = Transport.NCCL
    shard_overhead: float = 0


class Layout(NamedTuple):
    """A way to divide the GPUs. In the order of the ranks, the shard varies fastest, and then the stage.

    Attributes:
        stages, replicas: the numbers of pipeline stages and of data-parallel replicas.
        shards: the number of tensor-parallel ranks in each stage.
        fsdp: whether FSDP2 shards the training state over the replicas. There is then only one stage.
    """

    stages: int
    replicas: int
    shards: int = 1
    fsdp: bool = False

    @property
    def gpus(self) -> int:
        return self.stages * self.replicas * self.shards
