"""Which schedule, learning rate and choice of weights train a Llama best under `Gradual`, at 90% sparsity."""

from ..run import Run, command_line
from ..table import Table, formatted
from .training import Recipe, Runs, add_arguments, loss_cell, shapes_only


def _sparsity_for_equal_size(recipe: Recipe) -> float:
    """Return the sparsity of all matrices that keeps as many weights as pruning only the blocks does."""
    model = shapes_only(recipe.width)
    matrices, in_blocks = (
        sum(p.numel() for p in module.parameters() if p.dim() == 2) for module in (model, model.model.layers)
    )
    return round(recipe.sparsity * in_blocks / matrices, 2)


def main() -> None:
    parser = command_line("benchmarks.pretraining.defaults", __doc__)
    add_arguments(parser)
    args = parser.parse_args()
    run, runs = Run("pretraining_defaults", parser, args), Runs(args)
    dense = runs.tuned(Recipe())
    chosen = dense._replace(sparsity=0.9, power=0.5)
    equal = _sparsity_for_equal_size(chosen)
    variants = {
        "Dense": dense,
        "The recipe, at 90%": chosen,
        "Embedding and head pruned too": chosen._replace(prunes_embeddings=True),
        f"The same, at the {equal:.0%} that keeps as many weights": chosen._replace(
            prunes_embeddings=True, sparsity=equal
        ),
        "Pruning from 0% to 75% of the run": chosen._replace(start=0.0),
        "Pruning from 10% to 50%": chosen._replace(start=0.1, end=0.5),
        "Pruning from 50% to 85%": chosen._replace(start=0.5, end=0.85),
        "Rate not divided": chosen._replace(power=0.0),
        "Rate divided by the density itself": chosen._replace(power=1.0),
        "The recipe, with its own best rate": runs.tuned(chosen),
        "Rate not divided, with its own best rate": runs.tuned(chosen._replace(power=0.0)),
    }
    table = Table("losses", "Validation loss in nats per token, over three seeds")
    for name, recipe in variants.items():
        losses = runs.losses(recipe)
        excess = [ours - theirs for ours, theirs in zip(losses, runs.losses(chosen))]
        table.rows.append(
            {
                "Run": name,
                "Learning rate": formatted("{:g}", recipe.rate),
                "Validation loss": loss_cell(losses),
                "Above the recipe, by seed": formatted("{:+.3f}, {:+.3f}, {:+.3f}", *excess),
                "State (MB)": runs.outcome(recipe).state_bytes / 1e6,
            }
        )
    run.add(f"pretraining.defaults.{runs.text_name}", [table])


if __name__ == "__main__":
    main()
