"""The docs' tables. Each function gives the headings, then the rows."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from kept import Result, results, runs, simulated_runs

from mempi_eval.intervals import Estimate, holm

Table = Iterator[Sequence[object]]

SUITES = {"commonsense": "TextWorld Commonsense", "alfworld": "ALFWorld", "errands": "errands (ours)"}
HEADLINE = {"none": "no memory", "retrieval": "retrieval", "distilled": "Stage 1", "mempi": "Mem-π"}
ROW_ORDER = (
    *("none", "retrieval", "retrieval_gated", "distilled", "expert_iteration", "gepa"),
    *("random_gate", "mempi_forced", "mempi"),
)
ARM_ROWS = {  # the arms with no Stage 2
    "expert_iteration": "expert_iteration",
    "gepa": "gepa",
    "gepa_larger": "gepa",
    "longer_bank": "distilled",
}
CRAFTER_PROBES = {"collect": 10, "make": 4, "place": 6, "survive": 4}  # the experiment's validation tasks
ARMS = {
    "no_stage1": "no Stage 1",
    "single_stage": "single stage",
    "coupled": "coupled GRPO",
    "no_gate": "no Δ gate",
    "no_length": "no length term",
    "ppo": "PPO",
}


def _rate(result: Result) -> str:
    return f"{result.rate.mean:.3f} [{result.rate.low:.2f}, {result.rate.high:.2f}]"


def _gap(found: Estimate) -> str:
    return f"{found.mean:+.3f} [{found.low:+.2f}, {found.high:+.2f}]".replace("-", "−")


def _seeds(result: Result) -> str:
    return ", ".join(f"{row['success']:.3f}" for row in result.rows)


def _speech(result: Result) -> list[str]:
    return [f"{result.mean('speak_rate'):.2f}", f"{result.mean('hint_tokens'):.1f}"]


def _against_mempi(found: dict[str, Result], ceiling: Result) -> Table:
    """`ceiling` is a Stage 1 that learned from reference solutions."""
    ours = found["mempi"]
    rows = {f"`{name}`": found[name] for name in sorted(found, key=ROW_ORDER.index)}
    rows["Stage 1 from reference solutions"] = ceiling
    yield "memory", "success", "`mempi` against it", "speak rate", "hint tokens", "fit episodes", "fit tokens"
    for title, each in rows.items():
        gap = "" if each is ours else _gap(ours.against(each))
        keys = "total_fit_episodes", "total_fit_tokens"  # no agent plays a reference solution, so it has no tokens
        costs = (f"{each.mean(key):,.0f}" if key in each.rows[0] else "" for key in keys)
        yield title, _rate(each), gap, *_speech(each), *costs


def simulated_agents() -> Table:
    found = simulated_runs()
    yield "simulated agent", "no hint", "best possible", "its Stage 1", "Mem-π, by seed", "share of the possible gain"
    for agent in dict.fromkeys(run["agent"] for run in found):
        seeds = [run for run in found if run["agent"] == agent]
        yield (
            f"`{agent}`",
            *(f"{fmean(run[key] for run in seeds):.3f}" for key in ("alone", "best", "stage_one")),
            ", ".join(f"{run['value']:.3f}" for run in seeds),
            f"{fmean(run['gain'] for run in seeds):.0%}",
        )


def errands_budget() -> Table:
    found = results("errands_budget")
    yield "memory", "success", "by seed", "`mempi` against it", "speak rate", "hint tokens", "fit episodes"
    for name, each in found.items():
        gap = "" if name == "mempi" else _gap(found["mempi"].against(each))
        cost = f"{each.mean('total_fit_episodes'):,.0f}"
        yield f"`{name}`", f"{each.mean('success'):.3f}", _seeds(each), gap, *_speech(each), cost


def commonsense() -> Table:
    found = results("commonsense") | results("commonsense_controls")
    return _against_mempi(found, results("commonsense_reference")["distilled"])


def alfworld() -> Table:
    return _against_mempi(results("alfworld"), results("alfworld_reference")["distilled"])


def errands() -> Table:
    found = results("errands")
    kinds = ("experience", "explained", "misleading")
    yield (
        "memory",
        "success",
        "by seed",
        "`mempi` against it",
        *(f"`{kind}`" for kind in kinds),
        "speak rate",
        "hint tokens",
        "fit episodes",
    )
    for name, each in found.items():
        by_kind = (f"{each.mean('by_kind', kind, 'success'):.2f}" for kind in kinds)
        gap = "" if name == "mempi" else _gap(found["mempi"].against(each))
        cost = f"{each.mean('total_fit_episodes'):,.0f}"
        yield f"`{name}`", f"{each.mean('success'):.3f}", _seeds(each), gap, *by_kind, *_speech(each), cost


def errands_arms() -> Table:
    """Each arm against the default's runs with the same seeds."""
    default = {run["seed"]: run["memories"]["mempi"] for run in runs("errands").values()}
    solved_alone = results("errands")["none"].bits()[:, 0] == 1
    arms: dict[str, dict[int, Any]] = {}
    for name, run in sorted(runs("errands_arms").items()):
        arm, seed = name.split("-seed")  # the training run's seed, which a later comparison need not share
        arms.setdefault(arm, {})[int(seed)] = run["memories"][ARM_ROWS.get(arm, "mempi")]
    speech = "speak rate", "speak rate where no hint is needed"
    yield "arm", "seeds", "success", "by seed", "against the default", *speech
    for arm, rows in {"default": default, **arms}.items():
        each = Result(list(rows.values()))
        gap = "" if rows is default else _gap(each.against(Result([default[seed] for seed in rows])))
        rates = f"{each.mean('speak_rate'):.2f}", f"{each.bits('spoke')[solved_alone].mean():.2f}"
        yield f"`{arm}`", ", ".join(map(str, rows)), f"{each.mean('success'):.3f}", _seeds(each), gap, *rates


