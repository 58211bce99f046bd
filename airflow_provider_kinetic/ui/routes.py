"""The tab's HTTP routes, protected by Airflow's own login and permissions."""

from __future__ import annotations

import json
from pathlib import Path

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import get_user, requires_access_dag
from fastapi import APIRouter, Depends, FastAPI, HTTPException, status
from fastapi.responses import FileResponse, Response

from airflow_provider_kinetic.ui import lookup

_STATIC = Path(__file__).with_name("static")
_FILES = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*.*")}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}

app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])
# The tab shows the same information as the task's log, so it needs the same permissions.
_dag = APIRouter(
    prefix="/dags/{dag_id}",
    dependencies=[
        Depends(requires_access_dag("GET", entity))
        for entity in (DagAccessEntity.TASK_INSTANCE, DagAccessEntity.TASK_LOGS)
    ],
)


@app.get("/static/{name:path}")
def static(name: str) -> FileResponse:
    if name not in _FILES:
        raise HTTPException(status.HTTP_404_NOT_FOUND)
    return FileResponse(_FILES[name], headers=_HEADERS)


@_dag.get("/")
def page() -> FileResponse:
    return static("tab.html")


@_dag.get("/view")
def view(dag_id: str, run_id: str, task_id: str, map_index: int = -1) -> Response:
    key = lookup.TaskKey(dag_id, run_id, task_id, map_index)
    # json.dumps escapes to ASCII, which also works for file names that are not valid UTF-8.
    return Response(json.dumps(lookup.view(key)), media_type="application/json", headers=_HEADERS)


app.include_router(_dag)
