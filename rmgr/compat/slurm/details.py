"""The `Key=value` records of `scontrol show`. Each is a list of lines."""

from __future__ import annotations

from rmgr import __version__
from rmgr.compat.columns import epoch
from rmgr.compat.listing import index_of, note_of, number_of, slots_of
from rmgr.compat.slurm import VERSION, nodes, notes
from rmgr.compat.slurm import jobvalues as of
from rmgr.compat.slurm.ids import raw_id
from rmgr.compat.slurm.jobvalues import NULL, show_time
from rmgr.compat.slurm.spellings import show_duration, show_memory
from rmgr.compat.slurm.squeue import LISTED_SECONDS
from rmgr.compat.slurm.states import reason_of, state_of
from rmgr.model.hostnames import fold_in_order

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

# Slurm's default.
_USUAL_ARRAY_SIZE = 1001


def _job_heading(job: Json, array_limit: int | None) -> str:
    throttle = f"ArrayTaskThrottle={array_limit} " if array_limit else ""
    array = (
        f"ArrayJobId={number_of(job)} ArrayTaskId={of.array_tasks(job)} {throttle}" if index_of(job) else ""
    )
    return f"JobId={raw_id(job)} {array}JobName={job['name']}"


def job_record(job: Json, array_limit: int | None) -> list[str]:
    def noted(name: str, absent: str = NULL) -> str:
        return note_of(job, name) or absent

    def line_if(key: str, value: object) -> list[str]:
        return [f"{key}={value}"] if value else []

    request, (group, gid) = job["request"], of.group_of(job)
    eligible = show_time(request["begin"] or job["submitted_at"], "")
    ran = 0 if job["state"] == "pending" else job["run_seconds"]
    memory = f"MinMemory{'CPU' if request['mem_per_slot'] else 'Node'}={of.least_memory(job)}"
    streams = [f"Std{name.title()}={of.stream_path(job, 'std' + name)}" for name in ("err", "in", "out")]
    return [
        _job_heading(job, array_limit),
        f"UserId={job['user']}({of.uid_text(job['user'])}) GroupId={group}({gid}) MCS_label=N/A",
        f"Priority={of.priority(job)} Nice={-request['priority']} Account={of.account(job) or NULL} QOS={of.qos(job)}",
        f"JobState={state_of(job)} Reason={reason_of(job)} Dependency={of.dependency(job) or NULL}",
        f"Requeue={request['rerunnable']:d} Restarts={job['restarts']} BatchFlag={of.is_batch(job):d} Reboot=0 "
        f"ExitCode={of.exit_code(job, of_script=True)}",
        f"RunTime={show_duration(ran)} TimeLimit={of.time_limit(job)} TimeMin={noted(notes.TIME_MIN, 'N/A')}",
        f"SubmitTime={show_time(job['submitted_at'], '')} EligibleTime={eligible}",
        f"AccrueTime={eligible}",
        f"StartTime={show_time(job['started_at'], 'Unknown')} EndTime={show_time(of.end_time(job), 'Unknown')} "
        "Deadline=N/A",
        f"Partition={of.partition(job)} AllocNode:Sid={noted(notes.SUBMIT_HOST)}:0",
        f"ReqNodeList={noted(notes.NODELIST)} ExcNodeList={noted(notes.EXCLUDE)}",
        f"NodeList={of.node_list(job) or NULL}",
        *line_if("BatchHost", of.has_started(job) and job["hosts"][0]["name"]),
        f"NumNodes={of.node_count(job)} NumCPUs={slots_of(job)} NumTasks={of.task_count(job)} "
        f"CPUs/Task={request['cpus_per_task'] or 1} ReqB:S:C:T=0:0:*:*",
        f"TRES={of.pairs(of.tres(job))}",
        f"Socks/Node=* NtasksPerN:B:S:C={request['tasks_per_host'] or 0}:0:*:* CoreSpec=*",
        f"MinCPUsNode={of.cpus_per_node(job)} {memory} MinTmpDiskNode={show_memory(request['scratch'] or 0)}",
        f"Features={noted(notes.CONSTRAINT)} DelayBoot=00:00:00",
        *line_if("Reservation", request["reservation"]),
        f"OverSubscribe={'NO' if request['whole_hosts'] else 'OK'} Contiguous=0 Licenses={of.licenses(job) or NULL} "
        f"Network={NULL}",
        f"Command={of.command(job) or NULL}",
        f"WorkDir={request['cwd'] or NULL}",
        # Slurm's few reasons cannot say whose lock it is, or which limit.
        *line_if("SystemComment", "; ".join(reason["text"] for reason in job["reasons"])),
        *line_if("Comment", note_of(job, notes.COMMENT)),
        *(streams if of.is_batch(job) else ()),
        *line_if("TresPerJob", request["gpus_per_job"] and f"gres/gpu:{request['gpus_per_job']}"),
        *line_if("TresPerNode", of.gres_per_node(job)),
        *line_if("TresPerTask", request["gpus_per_task"] and f"gres/gpu:{request['gpus_per_task']}"),
        *line_if(
            "MailUser",
            request["notify"] and f"{noted(notes.MAIL_USER, job['user'])} MailType={noted(notes.MAIL_TYPE)}",
        ),
    ]


def _tres(hosts: list[Json], part: str, count_nodes: bool = False) -> str:
    cpus, memory, gpus = (sum(host[name][part] for host in hosts) for name in ("slots", "mem", "gpus"))
    amounts = {"cpu": cpus, "mem": memory and show_memory(memory), "node": count_nodes and len(hosts)}
    amounts |= {"billing": part == "total" and cpus, "gres/gpu": gpus}
    return of.pairs({name: amount for name, amount in amounts.items() if amount})


