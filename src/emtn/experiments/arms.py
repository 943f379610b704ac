"""The arms of each of the paper's experiments."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from emtn.cohorts.cohort import Case
from emtn.cohorts.splits import assign_folds, split_cohort
from emtn.core.errors import InputError
from emtn.training.settings import Settings

# The paper's bag sizes of 30 to 150, relative to its default of 100.
_BAG_SIZE_RATIOS = (0.3, 0.5, 0.8, 1.0, 1.2, 1.5)
_NETWORK_NAMES = {
    "emtn": "EMTN",
    "em-cls": "EM-Cls",
    "em-seg": "EM-Seg",
    "gated-attention": "Gated-Attention",
    "resnet18-voting": "ResNet18-Voting",
    "unet": "U-Net",
    "unet++": "U-Net++",
}
STUDIES = ("classification", "segmentation", "bags", "weights", "transfer")


@dataclass(frozen=True)
class Arm:
    name: str
    settings: Settings
    cohort: Sequence[Case]  # training splits off the held-out part itself
    test: Sequence[Case]
    is_base: bool = False  # the arm that the others are compared with


def build_arms(
    study: str, cases: Sequence[Case], settings: Settings, test_sources: Sequence[str] = ()
) -> list[Arm]:
    """Return arms that differ in one setting, and share their split and their training budget.

    Args:
        study: One of `STUDIES`.
        cases: The cohort.
        settings: Of the base arm.
        test_sources: For `transfer`, the sources to leave out.

    Raises:
        InputError: The study is unknown, or the cohort has no patient to test it on.
    """
    if study not in STUDIES:
        raise InputError(f"unknown study {study!r}; expected one of {', '.join(STUDIES)}")
    if settings.hold_out == "none":
        raise InputError("a study needs held-out patients, but hold_out is 'none'")
    cases = assign_folds(cases)
    test = split_cohort(cases, settings.hold_out).test
    if not test:
        raise InputError(f"no patient is in the held-out part ({settings.hold_out})")
    if study == "transfer":
        return _build_transfer_arms(cases, settings, test_sources)

    changes: dict[str, dict[str, object]]
    if study == "bags":
        sizes = sorted({max(1, round(ratio * settings.bag_size)) for ratio in _BAG_SIZE_RATIOS})
        changes = {f"random, {n}": {"bag_size": n, "selection": "random"} for n in sizes}
        for selection in ("front", "middle", "back"):
            changes[f"{selection}, {settings.bag_size}"] = {"selection": selection}
    elif study == "weights":
        changes = {f"{factor:g}/1": {"task_weights": (factor, 1.0)} for factor in (1.0, 0.6, 0.2)}
        changes["learned"] = {"task_weights": "learned"}
    else:
        networks = {
            "classification": ("resnet18-voting", "gated-attention", "em-cls", "emtn"),
            "segmentation": ("unet", "unet++", "em-seg", "emtn"),
        }
        changes = {_NETWORK_NAMES[name]: {"network": name} for name in networks[study]}
    base = {"bags": f"random, {settings.bag_size}", "weights": "learned"}.get(study, "EMTN")
    return [
        Arm(name, settings.with_changes(**change), cases, test, is_base=name == base)
        for name, change in changes.items()
    ]


def _build_transfer_arms(
    cases: Sequence[Case], settings: Settings, sources: Sequence[str]
) -> list[Arm]:
    """Tables 11 and 12. By default, the second largest diagnosed source is left out."""
    diagnosed = Counter(case.source for case in cases if case.diagnosis)
    sources = sources or [source for source, _ in diagnosed.most_common()[1:2]]
    if not sources or not set(sources) < diagnosed.keys():
        raise InputError(
            "the transfer study needs diagnoses in the test sources and in one other; "
            f"the cohort has them in: {', '.join(map(repr, diagnosed)) or 'none'}"
        )
    target_cases = [case for case in cases if case.source in sources]
    target_patients = {case.patient for case in target_cases}
    source_cases = [case for case in cases if case.patient not in target_patients]
    # Training on the target source needs two classes. Without that arm, all of it is test data.
    can_train = len({case.diagnosis for case in target_cases if case.diagnosis}) > 1
    test = split_cohort(target_cases, settings.hold_out).test if can_train else target_cases
    arms = [
        Arm(
            f"{_NETWORK_NAMES[name]}, other sources",
            settings.with_changes(network=name),
            source_cases,
            test,
            is_base=name == "emtn",
        )
        for name in ("em-cls", "emtn")
    ]
    if can_train:
        in_domain = settings.with_changes(network="em-cls", diagnosis_sources=[])
        arms.append(Arm("EM-Cls, same source", in_domain, target_cases, test))
    return arms
