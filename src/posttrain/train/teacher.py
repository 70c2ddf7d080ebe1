"""A teacher: a frozen model with the student's tokenizer, which is held only packed."""

from posttrain.config import ModelSettings
from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.model import ModelSize, ModelSource
from posttrain.policy import Policy
from posttrain.quant import SCHEMES
from posttrain.train import memory


class Teacher:
    def __init__(self, name: str, quant: str, student: ModelSource, settings: ModelSettings) -> None:
        """Checks it against the student, before any weight is read."""
        self.source = ModelSource(
            name, split_images=settings.split_images, trust_remote_code=student.trusted, flag="--teacher"
        )
        for each in (student, self.source):
            each.prefer_text("a teacher cannot be shown images")
        self._quant, self._size = quant, ModelSize.of(self.source.skeleton())
        ours, theirs = (each.tokenizer.hf.get_vocab() for each in (student, self.source))
        # A chat model may add a few tokens to its base's, and those must not be the student's alone.
        if not ours.items() <= theirs.items():
            raise UserError(
                f"--teacher {name} has another tokenizer than {student.name}, so their probabilities "
                "cannot be compared. Let it write the replies with `posttrain generate`, and train on them "
                "with `posttrain sft`."
            )
        if student.sees or self.source.sees:
            raise UserError("A teacher and its student must be text models. Use `generate`, then `sft`.")
        if self._size.vocabulary < student.tokenizer.vocabulary:
            raise UserError(f"--teacher {name} cannot read all the token ids that {student.name} can write.")

    def bytes_for(self, tokens: int) -> float:
        """Its weights, and a pass over this many tokens."""
        if (context := self.source.tokenizer.context) and tokens > context:
            raise UserError(
                f"--teacher {self.source.name} reads {context:,} tokens, and a row may have {tokens:,}."
            )
        return memory.teacher(self._size, SCHEMES[self._quant], tokens)

    def load(self) -> Policy:
        with progress.task(f"Loading {self.source.name}"):
            return Policy(self.source, self._quant, exact=False, frozen=True)
