"""What torch's own tools, and torchao, do to a whole model: averaging, fusing, tracing and quantizing."""

import copy
import io
from functools import partial

import torch
from torch import nn
from torch.nn.utils import fusion, prune
from torch.optim import swa_utils

import sparsetensor as st
from tests.reference import assert_close, masks_of, sgd, step, twins

from .row import DENSIFY_FIRST, Row, Verdict, inputs


def x():
    return inputs().float()


def fit(model):
    optimizer = sgd(model.parameters())
    for _ in range(2):
        step(model, optimizer, x())
    return model


def converted(convert, model, reference, row):
    """Check that `convert(model)` is the reference's result, and has the masks that the verdict says."""
    masks = list(masks_of(model.float()).values())
    with row.attempt(model):
        ours = convert(model)
    if row.verdict is Verdict.REFUSED:
        ours = convert(st.densify(model))
    theirs = convert(reference.model.float())
    assert_close(ours(x()), theirs(x()), ulps=64)
    if row.verdict is Verdict.WORKS:
        assert list(masks_of(ours).values()) == masks
    elif row.verdict is Verdict.DENSE:
        assert len(masks_of(ours)) < len(masks)


def converted_and_trained(convert, model, reference, row):
    """The same, and then train. A conversion may copy parameters, so the reference is masked anew."""
    ours, theirs = convert(model.float()), convert(copy.deepcopy(reference.model).float())
    masks = {name: torch.tensor(mask) for name, mask in masks_of(ours).items()}
    assert len(masks) == 2
    for name, keep in masks.items():
        dict(theirs.named_parameters())[name].register_hook(keep.mul)
    assert_close(fit(ours)(x()), fit(theirs)(x()), ulps=64)


def averaged(model, **options):
    average = swa_utils.AveragedModel(model, **options)
    for _ in range(3):
        average.update_parameters(fit(model))
    return average


def pruned_further(model):
    prune.l1_unstructured(model[0], "weight", 0.8)
    prune.remove(fit(model)[0], "weight")
    return fit(model)


def torchs_sparsifier(model):
    from torch.ao.pruning import WeightNormSparsifier

    sparsifier = WeightNormSparsifier(0.5, (1, 4), 2)
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    sparsifier.step()
    return sparsifier


def sparsified_by_torch(model):
    torchs_sparsifier(model)
    return fit(model)


def squashed(model, reference, row):
    ours, theirs = torchs_sparsifier(model.float()), torchs_sparsifier(reference.model.float())
    with row.attempt(model):
        ours.squash_mask()
    st.densify(model)
    ours.squash_mask()
    theirs.squash_mask()
    assert_close(model(x()), reference.model(x()))


def clipped(model):
    model(x()).sum().backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.5)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    sgd(model.parameters()).step()
    return model


def stepped_in_backward(model):
    optimizers = {parameter: sgd([parameter]) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda parameter: optimizers[parameter].step())
    model(x()).sum().backward()
    return model


def meta_learned(model):
    """Take an inner step with `functional_call`, and an outer one through it."""
    named = dict(model.named_parameters())
    grads = torch.autograd.grad(model(x()).square().sum(), list(named.values()), create_graph=True)
    adapted = {name: parameter - 0.1 * grad for (name, parameter), grad in zip(named.items(), grads)}
    torch.func.functional_call(model, adapted, x()).square().mean().backward()
    sgd(model.parameters()).step()
    return model


def emptied_and_loaded(model):
    state = copy.deepcopy(model.state_dict())
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    return model


def fused_with_a_norm(model):
    norm = nn.BatchNorm1d(16)
    norm(model[0](x()))
    model[0] = fusion.fuse_linear_bn_eval(model[0].eval(), norm.eval())
    return model


def fused_and_packed_again(model, reference, row):
    masks = masks_of(model)
    converted(fused_with_a_norm, model, reference, row)
    assert masks_of(st.sparsify(model)) == masks


def rebuilt(make, model):
    model[0].weight = nn.Parameter(make(model[0].weight.detach()))
    return model


def prepared_for_quantization(model):
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)


