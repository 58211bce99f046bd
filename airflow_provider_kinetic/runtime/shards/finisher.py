"""Taking a shard from its result to the outputs, and the job from its last shard to its index."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure
from airflow_provider_kinetic.runtime.contract.retry import Unavailable
from airflow_provider_kinetic.runtime.contract.shards import Progress, ShardResult, index_line
from airflow_provider_kinetic.runtime.shards.heartbeat import Heartbeat
from airflow_provider_kinetic.runtime.shards.ledger import Ledger
from airflow_provider_kinetic.runtime.shards.reuse import ShardCache
from airflow_provider_kinetic.runtime.shards.shard_files import ShardFiles
from airflow_provider_kinetic.runtime.shards.shard_list import ShardList

_MOST_NAMED = 20


class JobFailed(Exception):
    """Ends the whole job with a failure."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass
class Finisher:
    """Finishes the shards of one worker. Each method is safe to retry."""

    ledger: Ledger
    shard_list: ShardList
    shard_files: ShardFiles
    heartbeat: Heartbeat
    cache: ShardCache | None
    max_failed: int = 0

    def new_result(self, value: object = None, failure: Failure | None = None) -> ShardResult:
        job_id, attempt = self.ledger.files.job_id, self.ledger.attempt
        return ShardResult(value=value, failure=failure, job_id=job_id, attempt=attempt)

    def finish(self, number: int, own: ShardResult) -> None:
        """Put a shard's first result in the outputs, even if that is another worker's."""
        shard, result = self.shard_list[number], self.ledger.decide(number, own)
        is_reused = result.job_id != self.ledger.files.job_id
        if result.folder != own.folder:
            self.shard_files.discard(own)
        try:
            self.shard_files.publish(shard, result)
        except KineticError as error:
            # A worker that has finished the shard has also deleted the staged files.
            if isinstance(error, Unavailable) or not self.ledger.is_done(number):
                raise
            return
        # An earlier attempt may have had other code.
        if (
            self.cache
            and not result.failure
            and (is_reused or result.attempt == self.ledger.attempt)
        ):
            self.cache.save(shard, result)
        if self.ledger.mark(number, result):
            has_failed = result.failure is not None
            self.heartbeat.add(done=not has_failed, reused=is_reused, failed=has_failed)
        self.shard_files.discard(result)
        if result.failure:
            self.raise_if_too_many_failed()

    def raise_if_too_many_failed(self) -> None:
        failed = self.ledger.failed(self.max_failed + _MOST_NAMED)
        if len(failed) <= self.max_failed:
            return
        results = {self.shard_list[n].name: self.ledger.result(n) for n in failed[:_MOST_NAMED]}
        failures = {name: each.failure for name, each in results.items() if each.failure}
        lines = [f"  {name}: {each.message[:150]}" for name, each in failures.items()]
        lines += [f"  and {len(failed) - len(lines)} more"] * (len(failed) > len(lines))
        message = (
            f"{len(failed)} shard(s) failed, and max_failed is {self.max_failed}. A retry runs "
            "only those that are not done. If you mend their files, clear the task: with "
            "cache=True, that too runs only what is left."
        )
        first = next(iter(failures.values()))
        # For a lack of memory, the job may move to larger hardware.
        cause = Cause.MEMORY if first.cause is Cause.MEMORY else Cause.REMOTE
        message = "\n".join([message, *lines])
        raise JobFailed(replace(first, cause=cause, message=message, types=()))

    def write_index(self, path: Path) -> Progress:
        """Write the index of a job whose shards are all finished, and return their counts."""
        self.raise_if_too_many_failed()
        failed = reused = 0
        with path.open("w", encoding="utf-8") as index:
            for number, result in enumerate(self.ledger.results()):
                error = result.failure.message if result.failure else None
                index.write(
                    index_line(self.shard_list[number].name, result.value, error, result.sizes)
                )
                failed += result.failure is not None
                reused += result.job_id != self.ledger.files.job_id
        total = self.ledger.count
        return Progress(total=total, done=total - failed, reused=reused, failed=failed)
