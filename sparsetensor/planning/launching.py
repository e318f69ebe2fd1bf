"""Writing the launch command for a plan, and the lines of the training script that set up its layout."""

import math

from .costs import Plan
from .jobs import Cluster, Job, Layout, Transport

_FUNCTIONS = {
    "torch.distributed.device_mesh": ("init_device_mesh",),
    "torch.distributed.tensor.parallel": ("parallelize_module",),
    "sparsetensor.integrations.huggingface": ("from_pretrained", "parallelize", "pipeline"),
}


def launch_lines(job: Job, cluster: Cluster, plan: Plan, source: str | None) -> list[str]:
    """Return the command, and then the script's lines. `source` is the model's name or folder, if any."""
    layout = plan.layout
    script = _mesh(layout) if layout.shards > 1 or layout.fsdp else []
    script += _under_fsdp(job, layout, source) if layout.fsdp else [_pipeline(job, cluster, plan, source)]
    parameters = f"{'model' if layout.fsdp else 'pipe'}.parameters()"
    if job.precision.eight_bit:
        script.append(f"optimizer = st.optim.OnValues({parameters}, bitsandbytes.optim.AdamW8bit)")
    elif job.precision.itemsize == 2:
        script.append(f"optimizer = st.optim.OnValues({parameters}, torch.optim.AdamW)")
    else:
        script.append(f"optimizer = torch.optim.AdamW({parameters})")
    script.append(_about_a_step(job, plan))
    return [_command(cluster), "", "# In train.py:", *_imports(script), *script]


def _about_a_step(job: Job, plan: Plan) -> str:
    work = f"pipe.step(inputs, targets), with all {job.batch} sequences"
    if plan.layout.fsdp:
        work = f"{plan.microbatches} x {job.microbatch} sequences on each replica, {job.microbatch} at a time"
    has_autocast = job.activation_bytes < job.precision.itemsize
    return f"# A step is {work}{', under bfloat16 autocast' * has_autocast}."


def _imports(script: list[str]) -> list[str]:
    """Return the import statements for the functions that the script calls without a module prefix."""
    return [
        f"from {module} import {', '.join(called)}"
        for module, names in _FUNCTIONS.items()
        if (called := [name for name in names if any(f"{name}(" in line for line in script)])
    ]


def _command(cluster: Cluster) -> str:
    if cluster.transport is not Transport.NCCL:
        return f"mpiexec -n {cluster.gpus} python train.py"
    if cluster.gpus <= cluster.gpus_per_node:
        return f"torchrun --standalone --nproc-per-node {cluster.gpus} train.py"
    each = math.gcd(cluster.gpus, cluster.gpus_per_node)
    return (
        f"torchrun --nnodes {cluster.gpus // each} --nproc-per-node {each} --rdzv-backend c10d "
        "--rdzv-endpoint FIRST_NODE:29400 train.py"
    )


def _mesh(layout: Layout) -> list[str]:
    sizes = {"dp": layout.replicas, "pp": layout.stages, "tp": layout.shards}
    sizes = {name: size for name, size in sizes.items() if size > 1}
    return [f"mesh = init_device_mesh('cuda', {tuple(sizes.values())}, mesh_dim_names={tuple(sizes)})"]


def _dtype(job: Job) -> str:
    return f"dtype=torch.{'float32' if job.precision.itemsize == 4 else 'bfloat16'}"


def _pipeline(job: Job, cluster: Cluster, plan: Plan, source: str | None) -> str:
    options = [
        "mesh=mesh" if plan.layout.shards > 1 else f"stages={plan.layout.stages}",
        f"microbatches={plan.microbatches}",
        "device='cuda'",
        *["checkpoint=True"] * job.checkpoint,
        *["cuda_aware=True"] * (cluster.transport is Transport.CUDA_AWARE_MPI),
    ]
    if source is not None:
        return f"pipe = pipeline({source!r}, {', '.join(options)}, {_dtype(job)}).train()"
    remark = "  # after parallelize_module over mesh['tp']" * (plan.layout.shards > 1)
    return f"pipe = st.pipeline.Pipeline(layers, loss_fn, {', '.join(options)}){remark}"


def _under_fsdp(job: Job, layout: Layout, source: str | None) -> list[str]:
    lines = [] if source is None else [f"model = from_pretrained({source!r}, {_dtype(job)}).train()"]
    lines += ["model.activation_checkpointing_enable()"] * (job.checkpoint and source is not None)
    if layout.shards > 1:
        lines.append(
            "parallelize(model, mesh['tp'])" if source else "parallelize_module(model, mesh['tp'], styles)"
        )
    blocks = f"model.get_submodule({job.model.stack!r})" if source else "blocks"
    return [
        *lines,
        f"for module in (*{blocks}, model):",
        "    st.distributed.fully_shard(module, mesh=mesh['dp'])",
    ]
