"""Roles on a project, a bucket or a repository."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from google.api_core.exceptions import BadRequest, Conflict, PreconditionFailed

from airflow_provider_kinetic.core.gcp.clients import api_errors
from airflow_provider_kinetic.core.gcp.provision.plan import Step
from airflow_provider_kinetic.runtime.contract.retry import Unavailable

Policy = dict[str, Any]


@dataclass(frozen=True)
class Grant:
    role: str
    member: str
    # An IAM condition's expression.
    only_if: str = ""

    def is_in(self, policy: Policy) -> bool:
        return any(self.member in binding["members"] for binding in self._bindings(policy))

    def add_to(self, policy: Policy) -> None:
        if not self._bindings(policy):
            limit = {"condition": {"title": "kinetic", "expression": self.only_if}}
            new = {"role": self.role, "members": [], **(limit if self.only_if else {})}
            policy.setdefault("bindings", []).append(new)
        if not self.is_in(policy):
            self._bindings(policy)[0]["members"].append(self.member)

    def _bindings(self, policy: Policy) -> list[Any]:
        return [
            binding
            for binding in policy.get("bindings", ())
            if (binding["role"], binding.get("condition", {}).get("expression", ""))
            == (self.role, self.only_if)
        ]


@dataclass(frozen=True)
class IamResource:
    """Something with a policy. A policy is written with its etag, so no other change is lost."""

    title: str
    read: Callable[[], Policy]
    write: Callable[[Policy], object]

    def granting(self, grants: Sequence[Grant], *, exists: bool) -> list[Step]:
        policy = self._read() if exists else {}
        if not (lacking := [grant for grant in grants if not grant.is_in(policy)]):
            return []

        def add(policy: Policy) -> None:
            for grant in lacking:
                grant.add_to(policy)

        listed = ", ".join(
            f"{g.role} to {g.member.rpartition('/')[2].partition('@')[0]}" for g in lacking
        )
        return [Step(f"Grant on {self.title}: {listed}", lambda _: self._change(add))]

    def revoking(self, members: Sequence[str]) -> list[Step]:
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
        edit(policy := self._read())
        with api_errors(f"change the policy of {self.title}", "roles/owner"):
            try:
                self.write({**policy, "version": 3})
            except (Conflict, PreconditionFailed):
                raise Unavailable(f"The policy of {self.title} has just changed.") from None
            except BadRequest as error:
                if "does not exist" not in error.message:
                    raise
                raise Unavailable("A new account is not yet known everywhere.") from None