def ablations() -> Table:
    whole = results("ablations", "full")
    arms = {"Mem-π": whole["mempi"], **{title: results("ablations", arm)["mempi"] for arm, title in ARMS.items()}}
    yield "", "success", "by seed", "against Mem-π", "speak rate", "hint tokens"
    for title, each in (arms | {"Stage 1 alone": whole["distilled"], "no memory": whole["none"]}).items():
        gap = "" if title == "Mem-π" else _gap(each.against(whole["mempi"]))
        yield title, f"{each.mean('success'):.3f}", _seeds(each), gap, *_speech(each)


def staleness() -> Table:
    kept = runs("staleness")
    seeds = sorted(run["seed"] for name, run in kept.items() if name.endswith("staleness4"))
    found = {lag: Result([kept[f"seed{seed}-staleness{lag}"]["memories"]["mempi"] for seed in seeds]) for lag in (0, 4)}
    yield "`algo.max_staleness`", "success", "by seed", "against 0", "speak rate", "hint tokens"
    for lag, each in found.items():
        gap = _gap(each.against(found[0])) if lag else ""
        yield lag, f"{each.mean('success'):.3f}", _seeds(each), gap, *_speech(each)


def live_errands() -> Table:
    kept = runs("live_errands")
    rows = [
        ("Stage 1", "before 0 test", None),
        ("imitating the hints that succeeded in three rounds", "imitation", "before 0 test"),
        ("three updates", "before 3 test", "before 0 test"),
        ("the same, once a quarter of the places have changed", "after 0 test", None),
        ("three more updates", "after 3 test", "after 0 test"),
    ]
    yield "guide", "success", "gain", "speak rate"
    for title, name, start in rows:
        found = Result([kept[name]])
        gain = _gap(found.against(Result([kept[start]]))) if start else ""
        yield title, _rate(found), gain, f"{found.mean('speak_rate'):.2f}"


def difficulty() -> Table:
    found = results("errands")
    got = found["none"].bits("scored") + found["none"].bits()
    yield "the bare agent finds", "tasks", "speak rate", "success with the guide"
    for level, title in enumerate(["nothing", "the item", "the item and the person"]):
        means = (f"{found['mempi'].bits(name)[got == level].mean():.2f}" for name in ("spoke", "won"))
        yield title, int((got[:, 0] == level).sum()), *means


def transfer() -> Table:
    yield "agent", "no memory", "Stage 1", "Mem-π", "Mem-π against no memory"
    agents = {"flan-t5-base, as in training": results("ablations", "full"), "flan-t5-large": results("transfer")}
    for agent, found in agents.items():
        rates = (f"{found[name].mean('success'):.3f}" for name in ("none", "distilled", "mempi"))
        yield agent, *rates, _gap(found["mempi"].against(found["none"]))


