"""The settings that `tune` can try. To add one, add a class."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import IntEnum
from typing import Any, ClassVar

import torch

from inspector import devices
from inspector.compat.torch import configs, private
from inspector.errors import InspectorError
from inspector.model.tunings import FROZEN_WEIGHTS, LOWER_PRECISION, UNCHECKED_GUARDS
from inspector.tuning.facts import Facts
from inspector.tuning.recipe import Recipe
from inspector.tuning.subject import Subject

Settings = Mapping[str, bool]
#: Below these times for a launch, the work around the kernels is a large part of a call.
_SHORT_ON_CPU, _SHORT_ON_GPU = 300e-6, 60e-6
_SHORT_CALL = 2e-3
_FEWEST_BLOCKS = 3


class Promise(IntEnum):
    NONE = 0
    #: It is tried if there is time.
    SOME = 1
    #: All such settings are tried together first, since one that loses alone may win in company.
    HIGH = 2


def _promise(suits: object, is_likely: object = False) -> Promise:
    return Promise(bool(suits) * (1 + bool(is_likely)))


class Setting:
    """A subclass registers itself. Settings are tried in the order of their classes."""

    #: How it stands in `Trial.settings`, and in words.
    key: ClassVar[str]
    value: ClassVar[bool] = True
    words: ClassVar[str]
    #: Inductor's options, if that is all that it sets.
    options: ClassVar[dict[str, Any]] = {}
    #: The name that `allow` must hold, and what must be true for it to be safe or to pay.
    needs: ClassVar[str] = ""
    condition: ClassVar[str] = ""
    #: How many times as long it may make a compile.
    slows_compile: ClassVar[float] = 1
    is_for_compiler: ClassVar[bool] = True
    #: The keys of the settings that it cannot go with.
    excludes: ClassVar[tuple[str, ...]] = ()
    known: ClassVar[dict[tuple[str, bool], type["Setting"]]] = {}

    def __init_subclass__(cls) -> None:
        Setting.known[cls.key, cls.value] = cls

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        raise NotImplementedError

    @classmethod
    def requires(cls, facts: Facts) -> Settings:
        """The settings that come along with it."""
        return {}

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.set_options(cls.options)


def each_of(settings: Settings) -> list[type[Setting]]:
    if unknown := settings.items() - Setting.known.keys():
        raise InspectorError(f"This release has no setting {min(unknown)[0]!r}.")
    return [setting for item, setting in Setting.known.items() if item in settings.items()]


def recipe_for(subject: Subject, settings: Settings) -> Recipe:
    recipe = Recipe(subject, None if subject.keywords is None else dict(subject.keywords))
    for setting in each_of(settings):
        setting.change(recipe)
    return recipe


class Edits(Setting):
    """They are in the program's source, and so in no recipe."""

    key, words, is_for_compiler = "edits", "the fixes", False

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return Promise.NONE

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        pass


class Eager(Setting):
    key, value, words, is_for_compiler = "compile", False, "eager", False

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return _promise(facts.subject.keywords is not None)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.keywords = None


class Compile(Setting):
    key, words, is_for_compiler = "compile", "torch.compile", False

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        # A rate that is a Python number is a constant of the graph.
        is_generation = facts.subject.is_generation
        is_steady = not facts.habits.changes_learning_rate
        # On a GPU, transformers compiles `forward` by itself for a static cache.
        is_needed = facts.subject.keywords is None and not (
            is_generation and facts.can_record_graphs
        )
        return _promise(is_needed and is_steady, is_generation)

    @classmethod
    def requires(cls, facts: Facts) -> Settings:
        return {StaticCache.key: True} if facts.subject.is_generation else {}

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.keywords = recipe.keywords or {}


class Inductor(Setting):
    key, words = "inductor", "inductor"

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return _promise("backend" in (facts.subject.keywords or {}), True)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        kept = ("fullgraph", "dynamic", "recompile_limit")
        recipe.keywords = {k: v for k, v in (recipe.keywords or {}).items() if k in kept}


class DefaultOptions(Setting):
    key, words = "default_options", "default options"

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        # Any other option may be there to mend a result.
        keywords = facts.subject.keywords or {}
        return _promise(keywords.get("options") in list(configs.modes().values()))

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.keywords = {k: v for k, v in (recipe.keywords or {}).items() if k != "options"}


class StaticCache(Setting):
    key, words, is_for_compiler = "static_cache", "static cache", False
    condition = "A longer prompt or more new tokens make a new cache, which may compile again."

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return _promise(facts.subject.is_generation, True)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.arguments["cache_implementation"] = "static"


