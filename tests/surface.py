"""The public surface, as a set of lines. After a release adds to it: python tests/surface.py"""

import inspect
from importlib.metadata import entry_points
from importlib.resources import files
from pathlib import Path

import gymnasium
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

import mempi
import mempi_envs  # noqa: F401  (registers the environments)
import mempi_eval
import mempi_train
from mempi_configs import schema

RELEASED = Path(__file__).parent / "stored" / "surface.txt"
COMMANDS = ("train", "eval", "export", "serve", "feedback")
GUIDE = ("from_pretrained", "save_pretrained", "advise", "advise_batch")


def _arguments(name, function):
    yield f"python {name}"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if each.kind == each.KEYWORD_ONLY else place
        yield f"python {name} {where} {each.name}" + ("" if each.default is each.empty else "?")


def _python():
    yield from (f"python mempi_configs.schema.{name}" for name in schema.__all__)
    public = {name: getattr(mempi, name) for name in mempi.__all__}
    for package in (mempi_eval, mempi_train):
        public |= {f"{package.__name__}.{name}": getattr(package, name) for name in package.__all__}
    for name, found in public.items():
        yield f"python {name}"
        if hasattr(found, "__dataclass_fields__") or inspect.isfunction(found):
            yield from _arguments(name, found)
        if not inspect.isclass(found):
            continue
        for member in GUIDE if name == "Guide" else (each for each in vars(found) if not each.startswith("_")):
            own = getattr(found, member)
            yield from (
                _arguments(f"{name}.{member}", own)
                if inspect.isroutine(own) and callable(own)
                else [f"python {name}.{member}"]
            )


def _keys(node, prefix=""):
    for key, value in node.items():
        if key == "_target_" and value:
            yield f"target {value}"
        elif isinstance(value, dict) and value:
            yield from _keys(value, f"{prefix}{key}.")
        else:
            yield f"key {prefix}{key}"


def _configs():
    schema.register()
    root = Path(str(files("mempi_configs")))
    with initialize_config_module("mempi_configs", version_base="1.3"):
        for name in COMMANDS:
            keys = _keys(OmegaConf.to_container(compose(name)))
            yield from (line.replace("key ", f"key {name} ") for line in keys if not line.startswith("key memory."))
        for path in sorted(root.glob("*/*.yaml")):
            option = f"{path.parent.name}={path.stem}"
            yield f"option {option}"
            if path.parent.name not in ("experiment", "ablation"):
                keys = _keys(OmegaConf.to_container(compose(overrides=[f"+{option}"])))
                yield from (line.replace("key ", f"key {option} ") for line in keys)


def _routes():
    from mempi.serving.app import make_app

    return (f"route {m} {route.path}" for route in make_app(None, "", 1, 1, None).routes for m in route.methods)


def surface():
    commands = (f"command {each.name}" for each in entry_points(group="console_scripts") if "mempi" in each.name)
    environments = (f"gymnasium {name}" for name in gymnasium.registry if name.startswith("mempi/"))
    return {*_python(), *_configs(), *_routes(), *commands, *environments}


if __name__ == "__main__":
    RELEASED.write_text("\n".join(sorted(surface() | set(RELEASED.read_text().splitlines()))) + "\n")
