"""A cluster's bucket, which never loses outputs unless a person asks."""

from __future__ import annotations

import re
from typing import Any

from google.api_core.exceptions import Conflict, NotFound, PreconditionFailed

from airflow_provider_kinetic.core.config import gcp_names
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.gcp.clients import (
    call_as_owner,
    discover,
    execute,
    google_bucket,
)
from airflow_provider_kinetic.core.gcp.provision.grants import POLICY_VERSION, IamResource
from airflow_provider_kinetic.core.gcp.provision.plan import MADE_BY_INIT, Step, is_made_by_init
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import LogFn, Unavailable
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient
from airflow_provider_kinetic.runtime.stores.gcs.store import GcsStore
from airflow_provider_kinetic.runtime.stores.transfer import transfer

# The only rule of a new bucket. None deletes objects, as their age does not show whether a running
# job needs them.
_ABORT_UPLOADS = {"action": {"type": "AbortIncompleteMultipartUpload"}, "condition": {"age": 7}}
# The rule that `init` used to add.
_OLD_RULE = {"action": {"type": "Delete"}, "condition": {"age": 30}}
# In a bucket with this label, `init` has made no rule that deletes, so such a rule is a person's.
_MENDED = {"init-version": "2"}
# The provider's own objects in a store. Any other may be a person's work, as an `output_dir` can
# name any folder. So may a job's commits, its unpublished files and a script's pickled result.
_HOUSEKEEPING = re.compile(
    r"jobs/job-[0-9a-f]{16}/(?!commits/|attempt-\d+/(files/|value[-.]))"
    r"|provenance/job-[0-9a-f]{16}/(?!keep$)"
    r"|(sources|data|data-manifests|cache|tasks|images|instances|locations|probes)/[0-9a-f]{16,}"
    r"(/|\.zip$|\.json$|$)"
    r"|producers/([0-9a-f]{8}/)+jobs/[\d.]+-job-[0-9a-f]{16}\.json$"
    r"|tries/[0-9a-f-]+\.json$"
    r"|job-index/(checked\.json|(open/|[\d-]+/\d+\.)job-[0-9a-f]{16}\.\d+)$"
)


class Bucket:
    """Looks up, creates, mends and deletes the bucket of a site's store."""

    def __init__(self, site: Site, credentials: Any) -> None:
        store = google_bucket(site, "Setting up a project")
        self.name = store.bucket
        self.uri = f"gs://{store.bucket}"
        self._site = site
        self._store_prefix = f"{store.name}/"
        self._buckets = discover("storage", "v1", credentials).buckets()
        client = GcsClient(lambda: credentials, site.storage_emulator)
        self._objects = GcsStore(client, store.bucket, "")

    def describe(self) -> Any:
        """Return the bucket's metadata, or None if it does not exist."""
        return call_as_owner(f"describe {self.uri}", self._buckets.get(bucket=self.name), NotFound)

    def is_ours(self) -> bool | None:
        """Return whether ``init`` created the bucket, or None if it does not exist."""
        bucket = self.describe()
        return None if bucket is None else is_made_by_init(bucket.get("labels", {}))

    def create(self, _: LogFn) -> None:
        assert self._site.zone
        body = {
            "name": self.name,
            "location": gcp_names.region(self._site.zone),
            "labels": MADE_BY_INIT | _MENDED,
            "iamConfiguration": {
                "uniformBucketLevelAccess": {"enabled": True},
                "publicAccessPrevention": "enforced",
            },
            # With soft delete, every pruned commit would be billed for seven more days.
            "softDeletePolicy": {"retentionDurationSeconds": "0"},
            "lifecycle": {"rule": [_ABORT_UPLOADS]},
        }
        request = self._buckets.insert(project=self._site.project, body=body)
        if not call_as_owner(f"create {self.uri}", request, Conflict) and not self.is_ours():
            raise ConfigurationError(f"The name {self.uri} is taken; choose another --cluster.")

    def mend_steps(self) -> list[Step]:
        """Return a step that removes the rule which ``init`` used to add, if the bucket has it."""
        if not has_old_rule(self.describe() or {}):
            return []
        rule = "deletes everything, outputs too, after 30 days"
        return [Step(f"Remove the rule of {self.uri} that {rule}", self._mend)]

    def _mend(self, _: LogFn) -> None:
        if not has_old_rule(bucket := self.describe() or {}):
            return
        others = [rule for rule in bucket["lifecycle"]["rule"] if rule != _OLD_RULE]
        request = self._buckets.patch(
            bucket=self.name,
            body={"lifecycle": {"rule": others}, "labels": bucket["labels"] | _MENDED},
            ifMetagenerationMatch=bucket["metageneration"],
        )
        if not call_as_owner(f"change the rules of {self.uri}", request, PreconditionFailed):
            raise Unavailable(f"Someone else has just changed {self.uri}.")

    def first_output(self) -> str | None:
        """Return the URI of an object that may be someone's work, or None if there is none."""
        keys = (each.key for each in self._objects.scan(""))
        return next((f"{self.uri}/{key}" for key in keys if self._is_output(key)), None)

    def _is_output(self, key: str) -> bool:
        is_folder = key.endswith("/")
        return not is_folder and not _HOUSEKEEPING.match(key.removeprefix(self._store_prefix))

    def delete(self, log: LogFn, *, with_outputs: bool) -> None:
        """Delete the bucket's objects, and then the bucket.

        :param with_outputs: If False, an output that has come since the plan keeps the bucket.
        """
        if not with_outputs and (output := self.first_output()):
            log(f"      {self.why_kept(output)}")
            self._mend(log)
            return
        objects = self._objects.scan("")
        doomed = ((o.key, o.size) for o in objects if with_outputs or not self._is_output(o.key))
        transfer(lambda key, _: self._objects.delete(key), doomed, log)
        call_as_owner(f"delete {self.uri}", self._buckets.delete(bucket=self.name), NotFound)

    def why_kept(self, output: str) -> str:
        """Return the note that ``down`` keeps the bucket, given one of its outputs."""
        site = self._site
        return (
            f"Keeping the bucket {self.uri}, as it has outputs, such as {output!r}. To delete it "
            f"with them, run: airflow kinetic down --delete-outputs --project {site.project} "
            f"--zone {site.zone} --cluster {site.cluster}"
        )

    @property
    def policy(self) -> IamResource:
        version = {"optionsRequestedPolicyVersion": POLICY_VERSION}
        return IamResource(
            "the bucket",
            lambda: execute(self._buckets.getIamPolicy(bucket=self.name, **version)),
            lambda policy: execute(self._buckets.setIamPolicy(bucket=self.name, body=policy)),
        )


def has_old_rule(bucket: dict[str, Any]) -> bool:
    """Return whether a bucket's metadata has the rule by which ``init`` made everything expire."""
    labels = bucket.get("labels", {})
    is_unmended = is_made_by_init(labels) and _MENDED.keys().isdisjoint(labels)
    return is_unmended and _OLD_RULE in bucket.get("lifecycle", {}).get("rule", ())
