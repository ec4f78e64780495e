"""The explorer's controls, and what its buttons do."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as widgets
import torch
import traitlets

from inspector import devices
from inspector.adapters.base import adapter_for
from inspector.compat.torch.fake_tensors import errors_unlogged
from inspector.errors import InspectorError
from inspector.explorer.inputs import Example, Form
from inspector.explorer.rehearsal import Rehearsal, is_safe, rehearse
from inspector.explorer.subjects import Options, Subject
from inspector.model import Call, CauseKind, Compilation, Forecast, Journal, Outcome
from inspector.observe.privacy import shorten
from inspector.observe.values import dtype_name, error_text
from inspector.recording import Recording, observed
from inspector.settings import settings
from inspector.views.markup import Child, chip, el, html, prose
from inspector.views.references import after_each_cell

_BACKENDS = ("inductor", "aot_eager", "eager")
_DYNAMIC = {"automatic": None, "True": True, "False": False}
_FORECASTS: dict[Outcome | None, str] = {
    Outcome.HIT: "will hit",
    Outcome.COMPILE: "will compile",
    Outcome.RECOMPILE: "will recompile",
    Outcome.EAGER: "will run eagerly",
    Outcome.ERROR: "will fail",
}
_GRAD_MODES: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "enable_grad": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}


class Explorer(widgets.VBox):  # type: ignore[misc]
    """`recording` holds the runs. `selection` is shared with its views."""

    selection = traitlets.Dict()

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._journal = Journal(origin="explore")
        self.recording = Recording(self._journal)
        #: The entries of the present cache, by torch's id.
        self._entries: dict[str, Compilation] = {}
        #: The runs that raised or ran no graph, of which a cache keeps no trace.
        self._uncached: dict[object, Outcome] = {}
        #: Those of them from before the last cell, which may have removed the reason.
        self._doubted: set[object] = set()
        #: Those of them that raised before any compiler was asked.
        self._fails_eagerly: set[object] = set()
        #: What the inputs do in eager mode, by situation and by what the guards said of it.
        self._rehearsals: dict[object, Rehearsal] = {}
        self._worked: set[object] = set()
        #: The error that the result shows, so that the forecast need not repeat it.
        self._shown_error = ""

        self._device = _dropdown("device", devices.present(), str(_first_device(subject)))
        self._backend = _dropdown("backend", _BACKENDS)
        self._dynamic = _dropdown("dynamic", list(_DYNAMIC))
        self._grad_mode = _dropdown("grad mode", list(_GRAD_MODES))
        self._inputs = [_InputRow(example) for example in subject.arguments.examples]
        #: The most elements that inputs are known to work with.
        self._most_run = self._elements
        self._buttons = [
            _button(
                "Run", "Call the function, compiling it first if necessary", self.run, "primary"
            ),
            _button("Reset", "Empty this widget's own cache", self.reset),
        ]
        self._forecast = widgets.HTML(layout={"flex": "1 1 300px"})
        self._result = widgets.HTML()
        choices = [self._device, self._backend, self._dynamic, self._grad_mode]
        for control in [*choices, *(each for row in self._inputs for each in row.controls)]:
            control.observe(lambda _: self._predict(), "value")
        dashboard = self._dashboard = self.recording._shown().widget()
        rows = [
            _row(*choices),
            widgets.VBox([row.box for row in self._inputs], layout={"max_height": "220px"}),
            _row(*self._buttons, self._forecast),
        ]
        super().__init__([*rows, self._result, dashboard])
        traitlets.link((dashboard, "selection"), (self, "selection"))
        self._predict()
        # A cell may change what the guards read, as `model.eval()` does.
        after_each_cell(self._after_cell)

    def _after_cell(self) -> None:
        self._doubted = set(self._uncached)
        self._rehearsals = {key: each for key, each in self._rehearsals.items() if not each.error}
        self._predict()

    def _ipython_display_(self, **_: object) -> None:
        self.recording._shown().show(self._dashboard, within=self)

    def __repr__(self) -> str:
        return f"<Explorer of {self._subject.name}>"

    def run(self) -> None:
        """Calls the function as the controls say. An error is shown, not raised."""
        for button in self._buttons:
            button.disabled = True
        self._result.value = self._shown_error = ""
        self._doubted.discard(self._situation)
        before = len(self._journal.calls)
        try:
            self._result.value = _said(*self._run())
        except KeyboardInterrupt:
            self._result.value = _said(el("span", "The run was interrupted."))
            raise
        except InspectorError as error:
            self._result.value = _said(prose(str(error), "p.loud"))
        except Exception as error:
            self._result.value = _said(el("pre.pre.failure", error_text(error)))
        finally:
            self.recording._shown().refresh()
            if len(self._journal.calls) > before:
                self.selection = {"call": len(self._journal.calls) - 1}
            self.recording._shown().refresh_copies()
            for button in self._buttons:
                button.disabled = False
            self._predict()

    def _run(self) -> list[Child]:
        with self._prepared() as prepared, ExitStack() as stack:
            try:
                call = stack.enter_context(self._subject.trial(*prepared))
            except Exception as error:
                self._shown_error = Rehearsal.failed(error).error
                self._uncached[self._situation] = Outcome.ERROR
                self._fails_eagerly.add(self._situation)
                self._journal.calls.add(Call(self._subject.name, Outcome.ERROR))
                raise
            self._fails_eagerly.discard(self._situation)
            seen = stack.enter_context(self._observed())
            try:
                with errors_unlogged():
                    output = call()
            except KeyboardInterrupt:
                self._merge(seen)
                raise
            except Exception:
                self._uncached[self._situation] = Outcome.ERROR
                self._merge(seen)
                return [el("span", "The call raised an exception. See the finding below.")]
        self._merge(seen)
        self._most_run = max(self._most_run, self._elements)
        self._worked.add(self._situation)
        self._rehearsals.clear()
        if all(call.outcome == Outcome.EAGER for call in seen.calls):
            self._uncached[self._situation] = Outcome.EAGER
        else:
            self._uncached.pop(self._situation, None)
        return [el("span.dim", "returned "), el("code", _described(output))]

    @property
    def _situation(self) -> object:
        controls = self._device, self._backend, self._dynamic, self._grad_mode
        forms = tuple(row.form for row in self._inputs)
        return (
            *(each.value for each in controls),
            forms,
            self._subject.modes(),
            self._subject.layout(),
        )

    @property
    def _elements(self) -> int:
        return sum(math.prod(row.form[0]) for row in self._inputs)

    def reset(self) -> None:
        """Empties this widget's cache, and no other. The calls so far stay in the lanes."""
        self._subject.reset()
        self._entries.clear()
        self._uncached.clear()
        self._result.value = self._shown_error = ""
        self._predict()

    @contextmanager
    def _prepared(self) -> Iterator[tuple[Any, list[Any], dict[str, Any]]]:
        device = devices.resolve(self._device.value)
        options = Options(device, self._backend.value, _DYNAMIC[self._dynamic.value])
        forms = [row.form for row in self._inputs]
        args, kwargs = self._subject.arguments.made(forms, options.device)
        compiled = self._subject.compiled(options)
        with self._subject.apart(options), _GRAD_MODES[self._grad_mode.value]():
            yield compiled, args, kwargs

    @contextmanager
    def _observed(self) -> Iterator[Journal]:
        """Hooks are in place only during a run, so the user's other calls are left alone."""
        with observed() as seen:
            self._journal.compiling, self._journal.live = seen.compiling, True
            self.recording._shown().watch()
            try:
                yield seen
            finally:
                self._journal.live = False
                # The kernel's own code presses the button, but it does not make the inputs.
                for each in seen.compilations:
                    if each.caller:
                        each.caller = replace(each.caller, library="", entry="")

    def _merge(self, seen: Journal) -> None:
        journal = self._journal
        own = {each: self._entry(each) for each in seen.compilations}
        for each in own.values():
            if missed := self._entries.get(each.previous or ""):
                each.previous = missed.id
        for call in seen.calls:
            journal.calls.add(replace(call, compilations=[own[each] for each in call.compilations]))
        for limit in seen.limits:
            journal.add_limit(limit)
        for hazard in seen.hazards:
            journal.add_hazard(hazard)
        journal.environment |= seen.environment
        for site in seen.breaks:
            journal.add_break(site)
        for finding in seen.reported:
            journal.report(finding)
        for note in seen.notes:
            journal.note(note)
        for oldest in journal.compilations[: -settings.max_compilations]:
            oldest._without_detail()

    def _entry(self, seen: Compilation) -> Compilation:
        """Each run sees earlier entries anew; only the run that built one has timed it."""
        known = self._entries.get(seen.id)
        if seen in self._journal.compilations or (known and not seen.seconds):
            return known or seen
        self._entries[seen.id] = seen
        if self._journal.compilation(seen.id):
            seen.id += f".{len(self._journal.compilations)}"
        self._journal.compilations.append(seen)
        return seen

    def _predict(self) -> None:
        try:
            with self._prepared() as (compiled, args, kwargs):
                forecast = adapter_for(compiled).forecast(args, kwargs)
                rehearsal = self._rehearsed(forecast, compiled, args, kwargs)
        except Exception as error:
            reason = Rehearsal.failed(error).error
            self._forecast.value = _said(chip("will fail", "error"), prose(reason))
        else:
            self._forecast.value = _said(*self._expected(forecast, rehearsal))

    def _rehearsed(self, forecast: Forecast, *call: Any) -> Rehearsal:
        """A cell that changes what a guard reads may also change whether the call raises."""
        key = self._situation, forecast[0], tuple(forecast[1])
        if key not in self._rehearsals:
            device = devices.resolve(self._device.value)
            if not is_safe(device, self._elements, self._most_run):
                return Rehearsal(is_tried=False)
            self._rehearsals[key] = rehearse(partial(self._subject.rehearse, *call))
        return self._rehearsals[key]

    def _expected(self, forecast: Forecast, rehearsal: Rehearsal) -> list[Child]:
        situation = self._situation
        if rehearsal.error:
            is_shown = rehearsal.error == self._shown_error
            why = "it raises in eager mode too" if is_shown else rehearsal.error
            return [chip("will fail", "error"), prose(why)]
        last_time = self._uncached.get(situation)
        if rehearsal.is_tried and situation in self._fails_eagerly:
            last_time = None
        if last_time == Outcome.ERROR and situation in self._doubted:
            return [chip("may fail", "plain"), prose("it raised before the last cell ran")]
        told = _told(forecast, last_time)
        if not (rehearsal.is_tried or last_time or situation in self._worked):
            told.append(el("span.dim", "These inputs were not tried, and may raise."))
        return told


