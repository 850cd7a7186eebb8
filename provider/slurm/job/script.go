// Package job is what runs on a compute node: two processes of this program.
//
// The batch step stays in the node's namespaces. It claims the run, starts the pod process,
// connects that to the outside, and cleans up after it.
//
// The pod process runs the supervisor, as root of a user namespace with mount, PID, UTS and IPC
// namespaces of its own and, unless the pod is on the host's network, a network namespace. The
// kernel ends all that is in the PID namespace with it, whichever way Slurm tracks processes.
//
// When Slurm ends a job, it sends SIGTERM to each of its processes at once, the containers'
// included, and SIGKILL after the site's KillWait.
package job

import "syscall"

// RereadSignal makes a batch step read its Manifest and dial the agent at once. It is harmless at any time.
const RereadSignal = syscall.SIGUSR1

const batchCommand = "slurm-job"

// Script is every job's batch script. Its arguments are this program's copy in the shared
// folder, and the job's folder.
//
// Listing a folder makes NFS forget that a file was not in it. The script enters the Node's folder
// before it checks that, and runs the program from there, as a colleague may be able to rename a
// folder on the way. The Go runtime's settings keep the batch step small
// on a node that has many cores or transparent huge pages.
const Script = `#!/bin/sh
trap '' USR1
tries=0
until [ -x "$1" ]; do
	if [ "$((tries += 1))" -gt 120 ]; then
		echo "this compute node cannot execute $1: it must have VKUBELET_SLURM_SHARED_DIR at the same path, and not as noexec" >&2
		exit 1
	fi
	command -p sleep 1
	command -p ls "${1%/*}" >/dev/null 2>&1
done
cd "${1%/bin/*}" || exit
case $([ -O . ] && command -p ls -ld .) in
drwx--[-S]---*) ;;
*)
	echo "$PWD is not a private folder of this user's, so no program is run from it" >&2
	exit 1
esac
export GOMAXPROCS=1 GOGC=25 GODEBUG=disablethp=1
exec "bin/${1##*/}" ` + batchCommand + ` "$2" "$SLURM_JOB_ID" "$SLURM_RESTART_COUNT" "$SLURMD_NODENAME" "$SLURM_JOB_START_TIME" "$TMPDIR" "$CUDA_VISIBLE_DEVICES"
`