def node_record(host: Json) -> list[str]:
    name, slots, facts = host["name"], host["slots"], host["facts"]
    load, free, (reason, by, since) = nodes.cpu_load(host), nodes.free_mib(host), nodes.node_reason(host)
    explained = nodes.is_down(host) or nodes.is_drained(host)
    return [
        f"NodeName={name} Arch={facts.get('arch', NULL)} CoresPerSocket=1",
        f"CPUAlloc={slots['used']} CPUEfctv={slots['total']} CPUTot={slots['total']} "
        f"CPULoad={'N/A' if load is None else f'{load:.2f}'}",
        f"AvailableFeatures={nodes.features(host)}",
        f"ActiveFeatures={nodes.features(host)}",
        f"Gres={nodes.gres(host)}",
        f"NodeAddr={name} NodeHostName={name} Version={host['agent_version'] or NULL}",
        f"OS={facts.get('os', NULL)}",
        f"RealMemory={host['mem']['total'] >> 20} AllocMem={host['mem']['used'] >> 20} "
        f"FreeMem={'N/A' if free is None else free} Sockets={slots['total']} Boards=1",
        f"State={'+'.join(nodes.state_flags(host)).upper()} ThreadsPerCore=1 TmpDisk={nodes.disk_mib(host)} Weight=1 "
        "Owner=N/A MCS_label=N/A",
        f"Partitions={','.join(host['queues'])}",
        f"CfgTRES={_tres([host], 'total')}",
        f"AllocTRES={_tres([host], 'used')}",
        *([f"Reason={reason}" + (f" [{by}@{show_time(since, '')}]" if since else "")] if explained else []),
    ]


def partition_record(queue: Json, queues: list[Json], hosts: list[Json]) -> list[str]:
    own = [host for host in hosts if queue["name"] in host["queues"]]
    usual, most = (
        int(size) >> 20 if (size := queue["limits"][bound]["mem"]) else "UNLIMITED"
        for bound in ("default", "max")
    )
    return [
        f"PartitionName={queue['name']}",
        f"AllocNodes=ALL Default={'YES' if queue['default'] else 'NO'} QoS=N/A",
        f"DefaultTime={nodes.time_bound(queue, 'default', 'NONE')} ExclusiveUser=NO GraceTime=0 Hidden=NO",
        f"MaxNodes=UNLIMITED MaxTime={nodes.time_bound(queue, 'max', 'UNLIMITED')} MinNodes=0 MaxCPUsPerNode=UNLIMITED",
        f"Nodes={fold_in_order(host['name'] for host in own) or NULL}",
        f"PriorityJobFactor=1 PriorityTier={queue['priority']} RootOnly=NO ReqResv=NO OverSubscribe=NO",
        f"OverTimeLimit=NONE PreemptMode={nodes.preempt_mode(queue, queues)}",
        f"State={nodes.partition_state(queue).upper()} TotalCPUs={sum(host['slots']['total'] for host in own)} "
        f"TotalNodes={len(own)} SelectTypeParameters=NONE",
        f"JobDefaults={NULL}",
        f"DefMemPerNode={usual} MaxMemPerNode={most}",
        f"TRES={_tres(own, 'total', count_nodes=True)}",
    ]


def reservation_record(reservation: Json) -> list[str]:
    begins, ends, hosts = reservation["begins_at"], reservation["ends_at"], reservation["hosts"]
    users = [name for name in reservation["users"] if not name.startswith("%")]
    groups = [name[1:] for name in reservation["users"] if name.startswith("%")]
    return [
        f"ReservationName={reservation['name']} StartTime={show_time(begins, '')} EndTime={show_time(ends, '')} "
        f"Duration={show_duration(epoch(ends) - epoch(begins))}",
        f"Nodes={fold_in_order(hosts)} NodeCnt={len(hosts)} Flags={'MAINT,' * reservation['maintenance']}SPEC_NODES",
        f"Users={','.join(users) or NULL} Groups={','.join(groups) or NULL} "
        f"Accounts={','.join(reservation['projects']) or NULL} State={'IN' * (not reservation['active'])}ACTIVE",
    ]


def config_lines(cluster: Json, queues: list[Json]) -> list[str]:
    grace = next((queue["kill_grace"] for queue in queues if queue["default"]), 0)
    settings = {
        "AccountingStorageEnforce": "associations" if cluster["projects"] else "none",
        "BOOT_TIME": show_time(cluster["started_at"], ""),
        "ClusterName": cluster["name"],
        "GresTypes": "gpu",
        "JobRequeue": 1,
        "KillWait": f"{grace:.0f} sec",
        "Licenses": ",".join(f"{name}:{use['total']}" for name, use in cluster["resources"].items()) or NULL,
        "MaxArraySize": cluster["max_array_size"] or _USUAL_ARRAY_SIZE,
        "MinJobAge": f"{LISTED_SECONDS} sec",
        "PreemptType": "preempt/partition_prio" if any(queue["preempts"] for queue in queues) else NULL,
        "RMGR_VERSION": __version__,
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_MEMORY",
        "SLURM_VERSION": VERSION,
    }
    heading = f"Configuration data as of {show_time(cluster['now'], '')}"
    return [heading, *(f"{key:<23} = {value}" for key, value in settings.items())]
