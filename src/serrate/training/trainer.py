"""The training loop. It knows nothing about recommendation, and leaves all else to hooks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from time import perf_counter
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from serrate.checkpoint.state import as_sequence
from serrate.distributed import ranks
from serrate.distributed.comm.collectives import tally
from serrate.distributed.comm.control import Poll
from serrate.distributed.tables.data_parallel import replicas_of
from serrate.errors import SerrateError
from serrate.kernels import raise_faults
from serrate.kernels.memory import keep_freed_blocks
from serrate.metrics import Means, Meter
from serrate.metrics.metrics import Automatic
from serrate.pipeline import TrainPipeline
from serrate.pipeline.loop import NonFiniteLoss
from serrate.training.console import say
from serrate.training.feed import Feed
from serrate.training.hooks import Checkpoint, MovingAverage, Progress
from serrate.training.settings import require_count
from serrate.training.task import Hook, LastBatch, Phase, Task, mean_over_ranks


class Trainer:
    """Trains a model whose `model(batch)` returns `(loss, output)`, the loss a mean over rows.

    `metrics` measures the outputs of each evaluation; by default, `Scored` outputs get AUC and log
    loss, or RMSE. Evaluation follows each epoch, and also every `evaluate_every` steps. With
    `evaluate_first` it comes before the first step too, so that the given weights can be the best.
    Other options are `TrainPipeline`'s: `ahead`, `device`, `accumulate`, `clip_norm`, `autocast`.
    A loss that is NaN or infinite stops the run, unless `check_finite` is off. In a process group
    every rank runs it, with the same hooks.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        hooks: Iterable[Hook] | None = None,
        *,
        metrics: Meter | None = None,
        train_metrics: Meter | None = None,
        evaluate_every: int | None = None,
        evaluate_first: bool = False,
        check_finite: bool = True,
        **options: Any,
    ) -> None:
        self.model, self.optimizers = model, as_sequence(optimizer)
        hooks = [Progress()] if hooks is None else hooks
        self.hooks = sorted(hooks, key=lambda hook: isinstance(hook, Checkpoint))
        self.metrics, self.train_metrics = metrics or Automatic(), train_metrics or Means()
        self.evaluate_every, self.evaluate_first = evaluate_every, evaluate_first
        self.pipeline = TrainPipeline(
            model, self.optimizers, by_rows=True, check_finite=check_finite, **options
        )
        _check_hooks(self.hooks)
        if evaluate_every is not None:
            require_count("evaluate_every", evaluate_every)
        if not isinstance(self.metrics, Meter) or not isinstance(self.train_metrics, Meter):
            raise SerrateError("metrics must be a Meter, such as Metrics(['auc']) or Means(...).")

    def fit(
        self, train: Iterable[Any], valid: Iterable[Any] | None = None, epochs: int = 1
    ) -> Task:
        """Train, and return the finished task, whose `history` has the metrics of every phase."""
        task, mode = self._new_task(train, valid, epochs), self.model.training
        keep_freed_blocks()
        try:
            _call_hooks(task, "on_start")
            while self._next_phase(task):
                _call_hooks(task, "on_phase_start")
                for _ in self._steps(task):
                    _call_hooks(task, "on_step")
                _end_phase(task)
                _call_hooks(task, "on_phase_end")
            _call_hooks(task, "on_end")
        except BaseException as error:
            task.error = error
            with ExitStack() as hooks:  # Each gets its turn, even if another raises.
                for hook in reversed(task.hooks):
                    hooks.callback(hook.on_error, task)
            raise
        finally:
            task.train.close()
            if self.model.training != mode:
                self.model.train(mode)
        return task

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """The loss and the metrics of the model as it is now, over all ranks. No hook is called."""
        feed, mode = self._new_feed(batches, self.metrics), self.model.training
        task = Task(self.model, (), (), feed, feed, epochs=1, training=False)
        try:
            self._start_phase(task, training=False)
            for _ in self._steps(task):
                pass
            _end_phase(task, quiet=False)
        finally:
            self.model.train(mode)
        return task.metrics

    def _new_task(self, train: Iterable[Any], valid: Iterable[Any] | None, epochs: int) -> Task:
        require_count("epochs", epochs, least=0)
        if not self.optimizers:
            raise SerrateError("this Trainer has no optimizer, so it can only `evaluate`.")
        _warn_if_ranks_train_apart(self.model)
        _check_batches("training", train, again=epochs > 1)
        if valid is not None:
            again = epochs > 1 or bool(self.evaluate_every) or self.evaluate_first
            _check_batches("validation", valid, again)
        feeds = (
            self._new_feed(train, self.train_metrics),
            None if valid is None else self._new_feed(valid, self.metrics),
        )
        task = Task(self.model, self.optimizers, self.hooks, *feeds, epochs)
        task.accumulate = self.pipeline.accumulate
        return task

    def _new_feed(self, batches: Iterable[Any], meter: Meter) -> Feed:
        feed = Feed(batches, meter)
        if len(set(feed.lengths)) > 1 and not replicas_of(self.model):
            raise SerrateError(
                f"the ranks hold {feed.lengths} batches. Give each as many, or call serrate.shard"
                " on the model, even if it has no tables."
            )
        return feed

    def _next_phase(self, task: Task) -> bool:
        """Move on from where the task stands, which a checkpoint may have set. False at the end."""
        _agree_on_stop(task)
        first = self.evaluate_first and task.valid is not None and not task.history
        if task.phase.batches and not task.phase.ended:
            self.model.train(task.training)
        elif first or (task.phase.ended and not task.judging):
            self._start_phase(task, training=False)
        else:
            if task.train.exhausted:
                task.epoch += 1
                task.train.rewind()
            if task.stop_reason or task.epoch >= task.epochs:
                return False
            self._start_phase(task, training=True)
        return True

    def _start_phase(self, task: Task, training: bool) -> None:
        task.training, task.phase, task.metrics, task.notes = training, Phase(), {}, []
        task.feed.meter.reset()
        self.model.train(training)
        if not training:
            task.feed.rewind()
        elif every := self.evaluate_every:
            task.phase.limit = (every - task.step % every) * task.accumulate

    def _steps(self, task: Task) -> Iterator[None]:
        """Run what is left of the phase, pausing after each step."""
        phase, feed = task.phase, task.feed
        left = None if phase.limit is None else phase.limit - phase.batches
        if task.training and _agree_on_stop(task):
            return
        mark, waited, alone = perf_counter(), 0.0, ranks.world_size() == 1
        task.poll = self.pipeline.poll = None if alone or not replicas_of(self.model) else Poll()
        batches = feed.take(task.epoch if task.training else 0, left)
        try:
            with closing(self.pipeline.run(batches)) as results:
                for loss, output in results:
                    self._count(task, loss, output)
                    waited += self.pipeline.waited
                    if task.training and not self.pipeline.stepped:
                        continue
                    task.step += task.training
                    _spend(task, perf_counter() - mark, waited)
                    yield
                    mark, waited = perf_counter(), 0.0
                    if task.poll:  # The pipeline ends before the next step, on every rank.
                        task.poll.asks_to_stop = task.training and bool(task.stop_reason)
                    elif task.training and (task.stop_reason if alone else _agree_on_stop(task)):
                        break
        except NonFiniteLoss as error:
            raise _not_finite(task) from error
        raise_faults()
        if task.training and _agree_on_stop(task):
            feed.exhausted = feed.position == feed.length
        else:
            feed.look_ahead()

    def _count(self, task: Task, loss: Tensor, output: Any) -> None:
        phase, feed, rows = task.phase, task.feed, self.pipeline.rows
        task.last_batch = LastBatch(self.pipeline.batch, loss, output, rows)
        feed.position += 1
        feed.meter.update(output)
        phase.batches += 1
        phase.rows += rows
        phase.all_ranks_rows += self.pipeline.global_rows
        known = self.pipeline.loss_value
        task.last_loss = loss.item() if known is None else known
        phase.loss_sum += task.last_loss * rows if rows else 0.0