def _baselines(ours: str) -> Table:
    found = results("errands_baselines")
    retrying = list(found)[list(found).index("retry") :]
    peers = {name: "mempi_retry" if name in retrying else "mempi" for name in found}
    gaps = {name: found[name].against(found[peer]) for name, peer in peers.items() if name != peer}
    adjusted = dict(zip(gaps, holm([gap.p for gap in gaps.values()]), strict=True))
    yield "memory", "success", f"against `{ours}`", "p (Holm)", "speak rate", "tokens a task"
    for name in (name for name in found if peers[name] == ours):
        each = found[name]
        p = adjusted.get(name)
        test = ["", ""] if p is None else [_gap(gaps[name]), "<0.001" if p < 0.001 else f"{p:.2f}"]
        unextracted = name == "mem0" and not each.rows[0]["settings"].get("infer")
        yield f"`{name}`" + " (no extraction)" * unextracted, _rate(each), *test, _speech(each)[0], f"{each.tokens:.0f}"


def one_attempt() -> Table:
    return _baselines("mempi")


def three_attempts() -> Table:
    return _baselines("mempi_retry")


def parammem_examples() -> Table:
    found = {name.split("-")[0]: run["memories"] for name, run in runs("parammem_examples").items()}
    yield "examples", 0, *found
    rows = [next(iter(found.values()))["none"], *(each["parammem"] for each in found.values())]
    yield "success", *(f"{row['success']:.3f}" for row in rows)


def lesson_files() -> Table:
    yield "memory", "score", "passed", "tokens a task"
    for name, each in results("lesson_files").items():
        yield f"`{name}`", f"{each.mean('score'):.2f}", int(each.bits().sum()), f"{each.tokens:.0f}"


def peam() -> Table:
    yield "memory", "success", "forgetting", "steps taken by the fast module", "tokens a task"
    for name, each in results("peam").items():
        own = (
            [f"{each.mean('forgetting'):.2f}", f"{each.mean('measures', 'fast_share'):.0%}"]
            if "peam" in name
            else ["", ""]
        )
        yield f"`{name}`", f"{each.mean('success'):.2f}", *own, f"{each.tokens:.0f}"


def crafter() -> Table:
    found = results("crafter")
    yield "memory", "success", "against `none`", "forgetting", "seconds a task", "tokens a task", "fast steps"
    for name, each in found.items():
        gap = "" if name == "none" else _gap(each.against(found["none"]))
        time = each.with_interval(each.mean("episode_seconds"), "episode_deviation_seconds")
        seconds = "{:.2f} [{:.2f}, {:.2f}]".format(*time)
        spent = each.with_interval(each.tokens, "token_deviation")
        tokens = "{:.0f} [{:.0f}, {:.0f}]".format(*spent) if spent.mean else "0"
        has_fast_module = "peam" in name
        forgetting = _gap(each.forgetting(CRAFTER_PROBES)) if has_fast_module else ""
        fast_share = f"{each.mean('measures', 'fast_share'):.0%}" if has_fast_module else ""
        yield f"`{name}`", _rate(each), gap, forgetting, seconds, tokens, fast_share


def compose(experiment: str = "compose") -> Table:
    yield "k", "n", "bound", "retrieval", "weights (Stage 1)"
    for name, run in runs(experiment).items():
        bound, *others = (row["measures"] for row in run["memories"].values())
        cells = ["{unseen_bound:.2f} ({overall_bound:.2f})".format(**bound)]
        cells += ["{unseen:.2f} ({overall:.2f})".format(**each) for each in others]
        yield *(part[1:] for part in name.split("-")[:2]), *cells


def compose_modular() -> Table:
    return compose("compose_modular")


def corruption() -> Table:
    yield "wrong hints", *HEADLINE.values()
    for name, run in runs("corruption").items():
        yield f"{float(name.split('-')[0]):.0%}", *(f"{run['memories'][each]['success']:.3f}" for each in HEADLINE)


def drift() -> Table:
    found = results("drift")
    yield "", "before", 1, 2, 3, 4
    for name in ("frozen", "consolidating"):
        yield f"`{name}`", *(f"{cell['first_success']:.2f}" for cell in found[name].rows[0]["by_kind"].values())
