"""The calls that are tuned together."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from inspector.rerun.capture import CapturedCall
from inspector.rerun.variant import Variant
from inspector.tuning.facts import Habits
from inspector.tuning.recipe import Recipe
from inspector.tuning.settings import Edits, Settings, recipe_for
from inspector.tuning.subject import Subject


@dataclass
class Workload:
    """The calls that share one use of `torch.compile`."""

    name: str
    calls: list[CapturedCall]
    #: Gives a call's subject, in the names that its code is run with.
    subject_of: Callable[[CapturedCall], Subject]
    #: The same in the names that the code is shown with.
    shown: Subject
    habits: Habits = field(default_factory=Habits)
    #: The fixes that were proven for the program.
    edits: Variant | None = None
    #: Whether a recipe can be written into the program.
    accepts: Callable[[Recipe], bool] = lambda recipe: True
    #: True if the sizes that dynamo has seen so far count, as they would for its next compile.
    with_sizes_seen: bool = False

    def edits_for(self, settings: Settings) -> Variant:
        return self.edits if self.edits and Edits.key in settings else Variant()

    def subject(self, settings: Settings, call: CapturedCall | None = None) -> Subject:
        """With the keywords that the fixes leave. Without a call, it is the one to show."""
        subject = self.subject_of(call) if call else self.shown
        edited = self.edits_for(settings).options(call or self.calls[0])
        if subject.keywords is None:
            return subject
        return replace(subject, keywords=subject.keywords | dict(edited))

    def recipe(self, settings: Settings, call: CapturedCall | None = None) -> Recipe:
        return recipe_for(self.subject(settings, call), settings)
