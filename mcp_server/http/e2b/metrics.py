"""What a sandbox uses now, by its own account. Nothing keeps a history."""

import re
import time
from datetime import UTC, datetime

from starlette.responses import JSONResponse, Response

from mcp_server.http.e2b.bodies import MetricsQuery
from mcp_server.http.e2b.control import Control
from sandbox_core.api.jobs import Exec
from sandbox_core.errors import machine_failed

# A range that ended this recently means "until now".
_RECENT_S = 5
_TIMEOUT_S = 30
_US_PER_TICK = 10_000

# The processes' own times are summed, since gVisor leaves /proc/stat empty.
_MEASURE = r"""
count() {
  ticks=0 us=${EPOCHREALTIME//[.,]/}
  for file in /proc/[0-9]*/stat; do
    read -r line 2>/dev/null <$file || continue
    set -- ${line##*) }
    ((ticks += ${12} + ${13} + ${14} + ${15}))
  done
}
count; first_ticks=$ticks first_us=$us; sleep 0.25; count
declare -A kib; while read -r name value _; do kib[${name%:}]=$value; done </proc/meminfo
echo figures $((ticks > first_ticks ? ticks - first_ticks : 0)) $((us - first_us)) \
  ${kib[MemTotal]} ${kib[MemAvailable]} ${kib[Cached]} $(stat -f -c '%S %b %f' /)
"""
_FIGURES = re.compile(r"^figures((?: [0-9]{1,18}){8})$", re.MULTILINE)


async def read(control: Control) -> Response:
    query, now = control.query(MetricsQuery), time.time()
    is_now_wanted = query.start <= now and (query.end is None or now - _RECENT_S <= query.end)
    async with control.sandbox() as found:
        if found.record.is_paused or not is_now_wanted:
            return JSONResponse([])
        request = Exec(machine=found.record.name, command=_MEASURE, timeout_s=_TIMEOUT_S)
        result = await control.lifecycle.call(found.principal, request)
    if (figures := _FIGURES.search(result.stdout)) is None:
        raise machine_failed("The sandbox gave no figures. They need bash, `stat` and /proc in it.")
    ticks, us, total_kib, free_kib, cached_kib, block_bytes, blocks, free_blocks = map(
        int, figures[1].split()
    )
    vcpus = found.machine.vcpus
    sample = {
        "timestamp": datetime.fromtimestamp(now, UTC).isoformat(),
        "timestampUnix": int(now),
        "cpuCount": vcpus,
        "cpuUsedPct": min(100, round(100 * ticks * _US_PER_TICK / max(1, us) / vcpus, 1)),
        "memTotal": total_kib * 1024,
        "memUsed": (total_kib - free_kib) * 1024,
        "memCache": cached_kib * 1024,
        "diskTotal": blocks * block_bytes,
        "diskUsed": (blocks - free_blocks) * block_bytes,
    }
    return JSONResponse([sample])