def _call_hooks(task: Task, event: str) -> None:
    for hook in task.hooks:
        mark = perf_counter()
        getattr(hook, event)(task)
        task.seconds[type(hook).__name__] += perf_counter() - mark
    # The pipeline follows the model's mode, which a hook that scored something may have left.
    if task.model.training != task.training:
        task.model.train(task.training)


def _spend(task: Task, seconds: float, waiting: float = 0.0) -> None:
    task.phase.seconds += seconds
    task.seconds["training" if task.training else "evaluation"] += seconds - waiting
    task.seconds["waiting for data"] += waiting


def _end_phase(task: Task, quiet: bool = True) -> None:
    mark, phase, meter = perf_counter(), task.phase, task.feed.meter
    loss, rows = mean_over_ranks(phase.loss_sum, phase.rows)
    meter.merge_ranks()
    task.metrics = {"loss": loss, **meter.compute(quiet=quiet)}
    task.notes, phase.ended = meter.notes, True
    _spend(task, perf_counter() - mark)
    name = "train" if task.training else "valid"
    record = {"phase": name, "epoch": task.epoch, "step": task.step, "rows": rows}
    task.history.append({**record, "seconds": phase.seconds, **task.metrics})


def _agree_on_stop(task: Task) -> bool:
    if ranks.world_size() > 1 and any(tally(bool(task.stop_reason))):
        task.stop_reason = next(filter(None, ranks.gather(task.stop_reason)))
    return task.stop_reason is not None


def _check_hooks(hooks: Sequence[Hook]) -> None:
    for hook in hooks:
        if not isinstance(hook, Hook):
            raise SerrateError(f"{hook!r} is not a hook. Pass an instance of a subclass of Hook.")
    for kind in (Checkpoint, MovingAverage):
        if sum(isinstance(hook, kind) for hook in hooks) > 1:
            raise SerrateError(f"there is more than one {kind.__name__} hook. Keep one.")


def _warn_if_ranks_train_apart(model: nn.Module) -> None:
    """Not an error: a wrapper or a hook of the user's own may average the gradients."""
    if ranks.world_size() == 1:
        return
    wrapped = any(isinstance(part, DistributedDataParallel) for part in model.modules())
    if not (wrapped or replicas_of(model)):
        say(
            "warning: the model is not sharded, so each rank trains its own. Call serrate.shard on"
            " it before making the optimizer, even if it has no tables."
        )


def _not_finite(task: Task) -> NonFiniteLoss:
    batch = f"batch {task.feed.position + 1}"
    if task.training:
        loss = f"the loss at step {task.step + 1} ({batch} of epoch {task.epoch + 1})"
    else:
        loss = f"the validation loss after step {task.step} ({batch})"
    return NonFiniteLoss(
        f"{loss} is not finite. Lower the learning rate, clip the gradients, or look for extreme"
        " values in the data."
    )


def _check_batches(which: str, batches: object, again: bool) -> None:
    if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise SerrateError(f"the {which} batches are {batches!r}. Pass an iterable of batches.")
    if again and isinstance(batches, Iterator):
        raise SerrateError(
            f"the {which} batches are an iterator, which can be read only once. Pass a list, a"
            " DataLoader, or another object that starts afresh each time it is iterated."
        )