def quantized_by_torchao(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    return model


def prepared_by_torchao(model):
    from torchao.quantization import qat, quantize_

    weights = qat.IntxFakeQuantizeConfig(torch.int8, "per_channel")
    quantize_(model, qat.QATConfig(weight_config=weights, step="prepare"))
    return model


def stepped_in_8_bits(model):
    from torchao.optim import AdamW8bit

    with torch.compiler.set_stance("force_eager"):
        step(model, AdamW8bit(model.parameters(), lr=0.01, eps=1e-3), x())
    return model


def through_torchscript(model):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(model):
    return torch.export.export(model, (x(),))


def through_an_export_file(model):
    torch.export.save(exported(model), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def decomposed(model, reference, row):
    program = exported(model.float().requires_grad_(False)).run_decompositions()
    assert_close(program.module()(x()), reference.model.float()(x()))


def to_onnx(dynamo, model, reference, row):
    import onnxruntime

    for make, shape in [(lambda: model, (5, 16)), (lambda: nn.Conv2d(4, 8, 3), (1, 4, 5, 5))]:
        packed, dense = twins(st.densify(make()).float().eval())
        example = torch.randn(shape)
        with row.attempt(packed):
            torch.onnx.export(packed, (example,), io.BytesIO(), dynamo=dynamo)
        torch.onnx.export(st.densify(packed), (example,), file := io.BytesIO(), dynamo=dynamo)
        session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
        (output,) = session.run(None, {session.get_inputs()[0].name: example.numpy()})
        assert_close(torch.from_numpy(output), dense.model(example))


def _converts(convert, *args, **kwargs):
    return partial(converted, partial(convert, *args, **kwargs))


def _trains(convert):
    return partial(converted_and_trained, convert)


_PACK_AGAIN = "`sparsify(model)` finds the masks again from the zeros"
_ONNX = Verdict.REFUSED, "call sparsetensor.densify(model) before torch.onnx.export"
ROWS = [
    Row("torch", "`swa_utils.AveragedModel`", _converts(averaged)),
    Row("torch", "the same as an EMA", _converts(averaged, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))),
    Row("torch", "`nn.utils.prune` on a packed weight", _converts(pruned_further)),
    Row("torch", "`ao.pruning.WeightNormSparsifier` on a packed weight", _converts(sparsified_by_torch)),
    Row("torch", "its `squash_mask`", squashed, *DENSIFY_FIRST),
    Row("torch", "`clip_grad_value_` and `clip_grad_norm_`", _converts(clipped)),
    Row("torch", "an optimizer that steps in backward", _converts(stepped_in_backward)),
    Row("torch", "a second-order step through `func.functional_call`", _converts(meta_learned)),
    Row("torch", '`to("meta")`, `to_empty` and a load', _converts(emptied_and_loaded)),
    Row(
        "torch",
        "`nn.Parameter(2 * w)`, or `w.T.contiguous()`",
        _trains(partial(rebuilt, lambda w: 2 * w.T.contiguous())),
    ),
    Row(
        "torch",
        "`nn.Parameter` of selected, joined or rescaled rows",
        _converts(rebuilt, lambda w: torch.cat([w[8:], w[:8]]) * torch.arange(16.0)[:, None]),
        Verdict.DENSE,
        note=_PACK_AGAIN,
    ),
    Row(
        "torch",
        "`nn.utils.fusion` with a batch norm",
        fused_and_packed_again,
        Verdict.DENSE,
        note=_PACK_AGAIN,
    ),
    Row("torch", "`jit.script`", _trains(torch.jit.script)),
    Row("torch", "`jit.trace`", _trains(lambda model: torch.jit.trace(model, x()))),
    Row("torch", "`jit.save`", _converts(through_torchscript), Verdict.REFUSED, "densify the model first"),
    Row("torch", "`fx.symbolic_trace`", _trains(torch.fx.symbolic_trace)),
    Row("torch", "`export.export`, `save` and `load`", _converts(through_an_export_file)),
    Row(
        "torch",
        "`run_decompositions` of a frozen model's export",
        decomposed,
        note="It calls this library's ops. If it is not frozen, PyTorch raises about integer gradients",
    ),
    Row("torch", "`onnx.export`", partial(to_onnx, True), *_ONNX, needs="onnxruntime"),
    Row("torch", "`onnx.export(dynamo=False)`", partial(to_onnx, False), *_ONNX, needs="onnxruntime"),
    Row("torch", "`ao.quantization.prepare_qat`", _trains(prepared_for_quantization)),
    Row(
        "torch",
        "`ao.quantization.quantize_dynamic`",
        _converts(torch.ao.quantization.quantize_dynamic),
        Verdict.DENSE,
    ),
    Row(
        "torchao",
        "`quantize_`",
        _converts(quantized_by_torchao),
        Verdict.DENSE,
        note="Pruned weights become stored zeros. Quantize a copy after training, and keep the packed model",
    ),
    Row("torchao", "quantization-aware training", _trains(prepared_by_torchao)),
    Row(
        "torchao",
        '`AdamW8bit` under `torch.compiler.set_stance("force_eager")`',
        _converts(stepped_in_8_bits),
        note="Its 8-bit state is dense. Without the stance, its compiled step can raise inside Dynamo",
    ),
]
