"""Which features a recipe calls for."""

from shardmill.embed.models.towers import reads_text, trained_size
from shardmill.formats import writer_class
from shardmill.recipe import Recipe
from shardmill.recipe.audit import DEFAULT_TEXT_MODEL, NO_MODEL
from shardmill.recipe.outputs import Output
from shardmill.recipe.stages import DEFAULT_MODEL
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
    others |= {text_model(recipe)} if recipe.audit.scores_captions else set()
    return others | ({main.model} if runs_main else set())


def text_model(recipe: Recipe) -> str:
    """The CLIP or SigLIP that captions and prompts are compared with pictures by."""
    if (named := recipe.audit.caption_model) and named != NO_MODEL:
        return named
    main = recipe.embedding.model
    return main if main != DEFAULT_MODEL and reads_text(main) else DEFAULT_TEXT_MODEL


def picture_spec(recipe: Recipe, model: str) -> FeatureSpec:
    """The recipe's own model keeps its size, so that each image goes through it once."""
    main = recipe.embedding
    return (
        main.spec
        if model == main.model
        else FeatureSpec(model, trained_size(model), precision=main.precision)
    )
