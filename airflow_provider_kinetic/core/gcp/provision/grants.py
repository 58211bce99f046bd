"""Grants and revokes IAM roles on a project, a bucket or an image repository."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from google.api_core.exceptions import BadRequest, Conflict, PreconditionFailed

from airflow_provider_kinetic.core.gcp.errors import api_errors
from airflow_provider_kinetic.core.gcp.provision.plan import Step
from airflow_provider_kinetic.runtime.contract.retry import Unavailable

Policy = dict[str, Any]
# The IAM policy version that supports conditions.
POLICY_VERSION = 3


@dataclass(frozen=True)
class Grant:
    """One IAM role for one member, with an optional condition."""

    role: str
    member: str
    # The expression of an IAM condition, or '' for an unconditional grant.
    only_if: str = ""

    def __str__(self) -> str:
        return f"{self.role} to {self.member.rpartition('/')[2].partition('@')[0]}"

    def is_in(self, policy: Policy) -> bool:
        return any(self.member in binding["members"] for binding in self._bindings(policy))

    def add_to(self, policy: Policy) -> None:
        if not self._bindings(policy):
            binding: dict[str, Any] = {"role": self.role, "members": []}
            if self.only_if:
                binding["condition"] = {"title": "kinetic", "expression": self.only_if}
            policy.setdefault("bindings", []).append(binding)
        if not self.is_in(policy):
            self._bindings(policy)[0]["members"].append(self.member)

    def _bindings(self, policy: Policy) -> list[Any]:
        """Return the policy's bindings that have this role and condition."""
        return [binding for binding in policy.get("bindings", ()) if self._matches(binding)]

    def _matches(self, binding: dict[str, Any]) -> bool:
        condition = binding.get("condition", {}).get("expression", "")
        return (binding["role"], condition) == (self.role, self.only_if)


@dataclass(frozen=True)
class IamResource:
    """A resource with an IAM policy, and the functions that read and write that policy.

    A policy is written with its etag, so a concurrent change is never lost.
    """

    title: str
    read: Callable[[], Policy]
    write: Callable[[Policy], object]

    def grant_steps(self, grants: Sequence[Grant], *, exists: bool) -> list[Step]:
        """Return a step that adds the missing grants, or no step if none is missing.

        ``exists`` is False if the policy cannot be read until earlier steps have run.
        """
        policy = self._read() if exists else {}
        if not (missing := [grant for grant in grants if not grant.is_in(policy)]):
            return []

        def add(policy: Policy) -> None:
            for grant in missing:
                grant.add_to(policy)

        listed = ", ".join(map(str, missing))
        return [Step(f"Grant on {self.title}: {listed}", lambda _: self._change(add))]

    def revoke_steps(self, members: Sequence[str]) -> list[Step]:
        """Return a step that removes every role of these members, or no step if they have none."""
        if not any(set(b["members"]) & set(members) for b in self._read().get("bindings", ())):
            return []

        def remove(policy: Policy) -> None:
            for binding in policy["bindings"]:
                binding["members"] = [m for m in binding["members"] if m not in members]
            policy["bindings"] = [binding for binding in policy["bindings"] if binding["members"]]

        return [Step(f"Revoke the accounts' roles on {self.title}", lambda _: self._change(remove))]

    def _read(self) -> Policy:
        with api_errors(f"read the policy of {self.title}", "roles/owner"):
            return self.read()

    def _change(self, edit: Callable[[Policy], None]) -> None:
        policy = self._read()
        edit(policy)
        with api_errors(f"change the policy of {self.title}", "roles/owner"):
            try:
                self.write({**policy, "version": POLICY_VERSION})
            except (Conflict, PreconditionFailed):
                raise Unavailable(f"The policy of {self.title} has just changed.") from None
            except BadRequest as error:
                if "does not exist" not in error.message:
                    raise
                raise Unavailable("A new account is not yet known everywhere.") from None
