"""Create FAB's users, given a password and the DAGs that each have a viewer of their own.

`airflow users create` would start once for each.
"""

import sys

from airflow.providers.fab.auth_manager.cli_commands.utils import get_application_builder

password, *dag_ids = sys.argv[1:]
with get_application_builder() as builder:
    manager = builder.sm
    roles = {"admin": manager.find_role("Admin"), "viewer": manager.find_role("Viewer")}
    # Without it, Airflow's UI shows no plugin's tab or page.
    manager.add_permission_to_role(roles["viewer"], manager.get_permission("can_read", "Plugins"))
    shared = [each for each in roles["viewer"].permissions if each.resource.name != "DAGs"]
    for dag_id in dag_ids:
        role = roles[f"viewer-of-{dag_id}"] = manager.add_role(f"Viewer of {dag_id}")
        for permission in [*shared, manager.create_permission("can_read", f"DAG:{dag_id}")]:
            manager.add_permission_to_role(role, permission)
    for name, role in roles.items():
        assert manager.add_user(name, name, name, f"{name}@example.com", role, password)
