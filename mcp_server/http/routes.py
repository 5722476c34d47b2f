"""The REST routes. Each is a request model: its path and its query or body give the arguments."""

import re
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from mcp_server.http import api
from sandbox_core.api import Request, files, jobs, machines, networks, reports, saving


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    request: type[Request[Any]]
    status: HTTPStatus = HTTPStatus.OK
    # If its request is also another route's.
    name: str | None = None

    @property
    def path_names(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.path)

    @property
    def has_json_body(self) -> bool:
        return self.method not in ("GET", "DELETE") and self.request is not api.UploadFile

    @property
    def other_names(self) -> list[str]:
        """The arguments that are in its query or body. A machine is only ever in the path."""
        return [n for n in self.request.model_fields if n not in (*self.path_names, "machine")]


_MACHINE = "/v1/machines/{machine}"

ROUTES = (
    Route("GET", "/v1/machines", machines.ListMachines),
    Route("POST", "/v1/machines", machines.CreateMachine, HTTPStatus.CREATED),
    Route("GET", _MACHINE, machines.GetMachine),
    Route("DELETE", _MACHINE, machines.DestroyMachine),
    Route("POST", f"{_MACHINE}/exec", jobs.Exec),
    Route("GET", f"{_MACHINE}/jobs/{{job}}", jobs.ReadJob),
    Route("POST", f"{_MACHINE}/jobs/{{job}}", jobs.SendToJob),
    Route("GET", f"{_MACHINE}/text", files.ReadFile),
    Route("PUT", f"{_MACHINE}/text", files.WriteFile),
    Route("PATCH", f"{_MACHINE}/text", files.EditFile),
    Route("GET", f"{_MACHINE}/file", api.DownloadFile),
    Route("PUT", f"{_MACHINE}/file", api.UploadFile),
    Route("POST", f"{_MACHINE}/copy-in", api.OfferUpload),
    Route("POST", f"{_MACHINE}/copy-out", api.OfferDownload),
    Route("POST", f"{_MACHINE}/forks", saving.Fork, HTTPStatus.CREATED),
    Route("POST", f"{_MACHINE}/checkpoints", saving.Checkpoint, HTTPStatus.CREATED),
    Route("POST", f"{_MACHINE}/checkpoints/{{name}}/restore", saving.RestoreCheckpoint),
    Route(
        "DELETE",
        f"{_MACHINE}/checkpoints/{{name}}",
        saving.DeleteSavedState,
        name="delete_checkpoint",
    ),
    Route("GET", f"{_MACHINE}/diff", saving.DiffMachine),
    Route("POST", f"{_MACHINE}/snapshots", saving.SaveSnapshot, HTTPStatus.CREATED),
    Route("POST", f"{_MACHINE}/suspend", saving.SuspendMachine),
    Route("POST", f"{_MACHINE}/extend", machines.ExtendMachine),
    Route("PUT", f"{_MACHINE}/egress", networks.SetEgress),
    Route("PUT", f"{_MACHINE}/networks", networks.SetNetworks),
    Route("POST", f"{_MACHINE}/ports", networks.ExposePort),
    Route("POST", f"{_MACHINE}/tokens", api.CreateToken, HTTPStatus.CREATED),
    Route("DELETE", "/v1/tokens/{id}", api.RevokeToken),
    Route("GET", "/v1/snapshots", saving.ListSnapshots),
    Route("DELETE", "/v1/snapshots/{name}", saving.DeleteSavedState, name="delete_snapshot"),
    Route("GET", "/v1/usage", reports.GetUsage),
)

# For the console alone. They are not in the OpenAPI document, and may change.
CONSOLE_ROUTES = (
    Route("GET", "/console/overview", reports.GetOverview),
    Route("GET", "/console/machines/{machine}/timeline", reports.GetTimeline),
)
