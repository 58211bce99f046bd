"""The HTTP routes of the tab and the page, protected by Airflow's own login and permissions."""

import functools
import json
from pathlib import Path
from typing import Annotated
from urllib.parse import quote
from zoneinfo import ZoneInfo

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, status
from fastapi.responses import FileResponse, Response, StreamingResponse

from airflow_provider_kinetic.airflow_support import switches
from airflow_provider_kinetic.airflow_support.server_names import (
    get_auth_manager,
    get_user,
    requires_access_dag,
    team_of,
)
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.ui import comparison, downloads, overview, view
from airflow_provider_kinetic.ui.database import TaskKey

_STATIC = Path(__file__).with_name("static")
_FILES = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*.*")}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}

app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])
# The tab shows the same information as the task's log, so it needs the same permissions.
_RIGHTS = (DagAccessEntity.TASK_INSTANCE, DagAccessEntity.TASK_LOGS)
_dag = APIRouter(
    prefix="/dags/{dag_id}",
    dependencies=[Depends(requires_access_dag("GET", entity)) for entity in _RIGHTS],
)


def _task_key(dag_id: str, run_id: str, task_id: str, map_index: int = -1) -> TaskKey:
    return TaskKey(dag_id, run_id, task_id, map_index)


_Task = Annotated[TaskKey, Depends(_task_key)]


def _download_refusal(request: Request, user: Annotated[object, Depends(get_user)]) -> str:
    """Return why this user may not download a job's outputs, or '' if they may."""
    if not switches.is_on("downloads"):
        return "Downloads are turned off, by [kinetic] downloads in Airflow's configuration."
    try:
        # Every Viewer may read logs, and a model's weights are worth more than its log.
        requires_access_dag("PUT")(request, user)
    except HTTPException:
        return "Downloading these files needs the right to edit this DAG."
    return ""


_DownloadRefusal = Annotated[str, Depends(_download_refusal)]


@app.get("/static/{name:path}")
def static(name: str) -> FileResponse:
    if name not in _FILES:
        raise HTTPException(status.HTTP_404_NOT_FOUND)
    return FileResponse(_FILES[name], headers=_HEADERS)


@app.get("/jobs/")
def jobs_page() -> FileResponse:
    return static("overview.html")


@app.get("/jobs/view")
def jobs_view(
    user: Annotated[object, Depends(get_user)],
    days: Annotated[int, Query(ge=1, le=overview.MAX_DAYS)] = 7,
    zone: str = "UTC",
) -> Response:
    @functools.cache
    def may_see(dag_id: str) -> bool:
        dag = DagDetails(id=dag_id, team_name=team_of(dag_id))
        is_authorized = functools.partial(get_auth_manager().is_authorized_dag, method="GET")
        return all(is_authorized(access_entity=each, details=dag, user=user) for each in _RIGHTS)

    try:
        time_zone = ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        detail = "There is no such time zone; give a name such as Europe/Paris."
        raise HTTPException(status.HTTP_400_BAD_REQUEST, detail) from None
    return _json(overview.of_viewer(may_see, days, time_zone))


@_dag.get("/")
def page() -> FileResponse:
    return static("tab.html")


@_dag.get("/view")
def task_view(key: _Task, refusal: _DownloadRefusal, try_number: int | None = None) -> Response:
    return _json(view.of_task(key, try_number) | {"download_refusal": refusal})


@_dag.get("/resources")
def resources(key: _Task, try_number: int | None = None) -> Response:
    return _json(view.resources_of(key, try_number))


@_dag.get("/provenance")
def provenance(key: _Task, try_number: int | None = None) -> Response:
    return _json(view.provenance_of(key, try_number))


@_dag.get("/comparison")
def compare(
    key: _Task,
    user: Annotated[object, Depends(get_user)],
    over: comparison.Over,
    metric: str | None = None,
) -> Response:
    readable = functools.cache(lambda: get_auth_manager().get_authorized_dag_ids(user=user))
    return _json(comparison.compare(key, over, metric, lambda dag_id: dag_id in readable()))


@_dag.get("/output")
def output(
    key: _Task,
    refusal: _DownloadRefusal,
    name: str,
    try_number: int | None = None,
    commit: bool = False,
) -> Response:
    if refusal:
        raise HTTPException(status.HTTP_403_FORBIDDEN, refusal)
    found = view.find(key, try_number)
    if not (opened := found and downloads.open_file(found, name, of_commit=commit)):
        detail = "The job has no such output, or it was replaced after the job had ended."
        raise HTTPException(status.HTTP_404_NOT_FOUND, detail)
    size, blocks = opened
    headers = _attachment(name.rpartition("/")[2]) | {"Content-Length": str(size)}
    return StreamingResponse(blocks, headers=headers, media_type="application/octet-stream")


@_dag.get("/log")
def log(key: _Task, try_number: int | None = None) -> Response:
    if not (found := view.find(key, try_number)):
        raise HTTPException(status.HTTP_404_NOT_FOUND, "This try has no job.")
    headers = _attachment(f"{found.files.job_id}.log")
    return StreamingResponse(downloads.stored_log(found), headers=headers, media_type="text/plain")


def _attachment(file_name: str) -> dict[str, str]:
    """Return the headers with which a job's file is sent."""
    return _HEADERS | {
        # A job's file is never a page of Airflow's origin, whatever it holds.
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file_name, safe='')}",
        "Content-Security-Policy": "default-src 'none'; sandbox allow-downloads",
        # Otherwise Airflow compresses it, on its event loop.
        "Content-Encoding": "identity",
    }


@app.exception_handler(KineticError)
def _unavailable(_: Request, error: KineticError) -> Response:
    return _json({"detail": str(error)}, status.HTTP_503_SERVICE_UNAVAILABLE)


def _json(content: object, code: int = status.HTTP_200_OK) -> Response:
    # json.dumps escapes to ASCII, which also works for file names that are not valid UTF-8.
    return Response(json.dumps(content), code, _HEADERS, "application/json")


app.include_router(_dag)
