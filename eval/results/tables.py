"""The docs' tables. Each function gives the headings, then the rows."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from kept import Result, results, runs, simulated_runs

from mempi_eval.intervals import Estimate, mean_score

Table = Iterator[Sequence[object]]

ONE_BUDGET = {
    "none": "no memory",
    "fixed_hint": "the best fixed hint",
    "retrieval": "retrieval",
    "distilled": "Stage 1, from the whole budget",
    "expert_iteration": "expert iteration",
    "mempi_forced": "Mem-π, always speaking",
    "mempi": "Mem-π",
    "ceiling": "the best candidate for each reader",
}
CRAFTER_PROBES = {"collect": 10, "make": 4, "place": 6, "survive": 4}  # the experiment's validation tasks


def _estimate(found: Estimate) -> str:
    return f"{found.mean:.3f} [{found.low:.2f}, {found.high:.2f}]"


def _rate(result: Result) -> str:
    return _estimate(result.rate)


def _gap(found: Estimate) -> str:
    return f"{found.mean:+.3f} [{found.low:+.2f}, {found.high:+.2f}]".replace("-", "−")


def _seeds(result: Result) -> str:
    return ", ".join(f"{row['success']:.3f}" for row in result.rows)


def _speech(result: Result) -> list[str]:
    return [f"{result.mean('speak_rate'):.2f}", f"{result.mean('hint_tokens'):.1f}"]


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


def _at_one_budget(found: dict[str, Result]) -> Iterator[tuple[str, Result]]:
    return ((title, found[name]) for name, title in ONE_BUDGET.items() if name in found)


def review_lengths() -> Table:
    found = results("review_lengths")
    ours = found["mempi"]
    floor, ceiling = (found[name].score.mean for name in ("fixed_hint", "ceiling"))
    yield "memory", "score", "Mem-π against it", "of the way to the ceiling", "success", "speak rate"
    for title, each in _at_one_budget(found):
        gap = "" if each is ours else _gap(mean_score(ours.scores - each.scores))
        share = f"{(each.score.mean - floor) / (ceiling - floor):.0%}".replace("-", "−")
        yield title, _estimate(each.score), gap, share, f"{each.rate.mean:.2f}", f"{each.mean('speak_rate'):.2f}"


def _successes(benchmark: str) -> Table:
    found = results(benchmark)
    ours = found["mempi"]
    yield "memory", "success", "Mem-π against it", "speak rate", "hint tokens", "fit episodes"
    for title, each in _at_one_budget(found):
        gap = "" if each is ours else _gap(ours.against(each))
        yield title, _rate(each), gap, *_speech(each), f"{each.mean('total_fit_episodes'):,.0f}"


def commonsense() -> Table:
    return _successes("commonsense")


def miniwob() -> Table:
    return _successes("miniwob")


def terminal() -> Table:
    return _successes("terminal")


def paramagent() -> Table:
    benchmarks = [results("paramagent", name) for name in ("gsm8k", "humaneval")]
    yield "memory", "GSM8K", "against `retry`", "tokens a task", "HumanEval", "against `retry`", "tokens a task"
    for name in benchmarks[0]:
        row = [f"`{name}`"]
        for found in benchmarks:
            gap = "" if name in ("none", "retry") else _gap(found[name].against(found["retry"]))
            row += [_rate(found[name]), gap, f"{found[name].tokens:,.0f}"]
        yield row


def alfworld() -> Table:
    return _successes("alfworld")


def live_errands() -> Table:
    kept = runs("live_errands")
    rows = [
        ("Stage 1", "before 0 test", None),
        ("imitating the hints that succeeded in three rounds", "imitation", "before 0 test"),
        ("three updates", "before 3 test", "before 0 test"),
        ("the same, once a quarter of the places have changed", "after 0 test", None),
        ("three more updates", "after 3 test", "after 0 test"),
        ("four more updates", "after 4 test", "after 0 test"),
    ]
    yield "guide", "success", "gain", "speak rate"
    for title, name, start in rows:
        found = Result([kept[name]])
        gain = _gap(found.against(Result([kept[start]]))) if start else ""
        yield title, _rate(found), gain, f"{found.mean('speak_rate'):.2f}"


def one_attempt() -> Table:
    half, whole, guide = (results("errands_baselines", name) for name in ("half", "whole", "guide"))
    on_half_bank = ("none", "prompted", "retrieval", "retrieval_gated", "mem0", "memrl", "memory_r1")
    rows = {f"`{name}`": half[name] for name in on_half_bank}
    rows["`parammem`, self-taught"] = half["parammem"]
    rows |= {f"`{name}`": whole[name] for name in ("parammem", "parammem_prefix", "distilled")}
    rows["`mempi`"] = guide["mempi"]
    yield "memory", "success", "against `none`", "`mempi` against it", "speak rate", "tokens a task", "fit episodes"
    for title, each in rows.items():
        gain = "" if each is half["none"] else _gap(each.against(half["none"]))
        lead = "" if each is guide["mempi"] else _gap(guide["mempi"].against(each))
        yield title, _rate(each), gain, lead, *_speech_and_costs(each)


def three_attempts() -> Table:
    half, whole = (results("errands_baselines", name) for name in ("half", "whole"))
    rows = {name: half[name] for name in ("retry", "reflexion")}
    rows |= {name: whole[name] for name in ("paramagent", "paramagent_plus")}
    yield "memory", "success", "against `retry`", "speak rate", "tokens a task", "fit episodes"
    for name, each in rows.items():
        gain = "" if name == "retry" else _gap(each.against(rows["retry"]))
        yield f"`{name}`", _rate(each), gain, *_speech_and_costs(each)


def _speech_and_costs(result: Result) -> list[str]:
    return [_speech(result)[0], f"{result.tokens:.0f}", f"{result.mean('total_fit_episodes'):,.0f}"]


def parammem_examples() -> Table:
    found = {name.split("-")[0]: run["memories"] for name, run in runs("parammem_examples").items()}
    yield "examples", 0, *found
    rows = [next(iter(found.values()))["none"], *(each["parammem"] for each in found.values())]
    yield "success", *(f"{row['success']:.3f}" for row in rows)


def lesson_files() -> Table:
    yield "memory", "score", "passed", "tokens a task"
    rows = {f"`{name}`": each for name, each in results("lesson_files").items()}
    rows["`memory_tool`, by the 1.7B model's tool calls"] = results("lesson_tool_calls")["memory_tool"]
    for title, each in rows.items():
        yield title, f"{each.mean('score'):.2f}", int(each.bits().sum()), f"{each.tokens:.0f}"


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


def drift() -> Table:
    found = results("drift")
    yield "", "before", 1, 2, 3, 4
    for name in ("frozen", "consolidating"):
        yield f"`{name}`", *(f"{cell['first_success']:.2f}" for cell in found[name].rows[0]["by_kind"].values())
