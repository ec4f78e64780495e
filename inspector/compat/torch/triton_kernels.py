"""The Triton kernels that a loaded wrapper holds. Reading them compiles and loads nothing."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from inspector.model import Described, Value
from inspector.model.builds import LEVELS, Build
from inspector.observe.upstream import Private
from inspector.observe.values import describe

_modules = Private("torch._inductor.codecache", "PyCodeCache.modules")
_cache_folder = Private("torch._inductor.runtime.cache_dir_utils", "triton_cache_dir")

_NEVER_SEARCHED = ("TEMPLATE", "USER_AUTOTUNE", "FIXED")
_REDUCTIONS = ("REDUCTION", "PERSISTENT_REDUCTION", "SPLIT_SCAN")
#: The options of a `triton.Config` that are shown only when they differ from these values.
_RARE_OPTIONS = {"num_ctas": 1, "maxnreg": None}


def wrappers_at(path: str) -> list[ModuleType]:
    """The wrappers that were loaded from this file, oldest first."""
    return [each for each in _modules.get() if each.__file__ == path]


def wrapper_of(graph: Any) -> ModuleType | None:
    """The wrapper that a `CompiledFxGraph` runs. Each load of a file may choose differently."""
    loaded = [each for each in _modules.get() if each.key == graph.cache_key]
    runner = getattr(graph, "compiled_fn_runner", None)
    if runner is not None:
        loaded = [each for each in loaded if vars(each).get("runner") is runner]
    elif len(loaded) > 1:
        loaded = [each for each in loaded if vars(each).get("call") is graph.current_callable]
    return loaded[0] if len(loaded) == 1 else None


@dataclass(frozen=True)
class Binary:
    """A build, and the way to its texts. It holds torch's objects, so it must not be kept."""

    build: Build
    autotuner: Any
    launcher: Any = None

    def texts(self, caches: list[Path]) -> dict[str, str]:
        """The source, and each level of IR that can still be found."""
        texts = {"triton": str(self.autotuner.fn.src)}
        # The static launcher keeps only the binary's hash, which names its folder.
        held = getattr(self.launcher.__globals__.get("bin"), "asm", {})
        folders = [each / self.launcher.cache_hash for each in caches]
        for level in LEVELS[1:]:
            if level in held:
                texts[level] = held[level]
                continue
            for file in (each for folder in folders for each in folder.glob(f"*.{level}")):
                with suppress(OSError, UnicodeDecodeError):
                    texts[level] = file.read_text(encoding="utf-8")
        return texts


class LoadedKernel:
    """A wrapper's `CachingAutotuner`, or its `MultiKernelCall` with several of them."""

    def __init__(self, held: Any, caches: list[Path]) -> None:
        self._held = weakref.ref(held)
        #: Triton's cache folders, as they were when it was built. Each device may have its own.
        self.caches = caches

    def read(self) -> tuple[list[Binary], bool]:
        """Its binaries as they are now, and whether the choice among them is final."""
        held = self._held()
        if held is None:
            return [], True
        if _is_a(held, "CachingAutotuner"):
            binaries = list(_binaries(held, may_run=True))
            return binaries, any(each.build.is_chosen for each in binaries)
        by_shape = getattr(held, "_shape_cache", None)
        picked = {held.picked_kernel} if by_shape is None else set(by_shape.values())
        # Asking for `kernels` would wait for a compile that is still a future.
        binaries = [
            binary
            for index, variant in enumerate(held._kernels)
            if _is_a(variant, "CachingAutotuner")
            for binary in _binaries(variant, may_run=index in picked)
        ]
        return binaries, by_shape is None and any(each.build.is_chosen for each in binaries)


def kernels_in(wrapper: ModuleType) -> dict[str, LoadedKernel]:
    """By the name that the wrapper launches each under."""
    folder_of, held = _cache_folder.get(), dict(vars(wrapper))
    tuners = [each for each in held.values() if _is_a(each, "CachingAutotuner")]
    caches = list(dict.fromkeys(Path(folder_of(each.device_props.index or 0)) for each in tuners))
    return {
        name: LoadedKernel(each, caches)
        for name, each in held.items()
        if _is_a(each, "CachingAutotuner") or _is_a(each, "MultiKernelCall")
    }


def _is_a(value: object, name: str) -> bool:
    """By name, so that we import nothing that the compile has not."""
    return any(each.__name__ == name for each in type(value).__mro__)


def _binaries(autotuner: Any, may_run: bool) -> Iterator[Binary]:
    launchers = list(autotuner.launchers)
    is_chosen = may_run and len(launchers) == 1 and not _will_search(autotuner, launchers[0].config)
    # A result has no launcher until it is loaded, and none if the device refused it.
    for result in list(autotuner.compile_results):
        if all(result.config is not each.config for each in launchers):
            kernel = getattr(result.kernel, "metadata", result.kernel)
            yield Binary(_build(autotuner, result.config, kernel.shared), autotuner)
    # The winner of a search is only here, and not among the results.
    for launcher in launchers:
        build = _build(autotuner, launcher.config, launcher.shared)
        build = replace(build, registers=_count(launcher.n_regs), spills=_count(launcher.n_spills))
        yield Binary(replace(build, is_chosen=is_chosen), autotuner, launcher)


def _will_search(autotuner: Any, config: Any) -> bool:
    """Whether the first launch will look for better settings than those of its only launcher."""
    options, kind = autotuner.inductor_meta, autotuner.heuristic_type.name
    if getattr(autotuner, "_cached_launcher", None) is not None:
        return False
    if options.get("combo_tuning_groups") and not getattr(config, "found_by_combo_autotune", False):
        return True
    if not options.get("coordinate_descent_tuning") or getattr(config, "found_by_coordesc", False):
        return False
    is_fixed = kind in _NEVER_SEARCHED or (options.get("deterministic") and kind in _REDUCTIONS)
    return bool(getattr(autotuner, "_should_coordesc_tune", not is_fixed))


def _build(autotuner: Any, config: Any, shared: object) -> Build:
    device, warps = autotuner.device_props, _count(config.num_warps)
    rare = {name: getattr(config, name, usual) for name, usual in _RARE_OPTIONS.items()}
    # A template has its block sizes written into its source.
    written = autotuner.inductor_meta.get("config_args") or {}
    settings = {name: size for name, size in written.items() if "BLOCK" in name} | config.kwargs
    settings |= {name: value for name, value in rare.items() if value != _RARE_OPTIONS[name]}
    targets = {"cuda": f"sm_{device.cc}", "hip": str(device.cc)}
    return Build(
        str(autotuner.inductor_meta.get("kernel_name") or autotuner.fn.__name__),
        settings={str(name): _plain(value) for name, value in settings.items()},
        warps=warps,
        stages=_count(config.num_stages),
        threads=warps * device.warp_size if warps and device.warp_size else None,
        shared_bytes=_count(shared),
        target=targets.get(device.type, str(device.type)),
    )


def _count(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None


def _plain(value: Any) -> Value:
    return value if type(value) in (bool, int, float, type(None)) else Described(describe(value))