def _told(forecast: Forecast, last_time: Outcome | None) -> list[Child]:
    outcome, causes = forecast
    is_known = bool(causes) and causes[0].kind != CauseKind.UNKNOWN
    why = "; ".join(cause.sentence if is_known else cause.after for cause in causes)
    if last_time == Outcome.ERROR:
        outcome, why = last_time, "the last run with these settings raised"
    elif last_time and not is_known:
        outcome, why = last_time, "dynamo compiled nothing in the last run with these settings"
    words = _FORECASTS.get(outcome, "may recompile" if is_known else "may hit or not")
    return [chip(words, outcome or "plain"), prose(why or "a cached graph fits this call")]


class _InputRow:
    def __init__(self, example: Example) -> None:
        sizes, dtype = example.form
        self._sizes = [
            widgets.IntText(
                size,
                description=f"dim {dim}",
                tooltip=f"Size {dim} of {example.name}",
                style={"description_width": "initial"},
                layout={"width": "120px"},
                continuous_update=True,
            )
            for dim, size in enumerate(sizes)
        ]
        self._dtype = _dropdown("dtype", example.dtypes, dtype)
        self.controls = [*self._sizes, self._dtype]
        name = widgets.HTML(html(el("code", example.name)), layout={"min_width": "70px"})
        self.box = _row(name, *self.controls)

    @property
    def form(self) -> Form:
        return tuple(size.value for size in self._sizes), self._dtype.value


