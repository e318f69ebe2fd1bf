"""Hugging Face models as pipelines and under tensor parallelism give one process's numbers."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh

import sparsetensor as st
from sparsetensor.files import packed
from sparsetensor.integrations.huggingface import from_pretrained, parallelize, pipeline, save_pretrained
from sparsetensor.integrations.peft import keep_sparse
from tests.integrations import families
from tests.integrations.stages import (
    FAMILIES,
    assert_near,
    assert_trained_like,
    batch_for,
    model_of,
    packed_twins,
    train_beside,
)
from tests.processes import launch, run_over, run_ranks
from tests.reference import adamw, assert_equal, assert_same_state, twins

LOADING = {"experts_implementation": "eager"}


def trains_and_saves_like_one_process(family, folder, from_files, **options):
    model, reference = packed_twins(family)
    if from_files:  # A pipeline's save returns on every rank only once the folder is there.
        save_pretrained(writer := pipeline(copy.deepcopy(model), **options), folder / "start")
        writer.close()
    pipe = pipeline(folder / "start", **LOADING, **options) if from_files else pipeline(model, **options)
    train_beside(pipe, reference)
    inputs, labels = batch_for(model)
    expected = reference.model(**inputs, labels=labels)
    assert_near(pipe.evaluate(inputs, labels), expected.loss)
    assert_near(pipe.predict(inputs["input_ids"]), reference.model(inputs["input_ids"]).logits)
    save_pretrained(pipe, folder / "end")
    if pipe.rank == 0:
        assert_trained_like(from_pretrained(folder / "end"), reference)
    pipe.close()


def every_family(rank, transport, grids, folder):
    """Of two grids, a family takes one over gloo and the other over MPI."""
    for number, family in enumerate(FAMILIES):
        stages = grids[(number + (transport == "mpi")) % len(grids)]
        options = {"transport": transport, "stages": stages, "microbatches": 3, "timeout": 100}
        trains_and_saves_like_one_process(family, folder, (number // 2 + len(grids)) % 2, **options)


def every_family_and_then_pairs(rank, folder):
    from mpi4py import MPI

    every_family(rank, "mpi", [4, 2], folder)
    pair = MPI.COMM_WORLD.Split(rank // 2)
    for number, family in enumerate(FAMILIES):  # Each pair of ranks takes half of the families.
        if number % 2 == rank // 2:
            trains_and_saves_like_one_process(family, folder / str(rank // 2), False, transport=pair)


@pytest.mark.slow
@pytest.mark.equivalence
def test_three_grids_over_mpi(tmp_path):
    run_over("mpi", every_family_and_then_pairs, tmp_path, world=4)


@pytest.mark.equivalence
@pytest.mark.parametrize(("world", "grids"), [(2, [2]), (4, [4, 2])])
def test_three_grids_over_gloo(world, grids, tmp_path):
    run_over("torch", every_family, "torch", grids, tmp_path, world=world, select_gpu=False)


def resumes_exactly_and_on_another_grid(folder, options, other_options):
    model, reference = packed_twins("tied llama")
    pipe = pipeline(model, **options)
    optimizer = train_beside(pipe, reference, steps=1)
    save_pretrained(pipe, folder / "weights", max_shard_size="20kB")
    pipe.save_optimizer(optimizer, folder / "optimizer")
    runs, batch = [(pipe, optimizer)], batch_for(model)
    for each in (options, other_options):
        again = pipeline(folder / "weights", **each)
        again.load_optimizer(own := adamw(again.parameters()), folder / "optimizer")
        runs.append((again, own))
    for number, (one, own) in enumerate(runs):
        own.zero_grad()
        one.step(*batch)
        own.step()
        st.save(one, folder / f"{number}.safetensors")
    assert (folder / "0.safetensors").read_bytes() == (folder / "1.safetensors").read_bytes()
    unbroken, moved = (st.load(model_of("tied llama"), folder / f"{number}.safetensors") for number in (0, 2))
    for ours, theirs in zip(moved.parameters(), unbroken.parameters()):
        assert_near(ours, theirs)
    st.load(again, folder / "0.safetensors")
    st.load(pipe, folder / "2.safetensors")
    for one, loaded in ((again, unbroken), (pipe, moved)):
        assert_near(one.predict(batch[0]["input_ids"]), loaded(batch[0]["input_ids"]).logits)
    for one, _ in runs:
        one.close()


def a_rank_reads_only_its_own_tensors(rank, folder):
    model = twins(model_of("tied llama", pad_token_id=None))[0]  # A dense folder cannot show a kept zero.
    save_pretrained(model, folder / "packed")
    st.densify(model).save_pretrained(folder / "dense")
    dist.barrier()
    with mock.patch.object(packed, "_read", wraps=packed._read) as read:
        pipe = pipeline(folder / "packed", split=[3])
    own = {name.replace("lm_head", "model.embed_tokens") for name, _ in pipe.named_parameters()}
    assert sorted(call.args[2] for call in read.call_args_list) == sorted(own)
    assert pipe.split == [3] and ("model.layers.3.mlp.up_proj.weight" in own) == (rank == 1)
    assert_same_state(pipeline(folder / "dense", split=["model.layers.3"]), pipe)


def recomputing_and_adapters(rank, folder):
    model = packed_twins("qwen3")[0].train()
    config = keep_sparse(LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    adapted, (inputs, labels) = get_peft_model(model, config), batch_for(model)
    alone, calls = copy.deepcopy(adapted), []
    with pytest.raises(TypeError, match="get_base_model"):
        pipeline(adapted)
    pipe = pipeline(adapted.get_base_model(), checkpoint=True, microbatches=1)
    pipe.get_submodule(f"model.layers.{3 * rank}.input_layernorm").register_forward_hook(
        lambda *_: calls.append(1)
    )
    pipe.step(inputs, labels)
    alone(**inputs, labels=labels).loss.backward()
    trained = {name: p for name, p in pipe.named_parameters() if p.requires_grad}
    assert len(calls) == 2 and trained
    for name, parameter in trained.items():
        assert_near(parameter.grad, alone.get_base_model().get_parameter(name).grad)
    with pytest.raises((ValueError, RuntimeError), match="has adapters"):
        save_pretrained(pipe, folder / "adapted")


def ranks_that_differ_in_their_inputs_raise(rank, folder):
    pipe = pipeline(model := model_of("gpt2"))
    inputs, labels = batch_for(model)
    with pytest.raises(ValueError, match="the ranks differ in the batch"):
        pipe.step(inputs["input_ids"] + rank, labels)
    with pytest.raises(ValueError, match="2 stages need a block each"):
        pipeline(model_of("gpt2", num_hidden_layers=1))


def a_newcomers_mistakes_are_named(rank, folder):
    pipe = pipeline(model := packed_twins("qwen3")[0])
    inputs, labels = batch_for(model)
    assert pipe.step(inputs | {"labels": labels}) == pipe.evaluate(inputs, labels)
    with pytest.raises(ValueError, match="pass only one"):
        pipe.step(inputs | {"labels": labels}, inputs["input_ids"])
    half = folder / f"half trained {rank}"
    for use in (
        lambda: save_pretrained(model, half),
        lambda: model.save_pretrained(half),
        lambda: st.save(model, half / "model.safetensors"),
        lambda: model(**inputs),
        lambda: copy.deepcopy(model).generate(**inputs, max_new_tokens=1),
    ):
        with pytest.raises(ValueError, match="save the pipeline"):
            use()
    assert not list(half.glob("model*"))
    with pytest.raises(AttributeError, match=r"save_pretrained\(pipe, folder\)"):
        pipe.save_pretrained(folder)
    save_pretrained(pipe, folder / "whole")
    assert_near(st.load(model, folder / "whole")(**inputs).logits, pipe.predict(inputs))
    with pytest.raises(TypeError, match="return_tensors"):
        pipe.step({"input_ids": [[1, 2]]}, labels)
    early = adamw((model := from_pretrained(folder / "whole")).parameters())
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        parallelize(model, 2)
    parallelize(model, init_device_mesh("cpu", (2,)))
    ids = inputs["input_ids"]
    for call in (
        lambda: model(ids.roll(rank, 0)),
        lambda: model(ids[:, rank:]),
        lambda: model(ids, labels=labels.roll(rank, 0)),
        lambda: model.forward(ids, attention_mask=inputs["attention_mask"].roll(rank, 0)),
    ):
        with pytest.raises(ValueError, match="different inputs"):
            call()
        model(ids)
    with pytest.raises(RuntimeError, match="make it after sharding"):
        early.step()
    with pytest.raises(RuntimeError, match="on every rank"):
        model.save_pretrained(folder / "own")


def its_own_plan_shards_a_model(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    for family in ("tied llama", "gemma3", "qwen3", "phi3", "mixtral", "gpt_neox"):
        model, reference = packed_twins(family)
        both = parallelize(model, mesh), reference.model
        optimizers = adamw(model.parameters()), reference.optimizer(adamw)
        for _ in range(2):
            (inputs, labels), norms = batch_for(model), []
            for one, optimizer in zip(both, optimizers):
                optimizer.zero_grad()
                one(**inputs, labels=labels).loss.backward()
                norms.append(torch.nn.utils.clip_grad_norm_(one.parameters(), 0.5, foreach=True))
                optimizer.step()
            assert_near(norms[0].full_tensor(), norms[1])
        prompt = torch.randint(3, 64, (1, 4))
        assert_equal(*(one.generate(prompt, max_new_tokens=4, do_sample=False) for one in both))
        save_pretrained(model, folder / "parallel")
        assert_trained_like(from_pretrained(folder / "parallel"), reference)
        dist.barrier()
    (strange := model_of("qwen3")).tp_plan["model.norm"] = "sequence_parallel"
    for model, message in {
        model_of("gpt2"): "has no tensor-parallel plan",
        model_of(
            "qwen3", num_key_value_heads=1
        ): r"1 key-value heads do not divide among 2 ranks: use one of \[1\]",
        strange: "plan has 'model.norm: sequence_parallel'",
    }.items():
        before = copy.deepcopy(model)
        with pytest.raises(ValueError, match=message):
            parallelize(model, mesh)
        assert_same_state(model, before)


def shards_draw_the_first_ranks_random_numbers(rank, folder):
    mesh, prompts = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), torch.randint(3, 64, (3, 4))
    model, reference = packed_twins("qwen3")
    options = {"do_sample": True, "max_new_tokens": 12, "eos_token_id": list(range(12))}
    torch.manual_seed(1)
    expected = reference.model.generate(prompts, **options)
    parallelize(model, mesh)
    torch.manual_seed(1 + rank)
    assert_equal(model.generate(prompts, **options), expected)

    torch.manual_seed(0)
    model, reference = twins(model_of("phi3", resid_pdrop=0.5).train())
    alone, pipe = copy.deepcopy(model), pipeline(model, mesh=mesh, microbatches=1)
    torch.manual_seed(1)
    loss = reference.model(prompts, labels=prompts).loss
    parallelize(alone, mesh)
    for step in (lambda: alone(prompts, labels=prompts).loss, lambda: pipe.step(prompts, prompts)):
        torch.manual_seed(1 + rank)
        assert_near(step(), loss)
    pipe.close()
    torch.manual_seed(0)


def a_tied_weight_is_selected_on_all_its_stages(rank, folder):
    for selectors, is_pruned in (({"exclude": [torch.nn.Embedding]}, False), ({"include": "lm_head"}, True)):
        pipe = pipeline(model := model_of("tied llama"))
        pruner, optimizer = st.pruning.Gradual(pipe, 0.5, end=1, **selectors), adamw(pipe.parameters())
        for _ in range(2):
            pipe.step(*batch_for(model))
            optimizer.step()
            pruner.step(optimizer)
        tied = pipe.get_parameter("lm_head.weight" if rank else "model.embed_tokens.weight")
        assert isinstance(tied, st.SparseTensor) == is_pruned
        pipe.close()


def on_two_ranks(rank, folder):
    resumes_exactly_and_on_another_grid(folder, {"stages": 2}, {"stages": 1})
    for check in (
        a_rank_reads_only_its_own_tensors,
        recomputing_and_adapters,
        ranks_that_differ_in_their_inputs_raise,
        a_newcomers_mistakes_are_named,
        its_own_plan_shards_a_model,
        shards_draw_the_first_ranks_random_numbers,
        a_tied_weight_is_selected_on_all_its_stages,
    ):
        check(rank, folder)
        dist.barrier()


@pytest.mark.slow
@pytest.mark.equivalence
def test_folders_restarts_adapters_and_a_models_own_plan(tmp_path):
    run_ranks(on_two_ranks, tmp_path, select_gpu=False)


def all_three_kinds(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    trains_and_saves_like_one_process("qwen3", folder, True, mesh=mesh, microbatches=3)
    resumes_exactly_and_on_another_grid(folder, {"mesh": mesh, "microbatches": 2}, {"stages": 4})
    # FSDP2 over the same shards, of which some are whole on each rank.
    model, reference = packed_twins("mixtral")
    st.distributed.fully_shard(parallelize(model, mesh["tp"]), mesh=mesh["dp"])
    inputs, labels = batch_for(model)
    for one, optimizer in ((model, adamw(model.parameters())), (reference.model, reference.optimizer(adamw))):
        one(**inputs, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(one.parameters(), 0.5)
        optimizer.step()
    save_pretrained(model, folder / "sharded")
    if rank == 0:
        assert_trained_like(from_pretrained(folder / "sharded"), reference)


@pytest.mark.slow
@pytest.mark.equivalence
def test_stages_replicas_and_shards_together(tmp_path):
    run_ranks(all_three_kinds, tmp_path, world=8, select_gpu=False)


@pytest.mark.slow
def test_a_killed_shard_ends_the_job_and_leaves_its_last_checkpoint(tmp_path):
    """`make bench NAME=across_ranks` does the same in every mode, and times it."""
    done = launch("torch", 2, "-m", "tests.integrations.restarting_job", "shards", tmp_path, "kill", "1")
    assert done.returncode != 0 and "failing at" in done.stdout, done.stderr
    assert [mark.parent.name for mark in tmp_path.glob("*/complete")] == ["1"]
    assert isinstance(from_pretrained(tmp_path / "1").lm_head.weight, st.SparseTensor)


def _shares_values(model):
    """Make the rotary positions depend on the embedding's output, which only the first stage has."""
    model.model.rotary_emb.register_forward_hook(lambda _, inputs, out: (out[0] + inputs[0].sum(), out[1]))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: model_of("mixtral", output_router_logits=True), "output_router_logits"),
        (lambda: families.dense_model("t5"), "is_encoder_decoder"),
        (lambda: families.dense_model("vit"), "it takes pixel_values"),
        (lambda: families.dense_model("llava"), "does not run on text alone"),
        (lambda: model_of("qwen3").model, "it has no head"),
        (
            lambda: _shares_values(model_of("qwen3")),
            "'model.layers.0' needs the output of 'model.embed_tokens'",
        ),
        (
            lambda: transformers.OPTForCausalLM(
                transformers.OPTConfig(vocab_size=8, hidden_size=12, ffn_dim=8, layerdrop=0.1)
            ),
            "layerdrop",
        ),
    ],
)
def test_what_cannot_be_cut_rightly_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=f"cannot be cut into stages: .*{message}"):
        pipeline(make())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split": [4]}, ValueError, "from 1 to 3"),
        ({"costs": [1, 1]}, ValueError, "4 positive numbers"),
        ({"dtype": torch.float16}, TypeError, "dtype is not an option"),
        ({"mesh": "tp"}, ValueError, "named 'dp'"),
    ],
)
def test_a_wrong_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        pipeline(model_of("gpt2"), **options)
