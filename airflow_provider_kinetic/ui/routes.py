"""The HTTP routes of the tab and the page, protected by Airflow's own login and permissions."""

import functools
import json
from pathlib import Path
from typing import Annotated
from urllib.parse import quote
from zoneinfo import ZoneInfo

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Query, Request, status
from fastapi.responses import FileResponse, Response, StreamingResponse

from airflow_provider_kinetic.airflow_support import switches
from airflow_provider_kinetic.airflow_support.server_names import (
    get_auth_manager,
    get_user,
    requires_access_dag,
    team_of,
)
from airflow_provider_kinetic.core.reports import stacks
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.ui import archive, comparison, downloads, logs, overview, view
from airflow_provider_kinetic.ui.database import TaskKey
from airflow_provider_kinetic.ui.downloads import FileTree
from airflow_provider_kinetic.ui.lookup import FoundJob

_STATIC = Path(__file__).with_name("static")
_FILES = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*.*")}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}
_BYTES = "application/octet-stream"
_DOWNLOADS_ARE_OFF = "Downloads are turned off, by [kinetic] downloads in Airflow's configuration."
_NO_SUCH_OUTPUT = "The job has no such output, or it was replaced after the job had ended."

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


def _job(key: _Task, try_number: int | None = None) -> FoundJob:
    if (found := view.find(key, try_number)) is None:
        raise HTTPException(status.HTTP_404_NOT_FOUND, "This try has no job.")
    return found


_Job = Annotated[FoundJob, Depends(_job)]


def _tree(found: _Job, commit: bool = False) -> FileTree:
    if (tree := downloads.commit_of(found) if commit else downloads.outputs_of(found)) is None:
        raise HTTPException(status.HTTP_404_NOT_FOUND, _NO_SUCH_OUTPUT)
    return tree


_Tree = Annotated[FileTree, Depends(_tree)]
_User = Annotated[object, Depends(get_user)]


def _may_see(user: _User) -> view.MaySee:
    is_authorized = functools.partial(get_auth_manager().is_authorized_dag, method="GET", user=user)

    @functools.cache
    def may_see(dag_id: str) -> bool:
        if not dag_id:  # An auth manager would take it for a question about any DAG.
            return False
        dag = DagDetails(id=dag_id, team_name=team_of(dag_id))
        return all(is_authorized(access_entity=each, details=dag) for each in _RIGHTS)

    return may_see


def _may_edit(request: Request, user: object, entity: DagAccessEntity | None = None) -> bool:
    try:
        requires_access_dag("PUT", entity)(request, user)
    except HTTPException:
        return False
    return True


def _may_ask_for_stacks(request: Request, user: _User) -> bool:
    # It signals the job's processes, so it takes the same right as clearing the task.
    return _may_edit(request, user, DagAccessEntity.TASK_INSTANCE)


def _download_refusal(request: Request, user: _User) -> str:
    """Return why this user may not download a job's outputs, or '' if they may."""
    if not switches.is_on("downloads"):
        return _DOWNLOADS_ARE_OFF
    # Every Viewer may read logs, and a model's weights are worth more than its log.
    if not _may_edit(request, user):
        return "Downloading these files needs the right to edit this DAG."
    return ""


_MaySee = Annotated[view.MaySee, Depends(_may_see)]
_MayAskForStacks = Annotated[bool, Depends(_may_ask_for_stacks)]
_DownloadRefusal = Annotated[str, Depends(_download_refusal)]


def _may_download(refusal: _DownloadRefusal) -> None:
    if refusal:
        raise HTTPException(status.HTTP_403_FORBIDDEN, refusal)


def _downloads_are_on() -> None:
    _may_download("" if switches.is_on("downloads") else _DOWNLOADS_ARE_OFF)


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
    may_see: _MaySee,
    days: Annotated[int, Query(ge=1, le=overview.MAX_DAYS)] = 7,
    zone: str = "UTC",
) -> Response:
    try:
        time_zone = ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        detail = "There is no such time zone; give a name such as Europe/Paris."
        raise HTTPException(status.HTTP_400_BAD_REQUEST, detail) from None
    response = _json(overview.of_viewer(may_see, days, time_zone))
    response.headers["Content-Encoding"] = "identity"  # Airflow would compress it on its loop.
    return response


