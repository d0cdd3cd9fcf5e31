"""Writes a standalone export: asks the guide, folds its decision head, writes the files, and checks them."""

import logging
from pathlib import Path
from typing import Any, Protocol

from peft import PeftModel

from mempi.errors import require, require_extra
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi_configs.schema import ExportConfig
from mempi_train.standalone.agreement import Agreement, measure_agreement
from mempi_train.standalone.answers import answers_of, states_along
from mempi_train.standalone.chat_template import ChatTemplate
from mempi_train.standalone.folding import add_abstain_token, always_speaks, fit_abstain_row
from mempi_train.standalone.tasks import ExportTasks
from mempi_train.standalone.transformers_files import TransformersFiles

log = logging.getLogger(__name__)


class Form(Protocol):
    """A file format, with the rounding that it does to a model."""

    precision: str  # of the weights, for the model card
    remedies: list[str]  # what to try if the rounding costs too much

    def check(self, model: Any, tokenizer: Any) -> None:
        """Refuses a model that the format cannot hold."""

    def round(self, model: Any) -> None:
        """Makes the model compute what it will compute once it is loaded from the files."""

    def write(self, folder: Path, model: Any, tokenizer: Any, prompt: PromptFormat, template: ChatTemplate) -> None:
        """Writes the files, and leaves the model with the weights that were written."""


def form_of(config: ExportConfig) -> Form:
    """The form that `format` names."""
    if config.format == "transformers":
        return TransformersFiles(config.dtype)
    require_extra("gguf", "gguf")
    from mempi_train.standalone.gguf_files import GgufFiles

    return GgufFiles(config.quantisation)


def write_standalone(guide: Guide, form: Form, tasks: ExportTasks, folder: Path) -> Agreement:
    """Writes the export into `folder`, and measures it on the tasks that it was not fitted on. Uses the guide up."""
    tokenizer = guide.tokenizer
    is_adapter = isinstance(guide.backbone, PeftModel)
    form.check(guide.backbone.get_base_model() if is_adapter else guide.backbone, tokenizer)
    decides = not always_speaks(guide.head, guide.threshold)
    fitted = answers_of(guide, tasks.fitted) if decides else []
    checked = answers_of(guide, tasks.checked)
    require(
        checked and (fitted or not decides),
        "the export is fitted and checked on tasks, and needs at least three that the guide can read. Give the "
        "checkpoint where it lies in its run's folder, or give bank=<a file of hints>",
    )

    model = guide.backbone.merge_and_unload() if is_adapter else guide.backbone
    template = ChatTemplate.of(guide.prompt, tokenizer)
    tokenizer.chat_template = template.jinja
    max_tokens = guide.prompt.max_prompt_tokens
    form.round(model)
    if decides:
        log.info("folding the decision head, on %d tasks", len(fitted))
        row = fit_abstain_row(model, guide.head, guide.threshold, states_along(model, tokenizer, fitted, max_tokens))
        add_abstain_token(model, tokenizer, row)
    form.write(folder, model, tokenizer, guide.prompt, template)
    log.info("checking the export, on %d other tasks", len(checked))
    return measure_agreement(model, tokenizer, states_along(model, tokenizer, checked, max_tokens))