def _first_device(subject: Subject) -> torch.device:
    values = [example.value for example in subject.arguments.examples]
    own = next((value.device for value in values if isinstance(value, torch.Tensor)), None)
    return devices.resolve(settings.device or own)


def _dropdown(name: str, options: Any, value: str | None = None) -> Any:
    return widgets.Dropdown(
        description=name,
        options=options,
        value=value or options[0],
        style={"description_width": "initial"},
        layout={"width": "max-content", "margin": "2px 12px 2px 2px"},
    )


def _button(name: str, hint: str, action: Callable[[], None], style: str = "") -> Any:
    button = widgets.Button(
        description=name, tooltip=hint, button_style=style, layout={"width": "80px"}
    )
    button.on_click(lambda _: action())
    return button


def _row(*children: Any) -> Any:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "flex": "none"})


def _said(*parts: Child) -> str:
    # The dashboard below brings the styles.
    return html(el(".root.bare", el(".heading", *parts)))


def _described(output: object) -> str:
    if isinstance(output, list | tuple):
        more = [f"… and {len(output) - 8:,} more"] if len(output) > 8 else []
        return shorten(f"({', '.join([*map(_described, output[:8]), *more])})", 300)
    if hasattr(output, "shape") and hasattr(output, "dtype"):
        where = f" on {output.device}" if isinstance(output, torch.Tensor) else ""
        return f"{dtype_name(output.dtype)}{list(output.shape)}{where}"
    return "None" if output is None else type(output).__name__