@_dag.get("/")
def page() -> FileResponse:
    return static("tab.html")


@_dag.get("/view")
def task_view(
    key: _Task, may_see: _MaySee, refusal: _DownloadRefusal, try_number: int | None = None
) -> Response:
    rights = {"download_refusal": refusal, "may_download_log": switches.is_on("downloads")}
    return _json(view.of_task(key, try_number, may_see) | rights)


@_dag.get("/resources")
def resources(key: _Task, may_ask: _MayAskForStacks, try_number: int | None = None) -> Response:
    return _json(view.resources_of(key, try_number) | {"may_ask_for_stacks": may_ask})


@_dag.get("/provenance")
def provenance(key: _Task, may_see: _MaySee, try_number: int | None = None) -> Response:
    return _json(view.provenance_of(key, try_number, may_see))


@_dag.get("/comparison")
def compare(
    key: _Task, may_see: _MaySee, over: comparison.Over, metric: str | None = None
) -> Response:
    return _json(comparison.compare(key, over, metric, may_see))


@_dag.get("/differences")
def differences(
    key: _Task, may_see: _MaySee, refusal: _DownloadRefusal, try_number: int | None = None
) -> Response:
    return _json(view.differences_of(key, try_number, may_see, with_lines=not refusal))


@_dag.get("/files")
def files(found: _Job) -> Response:
    return _json(downloads.listing(found))


@_dag.get("/folder")
def folder(tree: _Tree, prefix: str) -> Response:
    return _json(tree.level(prefix))


@_dag.get("/output", dependencies=[Depends(_may_download)])
def output(tree: _Tree, name: str) -> Response:
    if (info := tree.find(name)) is None:
        raise HTTPException(status.HTTP_404_NOT_FOUND, _NO_SUCH_OUTPUT)
    headers = _attachment(name.rpartition("/")[2]) | {"Content-Length": str(info.size)}
    return StreamingResponse(tree.read(info), headers=headers, media_type=_BYTES)


@_dag.get("/archive", dependencies=[Depends(_may_download)])
def folder_archive(tree: _Tree, name: str = "", commit: bool = False) -> Response:
    name = name.removesuffix("/")
    folder = f"{name}/" if name else ""
    sizes = tree.contents(folder)
    if not sizes or not sizes.keys().isdisjoint(tree.own.replaced()):
        raise HTTPException(status.HTTP_404_NOT_FOUND, _NO_SUCH_OUTPUT)
    top = name.rpartition("/")[2] or tree.found.files.job_id + ("-commit" if commit else "")
    blocks = archive.stream(tree, folder, sizes, top)
    return StreamingResponse(blocks, headers=_attachment(f"{top}.tar.gz"), media_type=_BYTES)


@_dag.get("/log", dependencies=[Depends(_downloads_are_on)])
def log(found: _Job) -> Response:
    headers = _attachment(f"{found.files.job_id}.log")
    return StreamingResponse(logs.whole(found), headers=headers, media_type="text/plain")


@_dag.get("/lines")
def log_page(
    found: _Job,
    attempt: int,
    host: int | None = None,
    start: int | None = None,
    end: int | None = None,
) -> Response:
    return _json(logs.page(found.files, attempt, host, start, end))


# Another site's page can make a browser send its cookies, but not with a header of its choice.
@_dag.post("/stacks")
def ask_for_stacks(
    may_ask: _MayAskForStacks, found: _Job, x_requested_with: Annotated[str, Header()] = ""
) -> Response:
    if not (may_ask and x_requested_with):
        detail = "This needs the right to edit the task instance, and an X-Requested-With header."
        raise HTTPException(status.HTTP_403_FORBIDDEN, detail)
    if found.files.outcome(found.record.attempt):
        raise HTTPException(status.HTTP_409_CONFLICT, "The job has ended.")
    return _json(stacks.ask(found.files, found.record))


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
