"""Pipeline parallelism, and the point-to-point messages that it is built on.

Each rank holds one stage, which is a run of consecutive layers. Further ranks may hold replicas of the whole
pipeline (data parallelism), or shards of a stage (tensor parallelism). `engine.py` has the `Pipeline` class,
and is the place to start reading. It uses the other files as follows.

- To set up: `options.py` validates the arguments, and `meshes.py` gives each rank its replica, stage and
  shard. `assembly.py` builds the stage, with `layers.py`, `partition.py`, `placement.py` and `ties.py`.
- To run a step: `batches.py` cuts the batch into microbatches. `run.py` runs their passes in the order that
  `schedule.py` allows, and `stage.py` connects autograd to the messages. `gradients.py` sums the gradients of
  replicated and tied parameters, and `norms.py` clips them.
- To save and load: `checkpoints.py`, with `gathering.py`.
- To communicate: `p2p/` sends the messages. `grid.py` builds small collectives on them, by which all ranks
  raise an error together.
"""

from .engine import Pipeline
from .p2p import Channel

__all__ = ["Channel", "Pipeline"]
