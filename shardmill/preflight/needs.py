"""Which features a recipe calls for."""

from shardmill.formats import writer_class
from shardmill.recipe import Recipe
from shardmill.recipe.outputs import Output
from shardmill.samples.features import FeatureSpec


def output_specs(recipe: Recipe, output: Output) -> dict[str, FeatureSpec]:
    return dict(writer_class(output.format).features(output, recipe.embedding.spec))


def carried_specs(recipe: Recipe) -> list[FeatureSpec]:
    return list(
        dict.fromkeys(spec for output in recipe.outputs for spec in output_specs(recipe, output).values())
    )


def needs_main_features(recipe: Recipe) -> bool:
    asked = recipe.embed is not None or recipe.audit.needs_features or recipe.select.needs_features
    return asked or recipe.embedding.spec in carried_specs(recipe)


def models_of(recipe: Recipe) -> set[str]:
    main = recipe.embedding
    runs_main = needs_main_features(recipe) and main.features is None
    others = {spec.model for spec in carried_specs(recipe) if spec != main.spec}
    return others | ({main.model} if runs_main else set())