class Freezing(Setting):
    key, words, needs = "freezing", "frozen weights", FROZEN_WEIGHTS
    options: ClassVar = {"freezing": True}
    condition = (
        "The weights must not change after the first call. The flag freezes every function that "
        "is compiled without gradients."
    )

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        is_fixed = not (facts.has_grad or facts.writes_weights or facts.habits.changes_weights)
        return _promise(is_fixed and (facts.has_products or facts.has_convolutions), True)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        super().change(recipe)
        # Dynamo reads this before inductor's options apply.
        recipe.flags["torch._inductor.config.freezing"] = True


class CudaGraphs(Setting):
    key, words, excludes = "cuda_graphs", "CUDA graphs", ("cpp_wrapper", "blocks")
    options: ClassVar = {"triton.cudagraphs": True}
    condition = (
        "Each new size records a graph, and holds its memory. In training, gradients must be set "
        "to None after each backward pass."
    )

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        # A replay overwrites all that the last one made, so none of that may be kept.
        is_safe = facts.has_plain_results and not facts.changes_python_state
        is_safe &= not (facts.has_backward and facts.habits.keeps_gradients)
        suits = (
            facts.can_record_graphs
            and is_safe
            and facts.habits.sizes
            and not facts.subject.is_in_place
        )
        # Transformers records its own for a static cache.
        suits = suits and not facts.subject.is_generation
        return _promise(suits, facts.seconds_per_launch < _SHORT_ON_GPU)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        super().change(recipe)
        recipe.conversions.append("tensor.clone()")


class CppWrapper(Setting):
    key, words, slows_compile = "cpp_wrapper", "C++ wrapper", 2
    options: ClassVar = {"cpp_wrapper": True}

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        is_short = facts.seconds_per_launch < _SHORT_ON_CPU
        if facts.can_record_graphs:
            # CUDA graphs save more, and build in a fraction of the time.
            has_graphs = facts.has_options(CudaGraphs.options) or CudaGraphs.promise(facts)
            return _promise(is_short and not has_graphs)
        return _promise(True, is_short)


class Autotune(Setting):
    key, words, slows_compile = "max_autotune", "autotuned kernels", 2.5
    options: ClassVar = {"max_autotune": True}

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        if facts.device == "cpu":
            return _promise(facts.has_products and Freezing.promise(facts), True)
        return _promise(facts.has_products or facts.has_convolutions)

    @classmethod
    def requires(cls, facts: Facts) -> Settings:
        """The CPU's templates are for constant weights."""
        return {Freezing.key: True} if facts.device == "cpu" else {}


class CompileForward(Setting):
    key, words, excludes = "forward", "`forward` compiled directly", ("blocks",)
    condition = "Hooks that are later put on the inner module itself do not run."
    gives_module: ClassVar[bool] = True

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        module = facts.subject.models.get(facts.subject.given)
        is_usable = facts.subject.is_module and facts.habits.needs_module == cls.gives_module
        if module is None or not is_usable:
            return Promise.NONE
        hooks = [*(vars(module)[each] for each in private.HOOKS), *private.global_hooks().values()]
        is_plain = type(module).__call__ is torch.nn.Module.__call__ and not any(hooks)
        return _promise(is_plain and facts.seconds < _SHORT_CALL / 2, True)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.compiles_forward = True


class AsFunction(CompileForward):
    """It also saves the calls through `nn.Module`, which are a tenth of a short call."""

    key, words, gives_module = "function", "`forward` as a function", False
    condition = "Call `forward` instead of `model`. Hooks on `model` itself do not run."

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        names = {"given": "model.forward", "result": "forward", "entry": "forward"}
        recipe.subject = replace(recipe.subject, **names)  # type: ignore[arg-type]


class EagerRandom(Setting):
    key, words = "fallback_random", "eager's random numbers"
    options: ClassVar = {"fallback_random": True}

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return _promise(facts.is_random and facts.device == "cpu")


class FusedOptimizer(Setting):
    key, words, is_for_compiler = "fused_optimizer", "fused optimizer", False

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        groups = [g for each in facts.subject.optimizers.values() for g in each.param_groups]
        can_fuse = groups and all(not group.get("fused", True) for group in groups)
        return _promise(can_fuse and facts.writes_weights, facts.subject.keywords is None)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        for name, optimizer in recipe.subject.optimizers.items():
            fuse = "    group.update(fused=True, foreach=None)"
            recipe.before.append(f"for group in {name}.param_groups:\n{fuse}")
            if any("step" in state and not p.is_cpu for p, state in optimizer.state.items()):
                move = '    state["step"] = state["step"].to(parameter.device)'
                recipe.before.append(f"for parameter, state in {name}.state.items():\n{move}")


class ChannelsLast(Setting):
    key, words, is_for_compiler = "channels_last", "channels-last weights", False
    condition = "Code that takes `.view` of a convolution's result may need `.reshape`."

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return _promise(facts.has_convolutions and any(cls._models(facts.subject)))

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        layout = "memory_format=torch.channels_last"
        recipe.before += (f"{name}.to({layout})" for name in cls._models(recipe.subject))

    @staticmethod
    def _models(subject: Subject) -> Iterator[str]:
        for name, model in subject.models.items():
            ranks = [each.dim() for each in model.parameters() if not each.is_contiguous(**_LAST)]
            if max(ranks, default=0) == 4:
                yield name


_LAST = {"memory_format": torch.channels_last}


class StaticSizes(Setting):
    key, value, words = "dynamic", False, "static sizes"
    condition = "Each new size compiles again, and past the recompile limit calls run eagerly."

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        sizes = facts.habits.sizes
        return _promise(facts.has_symbols and sizes and sizes < private.recompile_limit.get(), True)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.keywords = (recipe.keywords or {}) | {"dynamic": cls.value}


class DynamicSizes(StaticSizes):
    key, value, words, condition = "dynamic", True, "dynamic sizes", ""

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return _promise(facts.habits.sizes != 1 and facts.graphs > 1)


class CaptureMore(Setting):
    key, words = "capture_data_dependent", "no break at data-dependent values"
    _FLAGS = ("capture_scalar_outputs", "capture_dynamic_output_shape_ops")

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return _promise(facts.break_flags.intersection(cls._FLAGS))

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.flags |= {f"torch._dynamo.config.{name}": True for name in cls._FLAGS}


class Blocks(Setting):
    key, words, slows_compile = "blocks", "each repeated block compiled", 0.5

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return _promise(facts.counts_compiling and any(cls._lists(facts.subject)))

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.blocks += cls._lists(recipe.subject)

    @staticmethod
    def _lists(subject: Subject) -> Iterator[str]:
        """The outermost lists of modules that are all of one class."""
        for name, model in subject.models.items():
            inside: set[torch.nn.Module] = set()
            for path, held in private.uncompiled_module(model).named_modules(prefix=""):
                is_list = isinstance(held, torch.nn.ModuleList | torch.nn.Sequential)
                kinds = {type(each) for each in held.children()}
                if is_list and held not in inside and len(held) >= _FEWEST_BLOCKS:
                    # Dynamo does not start in torch's own modules.
                    is_own = len(kinds) == 1 and not kinds.pop().__module__.startswith("torch.")
                    if is_own and re.fullmatch(r"[\w.]*", path):
                        inside.update(held.modules())
                        yield name + re.sub(r"\.(\d+)\b", r"[\1]", f".{path}" if path else "")


class MemoryBudget(Setting):
    key, words = "activation_memory_budget", "half the activations recomputed"

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return _promise(facts.has_backward)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.flags["torch._functorch.config.activation_memory_budget"] = 0.5


class CoordinateDescent(Setting):
    key, words, slows_compile = "coordinate_descent_tuning", "tuned launch settings", 2
    options: ClassVar = {"coordinate_descent_tuning": True}

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        return _promise(facts.device != "cpu")


class Tf32(Setting):
    key, words, needs, is_for_compiler = "tf32", "TF32 products", LOWER_PRECISION, False
    condition = "Matrix products keep about three digits, in the whole process."
    excludes = ("bfloat16",)

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        suits = facts.has_products and facts.is_float32
        return _promise(suits and devices.has_tf32(facts.device), True)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.before.append("torch.backends.cuda.matmul.allow_tf32 = True")


class Bfloat16(Setting):
    key, words, needs, excludes = "bfloat16", "bfloat16 autocast", LOWER_PRECISION, ("blocks",)
    condition = "Products and convolutions keep about two digits."

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        # Autocast is for a forward pass, and not for a whole step.
        is_forward = not (facts.subject.optimizers or facts.subject.is_in_place)
        is_heavy = facts.has_products or facts.has_convolutions
        return _promise(is_heavy and facts.is_float32 and facts.has_plain_results and is_forward)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        kinds = filter(None, ("cpu", devices.accelerator()))
        recipe.around = ", ".join(f'torch.autocast("{each}", torch.bfloat16)' for each in kinds)
        recipe.conversions.append("tensor.float() if tensor.dtype == torch.bfloat16 else tensor")


class UncheckedGuards(Setting):
    key, words, needs = "unchecked_guards", "no guards on modules", UNCHECKED_GUARDS
    condition = "A change to a module, such as `train()` or a new attribute, goes unnoticed."

    @classmethod
    def promise(cls, facts: Facts) -> Promise:
        is_alone = facts.graphs == 1 and facts.subject.models
        return _promise(is_alone and facts.seconds < _SHORT_CALL, True)

    @classmethod
    def change(cls, recipe: Recipe) -> None:
        recipe.set_options({"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe})
